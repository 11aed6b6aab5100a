//! All that one rank knows when it plans a call.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::cost::Costs;
use super::geometry::{self, Needs};
use super::tuned_table::TunedTable;
use super::{ByClass, Call, Class, Collective, Fabric, Hardware, HostRings, Placement};
use crate::kernel_abi::{Address, Geometry, Protocol, RemoteGeometry};

/// The settings and the facts about the devices that bear on a plan. All ranks have the same.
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
    pub hardware: Hardware,
    /// Whether calls run on Simple unless the user asks for LL.
    pub avoids_ll: bool,
    /// The most ranks on any one GPU, which then share its cache.
    pub ranks_a_gpu: u32,
    /// Whether every rank's kernels can work on every other's plain memory.
    pub shares_buffers: bool,
}

#[derive(Clone, Debug)]
pub struct PlanContext {
    pub rank: usize,
    pub placement: Arc<Placement>,
    pub local: Geometry,
    pub remote: ByClass<RemoteGeometry>,
    pub choices: Choices,
    pub costs: Costs,
    /// What `oxccl tune` found to be faster than the costs' choices.
    pub tuned: Arc<TunedTable>,
    /// Where the device has [`Self::order_tables`].
    pub rings: Address,
    /// Those of this rank's host, in a cluster.
    pub host_rings: HostRings,
    /// What each channel of a schedule may keep between two steps.
    pub scratch_bytes: u32,
}

impl PlanContext {
    /// `fifo_bytes` is the size of one FIFO, if the user chose it.
    pub fn new(
        rank: usize,
        placement: Arc<Placement>,
        channels: u32,
        fifo_bytes: Option<u64>,
        choices: Choices,
    ) -> Self {
        let (ranks, most_local) = (placement.ranks() as u32, placement.most_local() as u32);
        let (on_cpus, costs) = (choices.fabric == Fabric::Cpu, Costs::of(choices.fabric));
        let hardware = choices.hardware;
        let needs = Needs { ranks, most_local, channels, on_cpus, hardware, fifo_bytes };
        let (host, local_rank) = placement.local_rank_of(rank);
        let local =
            geometry::geometry(local_rank as u32, placement.members(host).len() as u32, needs);
        let remote = geometry::remote_geometries(&local, needs, placement.tree());
        let scratch_bytes = geometry::scratch_bytes(&local, &placement);
        let host_rings = HostRings::default();
        Self {
            rank,
            placement,
            local,
            remote,
            choices,
            costs,
            tuned: Arc::default(),
            rings: 0,
            host_rings,
            scratch_bytes,
        }
    }

    /// All ranks call this, once they know that some two are linked through host memory.
    pub fn use_host_memory(&mut self) {
        self.choices.avoids_ll = self.choices.hardware.has_slow_host_lines;
    }

    /// The ranks that share memory with this one, itself included, by local rank.
    pub fn ranks_on_host(&self) -> &[u16] {
        self.placement.members(self.placement.local_rank_of(self.rank).0)
    }

    /// The order of the ranks for each variant of a schedule: the placement's rings, or in a cluster
    /// its one ring for each ring of the host.
    pub fn order_tables(&self) -> Vec<u16> {
        self.placement.rings().concat().repeat(self.host_rings.rings().len().max(1))
    }

    /// By host, the rank with this one's local rank. Every host must have one.
    pub fn rail(&self) -> impl Iterator<Item = usize> {
        let hosts = 0..self.placement.hosts();
        hosts.map(|host| self.placement.members(host)[self.local.rank as usize].into())
    }

    /// The local rank of `rank`, if it is local.
    pub fn local_rank_of(&self, rank: usize) -> Option<usize> {
        let (host, local_rank) = self.placement.local_rank_of(rank);
        (host == self.placement.local_rank_of(self.rank).0).then_some(local_rank)
    }

    /// The class of links for a call whose longest message has `bytes`, if it is not cut further.
    pub(super) fn class_for(&self, bytes: u64) -> Class {
        let small = self.remote[Class::Small as usize].slot_bytes;
        if bytes <= small.into() { Class::Small } else { Class::Bulk }
    }

    /// The size of the largest buffer that any rank has in `call`.
    pub(super) fn whole_bytes(&self, call: &Call) -> u64 {
        let (inputs, outputs) = call.collective.extents(self.placement.ranks() as u64, true);
        call.bytes() * inputs.max(outputs)
    }
}
