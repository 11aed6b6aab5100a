//! One rank's steps on the tree of the hosts; `tree_layout.rs` explains the words.
//!
//! On each level the members **gather** each piece at its owner, the owners go on to the level
//! above, and then they **spread** what came back. Between levels a chunk lies in the output, or in
//! scratch memory if the rank has none, unless one step can pass it straight on.

use std::ops::Range;

use super::level::TreeLevel;
use super::schedule::{Location, ScheduleBuilder};
use super::tree_layout::{self, TreeLayout, piece_bytes};
use super::{Collective, host_rings};
use crate::kernel_abi::Place::Part;
use crate::kernel_abi::{Address, PieceBy, Pieces, ScheduleStep};

pub struct TreeBuilder<'a, 'b> {
    builder: &'a mut ScheduleBuilder<'b>,
    layout: TreeLayout,
    /// The highest level.
    top: usize,
    /// Where results wait.
    work: Location,
    held: Held,
    /// Whether what is held has been reduced.
    is_merged: bool,
}

/// Where this rank's bytes of the chunk are.
#[derive(Clone, Copy)]
enum Held {
    At(Location),
    /// They come out of this step, which stores them only if a later one needs that.
    MadeBy(usize),
}

/// Who does what on one level. Sets of members are bits.
struct Roles<'a> {
    level: TreeLevel<'a>,
    owners: u64,
    /// Whether the owners have a piece each, or all the same.
    is_cut: bool,
    /// The member through which the root is reached, in the groups above the root.
    root: u64,
    /// A step on every owner's piece, and one on this rank's own.
    each_piece: ScheduleStep,
    own_piece: ScheduleStep,
}

impl Roles<'_> {
    fn has(&self, members: u64) -> bool {
        members >> self.level.own & 1 == 1
    }
}

impl<'a, 'b> TreeBuilder<'a, 'b> {
    /// Pushes the steps of the call. Those without a root run as an all-reduce of `input`.
    pub fn push(builder: &'a mut ScheduleBuilder<'b>, layout: TreeLayout, input: Address) {
        let (call, context) = (builder.call, builder.context);
        let entries = tree_layout::scratch_entries(call, context, layout.rails);
        let is_root = call.root == context.rank;
        let work = match call.collective {
            Collective::ReduceScatter => Location::scratch(0, 1, entries),
            Collective::Reduce if !is_root => Location::scratch(0, layout.rails, entries),
            _ => Location::buffer(call.output, Part),
        };
        let (top, held) =
            (context.placement.tree().radices().len(), Held::At(Location::buffer(input, Part)));
        let chunk = 0..builder.op.chunk_bytes;
        let mut tree = Self { builder, layout, top, work, held, is_merged: false };
        tree.visit(0, chunk);
        if call.collective != Collective::Reduce || is_root {
            tree.store();
        }
        match call.collective {
            Collective::ReduceScatter => tree.keep_own_part(),
            Collective::Broadcast if is_root && input != call.output => tree.copy_own_rail(input),
            _ => {}
        }
    }

    /// `bytes` are those of each chunk that the group works on.
    fn visit(&mut self, level: usize, bytes: Range<u32>) {
        let roles = self.roles(level, bytes);
        match self.builder.call.collective {
            Collective::Broadcast => self.gather_from_root(&roles),
            _ if self.layout.spares_root && level > 0 => return self.reduce_past_root(&roles),
            _ => self.gather(&roles),
        }
        if roles.has(roles.owners) && level < self.top {
            let Pieces { start, end, .. } = roles.own_piece.pieces;
            self.visit(level + 1, start..end);
        }
        self.spread(&roles);
    }

    fn roles(&self, number: usize, bytes: Range<u32>) -> Roles<'b> {
        let (call, context) = (self.builder.call, self.builder.context);
        let level = TreeLevel::of(&context.placement, context.rank, number);
        let root = call
            .collective
            .has_root()
            .then(|| TreeLevel::of(&context.placement, call.root, number));
        let (cuts, able) = (number <= self.layout.cuts, (1 << level.radix) - 1);
        let owners: u64 = match root {
            _ if number == 0 => (1 << self.layout.rails) - 1,
            Some(root) if cuts => able & !(1 << root.own),
            Some(root) => (able & 1 << root.own).max(1),
            None => able,
        };
        let count = if cuts { owners.count_ones() as usize } else { 1 };
        let root = root.filter(|root| root.group == level.group).map_or(0, |root| 1 << root.own);

