//! Direct calls in the form that `kernels-hip/exec/short_direct.h` runs, if they are launched alone.

use super::chunks::{Cut, LINE_BYTES, Parts};
use super::{Call, Collective, DirectForm, PlanContext};
use crate::kernel_abi::{
    BLOCK_THREADS, CollectiveOp, MAX_SHORT_RANKS, Operand, SHORT_LOADS, SLOTS, ShortDirectPlan,
    ShortWork, Traffic, VOTE_ONE_STEP, VOTE_TWO_STEPS,
};

/// A block looks for an abort only between steps.
const MOST_BYTES_A_CHANNEL: u64 = 4 << 20;
/// With more ranks than this its tiles are so small that chunks are faster from a quarter of that.
const FEW_RANKS: u32 = 4;

/// The forms that the call has, whatever the rank and its buffers.
pub fn forms(call: &Call, staged: &CollectiveOp, context: &PlanContext) -> u32 {
    let (ranks, reduction) = (context.local.ranks, staged.reduction);
    let most =
        u64::from(staged.channels) * MOST_BYTES_A_CHANNEL / if ranks > FEW_RANKS { 4 } else { 1 };
    let suits = ranks <= MAX_SHORT_RANKS
        && context.tuned.form(call) != Some(DirectForm::Chunked)
        && reduction.is_common()
        && reduction.operand == Operand::Common
        && call.bytes().is_multiple_of(16)
        && context.whole_bytes(call) <= most;
    let has_one_step = call.collective.has_rank_parts() || is_small(call, context);
    let fifo_bytes = SLOTS * context.local.slot_bytes[Traffic::Collectives as usize];
    let has_two_steps = match call.collective {
        Collective::AllReduce | Collective::Broadcast => true,
        Collective::Reduce => chunk_of(part_bytes(call, context), staged) <= fifo_bytes,
        _ => false,
    };
    u32::from(suits && has_one_step) * VOTE_ONE_STEP
        + u32::from(suits && has_two_steps) * VOTE_TWO_STEPS
}

fn part_bytes(call: &Call, context: &PlanContext) -> u64 {
    let parts = if call.collective.has_rank_parts() { Parts::Counted } else { Parts::Cut };
    Cut::new(parts, call.bytes(), context.local.ranks as usize).part_bytes
}

fn chunk_of(bytes: u64, staged: &CollectiveOp) -> u32 {
    bytes.div_ceil(staged.channels.into()).next_multiple_of(LINE_BYTES) as u32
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

/// Enough to load a chunk at once, and a wave for the headers. Idle waves would slow the others.
pub fn threads(plan: &ShortDirectPlan, context: &PlanContext) -> u32 {
    let bytes_a_thread = 16 * SHORT_LOADS / context.local.ranks.next_power_of_two();
    (plan.chunk_bytes.div_ceil(bytes_a_thread).next_multiple_of(64) + 64).min(BLOCK_THREADS)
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
    let (part_bytes, is_root) = (part_bytes(call, context), rank == call.root);
    let (all, own): (u32, u32) = ((1 << ranks) - 1, 1 << rank);
    let (work, from, own_at) = match call.collective {
        Broadcast | Scatter => (ShortWork::CopyRoot, 1 << call.root, 0),
        Reduce if !is_root => (ShortWork::AddUp, 0, 0),
        AllReduce | Reduce | ReduceScatter => (ShortWork::AddUp, all, 0),
        Gather if !is_root => (ShortWork::Collect, 0, 0),
        AllGather | AllToAll | Gather => (ShortWork::Collect, all, rank as u64 * part_bytes),
    };
    let has_own_part = work != ShortWork::AddUp && call.input + source_at == call.output + own_at;
    let needs_parts = match call.collective {
        Reduce => is_root,
        _ => !(is_root && has_own_part),
    };
    Some(ShortDirectPlan {
        bytes: bytes as u32,
        chunk_bytes: chunk_of(bytes, staged),
        part_bytes: part_bytes as u32,
        part_chunk_bytes: chunk_of(part_bytes, staged),
        source_at: source_at as u32,
        work,
        from: (if has_own_part { from & !own } else { from }) as u8,
        parts_from: (if needs_parts { all & !own } else { 0 }) as u8,
        votes: votes as u8,
        is_in_place: call.collective == AllReduce && call.input == call.output,
        is_relayed: call.collective == Reduce,
        unused: [0; 6],
    })
}
