//! How a call is laid on the tree of the hosts: who works on which bytes, and in what chunks. The
//! layout follows the call's size and leaves its bits alone, since every element is still added up
//! the same tree.
//!
//! The buffer is cut into a part for each rail. On a level that **cuts**, what a group holds is cut
//! again, into a piece for each **owner**: that takes two trips, and the fewest bytes. The levels
//! above take one trip and more bytes. There all members exchange their sums, or in a call with a
//! root one member owns everything.

use super::chunks::{self, Cut, LINE_BYTES, Parts};
use super::cost::Cost;
use super::reduction::ACCUMULATOR_BYTES;
use super::schedule::ScheduleBuilder;
use super::{Call, Class, Collective, PlanContext, geometry};
use crate::kernel_abi::Traffic;

#[derive(Clone, Copy)]
pub struct TreeLayout {
    pub rails: usize,
    /// How many levels above the host cut.
    pub cuts: usize,
    /// The pieces of a chunk on the host, where slots may be smaller than the chunk.
    pub rounds: usize,
    /// Whether the root of a reduce only receives, so that calls in a row overlap.
    pub spares_root: bool,
    pub cost: Cost,
    cut: Cut,
    class: Class,
    split: (u32, u8),
}

impl TreeLayout {
    pub fn new(call: &Call, context: &PlanContext, rails: usize) -> Self {
        let (placement, costs) = (&context.placement, &context.costs);
        let (radices, cut) =
            (placement.tree().radices(), Cut::new(Parts::Cut, context.whole_bytes(call), rails));
        let class_of =
            |messages: usize| context.class_for(cut.part_bytes.div_ceil(messages as u64));
        let price = |cuts| {
            let (trips, load) = trips_and_load(call, context, cuts);
            let class = class_of(pieces(call, radices[0], cuts > 0));
            (cuts, class, trips, load * cut.part_bytes as f64)
        };
        let time = |&(_, class, trips, bytes): &_| costs.remote(trips, bytes, class).transfer;
        let cheaper = |best, other| if time(&other) < time(&best) { other } else { best };
        let (cuts, class, trips, bytes) = (1..=radices.len()).map(price).fold(price(0), cheaper);

        let (remote, messages) =
            (context.remote[class as usize], pieces(call, radices[0], cuts > 0));
        let entries = scratch_entries(call, context, rails) as u64;
        let room = u64::from(context.scratch_bytes).checked_div(entries).unwrap_or(u64::MAX);
        let longest = room.min(messages as u64 * u64::from(remote.slot_bytes));
        let split_for = |messages| {
            chunks::split_for_tree(cut.part_bytes, remote.channels, (messages, 1), longest)
        };
        let chunks_of = |(chunk, channels): (u32, u8)| {
            cut.part_bytes.div_ceil(u64::from(chunk) * u64::from(channels)) as usize
        };

        // Its term must be the last, and the others' sum must reach it unrounded.
        let may_spare_root = (call.collective, call.root, cuts) == (Collective::Reduce, 0, 1)
            && radices == [placement.ranks()]
            && call.data_type.bytes() >= ACCUMULATOR_BYTES;
        // It then takes a step for each piece, so pieces are longer. The steps may take as long as
        // a root that sends would need for the call.
        let spared = may_spare_root.then(|| split_for(2 * messages)).filter(|&split| {
            let steps = chunks_of(split).saturating_mul(messages) as f64;
            steps * costs.step_microseconds <= costs.remote(trips, bytes, class).transfer
        });
        let split @ (chunk, _) = spared.unwrap_or_else(|| split_for(messages));

        let has_local_level = placement.most_local() > 1;
        let local_slot = context.local.slot_bytes[Traffic::Collectives as usize];
        let rounds = if has_local_level { chunk.div_ceil(local_slot) as usize } else { 1 };
        let chunks = chunks_of(split);
        let steps = 2 * trips + if has_local_level { 4 * rounds } else { 0 };
        let cost =
            costs.pipelined(trips, bytes, class, chunks.saturating_sub(1).saturating_mul(steps));
        Self { rails, cuts, rounds, spares_root: spared.is_some(), cost, cut, class, split }
    }

    pub fn builder<'a>(&self, call: &'a Call, context: &'a PlanContext) -> ScheduleBuilder<'a> {
        let mut builder = ScheduleBuilder::new(call, context, self.cut, self.class, self.split);
        let header = &mut builder.schedule.header;
        (header.parts, header.rounds) = (self.rails as u16, self.rounds as u16);
        builder
    }
}

/// The length of each of `count` pieces. The last may be shorter, or empty.
pub fn piece_bytes(bytes: u32, count: usize) -> u32 {
    bytes.div_ceil(count as u32).next_multiple_of(LINE_BYTES as u32)
}

/// How many chunks a channel holds in scratch memory, for want of an output to hold them. A reduce
/// keeps its own rail's, unless it has one level and can send each sum at once.
pub fn scratch_entries(call: &Call, context: &PlanContext, rails: usize) -> usize {
    let placement = &context.placement;
    let depth = geometry::chunks_on_the_way(placement);
    match call.collective {
        Collective::ReduceScatter => depth * rails,
        Collective::Reduce
            if placement.tree().radices().len() > 1 || placement.most_local() > 1 =>
        {
            depth
        }
        _ => 0,
    }
}

/// A root's port is the busiest, so its member of a group owns no piece.
fn pieces(call: &Call, radix: usize, cuts: bool) -> usize {
    if cuts { radix - usize::from(call.collective.has_root()) } else { 1 }
}

/// The trips between hosts, and how many times a rail's part passes the busiest port.
fn trips_and_load(call: &Call, context: &PlanContext, cuts: usize) -> (usize, f64) {
    let tree = context.placement.tree();
    let (mut trips, mut load, mut held) = (0, 0.0, 1.0);
    for (level, &radix) in tree.radices().iter().enumerate() {
        let has_extra = level == 0 && tree.has_extras();
        let peers = (radix - 1 + usize::from(has_extra)) as f64;
        trips += 1 + usize::from(level < cuts || has_extra);
        load += match (level < cuts, call.collective.has_root()) {
            (true, true) => held,
            (true, false) => held * 2.0 * peers / radix as f64,
            (false, _) => held * peers,
        };
        held /= pieces(call, radix, level < cuts) as f64;
    }
    (trips, load)
}
