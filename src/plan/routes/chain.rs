//! Reductions whose bits depend on no placement: unrounded accumulators pass from rank 0 to the
//! last rank, which rounds them once and sends the result back the same way.

use super::{Clauses, Draft, Itinerary};
use crate::plan::chunks::Cut;
use crate::plan::geometry::Class;
use crate::plan::templates::Parts;
use crate::plan::{Call, Collective, Outlook};
use crate::wire::Place::{Flat, Part};
use crate::wire::{Duty, Hop, Shape};

/// For all-reduce, reduce and reduce-scatter, which takes a round for each rank's part.
pub fn chain(call: &Call, outlook: &Outlook) -> Itinerary {
    let (rank, ranks) = (outlook.rank, outlook.placement.ranks());
    let scatters = call.collective == Collective::ReduceScatter;
    let cut = Cut::new(if scatters { Parts::Counted } else { Parts::Whole }, call.bytes(), ranks);
    let widening = (4 / call.data_type.bytes()).max(1) as u32;
    let mut draft = Draft::new(call, outlook, cut, Class::Bulk, widening);
    let rounds = if scatters { ranks } else { 1 };
    let route = &mut draft.itinerary.route;
    (route.parts, route.turn, route.rounds) = (rounds as u16, 1, rounds as u16);

    // The rounds whose result a rank below this one wants, and those that this one keeps.
    let (passed, kept) = match call.collective {
        Collective::ReduceScatter => (0..rank, rank..rank + 1),
        Collective::Reduce => (0..(call.root < rank).into(), 0..(call.root == rank).into()),
        _ => (0..0, 0..1),
    };
    let keeps_and_passes = call.collective == Collective::AllReduce && rank > 0;

    draft.variants(1, |draft, _| {
        let from = if rank > 0 { draft.link_from(rank - 1) } else { 0 };
        let up = draft.hop(0, 0).between(from, 0).reading(call.input, Part);
        let up = Hop { shape: Shape::Chained, own_position: (rank > 0).into(), ..up };
        let mut result = up.finishing();
        if rank + 1 < ranks {
            let to = draft.link_to(rank + 1);
            draft.push(Hop { to, duty: Duty::Merge, ..up });
            if passed.is_empty() && kept.is_empty() {
                return;
            }
            result = draft.hop(2 * (ranks - 1 - rank), 0).between(draft.link_from(rank + 1), 0);
        }
        let passes = keeps_and_passes || !passed.is_empty();
        let to = if passes { draft.link_to(rank - 1) } else { 0 };
        draft.push(Hop { to, ..result }.during(passed.clone()));
        let to = if keeps_and_passes { to } else { 0 };
        draft.push(Hop { to, ..result }.writing(call.output, Flat).during(kept.clone()));
    });
    draft.finish()
}
