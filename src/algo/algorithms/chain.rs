//! Reductions whose bits depend on no placement: unrounded accumulators pass from rank 0 to the
//! last rank, which rounds them once and sends the result back the same way.

use crate::algo::chunks::{Cut, Parts};
use crate::algo::cost::Cost;
use crate::algo::reduction::ACCUMULATOR_BYTES;
use crate::algo::schedule::ScheduleBuilder;
use crate::algo::{Algorithm, Call, Class, Collective, Plan, PlanContext};
use crate::kernel_abi::Place::{Flat, Part};
use crate::kernel_abi::{Protocol, ReducePhase, ScheduleStep, Shape};

pub const ALGORITHM: Algorithm = Algorithm {
    name: c"chain",
    number: 10,
    nccl_algo: None,
    keeps_rank_order: true,
    applies,
    cost,
    plan,
};

fn applies(call: &Call, context: &PlanContext) -> bool {
    context.choices.reproducible && context.placement.spans_hosts() && call.collective.reduces()
}

fn cost(call: &Call, context: &PlanContext) -> Cost {
    let bytes = context.whole_bytes(call) as f64 * f64::from(widening(call));
    context.costs.remote(2 * (context.placement.ranks() - 1), bytes, Class::Bulk)
}

fn widening(call: &Call) -> u32 {
    (ACCUMULATOR_BYTES / call.data_type.bytes()).max(1) as u32
}

/// A reduce-scatter takes a round for each rank's part.
fn plan(call: &Call, context: &PlanContext, _: Protocol) -> Plan {
    let (rank, ranks) = (context.rank, context.placement.ranks());
    let scatters = call.collective == Collective::ReduceScatter;
    let cut = Cut::new(if scatters { Parts::Counted } else { Parts::Whole }, call.bytes(), ranks);
    let mut builder = ScheduleBuilder::passing(call, context, cut, widening(call));
    let rounds = if scatters { ranks } else { 1 };
    let header = &mut builder.schedule.header;
    (header.parts, header.rotation, header.rounds) = (rounds as u16, 1, rounds as u16);

    // The rounds whose result a rank below this one wants, and those that this one keeps.
    let (passed, kept) = match call.collective {
        Collective::ReduceScatter => (0..rank, rank..rank + 1),
        Collective::Reduce => (0..(call.root < rank).into(), 0..(call.root == rank).into()),
        _ => (0..0, 0..1),
    };
    let keeps_and_passes = call.collective == Collective::AllReduce && rank > 0;

    builder.build(1, |builder, _| {
        let from = if rank > 0 { builder.link_from(rank - 1) } else { 0 };
        let up = builder.step(0, 0).between(from, 0).reading(call.input, Part);
        let up = ScheduleStep { shape: Shape::Chained, own_position: (rank > 0).into(), ..up };
        let mut result = up.finishing();
        if rank + 1 < ranks {
            let to = builder.link_to(rank + 1);
            builder.push(ScheduleStep { to, phase: ReducePhase::Merge, ..up });
            if passed.is_empty() && kept.is_empty() {
                return;
            }
            result =
                builder.step(2 * (ranks - 1 - rank), 0).between(builder.link_from(rank + 1), 0);
        }
        let passes = keeps_and_passes || !passed.is_empty();
        let to = if passes { builder.link_to(rank - 1) } else { 0 };
        builder.push(ScheduleStep { to, ..result }.during(passed.clone()));
        let to = if keeps_and_passes { to } else { 0 };
        builder.push(ScheduleStep { to, ..result }.writing(call.output, Flat).during(kept.clone()));
    })
}
