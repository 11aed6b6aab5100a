//! Rings: along the real links of a host that is no full mesh, and along each rail of a cluster.
//!
//! The stops of a ring are single ranks, or on even hosts whole hosts, whose ranks each work on
//! their own rail and share with each other. In each round a stop works on the parts of the stop
//! one further back.

use super::{Clauses, Schedule, ScheduleBuilder};
use crate::algo::chunks::Cut;
use crate::algo::geometry::Class;
use crate::algo::templates::Parts;
use crate::algo::{Call, Collective, PlanContext};
use crate::kernel_abi::Place::{Flat, Nowhere, Part};

/// For all-reduce, reduce, broadcast, reduce-scatter and all-gather. Channels take the rings in
/// turn.
pub fn ring(call: &Call, context: &PlanContext) -> Schedule {
    let placement = &context.placement;
    let ranks = placement.ranks();
    let scatters = matches!(call.collective, Collective::ReduceScatter | Collective::AllGather);
    let by_host = scatters && placement.spans_hosts() && placement.is_even();
    let width = if by_host { placement.rails() } else { 1 };
    let (parts, rounds) = match call.collective {
        Collective::AllReduce => (Parts::Cut, 2 * ranks - 1),
        _ if scatters => (Parts::Counted, ranks / width),
        _ => (Parts::Whole, 1),
    };
    let mut builder =
        ScheduleBuilder::new(call, context, Cut::new(parts, call.bytes(), ranks), Class::Bulk, 1);
    let route = &mut builder.schedule.route;
    route.order = if scatters { context.rings } else { 0 };
    (route.parts, route.rotation, route.rounds) =
        (ranks as u16, (ranks - width) as u16, rounds as u16);

    builder.variants(placement.rings().len(), |builder, ring| {
        let position = placement.position(ring, context.rank);
        let rank_at = |position: usize| usize::from(placement.rings()[ring][position % ranks]);
        let behind = (position + ranks - width) % ranks;
        let local = if by_host { builder.local_links() } else { 0 };
        let (previous, next) = (rank_at(behind), rank_at(position + width));
        let stop = Stop { position, behind, previous, next, rounds, width, local };
        match call.collective {
            Collective::AllReduce => stop.all_reduce(builder),
            Collective::ReduceScatter => stop.reduce_scatter(builder),
            Collective::AllGather => stop.all_gather(builder),
            Collective::Reduce => stop.reduce(builder),
            _ => stop.broadcast(builder),
        }
    });
    builder.finish()
}

/// This rank's place in one ring.
struct Stop {
    position: usize,
    /// The position of `previous`.
    behind: usize,
    previous: usize,
    next: usize,
    rounds: usize,
    /// Ranks in a stop, and the links to the others of them.
    width: usize,
    local: u64,
}

impl Stop {
    fn all_reduce(&self, builder: &mut ScheduleBuilder) {
        let (from, to) = (builder.link_from(self.previous), builder.link_to(self.next));
        let (last, finish) = (self.rounds - 1, self.rounds / 2);
        let hop = builder.hop(0, self.position).between(from, to);
        let (reads, output) = (hop.reading(builder.call.input, Part), builder.call.output);
        builder.push(reads.between(0, to).during(0..1));
        builder.push(reads.merging().during(1..finish));
        builder.push(reads.writing(output, Part).finishing().during(finish..finish + 1));
        builder.push(hop.writing(output, Part).during(finish + 1..last));
        builder.push(hop.between(from, 0).writing(output, Part).during(last..last + 1));
    }

    fn reduce_scatter(&self, builder: &mut ScheduleBuilder) {
        let (from, to) = (builder.link_from(self.previous), builder.link_to(self.next));
        let (input, output, last) = (builder.call.input, builder.call.output, self.rounds - 1);
        let deal = builder.hop(0, self.behind - self.behind % self.width).per_peer();
        builder.push(deal.between(0, self.local).reading(input, Part));
        let hop = builder.hop((self.local != 0).into(), self.behind).reading(input, Part);
        builder.push(hop.between(self.local, to).merging().during(0..1));
        builder.push(hop.between(self.local | from, to).merging().during(1..last));
        let end = hop.between(self.local | from, 0).writing(output, Flat);
        builder.push(end.finishing().during(last..last + 1));
    }

    fn all_gather(&self, builder: &mut ScheduleBuilder) {
        let (from, to) = (builder.link_from(self.previous), builder.link_to(self.next));
        let (input, output, last) = (builder.call.input, builder.call.output, self.rounds - 1);
        let hop = builder.hop(0, self.position).writing(output, Part);
        builder.push(hop.between(0, self.local | to).reading(input, Flat).during(0..1));
        builder.push(hop.between(from, self.local | to).during(1..last));
        builder.push(hop.between(from, self.local).during(last..last + 1));
        let collect = builder.hop(1, self.position - self.position % self.width).per_peer();
        builder.push(collect.between(self.local, 0).writing(output, Part));
    }

    fn reduce(&self, builder: &mut ScheduleBuilder) {
        let (call, is_root) = (builder.call, builder.call.root == builder.context.rank);
        let from = if self.previous == call.root { 0 } else { builder.link_from(self.previous) };
        let hop = builder.hop(0, 0).reading(call.input, Flat);
        let hop = match is_root {
            true => hop.between(from, 0).writing(call.output, Flat).finishing(),
            false => hop.between(from, builder.link_to(self.next)).merging(),
        };
        builder.push(hop);
    }

    fn broadcast(&self, builder: &mut ScheduleBuilder) {
        let (call, is_root) = (builder.call, builder.call.root == builder.context.rank);
        let from = if is_root { 0 } else { builder.link_from(self.previous) };
        let to = if self.next == call.root { 0 } else { builder.link_to(self.next) };
        let hop = builder.hop(0, 0).between(from, to).writing(call.output, Flat);
        builder.push(hop.reading(call.input, if is_root { Flat } else { Nowhere }));
    }
}
