//! A channel's steps, from the kernels' own code in `kernels-hip/addressing_cpu.cpp`.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::slice::from_raw_parts;

use crate::kernel_abi::{
    Address, CollectiveOp, Geometry, Pattern, ReducePhase, ScheduleHeader, ScheduleStep, View,
};

/// One reduction or copy. An address is 0 for zeros, 1 more than a link's number, or in memory.
pub struct Move {
    pub bytes: u64,
    pub sources: Vec<Address>,
    pub targets: Vec<Address>,
}

pub struct Step {
    pub stage: u32,
    pub phase: ReducePhase,
    pub is_chained: bool,
    pub input_is_merged: bool,
    pub moves: Vec<Move>,
}

impl Step {
    pub fn copying(moves: Vec<Move>) -> Self {
        let phase = ReducePhase::Move;
        Self { stage: 0, phase, is_chained: false, input_is_merged: false, moves }
    }
}

/// The code that runs a descriptor, with what else it reads.
#[derive(Clone, Copy)]
pub enum Executor<'a> {
    Simple(ScheduleHeader, &'a [ScheduleStep]),
    Ll,
    OneShot(&'a Pattern),
    /// Each rank's buffers, and its slots on the way to the root.
    Direct(&'a [View], &'a [Address]),
    /// The slots of the local ranks, and of the channel's hosts.
    Rails(ScheduleHeader, &'a [Address]),
}

#[repr(C)]
struct StepTrace<'a> {
    op: &'a CollectiveOp,
    geometry: &'a Geometry,
    channel: u32,
    cursor: [u32; 2],
    stage: u32,
    phase: ReducePhase,
    is_chained: bool,
    input_is_merged: bool,
    add: unsafe extern "C" fn(*mut c_void, u32, *const u64, u32, *const u64, u32, u64),
    moves: *mut c_void,
}

unsafe extern "C" {
    fn oxccl_expand_template(
        op: &CollectiveOp,
        geometry: &Geometry,
        header: *mut ScheduleHeader,
        steps: *mut ScheduleStep,
    );
    fn oxccl_trace_simple(it: &mut StepTrace, _: ScheduleHeader, _: *const ScheduleStep) -> bool;
    fn oxccl_trace_ll(it: &mut StepTrace, number: u32) -> bool;
    fn oxccl_trace_one_shot(it: &mut StepTrace, pattern: &Pattern, stage: u32) -> bool;
    fn oxccl_trace_direct(it: &mut StepTrace, _: *const View, _: *const u64, number: u32) -> bool;
    fn oxccl_trace_rails(it: &mut StepTrace, _: ScheduleHeader, _: *const u64, phase: u32) -> bool;
}

unsafe extern "C" fn add(
    moves: *mut c_void,
    bytes: u32,
    sources: *const Address,
    source_count: u32,
    slots: *const Address,
    slot_count: u32,
    output: Address,
) {
    // SAFETY: `moves` is the vector that `steps` passed, and each list has as many as its count.
    unsafe {
        let sources = from_raw_parts(sources, source_count as usize).to_vec();
        let targets = from_raw_parts(slots, slot_count as usize).iter().copied().chain([output]);
        let targets = targets.filter(|&target| target != 0).collect();
        (*moves.cast::<Vec<Move>>()).push(Move { bytes: bytes.into(), sources, targets });
    }
}

/// The schedule that the Simple protocol makes of a template.
pub fn expand(op: &CollectiveOp, geometry: &Geometry) -> (ScheduleHeader, Vec<ScheduleStep>) {
    let (mut header, mut steps) = (MaybeUninit::uninit(), Vec::with_capacity(op.step_count.into()));
    // SAFETY: it writes the header and `step_count` steps.
    unsafe {
        oxccl_expand_template(op, geometry, header.as_mut_ptr(), steps.as_mut_ptr());
        steps.set_len(op.step_count.into());
        (header.assume_init(), steps)
    }
}

/// A schedule's `order` must point to its tables, and a direct call or one by rail needs
/// an entry for each rank or link.
pub fn steps<'a>(
    op: &'a CollectiveOp,
    geometry: &'a Geometry,
    executor: Executor<'a>,
    channel: u32,
) -> impl Iterator<Item = Step> + 'a {
    let (stage, phase, moves) = (0, ReducePhase::Move, std::ptr::null_mut());
    let (cursor, is_chained, input_is_merged) = ([0; 2], false, false);
    #[rustfmt::skip]
    let mut it = StepTrace {
        op, geometry, channel, cursor, stage, phase, is_chained, input_is_merged, add, moves,
    };
    (0..).map_while(move |number| {
        let mut moves = Vec::new();
        it.moves = (&raw mut moves).cast();
        // SAFETY: all that they read is borrowed here, or is the caller's to provide, as above.
        let exists = unsafe {
            match executor {
                Executor::Simple(header, all) => oxccl_trace_simple(&mut it, header, all.as_ptr()),
                Executor::Rails(header, slots) => {
                    oxccl_trace_rails(&mut it, header, slots.as_ptr(), number)
                }
                Executor::Ll => oxccl_trace_ll(&mut it, number),
                Executor::OneShot(pattern) => oxccl_trace_one_shot(&mut it, pattern, number),
                Executor::Direct(views, relays) => {
                    oxccl_trace_direct(&mut it, views.as_ptr(), relays.as_ptr(), number)
                }
            }
        };
        let StepTrace { stage, phase, is_chained, input_is_merged, .. } = it;
        exists.then_some(Step { stage, phase, is_chained, input_is_merged, moves })
    })
}
