//! What an algorithm is, and the plan that it makes for one rank's part in a call.

use std::ffi::CStr;

use arrayvec::ArrayVec;

use super::cost::Cost;
use super::p2p::{P2pCall, P2pSide};
use super::placement::MAX_RINGS;
use super::{Call, Class, MAX_HOST_RINGS, PlanContext, direct, short_direct, shortcut};
use crate::kernel_abi::{
    self, Access, MAX_CHANNEL_BLOCKS, MAX_LINKS, MAX_SCHEDULE_STEPS, Pattern, Place, Protocol,
    ScheduleHeader, ScheduleStep, Shape, ShortDirectPlan,
};
use crate::settings;

/// What a block must move in a step to be worth its meeting with the channel's other blocks.
const BYTES_A_BLOCK: u64 = 64 << 10;
/// Of all a schedule's variants. A tree has one for each ring of its host, and a ring has five steps.
const MOST_STEPS: usize = MAX_HOST_RINGS * MAX_SCHEDULE_STEPS;
const _: () = assert!(MOST_STEPS >= 5 * MAX_RINGS);

/// All ranks must choose alike, so `applies` and `cost` may use neither the rank nor its buffers.
/// They run on every call, so they must be quick.
#[derive(Debug)]
pub struct Algorithm {
    /// What `rcclGetAlgoName` and `rcclGetAlgoInfo` give. RCCL has the numbers up to 6, and a
    /// new name takes one more than the highest in `algorithms/`.
    pub name: &'static CStr,
    pub number: u8,
    /// Its name in `NCCL_ALGO`, if it has one. That variable only asks for rings or rules them out.
    pub nccl_algo: Option<settings::AlgoChoice>,
    /// Whether it reduces in rank order and rounds once, as `OXCCL_REPRODUCIBLE` demands.
    pub keeps_rank_order: bool,
    pub applies: fn(&Call, &PlanContext) -> bool,
    pub cost: fn(&Call, &PlanContext) -> Cost,
    /// Is given the protocol of its cost.
    pub plan: fn(&Call, &PlanContext, Protocol) -> Plan,
}

/// What one rank's kernels do for a collective. It has kilobytes of room, so avoid moving it.
pub struct Plan {
    /// The descriptor, which holds the steps of a template.
    pub op: kernel_abi::CollectiveOp,
    /// Runs in the place of a template.
    pub schedule: Option<Schedule>,
    /// Runs in the place of `op` if every rank's buffers are registered.
    pub direct: Option<kernel_abi::CollectiveOp>,
    /// Sends, then receives, that run beside `op`.
    pub p2p: Option<[P2pSide; 2]>,
    /// May run in the place of the schedule, if the call is alone in its launch.
    pub one_trip: Option<OneTrip>,
}

#[derive(Clone, Copy)]
pub struct ShortDirect {
    pub plan: ShortDirectPlan,
    pub threads: u32,
    /// Without the shortcut, the call is better staged.
    pub is_needed: bool,
}

/// A collective in which each rank sends straight to the ranks that need its data.
#[derive(Clone, Copy)]
pub struct OneTrip(pub(super) Call);

/// Steps with their links and addresses spelled out, for ranks that are not a full mesh.
pub struct Schedule {
    pub header: ScheduleHeader,
    /// Variant by variant.
    pub steps: ArrayVec<ScheduleStep, MOST_STEPS>,
    /// Each remote rank, and whether the steps receive from it and send to it.
    pub remote: ArrayVec<(u16, [bool; 2]), MAX_LINKS>,
    pub class: Class,
}

impl Schedule {
    pub fn uses_scratch(&self) -> bool {
        self.steps.iter().any(|step| step.output_place == Place::Scratch)
    }
}

impl Plan {
    /// How many blocks are worth sharing one channel; `None` if the kernels cannot share it.
    pub fn blocks_a_channel(&self) -> Option<u32> {
        let steps = &self.schedule.as_ref()?.steps;
        let links = |step: &ScheduleStep| u64::from((step.from | step.to).count_ones().max(1));
        let most = steps.iter().map(|step| links(step) * u64::from(step.pieces.bytes)).max()?;
        let blocks = (most / BYTES_A_BLOCK).clamp(1, MAX_CHANNEL_BLOCKS.into()) as u32;
        steps.iter().all(|step| step.shape != Shape::Chained).then_some(blocks)
    }

    /// Whether it matters if this rank's buffers are registered.
    pub fn can_be_direct(&self) -> bool {
        self.op.access == Access::Unregistered
    }

    /// What may run in the place of the direct form, if the call is alone in its launch.
    pub fn short_direct(&self, call: &Call, context: &PlanContext) -> Option<ShortDirect> {
        let plan = self.direct.and_then(|_| short_direct::plan(call, &self.op, context))?;
        let threads = short_direct::threads(&plan, context);
        Some(ShortDirect { plan, threads, is_needed: !direct::beats_ll(call, &self.op, context) })
    }

    /// Adds the direct form, if there is one. This rank's buffers must be registered.
    pub fn use_registered(&mut self, call: &Call, context: &PlanContext) {
        if self.can_be_direct() {
            self.direct = direct::form_of(call, &self.op, context);
            self.op.access = self.direct.map_or(Access::Unregistered, |_| Access::Registered);
        }
    }

    /// If the call needs no work list when it is alone in its launch: its one-shot pattern, which
    /// may be none, and its threads.
    pub fn single(&self, context: &PlanContext) -> Option<(Pattern, u32)> {
        let is_small = self.op.protocol == Protocol::Ll && self.direct.is_none();
        let wave = context.choices.hardware.wave;
        is_small.then(|| shortcut::pattern_and_threads(&self.op, &context.local, wave))
    }

    pub fn p2p_calls(&self) -> impl Iterator<Item = P2pCall> {
        self.p2p.iter().flatten().flat_map(P2pSide::calls)
    }
}
