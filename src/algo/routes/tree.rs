//! Across hosts, in logarithmic time: the buffer is cut into a part for each rail, the ranks of a
//! host hand each part to its owner, and the owners of one rail form a tree over the hosts.

use super::forest::Forest;
use super::{Clauses, REMOTE_STAGES, Schedule, ScheduleBuilder};
use crate::algo::chunks::Cut;
use crate::algo::geometry::Class;
use crate::algo::templates::Parts;
use crate::algo::{Call, Collective, DataType, Operator, PlanContext, reduction};
use crate::kernel_abi::Place::{Flat, Nowhere, Part, Zeros};
use crate::kernel_abi::{Address, ScheduleStep};

/// A small message costs trips and not bytes, so its trees are wide.
const SMALL_RADIX: usize = 8;

/// For all-reduce, reduce and broadcast. Odd channels use the mirror image of the even channels'
/// trees.
pub fn tree(call: &Call, context: &PlanContext) -> Schedule {
    let rails = context.placement.rails();
    let cut = Cut::new(Parts::Cut, call.bytes(), rails);
    let mut builder = ScheduleBuilder::new(call, context, cut, Class::Bulk, 1);
    builder.variants(2, |builder, variant| Climb::new(builder, rails, 2, variant == 1).run());
    builder.finish()
}

/// For a call whose whole result fits in one small slot: one rail, one channel and one chunk.
pub fn small_tree(call: &Call, context: &PlanContext) -> Schedule {
    let (part, total) = (call.bytes(), context.whole_bytes(call));
    let (own_start, own_end) = (context.rank as u64 * part, (context.rank as u64 + 1) * part);
    let mut builder =
        ScheduleBuilder::new(call, context, Cut::new(Parts::Whole, total, 1), Class::Small, 1);
    let copy = |builder: &mut ScheduleBuilder, (input, place), output, total_bytes| {
        let hop = ScheduleStep { total_bytes, ..builder.hop(0, 0) };
        builder.push(hop.reading(input, place).writing(output, Flat));
    };
    builder.variants(1, |builder, _| match call.collective {
        // Parts of a few bytes cannot travel one by one in logarithmic time. But a sum of bytes,
        // with zeros in the place of the other ranks' parts, gathers them all at once.
        Collective::AllGather => {
            copy(builder, (call.input, Flat), call.output + own_start, part);
            copy(builder, (0, Zeros), call.output, own_start);
            copy(builder, (0, Zeros), call.output + own_end, total - own_end);
            let (collective, data_type) = (Collective::AllReduce, DataType::U8);
            let sum = Call { collective, data_type, operator: Operator::Sum, ..*call };
            let Schedule { op, route, .. } = &mut builder.schedule;
            (op.reduction, op.operand) = reduction::encode(&sum, 2);
            route.merged_operand = reduction::merged_operand(&sum);
            Climb::new(builder, 1, SMALL_RADIX, false).all_reduce(call.output, call.output);
        }
        Collective::ReduceScatter => {
            Climb::new(builder, 1, SMALL_RADIX, false).all_reduce(call.input, context.scratch);
            copy(builder, (context.scratch + own_start, Flat), call.output, part);
        }
        _ => Climb::new(builder, 1, SMALL_RADIX, false).run(),
    });
    builder.finish()
}

/// One variant's hops. Stage 0 hands parts to their owners, and stage 1 is an owner's first.
struct Climb<'a, 'b> {
    builder: &'a mut ScheduleBuilder<'b>,
    forest: Forest,
    local_rank: usize,
    is_owner: bool,
    /// The links to the other owners on this host.
    owners: u64,
    local: u64,
}

impl<'a, 'b> Climb<'a, 'b> {
    fn new(
        builder: &'a mut ScheduleBuilder<'b>,
        rails: usize,
        radix: usize,
        mirrored: bool,
    ) -> Self {
        let forest = Forest { hosts: builder.context.placement.hosts(), roots: 1, radix, mirrored };
        let (local_rank, owners, local) =
            (builder.local_rank, builder.first_local_ranks(rails), builder.local_links());
        Self { builder, forest, local_rank, is_owner: local_rank < rails, owners, local }
    }

    fn run(self) {
        let call = self.builder.call;
        match call.collective {
            Collective::Reduce => self.reduce(),
            Collective::Broadcast => self.broadcast(),
            _ => self.all_reduce(call.input, call.output),
        }
    }

