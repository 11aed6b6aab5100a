//! Collectives on the ranks' own buffers: `kernels-hip/direct.h` runs them.
//!
//! Each has one step, in which a rank takes its part from the inputs of `from` to the outputs of
//! `to`. Unlike a staged step's, these sets may hold the rank itself, which `Nobody` stands for.

use super::chunks::{self, Cut, FIFO_GRAIN};
use super::geometry::FLAGGED_BYTES_A_LANE;
use super::templates::{Parts, fused};
use super::{Call, Collective, Fabric, Outlook};
use crate::wire::Peers::{All, Nobody, Root};
use crate::wire::Place::{Flat, Part};
use crate::wire::{self, Access, Protocol, Shape, Step};

/// Below this, staging costs less than the three trips of a direct call.
const LEAST_BYTES: u64 = 64 << 10;
/// Long enough to hide a barrier. A rank notices between chunks that a peer has given up.
const CHUNK_BYTES: u32 = 256 << 10;
/// The kernels reach a peer's buffer in whole packs.
const ALIGNMENT: u64 = 16;

fn step_of(collective: Collective) -> (Parts, Step) {
    match collective {
        Collective::AllReduce => (Parts::Cut, fused(0, All, Part, All, Part)),
        Collective::Reduce => (Parts::Cut, fused(0, All, Part, Root, Part)),
        Collective::Broadcast => (Parts::Cut, fused(0, Root, Part, All, Part)),
        Collective::ReduceScatter => (Parts::Counted, fused(0, All, Part, Nobody, Flat)),
        Collective::Scatter => (Parts::Counted, fused(0, Root, Part, Nobody, Flat)),
        Collective::AllGather => (Parts::Counted, fused(0, Nobody, Flat, All, Part)),
        Collective::Gather => (Parts::Counted, fused(0, Nobody, Flat, Root, Part)),
        Collective::AllToAll => {
            (Parts::Counted, Step { shape: Shape::PerPeer, ..fused(0, Nobody, Part, All, Part) })
        }
    }
}

/// Whether ranks should ask each other for offers before they run `staged`. All answer alike.
pub fn is_worth_asking(call: &Call, staged: &wire::Collective, outlook: &Outlook) -> bool {
    let (parts, _) = step_of(call.collective);
    let sends_twice = staged.stride != 0 && parts == Parts::Cut && call.collective.reduces();
    let trips = 1 + u64::from(sends_twice);
    let sent = staged.part_bytes.saturating_mul(trips * u64::from(outlook.near.ranks - 1));
    allows_lending(outlook)
        && outlook.whole_bytes(call) >= LEAST_BYTES
        && (parts == Parts::Cut || call.bytes().is_multiple_of(ALIGNMENT))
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
    // Peers would overwrite parts that are yet to be sent.
    let swaps_in_place = call.collective == Collective::AllToAll
        && call.input.abs_diff(call.output) < call.bytes() * inputs;
    if !is_aligned(call.input, inputs) || !is_aligned(call.output, outputs) || swaps_in_place {
        return None;
    }
    let (parts, step) = step_of(call.collective);
    let cut = Cut::new(parts, call.bytes(), ranks);
    let (chunk_bytes, _) =
        chunks::deal(cut.part_bytes, staged.lanes.into(), FIFO_GRAIN, CHUNK_BYTES);
    Some(wire::Collective {
        root: staged.root,
        step_count: 1,
        steps: [step; wire::MAX_STEPS],
        access: Access::Direct,
        ..chunks::descriptor(call, ranks, cut, (chunk_bytes, staged.lanes), Protocol::Fifo)
    })
}
