//! What one rank does for one call: each channel's steps, and the rounds of headers among them.

use std::iter::{from_fn, once};
use std::rc::Rc;

use super::model::link_of;
use super::steps::{self, Executor, Move, Step};
use crate::algo::{ByClass, Class, P2pCall, Plan, PlanContext};
use crate::kernel_abi::{
    Access, Address, CollectiveOp, Geometry, MAX_LINKS, MAX_SCHEDULE_STEPS, Pattern, Place,
    Protocol, ReducePhase, ScheduleHeader, ScheduleStep, Shape, View,
};

pub struct Program {
    pub op: CollectiveOp,
    pub header: ScheduleHeader,
    steps: Vec<ScheduleStep>,
    geometry: Geometry,
    /// The rank behind each link, and the class of a remote one. Those of `p2p` come last.
    pub links: Vec<(usize, Option<Class>)>,
    /// The longest message to a local rank, and then by class.
    pub slot_bytes: (u32, ByClass<u32>),
    p2p: Vec<P2pCall>,
    pub direct: Option<CollectiveOp>,
    /// If all ranks have a direct form: their buffers, and their slots on the way to the root.
    pub peers: Option<Rc<(Vec<View>, Vec<Address>)>>,
    pub shortcut: Option<Pattern>,
}

pub enum Action {
    SendHeaders,
    AwaitHeaders,
    Run(Step),
}

type Actions<'a> = Box<dyn Iterator<Item = Action> + 'a>;

impl Program {
    pub fn new(plan: &Plan, context: &PlanContext) -> Self {
        let (op, direct, geometry) = (plan.op, plan.direct, context.local);
        let mut links: Vec<_> = context.ranks_on_host().iter().map(|&r| (r.into(), None)).collect();
        let (header, steps) = match &plan.schedule {
            Some(it) => {
                links.extend(it.remote.iter().map(|link| (link.0.into(), Some(it.class))));
                // The host opens only the directions that the schedule lists.
                for (link, (_, used)) in (geometry.ranks..).zip(&it.remote) {
                    let all =
                        it.steps.iter().fold([0, 0], |all, s| [all[0] | s.from, all[1] | s.to]);
                    assert_eq!(*used, all.map(|mask| mask >> link & 1 == 1));
                }
                (it.header, it.steps.to_vec())
            }
            None => steps::expand(&op, &geometry),
        };
        if header.rail_hosts > 0 {
            links.extend(context.rail().map(|rank| (rank, Some(Class::Rail))));
        }
        let p2p: Vec<_> = plan.p2p_calls().collect();
        links.extend(p2p.iter().map(|call| (call.peer, Some(Class::P2p))));
        // A send is taken as one message, whatever its length.
        let mut remote = context.remote.map(|it| it.slot_bytes);
        remote[Class::P2p as usize] = u32::MAX;
        let local = if op.protocol == Protocol::Ll {
            geometry.ll_buffer_payload
        } else {
            geometry.slot_bytes[0]
        };
        let slot_bytes = (local, remote);
        Self {
            op,
            header,
            steps,
            geometry,
            links,
            slot_bytes,
            p2p,
            direct,
            peers: None,
            shortcut: None,
        }
    }

    /// Whether the kernels can run every step.
    pub fn is_well_formed(&self) -> bool {
        let (is_template, local) = (self.op.step_count > 0, self.geometry.ranks);
        let runs = |step: &ScheduleStep| {
            let (sources, reads) = (step.from.count_ones(), step.input_place != Place::Nowhere);
            let shaped = match (step.shape, step.phase) {
                _ if step.end_round == 0 => true,
                (Shape::PerPeer, _) => {
                    // Local and remote links are indexed in different ways.
                    let remote = (step.from | step.to).checked_shr(local).unwrap_or(0);
                    let is_alike = remote == 0 || remote << local == step.from | step.to;
                    is_alike && if reads { step.from == 0 } else { step.to == 0 }
                }
                (Shape::Fused, ReducePhase::Move) => sources + u32::from(reads) == 1,
                (Shape::Fused, _) => reads && u32::from(step.own_position) <= sources,
                (Shape::Chained, _) => {
                    reads && sources <= 1 && u32::from(step.own_position) == sources
                }
            };
            // An LL buffer has room for what stages 0 and 1 send.
            let fits_ll = (sources == 0 || step.stage > 0) && (step.to == 0 || step.stage <= 1);
            let is_linked = step.from | step.to != 0;
            shaped && !(is_linked && step.first_byte > 0) && (fits_ll || !is_template)
        };
        let is_sorted = !is_template || self.steps.is_sorted_by_key(|step| step.stage);
        let fits = usize::from(self.header.step_count) <= MAX_SCHEDULE_STEPS
            && (local + self.header.remote_links) as usize <= MAX_LINKS;
        is_sorted && fits && self.steps.iter().all(runs)
    }

