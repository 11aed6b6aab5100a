//! Rings: along the real links of a host that is no full mesh, and along each rail of a cluster.
//!
//! The stops of a ring are single ranks, or on even hosts whole hosts, whose ranks each work on
//! their own rail and share with each other. In each round a stop works on the parts of the stop
//! one further back.

use super::{Clauses, Draft, Itinerary};
use crate::plan::chunks::Cut;
use crate::plan::geometry::Class;
use crate::plan::templates::Parts;
use crate::plan::{Call, Collective, Outlook};
use crate::wire::Place::{Flat, Nowhere, Part};

/// For all-reduce, reduce, broadcast, reduce-scatter and all-gather. Lanes take the rings in turn.
pub fn ring(call: &Call, outlook: &Outlook) -> Itinerary {
    let placement = &outlook.placement;
    let ranks = placement.ranks();
    let scatters = matches!(call.collective, Collective::ReduceScatter | Collective::AllGather);
    let by_host = scatters && placement.spans_hosts() && placement.is_even();
    let width = if by_host { placement.rails() } else { 1 };
    let (parts, rounds) = match call.collective {
        Collective::AllReduce => (Parts::Cut, 2 * ranks - 1),
        _ if scatters => (Parts::Counted, ranks / width),
        _ => (Parts::Whole, 1),
    };
    let mut draft = Draft::new(call, outlook, Cut::new(parts, call.bytes(), ranks), Class::Bulk, 1);
    let route = &mut draft.itinerary.route;
    route.order = if scatters { outlook.rings } else { 0 };
    (route.parts, route.turn, route.rounds) = (ranks as u16, (ranks - width) as u16, rounds as u16);

    draft.variants(placement.rings().len(), |draft, ring| {
        let position = placement.position(ring, outlook.rank);
        let rank_at = |position: usize| usize::from(placement.rings()[ring][position % ranks]);
        let behind = (position + ranks - width) % ranks;
        let near = if by_host { draft.near_links() } else { 0 };
        let (previous, next) = (rank_at(behind), rank_at(position + width));
        let stop = Stop { position, behind, previous, next, rounds, width, near };
        match call.collective {
            Collective::AllReduce => stop.all_reduce(draft),
            Collective::ReduceScatter => stop.reduce_scatter(draft),
            Collective::AllGather => stop.all_gather(draft),
            Collective::Reduce => stop.reduce(draft),
            _ => stop.broadcast(draft),
        }
    });
    draft.finish()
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
    near: u64,
}

impl Stop {
    fn all_reduce(&self, draft: &mut Draft) {
        let (from, to) = (draft.link_from(self.previous), draft.link_to(self.next));
        let (last, finish) = (self.rounds - 1, self.rounds / 2);
        let hop = draft.hop(0, self.position).between(from, to);
        let (reads, output) = (hop.reading(draft.call.input, Part), draft.call.output);
        draft.push(reads.between(0, to).during(0..1));
        draft.push(reads.merging().during(1..finish));
        draft.push(reads.writing(output, Part).finishing().during(finish..finish + 1));
        draft.push(hop.writing(output, Part).during(finish + 1..last));
        draft.push(hop.between(from, 0).writing(output, Part).during(last..last + 1));
    }

    fn reduce_scatter(&self, draft: &mut Draft) {
        let (from, to) = (draft.link_from(self.previous), draft.link_to(self.next));
        let (input, output, last) = (draft.call.input, draft.call.output, self.rounds - 1);
        let deal = draft.hop(0, self.behind - self.behind % self.width).per_peer();
        draft.push(deal.between(0, self.near).reading(input, Part));
        let hop = draft.hop((self.near != 0).into(), self.behind).reading(input, Part);
        draft.push(hop.between(self.near, to).merging().during(0..1));
        draft.push(hop.between(self.near | from, to).merging().during(1..last));
        let end = hop.between(self.near | from, 0).writing(output, Flat);
        draft.push(end.finishing().during(last..last + 1));
    }

    fn all_gather(&self, draft: &mut Draft) {
        let (from, to) = (draft.link_from(self.previous), draft.link_to(self.next));
        let (input, output, last) = (draft.call.input, draft.call.output, self.rounds - 1);
        let hop = draft.hop(0, self.position).writing(output, Part);
        draft.push(hop.between(0, self.near | to).reading(input, Flat).during(0..1));
        draft.push(hop.between(from, self.near | to).during(1..last));
        draft.push(hop.between(from, self.near).during(last..last + 1));
        let collect = draft.hop(1, self.position - self.position % self.width).per_peer();
        draft.push(collect.between(self.near, 0).writing(output, Part));
    }

    fn reduce(&self, draft: &mut Draft) {
        let (call, is_root) = (draft.call, draft.call.root == draft.outlook.rank);
        let from = if self.previous == call.root { 0 } else { draft.link_from(self.previous) };
        let hop = draft.hop(0, 0).reading(call.input, Flat);
        let hop = match is_root {
            true => hop.between(from, 0).writing(call.output, Flat).finishing(),
            false => hop.between(from, draft.link_to(self.next)).merging(),
        };
        draft.push(hop);
    }

    fn broadcast(&self, draft: &mut Draft) {
        let (call, is_root) = (draft.call, draft.call.root == draft.outlook.rank);
        let from = if is_root { 0 } else { draft.link_from(self.previous) };
        let to = if self.next == call.root { 0 } else { draft.link_to(self.next) };
        let hop = draft.hop(0, 0).between(from, to).writing(call.output, Flat);
        draft.push(hop.reading(call.input, if is_root { Flat } else { Nowhere }));
    }
}
