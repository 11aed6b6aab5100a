//! Rings: along the real links of a host that is no full mesh, and along each rail of a cluster.
//!
//! The nodes of a ring are single ranks. In a reduce-scatter or an all-gather on hosts of one size
//! they are whole hosts, whose ranks each work on their own rail and share with each other. In each
//! round a node works on the parts of the node one further back.

use crate::algo::chunks::{Cut, Parts};
use crate::algo::cost::Cost;
use crate::algo::schedule::ScheduleBuilder;
use crate::algo::{Algorithm, Call, Class, Collective, Plan, PlanContext, template};
use crate::kernel_abi::Place::{Flat, Nowhere, Part};
use crate::kernel_abi::Protocol;
use crate::settings;

pub const ALGORITHM: Algorithm = Algorithm {
    name: c"RING",
    number: 1,
    nccl_algo: Some(settings::AlgoChoice::Ring),
    keeps_rank_order: false,
    applies: |call, context| context.placement.ranks() > 1 && !call.collective.is_pairwise(),
    cost,
    plan,
};

/// Whether a call must run on rings, or only if nothing else applies; with `None` the costs decide.
/// A ring's sums depend on an element's offset, so a reduction never takes one for its own cost.
#[inline]
pub fn needs_rings(call: &Call, context: &PlanContext) -> Option<bool> {
    match context.choices.rings[call.collective as usize] {
        _ if !(ALGORITHM.applies)(call, context) => Some(false),
        Some(true) => Some(true),
        None if context.placement.is_partial_mesh() && !template::suits_ll(call, context) => {
            call.collective.reduces().then_some(context.placement.reduces_on_rings())
        }
        // On irregular hosts the tree gathers along one rail, for twice the bytes.
        None if call.collective == Collective::AllGather && !context.placement.is_regular() => None,
        _ => Some(false),
    }
}

/// How many ranks form one node.
fn width(call: &Call, context: &PlanContext) -> usize {
    let placement = &context.placement;
    let by_host =
        call.collective.has_rank_parts() && placement.spans_hosts() && placement.is_even();
    if by_host { placement.rails() } else { 1 }
}

fn cost(call: &Call, context: &PlanContext) -> Cost {
    let (placement, costs) = (&context.placement, &context.costs);
    let laps = if call.collective == Collective::AllReduce { 2 } else { 1 };
    let trips = laps * (placement.ranks() / width(call, context) - 1);
    let bytes =
        call.bytes() as f64 * if call.collective.has_rank_parts() { trips } else { laps } as f64;
    match placement.spans_hosts() {
        true => costs.remote(trips, bytes, Class::Bulk),
        false => costs.local(trips, bytes / placement.rings().len() as f64, Protocol::Simple),
    }
}

/// Channels take the rings in turn.
fn plan(call: &Call, context: &PlanContext, _: Protocol) -> Plan {
    let (placement, width) = (&context.placement, width(call, context));
    let (ranks, scatters) = (placement.ranks(), call.collective.has_rank_parts());
    let (parts, rounds) = match call.collective {
        Collective::AllReduce => (Parts::Cut, 2 * ranks - 1),
        _ if scatters => (Parts::Counted, ranks / width),
        _ => (Parts::Whole, 1),
    };
    let mut builder =
        ScheduleBuilder::passing(call, context, Cut::new(parts, call.bytes(), ranks), 1);
    let header = &mut builder.schedule.header;
    header.order = if scatters { context.rings } else { 0 };
    (header.parts, header.rotation, header.rounds) =
        (ranks as u16, (ranks - width) as u16, rounds as u16);

    builder.build(placement.rings().len(), |builder, ring| {
        let position = placement.position(ring, context.rank);
        let rank_at = |position: usize| usize::from(placement.rings()[ring][position % ranks]);
        let behind = (position + ranks - width) % ranks;
        let local = if width > 1 { builder.local_links() } else { 0 };
        let (previous, next) = (rank_at(behind), rank_at(position + width));
        let node = RingNode { position, behind, previous, next, rounds, width, local };
        match call.collective {
            Collective::AllReduce => node.all_reduce(builder),
            Collective::ReduceScatter => node.reduce_scatter(builder),
            Collective::AllGather => node.all_gather(builder),
            Collective::Reduce => node.reduce(builder),
            _ => node.broadcast(builder),
        }
    })
}

