//! Collectives on the ranks' own buffers: `kernels-hip/direct.h` runs them.
//!
//! A rank only reads its peers' buffers, and `from` may hold the rank itself. The first step takes
//! from their inputs. If ranks share the work, a second takes the parts that they have made.

use super::chunks::{self, Cut, FIFO_GRAIN};
use super::geometry::FLAGGED_BYTES_A_LANE;
use super::templates::{Parts, fused};
use super::{Call, Collective, Fabric, Outlook};
use crate::wire::Peers::{self, All, Nobody, Root};
use crate::wire::Place::{self, Flat, Nowhere, Part};
use crate::wire::{self, Access, Protocol, SLOTS, Shape, Step, Traffic};

/// Below this, staging costs less than the three trips of a direct call.
const LEAST_BYTES: u64 = 64 << 10;
/// Long enough to hide a round. A rank notices between chunks that a peer has given up.
const CHUNK_BYTES: u32 = 512 << 10;
/// The kernels reach a peer's buffer in whole packs.
const ALIGNMENT: u64 = 16;

fn parts_of(collective: Collective, ranks: u32) -> Parts {
    match collective {
        // The one other rank has nobody to share the work with.
        Collective::Broadcast if ranks == 2 => Parts::Whole,
        Collective::AllReduce | Collective::Reduce | Collective::Broadcast => Parts::Cut,
        _ => Parts::Counted,
    }
}

/// Puts a part from each of `from` in the output.
fn collect(stage: u8, from: Peers, input: Place) -> Step {
    Step { shape: Shape::PerPeer, ..fused(stage, from, input, Nobody, Part) }
}

/// `Nowhere` stands for the slots of the link to the root.
fn steps_of(call: &Call, parts: Parts, is_root: bool) -> (Step, Option<Step>) {
    let take = |from, output| fused(0, from, Part, Nobody, output);
    let all_if = |is_needed: bool| if is_needed { All } else { Nobody };
    match call.collective {
        Collective::AllReduce => (take(All, Part), Some(collect(1, All, Part))),
        Collective::Reduce => {
            let output = if is_root { Part } else { Nowhere };
            (take(All, output), Some(collect(1, all_if(is_root), Nowhere)))
        }
        Collective::Broadcast => {
            let has_all = is_root && call.input == call.output;
            (take(Root, Part), (parts == Parts::Cut).then(|| collect(1, all_if(!has_all), Part)))
        }
        Collective::ReduceScatter => (take(All, Flat), None),
        Collective::Scatter => (take(Root, Flat), None),
        Collective::AllGather => (collect(0, All, Flat), None),
        Collective::Gather => (collect(0, all_if(is_root), Flat), None),
        Collective::AllToAll => (collect(0, All, Part), None),
    }
}

/// Whether ranks should ask each other for offers before they run `staged`. All answer alike.
pub fn is_worth_asking(call: &Call, staged: &wire::Collective, outlook: &Outlook) -> bool {
    let parts = parts_of(call.collective, outlook.near.ranks);
    let sends_twice = staged.stride != 0 && parts == Parts::Cut && call.collective.reduces();
    let trips = 1 + u64::from(sends_twice);
    let sent = staged.part_bytes.saturating_mul(trips * u64::from(outlook.near.ranks - 1));
    allows_lending(outlook)
        && outlook.whole_bytes(call) >= LEAST_BYTES
        && (parts != Parts::Counted || call.bytes().is_multiple_of(ALIGNMENT))
        && (staged.protocol == Protocol::Fifo
            || sent > u64::from(staged.lanes) * FLAGGED_BYTES_A_LANE)
}

/// Whether any call of the communicator could be direct. Reads over PCIe are too slow for it.
pub fn allows_lending(outlook: &Outlook) -> bool {
    let Outlook { placement, choices, .. } = outlook;
    choices.shares_buffers
        && choices.fabric != Fabric::Pcie
        && placement.ranks() > 1
        && !placement.spans_hosts()
}

/// The direct form of a call that is worth asking about, if this rank's buffers lie as it needs.
/// It keeps the lanes of `staged`, on which the ranks ask.
pub fn direct(
    call: &Call,
    staged: &wire::Collective,
    outlook: &Outlook,
) -> Option<wire::Collective> {
    let ranks = outlook.placement.ranks();
    let (inputs, outputs) = call.collective.extents(ranks as u64, call.root == outlook.rank);
    let is_aligned = |buffer: u64, extent| extent == 0 || buffer.is_multiple_of(ALIGNMENT);
    // A rank would overwrite parts that its peers have yet to read.
    let swaps_in_place = call.collective == Collective::AllToAll && call.input == call.output;
    if !is_aligned(call.input, inputs) || !is_aligned(call.output, outputs) || swaps_in_place {
        return None;
    }
    let parts = parts_of(call.collective, outlook.near.ranks);
    let (first, second) = steps_of(call, parts, call.root == outlook.rank);
    let cut = Cut::new(parts, call.bytes(), ranks);
    let half_a_fifo = outlook.near.slot_bytes[Traffic::Collectives as usize] * SLOTS / 2;
    let longest = if call.collective == Collective::Reduce { half_a_fifo } else { CHUNK_BYTES };
    let (chunk_bytes, _) = chunks::deal(cut.part_bytes, staged.lanes.into(), FIFO_GRAIN, longest);
    Some(wire::Collective {
        root: staged.root,
        step_count: 1 + u8::from(second.is_some()),
        steps: [first, second.unwrap_or(first), first],
        access: Access::Direct,
        ..chunks::descriptor(call, ranks, cut, (chunk_bytes, staged.lanes), Protocol::Fifo)
    })
}
