//! Which algorithm serves a call. The choice depends only on what all ranks share.

use serde::{Deserialize, Serialize};

use super::call::Collective::{self, *};
use super::fabric::Fabric;
use super::geometry::LL_BYTES_A_CHANNEL;
use super::templates::{self as t, Template};
use super::{Call, Class, PlanContext};
use crate::kernel_abi::Geometry;
use crate::kernel_abi::Protocol::{self, Ll, Simple};

/// A mesh's template for each collective, and the one for larger calls if there is another.
/// One-shot takes one trip and two-shot takes two, but on more than two ranks one-shot puts
/// `ranks / 2` times the bytes on each link.
pub const TEMPLATES: [(Collective, &Template, Option<&Template>); Collective::ALL.len()] = [
    (AllReduce, &t::ALL_REDUCE_ONE_SHOT, Some(&t::ALL_REDUCE_TWO_SHOT)),
    (Reduce, &t::REDUCE_ONE_SHOT, Some(&t::REDUCE_TWO_SHOT)),
    (ReduceScatter, &t::REDUCE_SCATTER, None),
    (Broadcast, &t::BROADCAST_ONE_SHOT, Some(&t::BROADCAST_TWO_SHOT)),
    (AllGather, &t::ALL_GATHER, None),
    (AllToAll, &t::ALL_TO_ALL, None),
    (Gather, &t::GATHER, None),
    (Scatter, &t::SCATTER, None),
];

/// On two ranks both all-reduces load the link alike, but one-shot reads and stages more memory.
const PAIR_ONE_SHOT_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, Debug)]
pub enum Algorithm {
    Mesh(&'static Template, Protocol),
    Ring,
    Tree,
    SmallTree,
    Chain,
    Transfers,
}

impl Algorithm {
    pub fn name(self) -> &'static str {
        match self {
            Self::Mesh(template, _) => template.name,
            Self::Ring => "RING",
            Self::Tree | Self::SmallTree => "TREE",
            Self::Chain => "chain",
            Self::Transfers => "transfers",
        }
    }
}

/// What all ranks know beyond the table and the placement, and that bears on how a call travels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choices {
    /// For each collective, the one protocol that the user allows, if not both.
    pub protocols: [Option<Protocol>; Collective::ALL.len()],
    /// For each collective, whether the user allows rings alone, or no rings.
    pub rings: [Option<bool>; Collective::ALL.len()],
    /// Reductions must give the bits of a full mesh.
    pub reproducible: bool,
    /// The slowest among the ranks'.
    pub fabric: Fabric,
    /// The most ranks on any one GPU, which then share its cache.
    pub ranks_a_gpu: u32,
    /// Whether every rank's kernels can work on every other's plain memory.
    pub shares_buffers: bool,
}

pub fn select(call: &Call, context: &PlanContext) -> Algorithm {
    let (collective, placement, choices) = (call.collective, &context.placement, &context.choices);
    let keeps_order = choices.reproducible && collective.reduces();
    let has_ring = !keeps_order && !matches!(collective, AllToAll | Gather | Scatter);
    let wants_ring = choices.rings[collective as usize];
    if placement.ranks() == 1 {
        return Algorithm::Mesh(&t::LOCAL, Simple);
    }
    if !placement.spans_hosts() {
        let (template, protocol) = on_mesh(collective, &context.local, call.bytes(), choices);
        // A small call takes the few trips of a mesh, by whatever way the hardware routes them.
        let suits_ring = placement.prefers_rings() && protocol == Simple;
        let by_ring = has_ring && wants_ring.unwrap_or(suits_ring);
        return if by_ring { Algorithm::Ring } else { Algorithm::Mesh(template, protocol) };
    }
    let small_bytes = context.remote[Class::Small as usize].slot_bytes.into();
    match collective {
        _ if keeps_order => Algorithm::Chain,
        _ if !has_ring => Algorithm::Transfers,
        _ if wants_ring == Some(true) => Algorithm::Ring,
        _ if context.whole_bytes(call) <= small_bytes => Algorithm::SmallTree,
        ReduceScatter | AllGather => Algorithm::Ring,
        _ => Algorithm::Tree,
    }
}

fn on_mesh(
    collective: Collective,
    local: &Geometry,
    bytes: u64,
    choices: &Choices,
) -> (&'static Template, Protocol) {
    let (_, one_shot, two_shot) = TEMPLATES[collective as usize];
    let (ranks, costs) = (u64::from(local.ranks), choices.fabric.costs());
    // What one trip puts on the busiest link or port, if each peer gets `bytes`.
    let load = |bytes: u64| bytes.saturating_mul(if costs.shares_port { ranks - 1 } else { 1 });
    let saved_by_two_shot = load(bytes - bytes / ranks * 2);
    let is_large_pair = collective == AllReduce && bytes > PAIR_ONE_SHOT_BYTES;
    let (template, each) = match two_shot {
        Some(two_shot) if is_large_pair || (ranks > 2 && saved_by_two_shot > costs.trip_bytes) => {
            (two_shot, bytes / ranks)
        }
        _ => (one_shot, bytes),
    };
    let is_light = each.saturating_mul(ranks - 1) <= u64::from(local.channels) * LL_BYTES_A_CHANNEL;
    let preferred = if is_light && load(each) <= costs.fence_bytes { Ll } else { Simple };
    (template, choices.protocols[collective as usize].unwrap_or(preferred))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_templates_are_in_the_order_of_the_collectives() {
        assert_eq!(TEMPLATES.map(|row| row.0), Collective::ALL);
    }

    #[test]
    fn slower_links_leave_one_shot_and_the_flag_sooner() {
        let choose = |fabric, ranks, kib: u64| {
            let choices = Choices { fabric, ..Choices::default() };
            let local =
                Geometry { rank: 0, ranks, channels: 32, ll_buffer_payload: 0, slot_bytes: [0; 2] };
            let (template, protocol) = on_mesh(AllReduce, &local, kib << 10, &choices);
            (template.name, protocol)
        };
        assert_eq!(choose(Fabric::Xgmi, 8, 32), ("one-shot", Ll));
        assert_eq!(choose(Fabric::Xgmi, 8, 64), ("two-shot", Ll));
        assert_eq!(choose(Fabric::Xgmi, 8, 1024), ("two-shot", Ll));
        assert_eq!(choose(Fabric::Xgmi, 8, 2048), ("two-shot", Simple));
        assert_eq!(choose(Fabric::Xgmi, 2, 1024), ("one-shot", Simple));
        assert_eq!(choose(Fabric::NvLink, 2, 1024), ("one-shot", Ll));
        assert_eq!(choose(Fabric::NvLink, 2, 8192), ("two-shot", Simple));
        assert_eq!(choose(Fabric::Pcie, 8, 32), ("two-shot", Ll));
        assert_eq!(choose(Fabric::Pcie, 8, 128), ("two-shot", Simple));
    }
}
