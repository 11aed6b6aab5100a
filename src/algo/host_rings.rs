//! On a host of a cluster whose GPUs are no full mesh, a large call takes rings along the real links
//! for its part within the host. The steps between hosts stay as they are, so each host chooses alone.
//!
//! The tree's steps with all local ranks at once are rewritten into hops. What goes up the tree
//! takes a ring forwards, and what comes down takes it backwards, so the two never share a FIFO.

use arrayvec::ArrayVec;

use super::schedule::ScheduleBuilder;
use super::{Call, Collective, Plan, PlanContext};
use crate::kernel_abi::{MAX_SCHEDULE_STEPS, Place, ReducePhase, ScheduleStep, Shape};

/// With less for each local rank, the hops take longer than the forwarding that they spare.
const LEAST_BYTES_A_RANK: u64 = 128 << 10;

/// The same on all ranks of a host.
pub fn apply(call: &Call, context: &PlanContext) -> bool {
    let (placement, local) = (&context.placement, context.local.ranks as usize);
    let steps = || 4 * (placement.tree().radices().len() + 1) + 2 * (local - 2);
    let is_mesh_alone = matches!(call.collective, Collective::Reduce | Collective::ReduceScatter)
        && !context.host_rings.reduces();
    !context.host_rings.rings().is_empty()
        && !is_mesh_alone
        && context.choices.rings[call.collective as usize] != Some(false)
        && local == placement.rails()
        && steps() <= MAX_SCHEDULE_STEPS
        && context.whole_bytes(call) >= local as u64 * LEAST_BYTES_A_RANK
}

/// `fill` pushes the steps of a tree along every rail.
pub fn build(builder: ScheduleBuilder, mut fill: impl FnMut(&mut ScheduleBuilder)) -> Plan {
    let (call, context) = (builder.call, builder.context);
    let rings = if apply(call, context) { context.host_rings.rings() } else { &[] };
    builder.build(rings.len().max(1), |builder, variant| {
        let first = builder.schedule.steps.len();
        fill(builder);
        if let Some(ring) = rings.get(variant) {
            let steps = builder.schedule.steps.drain(first..).collect();
            let mut rewriter = RingRewriter { steps, ring, context, local: builder.local_links() };
            rewriter.rewrite(call);
            builder.schedule.steps.extend(rewriter.steps);
        }
    })
}

type Steps = ArrayVec<ScheduleStep, MAX_SCHEDULE_STEPS>;

struct RingRewriter<'a> {
    steps: Steps,
    ring: &'a [usize],
    context: &'a PlanContext,
    /// The links to all other local ranks.
    local: u64,
}

/// A ring in one direction, from this rank's place in it.
#[derive(Clone, Copy)]
struct RingWalk<'a> {
    ring: &'a [usize],
    own: usize,
    is_up: bool,
}

impl RingWalk<'_> {
    /// The local rank whose data takes so many hops to get here.
    fn behind(self, hops: usize) -> usize {
        let count = self.ring.len();
        self.ring[(self.own + if self.is_up { count - hops % count } else { hops }) % count]
    }

    fn hops_from(self, local_rank: usize) -> usize {
        (0..self.ring.len()).take_while(|&hops| self.behind(hops) != local_rank).count()
    }

    /// The links from the rank before, and to the next.
    fn links(self) -> (u64, u64) {
        (1 << self.behind(1), 1 << self.behind(self.ring.len() - 1))
    }

    /// `step` on the part of the rank so many hops behind, passing it on.
    fn hop(self, step: ScheduleStep, hops: usize) -> ScheduleStep {
        let (position, (from, to)) = (self.behind(hops) as u16, self.links());
        let step = ScheduleStep { own_position: 0, first_is_last: false, ..step };
        ScheduleStep { shape: Shape::Fused, position, from, to, ..step }
    }

    /// The same for a part that this rank neither reads nor keeps.
    fn forward(self, step: ScheduleStep, hops: usize) -> ScheduleStep {
        let step = ScheduleStep { phase: ReducePhase::Move, ..self.hop(step, hops) };
        step.reading(0, Place::Nowhere).writing(0, Place::Nowhere)
    }
}

impl<'a> RingRewriter<'a> {
    fn rewrite(&mut self, call: &Call) {
        let root = call.collective.has_root().then(|| self.context.local_rank_of(call.root));
        match call.collective {
            Collective::Broadcast => {
                let lag = self.share();
                root.flatten().zip(lag).into_iter().for_each(|(root, lag)| self.scatter(root, lag));
            }
            Collective::Reduce => {
                let lag = self.add_up();
                root.flatten().zip(lag).into_iter().for_each(|(root, lag)| self.collect(root, lag));
            }
            _ => {
                self.context.host_rings.reduces().then(|| self.add_up());
                self.share();
            }
        }
    }

