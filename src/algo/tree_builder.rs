//! The steps of a tree over the hosts. The buffer is cut into a part for each rail, the ranks of a
//! host send each part to its owner, and the owners of one rail form a tree.

use super::forest::Forest;
use super::schedule::ScheduleBuilder;
use super::{Collective, PlanContext};
use crate::kernel_abi::Place::{Nowhere, Part};
use crate::kernel_abi::{Address, ScheduleStep};

/// Stages between a send and its receive, by which a network's latency is hidden.
const REMOTE_STAGES: usize = 2;

/// About how many network trips lead up the trees, between their roots, and down again.
pub fn trips(context: &PlanContext, radix: usize) -> usize {
    2 * (context.placement.hosts() - 1).max(1).ilog(radix) as usize + 1
}

/// One variant's steps. Stage 0 sends parts to their owners, and stage 1 is an owner's first.
pub struct TreeBuilder<'a, 'b> {
    builder: &'a mut ScheduleBuilder<'b>,
    forest: Forest,
    local_rank: usize,
    is_owner: bool,
    /// The links to the other owners on this host.
    owners: u64,
    local: u64,
}

impl<'a, 'b> TreeBuilder<'a, 'b> {
    pub fn new(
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

    /// Pushes the steps of the call, which is an all-reduce, a reduce or a broadcast.
    pub fn push(self) {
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

    fn send_parts(&self, input: Address) -> ScheduleStep {
        self.builder.step(0, 0).per_peer().between(0, self.owners).reading(input, Part)
    }

    fn receive_parts(&mut self, stage: usize, output: Address) {
        let step = self.builder.step(stage, 0).per_peer();
        self.builder.push(step.between(self.owners, 0).writing(output, Part));
    }

    /// The roots of several trees exchange their sums, which saves a trip over a single root.
    pub fn all_reduce(mut self, input: Address, output: Address) {
        self.forest.roots = self.forest.radix.min(self.forest.hosts);
        let (forest, host) = (self.forest, self.builder.host);
        let down_stage = 1 + REMOTE_STAGES * (2 * forest.depth(host) + 1);
        self.builder.push(self.send_parts(input));
        if self.is_owner {
            let parent = forest.parent(host);
            // Numbered first, so that every root reduces the roots in the same order.
            let roots = forest.roots().filter(|&root| parent.is_none() && root != host);
            let above = roots.chain(parent);
            let (from_above, to_above) =
                (self.links(above.clone(), false), self.links(above, true));
            let from_below = self.local | self.links(forest.children(host), false);
            let to_below = self.local | self.links(forest.children(host), true);
            let up = self.builder.step(1, self.local_rank).between(from_below, to_above);
            let mut up = up.reading(input, Part).merging();
            let down = self.builder.step(down_stage, self.local_rank).between(from_above, to_below);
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
        self.receive_parts(down_stage + 1, output);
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
        self.builder.push(self.send_parts(call.input));
        if self.is_owner {
            let (toward, others) = self.forest.facing(self.builder.host, root_host);
            let (from, to) = (self.local | self.links(others, false), self.links(toward, true));
            let step = self.builder.step(1, self.local_rank).between(from, to | to_root);
            let step = step.reading(call.input, Part);
            let step = step.writing(call.output, if is_root { Part } else { Nowhere });
            self.builder.push(if toward.is_some() { step.merging() } else { step.finishing() });
        }
        if is_root {
            self.receive_parts(2, call.output);
        }
    }

    fn broadcast(mut self) {
        let (call, (from_root, root_host)) = (self.builder.call, self.root());
        let is_root = call.root == self.builder.context.rank;
        if is_root {
            self.builder.push(self.send_parts(call.input).writing(call.output, Part));
        }
        if self.is_owner {
            let (toward, others) = self.forest.facing(self.builder.host, root_host);
            let from = from_root | self.links(toward, false);
            let to = self.local & !from_root | self.links(others, true);
            let step =
                self.builder.step(1, self.local_rank).between(from, to).writing(call.output, Part);
            self.builder.push(step.reading(call.input, if is_root { Part } else { Nowhere }));
        }
        if !is_root {
            self.receive_parts(2, call.output);
        }
    }
}
