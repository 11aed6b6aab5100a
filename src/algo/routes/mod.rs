//! Algorithms for ranks that are not a full mesh. A route has a few hops whatever the rank count:
//! a ring repeats them in rounds, and a tree names only this rank's neighbours.

mod chain;
mod forest;
mod ring;
mod tree;

use arrayvec::ArrayVec;

use super::chunks::{self, Cut};
use super::geometry::Class;
use super::placement::MAX_RINGS;
use super::templates::Parts;
use super::{Call, PlanContext, reduction};
use crate::kernel_abi::{
    self, Address, MAX_LINKS, MAX_SCHEDULE_STEPS, Place, Protocol, ReducePhase, ScheduleHeader,
    ScheduleStep, Shape,
};

pub use chain::chain;
pub use ring::ring;
pub use tree::{small_tree, tree};

/// A chunk that crosses the network is worth another channel only from this size.
const REMOTE_GRAIN: u64 = 32 << 10;
/// Stages between a send and its receive, by which a network's latency is hidden.
const REMOTE_STAGES: usize = 2;

/// A remote rank, and whether the route receives from it and sends to it.
pub type RemoteUse = (u16, [bool; 2]);

/// One rank's part in a routed collective.
#[derive(Clone, Debug)]
pub struct Schedule {
    pub op: kernel_abi::Collective,
    pub route: ScheduleHeader,
    /// Variant by variant.
    pub hops: ArrayVec<ScheduleStep, { MAX_SCHEDULE_STEPS * MAX_RINGS }>,
    pub remote: ArrayVec<RemoteUse, MAX_LINKS>,
    pub class: Class,
}

/// Only numbers and compares the call, whose data travels as transfers.
pub fn announcement(call: &Call, context: &PlanContext) -> Schedule {
    let mut builder =
        ScheduleBuilder::new(call, context, Cut::new(Parts::Whole, 0, 1), Class::Small, 1);
    builder.variants(1, |_, _| {});
    builder.finish()
}

/// A schedule in the making.
struct ScheduleBuilder<'a> {
    call: &'a Call,
    context: &'a PlanContext,
    host: usize,
    local_rank: usize,
    schedule: Schedule,
}

impl<'a> ScheduleBuilder<'a> {
    /// A slot must hold `widening` times a chunk.
    fn new(
        call: &'a Call,
        context: &'a PlanContext,
        cut: Cut,
        class: Class,
        widening: u32,
    ) -> Self {
        let remote = context.remote[class as usize];
        let grain = if context.placement.spans_hosts() { REMOTE_GRAIN } else { chunks::FIFO_GRAIN };
        let dealt =
            chunks::deal(cut.part_bytes, remote.channels, grain, remote.slot_bytes / widening);
        let op = chunks::descriptor(call, context.placement.ranks(), cut, dealt, Protocol::Simple);
        let route = ScheduleHeader {
            order: 0,
            merged_operand: reduction::merged_operand(call),
            parts: 1,
            rotation: 0,
            rounds: 1,
            last_stage: 0,
            interleave_shift: 0,
            widening: widening as u8,
            variants: 1,
            step_count: 0,
            remote_links: 0,
        };
        let (host, local_rank) = context.placement.local_rank_of(context.rank);
        let schedule =
            Schedule { op, route, hops: ArrayVec::new(), remote: ArrayVec::new(), class };
        Self { call, context, host, local_rank, schedule }
    }

    /// A copy that is due in every round, and as yet has no source and no target.
    fn hop(&self, stage: usize, position: usize) -> ScheduleStep {
        ScheduleStep {
            from: 0,
            to: 0,
            input: 0,
            output: 0,
            total_bytes: self.schedule.op.total_bytes,
            position: position as u32,
            first_round: 0,
            end_round: self.schedule.route.rounds,
            stage: stage as u16,
            shape: Shape::Fused,
            phase: ReducePhase::Move,
            input_place: Place::Nowhere,
            output_place: Place::Nowhere,
            own_position: 0,
            input_is_merged: false,
        }
    }

    /// Leaves out a hop that has nothing to do.
    fn push(&mut self, hop: ScheduleStep) {
        let has_own_output = hop.shape != Shape::PerPeer && hop.output_place != Place::Nowhere;
        if hop.first_round < hop.end_round && (hop.from | hop.to != 0 || has_own_output) {
            self.schedule.hops.push(hop);
        }
    }