    fn walk(&self, is_up: bool) -> RingWalk<'a> {
        let own =
            self.ring.iter().take_while(|&&it| it != self.context.local.rank as usize).count();
        RingWalk { ring: self.ring, own, is_up }
    }

    /// The first step of this shape that has all of `links`, as its targets or as its sources.
    fn find(&self, shape: Shape, sending: bool, links: u64) -> Option<usize> {
        let local = |step: &ScheduleStep| self.local & if sending { step.to } else { step.from };
        self.steps.iter().position(|step| step.shape == shape && local(step) == links)
    }

    fn replace(&mut self, at: usize, steps: impl IntoIterator<Item = ScheduleStep>) {
        let later: Steps = self.steps.drain(at..).skip(1).collect();
        self.steps.extend(steps.into_iter().chain(later));
    }

    /// Puts the hops after the first in the place of the step at `at`. With a stage to spare, the
    /// later half works on the item before, in turns with the earlier, so that two parts travel at once.
    fn lay(&mut self, at: usize, stages: [u16; 2], hop: impl Fn(usize) -> ScheduleStep) {
        let count = self.ring.len();
        let half = if stages[0] == stages[1] { count } else { count.div_ceil(2) };
        let order = (0..half).flat_map(|hops| [hops, half + hops]).filter(|&hops| hops < count);
        let staged = |hops| ScheduleStep { stage: stages[usize::from(hops >= half)], ..hop(hops) };
        self.replace(at, order.skip(1).map(staged));
    }

    /// Each part goes round to its rail's rank, and every rank adds its own. Returns the lag.
    fn add_up(&mut self) -> Option<u16> {
        let sends = self.find(Shape::PerPeer, true, self.local)?;
        let sums = self.find(Shape::Fused, false, self.local)?;
        let (send, sum, walk) = (self.steps[sends], self.steps[sums], self.walk(true));
        self.steps[sends] = ScheduleStep { from: 0, ..walk.hop(send, 1) };
        self.lay(sums, [send.stage, sum.stage], |hops| match hops + 1 < walk.ring.len() {
            true => walk.hop(send, hops + 1).merging(),
            false => ScheduleStep { to: sum.to, ..walk.hop(sum, 0) },
        });
        Some(sum.stage - send.stage)
    }

    /// Each rank's part goes round to all the others. Returns the lag.
    fn share(&mut self) -> Option<u16> {
        let sends = self.find(Shape::Fused, true, self.local)?;
        let takes = self.find(Shape::PerPeer, false, self.local)?;
        let (send, take, walk) = (self.steps[sends], self.steps[takes], self.walk(false));
        self.steps[sends].to = send.to & !self.local | walk.links().1;
        self.lay(takes, [send.stage, take.stage], |hops| {
            let step = walk.hop(take, hops);
            ScheduleStep { to: if hops + 1 < walk.ring.len() { step.to } else { 0 }, ..step }
        });
        Some(take.stage - send.stage)
    }

    /// The root sends the parts in a row, the farthest first. That is more than a FIFO holds, so it
    /// does so at the stage at which they are taken.
    fn scatter(&mut self, root: usize, lag: u16) {
        let (walk, count) = (self.walk(true), self.ring.len());
        let from_root = walk.hops_from(root);
        if let Some(at) = self.find(Shape::PerPeer, true, self.local) {
            let step = ScheduleStep { stage: self.steps[at].stage + lag, ..self.steps[at] };
            self.replace(
                at,
                (1..count).map(|hops| ScheduleStep { from: 0, ..walk.hop(step, hops) }),
            );
        } else if let Some(at) = self.find(Shape::Fused, false, 1 << root) {
            let step = self.steps[at];
            let others = (from_root + 1..count).map(|hops| walk.forward(step, hops));
            self.replace(at, others.chain([ScheduleStep { from: walk.links().0, ..step }]));
        }
    }

    /// The same the other way: each rank sends its part, and then those from behind it.
    fn collect(&mut self, root: usize, lag: u16) {
        let (walk, count) = (self.walk(false), self.ring.len());
        if let Some(at) = self.find(Shape::PerPeer, false, self.local) {
            let step = ScheduleStep { stage: self.steps[at].stage - lag, ..self.steps[at] };
            self.replace(at, (1..count).map(|hops| ScheduleStep { to: 0, ..walk.hop(step, hops) }));
        } else if let Some(at) = self.steps.iter().rposition(|it| it.to & self.local == 1 << root) {
            let step = self.steps[at];
            let own = ScheduleStep { to: step.to & !self.local | walk.links().1, ..step };
            let others = (1..walk.hops_from(root)).map(|hops| walk.forward(step, hops));
            self.replace(at, [own].into_iter().chain(others));
        }
    }
}