    pub fn actions(&self, channel: u32) -> Actions<'_> {
        let round = || [Action::SendHeaders, Action::AwaitHeaders].into_iter();
        let (Some(direct), Some(peers)) = (&self.direct, &self.peers) else {
            // A registered rank waits for the answers, and then goes on in the same round.
            let asks = usize::from(self.direct.is_some());
            let staged = round().take(2 * asks).chain(self.staged(channel).skip(asks));
            let staged = staged.chain(self.by_rail(channel).into_iter().map(Action::Run));
            return Box::new(staged.chain(self.p2p().filter(move |_| channel == 0)));
        };
        let all =
            steps::steps(direct, &self.geometry, Executor::Direct(&peers.0, &peers.1), channel);
        let run =
            move |step: Step| round().take(2 * step.stage as usize).chain([Action::Run(step)]);
        Box::new(round().chain(all.flat_map(run)).chain(round()))
    }

    fn staged(&self, channel: u32) -> Actions<'_> {
        let steps = |executor| steps::steps(&self.op, &self.geometry, executor, channel);
        if let Some(pattern) = &self.shortcut {
            return in_round(steps(Executor::OneShot(pattern)), |step| step.stage > 0);
        }
        if self.op.protocol == Protocol::Ll {
            let mut all = steps(Executor::Ll);
            let chunks = from_fn(move || Some(Vec::from_iter(all.by_ref().take(self.steps.len()))));
            let chunks = chunks.take_while(|chunk| !chunk.is_empty());
            return Box::new(chunks.flat_map(|it| in_round(it.into_iter(), |step| step.stage > 0)));
        }
        let all = steps(Executor::Simple(self.header, &self.steps));
        // Channel 0 compares the call with the local ranks' before it waits for data, and so does
        // every channel of a call that might have been direct.
        if channel > 0 && self.op.access == Access::Staged {
            return Box::new(all.map(Action::Run));
        }
        in_round(all, |step| {
            step.moves.iter().flat_map(|it| &it.sources).any(|&at| link_of(at).is_some())
        })
    }

    /// The kernels put parts straight into slots. Here a step copies each whole message between its
    /// link and the rank's scratch memory, which stands for the slot.
    fn by_rail(&self, channel: u32) -> Vec<Step> {
        let (own_host, channels) = (self.header.own_host as usize, usize::from(self.op.channels));
        let hosts = (0..self.header.rail_hosts.into())
            .filter(|host| (host + own_host) % channels == channel as usize);
        let (local, hosts) = (self.geometry.ranks as usize, Vec::from_iter(hosts));
        if hosts.is_empty() {
            return Vec::new();
        }
        let lengths = [hosts.len(), local]
            .map(|parts| (parts as u64) * self.op.part_bytes.next_multiple_of(16));
        let links = (0..local).chain(hosts.iter().map(|host| local + host));
        let most_hosts = usize::from(self.header.rail_hosts).div_ceil(channels);
        let gap = most_hosts.max(local) as u64 * self.op.part_bytes.next_multiple_of(16);
        let first = self.header.scratch + u64::from(channel) * (local + most_hosts) as u64 * gap;
        let slots = Vec::from_iter((0..local + hosts.len()).map(|at| first + at as u64 * gap));
        let messages = |is_remote: bool, sending: bool| {
            let is_own = |link| link == self.geometry.rank as usize || link == local + own_host;
            let all = links
                .clone()
                .zip(&slots)
                .filter(|it| (it.0 >= local) == is_remote && !is_own(it.0));
            let moves = all.map(|(link, &slot)| {
                let link = link as Address + 1;
                let (from, to) = if sending { (slot, link) } else { (link, slot) };
                Move {
                    bytes: lengths[usize::from(is_remote)],
                    sources: vec![from],
                    targets: vec![to],
                }
            });
            Step::copying(moves.collect())
        };
        let executor = Executor::Rails(self.header, &slots);
        let phases = Vec::from_iter(steps::steps(&self.op, &self.geometry, executor, channel));
        let [to_rails, to_hosts, to_output] = phases.try_into().ok().unwrap();
        vec![
            to_rails,
            messages(false, true),
            messages(false, false),
            to_hosts,
            messages(true, true),
            messages(true, false),
            to_output,
        ]
    }

    /// Each send or receive as one message.
    fn p2p(&self) -> impl Iterator<Item = Action> {
        let first = (self.links.len() - self.p2p.len() + 1) as Address;
        (first..).zip(&self.p2p).map(|(link, call)| {
            let (from, to) = if call.sending { (call.buffer, link) } else { (link, call.buffer) };
            let moved = Move { bytes: call.bytes, sources: vec![from], targets: vec![to] };
            Action::Run(Step::copying(vec![moved]))
        })
    }
}

/// Sends the headers, and waits for the peers' before the first step that `waits`, or at the end.
fn in_round<'a>(steps: impl Iterator<Item = Step> + 'a, waits: fn(&Step) -> bool) -> Actions<'a> {
    let (mut steps, mut is_due) = (steps.fuse().peekable(), true);
    Box::new(once(Action::SendHeaders).chain(from_fn(move || {
        let awaits = is_due && steps.peek().is_none_or(waits);
        is_due &= !awaits;
        if awaits { Some(Action::AwaitHeaders) } else { steps.next().map(Action::Run) }
    })))
}