    fn link(&mut self, rank: usize, sending: bool) -> u64 {
        let (host, local_rank) = self.context.placement.local_rank_of(rank);
        if host == self.host {
            return 1 << local_rank;
        }
        let remote = &mut self.schedule.remote;
        let index =
            remote.iter().position(|link| usize::from(link.0) == rank).unwrap_or_else(|| {
                remote.push((rank as u16, [false; 2]));
                remote.len() - 1
            });
        remote[index].1[usize::from(sending)] = true;
        1 << (self.context.local.ranks as usize + index)
    }

    fn link_from(&mut self, rank: usize) -> u64 {
        self.link(rank, false)
    }

    fn link_to(&mut self, rank: usize) -> u64 {
        self.link(rank, true)
    }

    /// The links to the first `local_ranks` of this host, but for this rank's own.
    fn first_local_ranks(&self, local_ranks: usize) -> u64 {
        u64::MAX >> (MAX_LINKS - local_ranks) & !(1 << self.local_rank)
    }

    fn local_links(&self) -> u64 {
        self.first_local_ranks(self.context.local.ranks as usize)
    }

    /// Has `fill` push the hops of up to `most` variants, and pads them to one length.
    fn variants(&mut self, most: usize, mut fill: impl FnMut(&mut Self, usize)) {
        let variants = most.min(self.schedule.op.channels.into());
        let mut lengths = ArrayVec::<usize, MAX_RINGS>::new();
        for variant in 0..variants {
            let before = self.schedule.hops.len();
            fill(self, variant);
            lengths.push(self.schedule.hops.len() - before);
        }
        let longest = lengths.iter().copied().max().unwrap_or(0);
        let idle = ScheduleStep { end_round: 0, ..self.hop(0, 0) };
        for (variant, length) in lengths.into_iter().enumerate() {
            (length..longest)
                .for_each(|at| self.schedule.hops.insert(variant * longest + at, idle));
        }
        self.schedule.route.variants = variants as u8;
        self.schedule.route.step_count = longest as u8;
    }

    fn finish(mut self) -> Schedule {
        let Schedule { op, route, hops, remote, .. } = &mut self.schedule;
        let one_chunk = op.part_bytes <= u64::from(op.channels) * u64::from(op.chunk_bytes);
        // With one item there is nothing to overlap, and the idle ticks would only cost time.
        op.lag = (!one_chunk || route.rounds > 1).into();
        route.interleave_shift = (!one_chunk && route.rounds > 1).into();
        route.last_stage = hops.iter().map(|hop| hop.stage).max().unwrap_or(0);
        route.remote_links = remote.len() as u32;
        self.schedule
    }
}

/// Says what a hop does, one clause at a time.
trait Clauses: Sized {
    fn between(self, from: u64, to: u64) -> Self;
    fn reading(self, buffer: Address, place: Place) -> Self;
    fn writing(self, buffer: Address, place: Place) -> Self;
    fn during(self, rounds: std::ops::Range<usize>) -> Self;
    fn per_peer(self) -> Self;
    /// Reduces what it receives with its input. With nothing to receive, it stays a copy.
    fn merging(self) -> Self;
    fn finishing(self) -> Self;
}

impl Clauses for ScheduleStep {
    fn between(self, from: u64, to: u64) -> Self {
        Self { from, to, ..self }
    }

    fn reading(self, input: Address, input_place: Place) -> Self {
        Self { input, input_place, ..self }
    }

    fn writing(self, output: Address, output_place: Place) -> Self {
        Self { output, output_place, ..self }
    }

    fn during(self, rounds: std::ops::Range<usize>) -> Self {
        Self { first_round: rounds.start as u16, end_round: rounds.end as u16, ..self }
    }

    fn per_peer(self) -> Self {
        Self { shape: Shape::PerPeer, ..self }
    }

    fn merging(self) -> Self {
        Self { phase: if self.from == 0 { ReducePhase::Move } else { ReducePhase::Merge }, ..self }
    }

    fn finishing(self) -> Self {
        Self { phase: ReducePhase::Finish, ..self }
    }
}
