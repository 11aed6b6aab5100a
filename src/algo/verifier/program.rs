//! What one channel of one rank does for one call, in order.

use crate::algo::{Class, Plan, PlanContext};
use crate::kernel_abi::{
    Access, Collective, Peers, Place, Protocol, RedOp, ReducePhase, ScheduleHeader, ScheduleStep,
    Shape, TemplateStep,
};

/// A rank's plan, with a template's steps spelled out as hops.
pub struct Program {
    pub op: Collective,
    pub route: ScheduleHeader,
    hops: Vec<ScheduleStep>,
    /// The rank behind each link, and the class of a remote one.
    pub links: Vec<(usize, Option<Class>)>,
}

#[derive(Clone, Copy)]
pub enum Action {
    SendHeaders,
    AwaitHeaders,
    /// A hop, on a chunk's offset in a round.
    Run(ScheduleStep, u64, u32),
}

fn hop_of(step: &TemplateStep, op: &Collective, context: &PlanContext) -> ScheduleStep {
    let (rank, all) = (context.local.rank, u64::MAX >> (64 - context.local.ranks));
    let named = |peers: Peers| {
        let root = if peers as u8 & 1 != 0 { 1 << op.root } else { 0 };
        let others = if peers as u8 & 2 != 0 { all & !(1 << op.root) } else { 0 };
        (root | others) & !(1 << rank)
    };
    let (from, is_fused) = (named(step.from), step.shape == Shape::Fused);
    let holds_last = step.from != Peers::Nobody || step.output != Place::Nowhere;
    let reduces =
        op.reduction.op != RedOp::Copy && is_fused && step.input != Place::Nowhere && holds_last;
    ScheduleStep {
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
        phase: if reduces { ReducePhase::Finish } else { ReducePhase::Move },
        input_place: step.input,
        output_place: step.output,
        own_position: (from & ((1 << rank) - 1)).count_ones() as u8,
        input_is_merged: false,
    }
}

impl Program {
    pub fn new(plan: Plan, context: &PlanContext) -> Self {
        let mut links: Vec<_> = context.ranks_on_host().iter().map(|&r| (r.into(), None)).collect();
        match plan {
            Plan::Schedule(it) => {
                links.extend(it.remote.iter().map(|link| (link.0.into(), Some(it.class))));
                // The host opens only the directions that the schedule lists.
                for (link, (_, used)) in (context.local.ranks..).zip(&it.remote) {
                    let uses = |mask: fn(&ScheduleStep) -> u64| {
                        it.hops.iter().any(|h| mask(h) >> link & 1 == 1)
                    };
                    assert_eq!(*used, [uses(|hop| hop.from), uses(|hop| hop.to)]);
                }
                Self { op: it.op, route: it.route, hops: it.hops.to_vec(), links }
            }
            Plan::Steps(op) => {
                let steps = &op.steps[..op.step_count.into()];
                let route = ScheduleHeader {
                    order: 0,
                    merged_operand: 0,
                    parts: 64,
                    rotation: 0,
                    rounds: 1,
                    last_stage: steps[steps.len() - 1].stage.into(),
                    interleave_shift: 0,
                    widening: 1,
                    variants: 1,
                    step_count: op.step_count,
                    remote_links: 0,
                };
                let hops = steps.iter().map(|step| hop_of(step, &op, context)).collect();
                Self { op, route, hops, links }
            }
        }
    }

    /// Whether the kernels can run every hop.
    pub fn is_well_formed(&self) -> bool {
        let is_template = self.op.step_count > 0;
        let runs = |hop: &ScheduleStep| {
            let (sources, reads) = (hop.from.count_ones(), hop.input_place != Place::Nowhere);
            let shaped = match (hop.shape, hop.phase) {
                _ if hop.end_round == 0 => true,
                (Shape::PerPeer, _) => {
                    let is_local = (hop.from | hop.to).checked_shr(self.local()).unwrap_or(0) == 0;
                    is_local && if reads { hop.from == 0 } else { hop.to == 0 }
                }
                (Shape::Fused, ReducePhase::Move) => sources + u32::from(reads) == 1,
                (Shape::Fused, _) => reads && u32::from(hop.own_position) <= sources,
                (Shape::Chained, _) => {
                    reads && sources <= 1 && u32::from(hop.own_position) == sources
                }
            };
            // An LL buffer has room for what stages 0 and 1 send.
            let fits_ll_buffer = (sources == 0 || hop.stage > 0) && (hop.to == 0 || hop.stage <= 1);
            shaped && (fits_ll_buffer || !is_template)
        };
        let is_sorted = !is_template || self.hops.is_sorted_by_key(|hop| hop.stage);
        let fits = usize::from(self.route.step_count) <= crate::kernel_abi::MAX_SCHEDULE_STEPS
            && self.links.len() <= crate::kernel_abi::MAX_LINKS;
        is_sorted && fits && self.hops.iter().all(runs)
    }

    fn local(&self) -> u32 {
        self.links.len() as u32 - self.route.remote_links
    }

    pub fn variant(&self, channel: u64) -> usize {
        channel as usize % usize::from(self.route.variants)
    }

    pub fn actions(&self, channel: u64) -> Box<dyn Iterator<Item = Action> + '_> {
        let (op, route, count) = (&self.op, &self.route, usize::from(self.route.step_count));
        let hops = &self.hops[self.variant(channel) * count..][..count];
        let offset_of = move |chunk: u64| {
            (chunk * u64::from(op.channels) + channel) * u64::from(op.chunk_bytes)
        };
        let chunks =
            (0..).take_while(|&chunk| offset_of(chunk) < op.part_bytes.max(1)).count() as u64;
        if op.protocol == Protocol::Ll {
            let (first, later) = hops.split_at(hops.partition_point(|hop| hop.stage == 0));
            return Box::new((0..chunks).flat_map(move |chunk| {
                let run = move |hop: &ScheduleStep| Action::Run(*hop, offset_of(chunk), 0);
                let first = [Action::SendHeaders].into_iter().chain(first.iter().map(run));
                first.chain([Action::AwaitHeaders]).chain(later.iter().map(run))
            }));
        }
        let (braid, rounds) = (1 << route.interleave_shift, u64::from(route.rounds));
        let items = chunks.next_multiple_of(braid) * rounds;
        let delay = move |stage: u16| u64::from(stage) * u64::from(op.lag);
        let due = move |tick: u64, hop: &ScheduleStep| {
            let item = tick.checked_sub(delay(hop.stage))?;
            let (chunk, round) =
                (item / braid / rounds * braid + item % braid, item / braid % rounds);
            let is_due =
                chunk < chunks && (hop.first_round..hop.end_round).contains(&(round as u16));
            is_due.then(|| Action::Run(*hop, offset_of(chunk), round as u32))
        };
        // Channel 0 compares the call with the local ranks' before it waits for data, and so does
        // every channel of a call that might have been direct.
        let receives = hops.iter().position(|hop| hop.from != 0).unwrap_or(count);
        let headers = move |action| (channel == 0 || op.access != Access::Staged).then_some(action);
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
