//! Builds schedules. A schedule has a few steps whatever the rank count: a ring repeats them in
//! rounds, and a tree names only this rank's neighbours. Channels may take different variants of
//! it, such as different rings.

use arrayvec::ArrayVec;

use super::chunks::{self, Cut, REMOTE_GRAIN, SIMPLE_GRAIN};
use super::level::TreeLevel;
use super::placement::MAX_RINGS;
use super::{Call, Class, Plan, PlanContext, Schedule, reduction};
use crate::kernel_abi::{
    self, Address, MAX_LINKS, PieceBy, Pieces, Place, Protocol, ReducePhase, ScheduleHeader,
    ScheduleStep, ScratchRing, Shape, Traffic,
};

/// Where a step reads or writes.
#[derive(Clone, Copy)]
pub struct Location {
    address: Address,
    place: Place,
    ring: ScratchRing,
}

impl Location {
    pub fn buffer(address: Address, place: Place) -> Self {
        Self { address, place, ring: ScratchRing::default() }
    }

    /// `offset` counts from the start of the channel's scratch memory.
    pub fn scratch(offset: u64, unit: usize, entries: usize) -> Self {
        let ring = ScratchRing { unit: unit as u16, entries: entries as u16 };
        Self { address: offset, place: Place::Scratch, ring }
    }
}

/// A set of links is a mask: first the local ranks, then the remote ones in order of use.
pub struct ScheduleBuilder<'a> {
    pub call: &'a Call,
    pub context: &'a PlanContext,
    host: usize,
    local_rank: usize,
    pub op: kernel_abi::CollectiveOp,
    pub schedule: Schedule,
}

impl<'a> ScheduleBuilder<'a> {
    /// `split` is the chunk size and the channel count.
    pub fn new(
        call: &'a Call,
        context: &'a PlanContext,
        cut: Cut,
        class: Class,
        split: (u32, u8),
    ) -> Self {
        let op = chunks::descriptor(call, context.placement.ranks(), cut, split, Protocol::Simple);
        let header = ScheduleHeader {
            order: 0,
            merged_operand: reduction::merged_operand(call),
            scratch: 0,
            scratch_bytes: context.scratch_bytes,
            parts: 1,
            rotation: 0,
            rounds: 1,
            last_stage: 0,
            interleave_shift: 0,
            widening: 1,
            variants: 1,
            step_count: 0,
            remote_links: 0,
            rail_hosts: 0,
            own_host: 0,
        };
        let (host, local_rank) = context.placement.local_rank_of(context.rank);
        let schedule = Schedule { header, steps: ArrayVec::new(), remote: ArrayVec::new(), class };
        Self { call, context, host, local_rank, op, schedule }
    }

    /// For chunks that pass whole from rank to rank, two at a time. `widening` is how many times
    /// larger the data is on a link than in the buffers.
    pub fn passing(call: &'a Call, context: &'a PlanContext, cut: Cut, widening: u32) -> Self {
        let remote = context.remote[Class::Bulk as usize];
        let slot = remote.slot_bytes.min(context.local.slot_bytes[Traffic::Collectives as usize]);
        let grain = if context.placement.spans_hosts() { REMOTE_GRAIN } else { SIMPLE_GRAIN };
        let split = chunks::split(cut.part_bytes, remote.channels, grain, slot / widening);
        let mut builder = Self::new(call, context, cut, Class::Bulk, split);
        let header = &mut builder.schedule.header;
        (header.widening, header.interleave_shift) = (widening as u8, 1);
        builder
    }

    /// A copy that is due in every round, on the part at `position`. It has no source and no
    /// target until clauses such as [`ScheduleStep::between`] give them.
    pub fn step(&self, stage: usize, position: usize) -> ScheduleStep {
        ScheduleStep {
            from: 0,
            to: 0,
            input: 0,
            output: 0,
            first_byte: 0,
            total_bytes: self.op.total_bytes,
            pieces: Pieces { start: 0, bytes: self.op.chunk_bytes, end: self.op.chunk_bytes },
            input_ring: ScratchRing::default(),
            output_ring: ScratchRing::default(),
            position: position as u16,
            spacing: 1,
            first_round: 0,
            end_round: self.schedule.header.rounds,
            period: 1,
            stage: stage as u16,
            shape: Shape::Fused,
            phase: ReducePhase::Move,
            input_place: Place::Nowhere,
            output_place: Place::Nowhere,
            piece_by: PieceBy::Nothing,
            own_position: 0,
            input_is_merged: false,
            first_is_last: false,
        }
    }

