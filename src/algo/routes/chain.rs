//! Reductions whose bits depend on no placement: unrounded accumulators pass from rank 0 to the
//! last rank, which rounds them once and sends the result back the same way.

use super::{Clauses, Schedule, ScheduleBuilder};
use crate::algo::chunks::Cut;
use crate::algo::geometry::Class;
use crate::algo::templates::Parts;
use crate::algo::{Call, Collective, PlanContext};
use crate::kernel_abi::Place::{Flat, Part};
use crate::kernel_abi::{ReducePhase, ScheduleStep, Shape};

/// For all-reduce, reduce and reduce-scatter, which takes a round for each rank's part.
pub fn chain(call: &Call, context: &PlanContext) -> Schedule {
    let (rank, ranks) = (context.rank, context.placement.ranks());
    let scatters = call.collective == Collective::ReduceScatter;
    let cut = Cut::new(if scatters { Parts::Counted } else { Parts::Whole }, call.bytes(), ranks);
    let widening = (4 / call.data_type.bytes()).max(1) as u32;
    let mut builder = ScheduleBuilder::new(call, context, cut, Class::Bulk, widening);
    let rounds = if scatters { ranks } else { 1 };
    let route = &mut builder.schedule.route;
    (route.parts, route.rotation, route.rounds) = (rounds as u16, 1, rounds as u16);

    // The rounds whose result a rank below this one wants, and those that this one keeps.
    let (passed, kept) = match call.collective {
        Collective::ReduceScatter => (0..rank, rank..rank + 1),
        Collective::Reduce => (0..(call.root < rank).into(), 0..(call.root == rank).into()),
        _ => (0..0, 0..1),
    };
    let keeps_and_passes = call.collective == Collective::AllReduce && rank > 0;

    builder.variants(1, |builder, _| {
        let from = if rank > 0 { builder.link_from(rank - 1) } else { 0 };
        let up = builder.hop(0, 0).between(from, 0).reading(call.input, Part);
        let up = ScheduleStep { shape: Shape::Chained, own_position: (rank > 0).into(), ..up };
        let mut result = up.finishing();
        if rank + 1 < ranks {
            let to = builder.link_to(rank + 1);
            builder.push(ScheduleStep { to, phase: ReducePhase::Merge, ..up });
            if passed.is_empty() && kept.is_empty() {
                return;
            }
            result = builder.hop(2 * (ranks - 1 - rank), 0).between(builder.link_from(rank + 1), 0);
        }
        let passes = keeps_and_passes || !passed.is_empty();
        let to = if passes { builder.link_to(rank - 1) } else { 0 };
        builder.push(ScheduleStep { to, ..result }.during(passed.clone()));
        let to = if keeps_and_passes { to } else { 0 };
        builder.push(ScheduleStep { to, ..result }.writing(call.output, Flat).during(kept.clone()));
    });
    builder.finish()
}