    /// The links to this rail's ranks on `hosts`.
    fn links(&mut self, hosts: impl IntoIterator<Item = usize>, sending: bool) -> u64 {
        let placement = &self.builder.context.placement;
        let ranks = hosts.into_iter().map(|host| placement.members(host)[self.local_rank]);
        ranks.fold(0, |links, rank| links | self.builder.link(rank.into(), sending))
    }

    fn deal(&self, input: Address) -> ScheduleStep {
        self.builder.hop(0, 0).per_peer().between(0, self.owners).reading(input, Part)
    }

    fn collect(&mut self, stage: usize, output: Address) {
        let hop = self.builder.hop(stage, 0).per_peer();
        self.builder.push(hop.between(self.owners, 0).writing(output, Part));
    }

    /// The roots of several trees exchange their sums, which saves a trip over a single root.
    fn all_reduce(mut self, input: Address, output: Address) {
        self.forest.roots = self.forest.radix.min(self.forest.hosts);
        let (forest, host) = (self.forest, self.builder.host);
        let down_stage = 1 + REMOTE_STAGES * (2 * forest.depth(host) + 1);
        self.builder.push(self.deal(input));
        if self.is_owner {
            let parent = forest.parent(host);
            // Numbered first, so that every root reduces the roots in the same order.
            let roots = forest.roots().filter(|&root| parent.is_none() && root != host);
            let above = roots.chain(parent);
            let (from_above, to_above) =
                (self.links(above.clone(), false), self.links(above, true));
            let from_below = self.local | self.links(forest.children(host), false);
            let to_below = self.local | self.links(forest.children(host), true);
            let up = self.builder.hop(1, self.local_rank).between(from_below, to_above);
            let mut up = up.reading(input, Part).merging();
            let down = self.builder.hop(down_stage, self.local_rank).between(from_above, to_below);
            let mut down = down.writing(output, Part);
            if parent.is_none() {
                // The output holds this tree's sum until the others' arrive.
                down.input_is_merged = from_below != 0;
                up = up.writing(output, if down.input_is_merged { Part } else { Nowhere });
                down = down.reading(if down.input_is_merged { output } else { input }, Part);
                down = down.finishing();
                down.own_position = forest.roots().take_while(|&root| root != host).count() as u8;
            }
            self.builder.push(up);
            self.builder.push(down);
        }
        self.collect(down_stage + 1, output);
    }

    /// The link to the root if it is another rank of this host, and the root's host.
    fn root(&self) -> (u64, usize) {
        let (host, local_rank) =
            self.builder.context.placement.local_rank_of(self.builder.call.root);
        (if host == self.builder.host { self.local & 1 << local_rank } else { 0 }, host)
    }

    fn reduce(mut self) {
        let (call, (to_root, root_host)) = (self.builder.call, self.root());
        let is_root = call.root == self.builder.context.rank;
        self.builder.push(self.deal(call.input));
        if self.is_owner {
            let (toward, others) = self.forest.facing(self.builder.host, root_host);
            let (from, to) = (self.local | self.links(others, false), self.links(toward, true));
            let hop = self.builder.hop(1, self.local_rank).between(from, to | to_root);
            let hop = hop.reading(call.input, Part);
            let hop = hop.writing(call.output, if is_root { Part } else { Nowhere });
            self.builder.push(if toward.is_some() { hop.merging() } else { hop.finishing() });
        }
        if is_root {
            self.collect(2, call.output);
        }
    }

    fn broadcast(mut self) {
        let (call, (from_root, root_host)) = (self.builder.call, self.root());
        let is_root = call.root == self.builder.context.rank;
        if is_root {
            self.builder.push(self.deal(call.input).writing(call.output, Part));
        }
        if self.is_owner {
            let (toward, others) = self.forest.facing(self.builder.host, root_host);
            let from = from_root | self.links(toward, false);
            let to = self.local & !from_root | self.links(others, true);
            let hop =
                self.builder.hop(1, self.local_rank).between(from, to).writing(call.output, Part);
            self.builder.push(hop.reading(call.input, if is_root { Part } else { Nowhere }));
        }
        if !is_root {
            self.collect(2, call.output);
        }
    }
}