/// This rank's place in one ring.
struct RingNode {
    position: usize,
    /// The position of `previous`.
    behind: usize,
    previous: usize,
    next: usize,
    rounds: usize,
    /// Ranks in a node, and the links to the others of them.
    width: usize,
    local: u64,
}

impl RingNode {
    fn all_reduce(&self, builder: &mut ScheduleBuilder) {
        let (from, to) = (builder.link_from(self.previous), builder.link_to(self.next));
        let (last, finish) = (self.rounds - 1, self.rounds / 2);
        let step = builder.step(0, self.position).between(from, to);
        let (reads, output) = (step.reading(builder.call.input, Part), builder.call.output);
        builder.push(reads.between(0, to).during(0..1));
        builder.push(reads.merging().during(1..finish));
        builder.push(reads.writing(output, Part).finishing().during(finish..finish + 1));
        builder.push(step.writing(output, Part).during(finish + 1..last));
        builder.push(step.between(from, 0).writing(output, Part).during(last..last + 1));
    }

    fn reduce_scatter(&self, builder: &mut ScheduleBuilder) {
        let (from, to) = (builder.link_from(self.previous), builder.link_to(self.next));
        let (input, output, last) = (builder.call.input, builder.call.output, self.rounds - 1);
        let send = builder.step(0, self.behind - self.behind % self.width).per_peer();
        builder.push(send.between(0, self.local).reading(input, Part));
        let step = builder.step((self.local != 0).into(), self.behind).reading(input, Part);
        builder.push(step.between(self.local, to).merging().during(0..1));
        builder.push(step.between(self.local | from, to).merging().during(1..last));
        let end = step.between(self.local | from, 0).writing(output, Flat);
        builder.push(end.finishing().during(last..last + 1));
    }

    fn all_gather(&self, builder: &mut ScheduleBuilder) {
        let (from, to) = (builder.link_from(self.previous), builder.link_to(self.next));
        let (input, output, last) = (builder.call.input, builder.call.output, self.rounds - 1);
        let step = builder.step(0, self.position).writing(output, Part);
        builder.push(step.between(0, self.local | to).reading(input, Flat).during(0..1));
        builder.push(step.between(from, self.local | to).during(1..last));
        builder.push(step.between(from, self.local).during(last..last + 1));
        let receive = builder.step(1, self.position - self.position % self.width).per_peer();
        builder.push(receive.between(self.local, 0).writing(output, Part));
    }

    fn reduce(&self, builder: &mut ScheduleBuilder) {
        let (call, is_root) = (builder.call, builder.call.root == builder.context.rank);
        let from = if self.previous == call.root { 0 } else { builder.link_from(self.previous) };
        let step = builder.step(0, 0).reading(call.input, Flat);
        let step = match is_root {
            true => step.between(from, 0).writing(call.output, Flat).finishing(),
            false => step.between(from, builder.link_to(self.next)).merging(),
        };
        builder.push(step);
    }

    fn broadcast(&self, builder: &mut ScheduleBuilder) {
        let (call, is_root) = (builder.call, builder.call.root == builder.context.rank);
        let from = if is_root { 0 } else { builder.link_from(self.previous) };
        let to = if self.next == call.root { 0 } else { builder.link_to(self.next) };
        let step = builder.step(0, 0).between(from, to).writing(call.output, Flat);
        builder.push(step.reading(call.input, if is_root { Flat } else { Nowhere }));
    }
}