        let rail = context.placement.local_rank_of(context.rank).1;
        let step = self.builder.step(0, if self.layout.rails > 1 { rail } else { 0 });
        let (each_piece, own_piece) = if number == 0 {
            // On the host each owner has a part of its own, which goes a piece in each round.
            let pieces =
                Pieces { bytes: piece_bytes(bytes.end, self.layout.rounds), ..step.pieces };
            let own = ScheduleStep { pieces, piece_by: PieceBy::Round, ..step };
            (ScheduleStep { position: 0, ..own.per_peer() }, own)
        } else {
            let length = piece_bytes(bytes.len() as u32, count);
            let index = if count > 1 { (owners & ((1 << level.own) - 1)).count_ones() } else { 0 };
            let start = bytes.end.min(bytes.start + index * length);
            let own = Pieces { start, bytes: length, end: bytes.end.min(start + length) };
            let each = ScheduleStep {
                pieces: Pieces { start: bytes.start, bytes: length, end: bytes.end },
                piece_by: PieceBy::LinkIndex,
                spacing: 0,
                own_position: if owners >> level.own & 1 == 1 { index as u8 } else { u8::MAX },
                ..step.per_peer()
            };
            (each.during(0..1), ScheduleStep { pieces: own, ..step }.during(0..1))
        };
        Roles { level, owners, is_cut: count > 1, root, each_piece, own_piece }
    }

    /// The stages at which a level sends and receives. What crosses the network has the time of a
    /// whole chunk to arrive. A call of one round and one chunk a channel has nothing to overlap.
    fn stages(&self, level: usize, is_spreading: bool) -> [u16; 2] {
        let rounds = self.layout.rounds;
        let sends = match (level, is_spreading) {
            _ if rounds == 1 && self.builder.has_one_chunk() => return [0; 2],
            (_, false) => level * rounds,
            (_, true) => (2 * self.top + 1 - level) * rounds,
        };
        [sends, sends + if level == 0 { 1 } else { rounds }].map(|stage| stage as u16)
    }

    fn gather(&mut self, roles: &Roles) {
        let (level, [sends, receives]) = (&roles.level, self.stages(roles.level.number, false));
        // Named first, so that the links are in the members' order.
        let senders = if roles.has(roles.owners) { level.all() } else { 0 };
        let from = self.builder.links(level, senders, false);
        self.send_to_owners(roles, sends);
        if from != 0 {
            let step = self.reading(roles.own_piece.ordered_on(level)).between(from, 0);
            self.make(
                if level.number == self.top { step.finishing() } else { step.merging() },
                receives,
            );
            self.is_merged = true;
        }
    }

    /// The root's term is the last, so it sends nothing, and adds that to each owner's sum itself.
    fn reduce_past_root(&mut self, roles: &Roles) {
        let (level, [sends, receives]) = (&roles.level, self.stages(roles.level.number, false));
        if !roles.has(roles.root) {
            let from = self.builder.links(level, roles.owners, false);
            self.send_to_owners(roles, sends);
            let to = self.builder.links(level, roles.root, true);
            let step = ScheduleStep { own_position: level.own as u8 - 1, ..roles.own_piece };
            let step = self.reading(step).between(from, to).merging();
            return self.builder.push(ScheduleStep { stage: receives, ..step });
        }
        let Pieces { bytes, end, .. } = roles.each_piece.pieces;
        for owner in 1..level.members {
            let start = end.min((owner as u32 - 1) * bytes);
            let pieces = Pieces { start, bytes, end: end.min(start + bytes) };
            let from = self.builder.links(level, 1 << owner, false);
            let step = self.reading(ScheduleStep { pieces, own_position: 1, ..roles.own_piece });
            self.builder.push(step.between(from, 0).writing_at(self.work).finishing());
        }
        self.held = Held::At(self.work);
    }

    fn gather_from_root(&mut self, roles: &Roles) {
        let [sends, receives] = self.stages(roles.level.number, false);
        if roles.has(roles.root) {
            self.send_to_owners(roles, sends);
        } else if roles.root != 0 && roles.has(roles.owners) {
            let from = self.builder.links(&roles.level, roles.root, false);
            self.make(roles.own_piece.between(from, 0), receives);
        }
    }

    fn send_to_owners(&mut self, roles: &Roles, stage: u16) {
        let to = self.builder.links(&roles.level, roles.owners, true);
        let step = if roles.is_cut { roles.each_piece } else { roles.own_piece };
        let step = ScheduleStep { stage, ..step.between(0, to) };
        // A broadcast's root fills its output as it hands the other rails their parts.
        let call = self.builder.call;
        let copies = call.collective == Collective::Broadcast && roles.level.number == 0;
        self.send(if copies { step.writing(call.output, Part) } else { step });
    }

    fn spread(&mut self, roles: &Roles) {
        let (level, [sends, receives]) = (&roles.level, self.stages(roles.level.number, true));
        // Owners that exchanged their sums all have the result. The first tells any other member.
        let first = roles.owners & roles.owners.wrapping_neg();
        let (senders, done) = if roles.is_cut { (roles.owners, 0) } else { (first, roles.owners) };
        let (call, context) = (self.builder.call, self.builder.context);
        let receivers = !done
            & match call.collective {
                // A ring cannot leave the root out.
                Collective::Broadcast
                    if level.number == 0 && roles.is_cut && host_rings::apply(call, context) =>
                {
                    level.all()
                }
                Collective::Reduce => roles.root,
                Collective::Broadcast => level.all() & !roles.root,
                _ => level.all(),
            };
        let to = self.builder.links(level, if roles.has(senders) { receivers } else { 0 }, true);
        self.send(ScheduleStep { stage: sends, ..roles.own_piece.between(0, to) });
        let from = self.builder.links(level, if roles.has(receivers) { senders } else { 0 }, false);
        if from != 0 && roles.is_cut {
            if roles.has(roles.owners) {
                self.store();
            }
            let step = roles.each_piece.between(from, 0).writing_at(self.work);
            self.builder.push(ScheduleStep { stage: receives, ..step });
            self.held = Held::At(self.work);
        } else if from != 0 {
            self.make(roles.own_piece.between(from, 0), receives);
        }
    }

    fn make(&mut self, step: ScheduleStep, stage: u16) {
        self.held = Held::MadeBy(self.builder.schedule.steps.len());
        self.builder.push(ScheduleStep { stage, ..step });
    }

    /// The step that makes the bytes sends them too, if it makes just those at just that stage.
    fn send(&mut self, step: ScheduleStep) {
        if step.to == 0 {
            return;
        }
        if let Held::MadeBy(index) = self.held {
            let maker = &mut self.builder.schedule.steps[index];
            let work_of = |it: &ScheduleStep| (it.shape, it.stage, it.pieces, it.end_round);
            if work_of(maker) == work_of(&step) {
                maker.to |= step.to;
                return;
            }
        }
        let step = self.reading(step);
        self.builder.push(step);
    }

    fn reading(&mut self, step: ScheduleStep) -> ScheduleStep {
        ScheduleStep { input_is_merged: self.is_merged, ..step.reading_at(self.store()) }
    }

    fn store(&mut self) -> Location {
        match self.held {
            Held::At(location) => location,
            Held::MadeBy(index) => {
                let maker = &mut self.builder.schedule.steps[index];
                *maker = maker.writing_at(self.work);
                self.work
            }
        }
    }

    fn copy_own_rail(&mut self, input: Address) {
        let context = self.builder.context;
        let rail = context.placement.local_rank_of(context.rank).1;
        if rail < self.layout.rails {
            let step = self.builder.step(0, rail).during(0..1).reading(input, Part);
            self.builder.push(step.writing(self.builder.call.output, Part));
        }
    }

    /// Copies this rank's part of the sum, which may span two rails' parts, out of scratch memory.
    fn keep_own_part(&mut self) {
        let (call, op) = (self.builder.call, self.builder.op);
        let first_byte = self.builder.context.rank as u64 * call.bytes();
        let total_bytes = first_byte + call.bytes();
        let stage = usize::from(self.stages(0, true)[1]) + self.layout.rounds - 1;
        for rail in first_byte / op.stride.max(1)..total_bytes.div_ceil(op.stride.max(1)) {
            let step = self.builder.step(stage, rail as usize).during(0..1).reading_at(self.work);
            let step = step.writing(call.output.wrapping_sub(first_byte), Part);
            self.builder.push(ScheduleStep { first_byte, total_bytes, ..step });
        }
    }
}
