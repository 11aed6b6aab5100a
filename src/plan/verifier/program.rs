//! What one lane of one rank does for one call, in order.

use crate::plan::{Class, Outlook, Plan};
use crate::wire::{
    Access, Collective, Duty, Fold, Hop, Peers, Place, Protocol, Route, Shape, Step,
};

/// A rank's plan, with a template's steps spelled out as hops.
pub struct Program {
    pub op: Collective,
    pub route: Route,
    hops: Vec<Hop>,
    /// The rank behind each link, and the class of a far one.
    pub links: Vec<(usize, Option<Class>)>,
}

#[derive(Clone, Copy)]
pub enum Action {
    SendHeaders,
    AwaitHeaders,
    /// A hop, on a chunk's offset in a round.
    Run(Hop, u64, u32),
}

fn hop_of(step: &Step, op: &Collective, outlook: &Outlook) -> Hop {
    let (rank, all) = (outlook.near.rank, u64::MAX >> (64 - outlook.near.ranks));
    let named = |peers: Peers| {
        let root = if peers as u8 & 1 != 0 { 1 << op.root } else { 0 };
        let others = if peers as u8 & 2 != 0 { all & !(1 << op.root) } else { 0 };
        (root | others) & !(1 << rank)
    };
    let (from, is_fused) = (named(step.from), step.shape == Shape::Fused);
    let holds_last = step.from != Peers::Nobody || step.output != Place::Nowhere;
    let reduces =
        op.reduction.fold != Fold::Copy && is_fused && step.input != Place::Nowhere && holds_last;
    Hop {
        from,
        to: named(step.to),
        input: op.input,
        output: op.output,
        total_bytes: op.total_bytes,
        position: if is_fused { rank } else { 0 },
        first_round: 0,
        end_round: 1,
        stage: step.stage.into(),
        shape: step.shape,
        duty: if reduces { Duty::Finish } else { Duty::Move },
        input_place: step.input,
        output_place: step.output,
        own_position: (from & ((1 << rank) - 1)).count_ones() as u8,
        input_is_merged: false,
    }
}

impl Program {
    pub fn new(plan: Plan, outlook: &Outlook) -> Self {
        let mut links: Vec<_> = outlook.near_ranks().iter().map(|&r| (r.into(), None)).collect();
        match plan {
            Plan::Route(it) => {
                links.extend(it.far.iter().map(|link| (link.0.into(), Some(it.class))));
                // The host opens only the directions that the itinerary lists.
                for (link, (_, used)) in (outlook.near.ranks..).zip(&it.far) {
                    let uses =
                        |mask: fn(&Hop) -> u64| it.hops.iter().any(|h| mask(h) >> link & 1 == 1);
                    assert_eq!(*used, [uses(|hop| hop.from), uses(|hop| hop.to)]);
                }
                Self { op: it.op, route: it.route, hops: it.hops.to_vec(), links }
            }
            Plan::Steps(op) => {
                let steps = &op.steps[..op.step_count.into()];
                let route = Route {
                    order: 0,
                    merged_operand: 0,
                    parts: 64,
                    turn: 0,
                    rounds: 1,
                    last_stage: steps[steps.len() - 1].stage.into(),
                    braid_shift: 0,
                    widening: 1,
                    variants: 1,
                    hop_count: op.step_count,
                    far_links: 0,
                };
                let hops = steps.iter().map(|step| hop_of(step, &op, outlook)).collect();
                Self { op, route, hops, links }
            }
        }
    }

    /// Whether the kernels can run every hop.
    pub fn is_well_formed(&self) -> bool {
        let is_template = self.op.step_count > 0;
        let runs = |hop: &Hop| {
            let (sources, reads) = (hop.from.count_ones(), hop.input_place != Place::Nowhere);
            let shaped = match (hop.shape, hop.duty) {
                _ if hop.end_round == 0 => true,
                (Shape::PerPeer, _) => {
                    let is_near = (hop.from | hop.to).checked_shr(self.near()).unwrap_or(0) == 0;
                    is_near && if reads { hop.from == 0 } else { hop.to == 0 }
                }
                (Shape::Fused, Duty::Move) => sources + u32::from(reads) == 1,
                (Shape::Fused, _) => reads && u32::from(hop.own_position) <= sources,
                (Shape::Chained, _) => {
                    reads && sources <= 1 && u32::from(hop.own_position) == sources
                }
            };
            // A mailbox has room for what stages 0 and 1 send.
            let fits_mailbox = (sources == 0 || hop.stage > 0) && (hop.to == 0 || hop.stage <= 1);
            shaped && (fits_mailbox || !is_template)
        };
        let is_sorted = !is_template || self.hops.is_sorted_by_key(|hop| hop.stage);
        let fits = usize::from(self.route.hop_count) <= crate::wire::MAX_HOPS
            && self.links.len() <= crate::wire::MAX_LINKS;
        is_sorted && fits && self.hops.iter().all(runs)
    }

    fn near(&self) -> u32 {
        self.links.len() as u32 - self.route.far_links
    }

    pub fn variant(&self, lane: u64) -> usize {
        lane as usize % usize::from(self.route.variants)
    }

    pub fn actions(&self, lane: u64) -> Box<dyn Iterator<Item = Action> + '_> {
        let (op, route, count) = (&self.op, &self.route, usize::from(self.route.hop_count));
        let hops = &self.hops[self.variant(lane) * count..][..count];
        let offset_of =
            move |chunk: u64| (chunk * u64::from(op.lanes) + lane) * u64::from(op.chunk_bytes);
        let chunks =
            (0..).take_while(|&chunk| offset_of(chunk) < op.part_bytes.max(1)).count() as u64;
        if op.protocol == Protocol::Flagged {
            let (first, later) = hops.split_at(hops.partition_point(|hop| hop.stage == 0));
            return Box::new((0..chunks).flat_map(move |chunk| {
                let run = move |hop: &Hop| Action::Run(*hop, offset_of(chunk), 0);
                let first = [Action::SendHeaders].into_iter().chain(first.iter().map(run));
                first.chain([Action::AwaitHeaders]).chain(later.iter().map(run))
            }));
        }
        let (braid, rounds) = (1 << route.braid_shift, u64::from(route.rounds));
        let items = chunks.next_multiple_of(braid) * rounds;
        let delay = move |stage: u16| u64::from(stage) * u64::from(op.lag);
        let due = move |tick: u64, hop: &Hop| {
            let item = tick.checked_sub(delay(hop.stage))?;
            let (chunk, round) =
                (item / braid / rounds * braid + item % braid, item / braid % rounds);
            let is_due =
                chunk < chunks && (hop.first_round..hop.end_round).contains(&(round as u16));
            is_due.then(|| Action::Run(*hop, offset_of(chunk), round as u32))
        };
        // Lane 0 compares the call with the near ranks' before it waits for data, and so does every
        // lane of a call that might have been direct.
        let receives = hops.iter().position(|hop| hop.from != 0).unwrap_or(count);
        let headers = move |action| (lane == 0 || op.access != Access::Staged).then_some(action);
        let first = move |hop| due(0, hop);
        let rest = (1..items + delay(route.last_stage))
            .flat_map(move |tick| hops.iter().filter_map(move |hop| due(tick, hop)));
        Box::new(
            (headers(Action::SendHeaders)
                .into_iter()
                .chain(hops[..receives].iter().filter_map(first)))
            .chain(headers(Action::AwaitHeaders))
            .chain(hops[receives..].iter().filter_map(first))
            .chain(rest),
        )
    }
}
