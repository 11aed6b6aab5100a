//! Direct calls in the form that `kernels-hip/exec/short_direct.h` runs, if they are launched alone.

use super::chunks::{Cut, LINE_BYTES, Parts};
use super::{Call, Collective, DirectForm, PlanContext};
use crate::kernel_abi::{
    CollectiveOp, MAX_SHORT_RANKS, Operand, ShortDirectPlan, VOTE_ONE_STEP, VOTE_TWO_STEPS,
};

/// A block looks for an abort only between steps.
const MOST_BYTES_A_CHANNEL: u64 = 4 << 20;

/// The forms that the call has, whatever the rank and its buffers.
pub fn forms(call: &Call, staged: &CollectiveOp, context: &PlanContext) -> u32 {
    let (ranks, reduction) = (context.local.ranks, staged.reduction);
    let most = u64::from(staged.channels) * MOST_BYTES_A_CHANNEL;
    let suits = ranks <= MAX_SHORT_RANKS
        && context.tuned.form(call) != Some(DirectForm::Chunked)
        && reduction.is_common()
        && reduction.operand == Operand::Common
        && call.bytes().is_multiple_of(16)
        && context.whole_bytes(call) <= most;
    let has_one_step = call.collective.has_rank_parts() || is_small(call, context);
    let has_two_steps = call.collective == Collective::AllReduce;
    u32::from(suits && has_one_step) * VOTE_ONE_STEP
        + u32::from(suits && has_two_steps) * VOTE_TWO_STEPS
}

/// Whether a second step would cost more than it takes off the busiest link.
fn is_small(call: &Call, context: &PlanContext) -> bool {
    if let Some(form) = context.tuned.form(call) {
        return form == DirectForm::OneStep;
    }
    let (costs, ranks) = (&context.costs, f64::from(context.local.ranks));
    let load = call.bytes() as f64 * if costs.shares_port { ranks - 1.0 } else { 1.0 };
    let is_too_large =
        call.collective == Collective::AllReduce && call.bytes() > costs.one_shot_all_reduce_bytes;
    load * (1.0 - 2.0 / ranks) <= costs.trip_bytes + costs.fence_bytes && !is_too_large
}

/// For a call that has a direct form.
pub fn plan(call: &Call, staged: &CollectiveOp, context: &PlanContext) -> Option<ShortDirectPlan> {
    use Collective::*;
    let votes = Some(forms(call, staged, context)).filter(|&forms| forms != 0)?;
    let (ranks, rank, bytes) = (context.local.ranks as usize, context.rank, call.bytes());
    let source_at = match call.collective {
        ReduceScatter | AllToAll | Scatter => rank as u64 * bytes,
        _ => 0,
    };
    let part_bytes = match call.collective {
        AllReduce => Cut::new(Parts::Cut, bytes, ranks).part_bytes,
        AllGather | AllToAll | Gather => bytes,
        _ => 0,
    };
    let from: u32 = match call.collective {
        Broadcast | Scatter => 1 << call.root,
        Reduce | Gather if rank != call.root => 0,
        _ => (1 << ranks) - 1,
    };
    let has_own_part = !call.collective.reduces()
        && call.input + source_at == call.output + rank as u64 * part_bytes;
    let chunk_of =
        |bytes: u64| bytes.div_ceil(staged.channels.into()).next_multiple_of(LINE_BYTES) as u32;
    Some(ShortDirectPlan {
        bytes: bytes as u32,
        chunk_bytes: chunk_of(bytes),
        part_bytes: part_bytes as u32,
        part_chunk_bytes: chunk_of(part_bytes),
        source_at: source_at as u32,
        from: (from & !(u32::from(has_own_part) << rank)) as u8,
        votes: votes as u8,
        is_in_place: call.collective == AllReduce && call.input == call.output,
        unused: 0,
    })
}