    /// Whether no channel has a second chunk.
    pub fn has_one_chunk(&self) -> bool {
        self.op.part_bytes <= u64::from(self.op.channels) * u64::from(self.op.chunk_bytes)
    }

    /// Leaves out a step that has nothing to do.
    pub fn push(&mut self, step: ScheduleStep) {
        let has_own_output = step.shape != Shape::PerPeer && step.output_place != Place::Nowhere;
        if step.first_round < step.end_round && (step.from | step.to != 0 || has_own_output) {
            self.schedule.steps.push(step);
        }
    }

    /// The link to `rank`, as a mask of one bit.
    pub fn link(&mut self, rank: usize, sending: bool) -> u64 {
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

    pub fn link_from(&mut self, rank: usize) -> u64 {
        self.link(rank, false)
    }

    pub fn link_to(&mut self, rank: usize) -> u64 {
        self.link(rank, true)
    }

    /// The links to a set of the level's members, but for this rank. A step takes its links in the
    /// order in which they were first named.
    pub fn links(&mut self, level: &TreeLevel, members: u64, sending: bool) -> u64 {
        let others = (0..level.members).filter(|&it| members >> it & 1 == 1 && it != level.own);
        others.fold(0, |links, index| links | self.link(level.member(index), sending))
    }

    pub fn local_links(&self) -> u64 {
        u64::MAX >> (MAX_LINKS - self.context.local.ranks as usize) & !(1 << self.local_rank)
    }

    /// Has `fill` push the steps of up to `most` variants, and pads them to one length.
    pub fn build(mut self, most: usize, mut fill: impl FnMut(&mut Self, usize)) -> Plan {
        let variants = most.min(self.op.channels.into());
        let mut lengths = ArrayVec::<usize, MAX_RINGS>::new();
        for variant in 0..variants {
            let before = self.schedule.steps.len();
            fill(&mut self, variant);
            lengths.push(self.schedule.steps.len() - before);
        }
        let longest = lengths.iter().copied().max().unwrap_or(0);
        let idle = ScheduleStep { end_round: 0, ..self.step(0, 0) };
        for (variant, length) in lengths.into_iter().enumerate() {
            (length..longest)
                .for_each(|at| self.schedule.steps.insert(variant * longest + at, idle));
        }
        let one_chunk = self.has_one_chunk();
        let Self { op, schedule: Schedule { header, steps, remote, .. }, .. } = &mut self;
        (header.variants, header.step_count) = (variants as u8, longest as u8);
        // With one item there is nothing to overlap, and the idle ticks would only cost time.
        op.lag = (!one_chunk || header.rounds > 1).into();
        header.interleave_shift *= u8::from(!one_chunk && header.rounds > 1);
        header.last_stage = steps.iter().map(|step| step.stage).max().unwrap_or(0);
        header.remote_links = remote.len() as u32;
        Plan { op: self.op, schedule: Some(self.schedule), direct: None, p2p: None, one_trip: None }
    }
}

/// These say what a step does, one clause at a time.
impl ScheduleStep {
    pub fn between(self, from: u64, to: u64) -> Self {
        Self { from, to, ..self }
    }

    pub fn reading(self, input: Address, input_place: Place) -> Self {
        Self { input, input_place, ..self }
    }

    pub fn writing(self, output: Address, output_place: Place) -> Self {
        Self { output, output_place, ..self }
    }

    pub fn reading_at(self, at: Location) -> Self {
        Self { input_ring: at.ring, ..self.reading(at.address, at.place) }
    }

    pub fn writing_at(self, at: Location) -> Self {
        Self { output_ring: at.ring, ..self.writing(at.address, at.place) }
    }

    pub fn during(self, rounds: std::ops::Range<usize>) -> Self {
        Self { first_round: rounds.start as u16, end_round: rounds.end as u16, ..self }
    }

    /// Copies a part for each link, at the step's position plus the link's index.
    pub fn per_peer(self) -> Self {
        Self { shape: Shape::PerPeer, ..self }
    }

    /// Takes the terms of a level's members in the order of the tree.
    pub fn ordered_on(self, level: &TreeLevel) -> Self {
        Self { own_position: level.own as u8, first_is_last: level.number > 0, ..self }
    }

    /// Reduces what it receives with its input. With nothing to receive, it stays a copy.
    pub fn merging(self) -> Self {
        Self { phase: if self.from == 0 { ReducePhase::Move } else { ReducePhase::Merge }, ..self }
    }

    /// The last reduction, which also divides an average.
    pub fn finishing(self) -> Self {
        Self { phase: ReducePhase::Finish, ..self }
    }
}
