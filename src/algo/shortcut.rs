//! How an LL call runs when it is launched alone, and when it can take the one-shot shortcut.

use crate::kernel_abi::{
    self, Access, CollectiveOp, Geometry, MAX_SHORT_RANKS, Operand, Pattern, Peers, Place, RedOp,
    Shape, Shortcut,
};

/// The call's pattern, and its threads: one for each word, a wave that tells the host of the call,
/// and a wave for the headers. Fewer threads start sooner.
pub fn pattern_and_threads(op: &CollectiveOp, local: &Geometry, wave: u32) -> (Pattern, u32) {
    let pattern = pattern(op, local);
    let per_peer = pattern.is_none() && op.steps.iter().any(|step| step.shape == Shape::PerPeer);
    let copies = if per_peer { local.ranks - 1 } else { 1 };
    let words = (op.part_bytes.min(op.chunk_bytes.into()) as u32).div_ceil(8) * copies;
    let threads = words.next_multiple_of(64) + 2 * wave;
    (pattern.unwrap_or_default(), threads.min(kernel_abi::BLOCK_THREADS))
}

fn pattern(op: &CollectiveOp, local: &Geometry) -> Option<Pattern> {
    let (steps, reduction) = (&op.steps[..op.step_count.into()], op.reduction);
    let sums_floats =
        reduction.is_common() && (reduction.op, reduction.operand) == (RedOp::Sum, Operand::Common);
    let suits = (2..=MAX_SHORT_RANKS).contains(&local.ranks)
        && op.access != Access::Registered
        && steps.iter().all(|step| step.stage == 0 || (step.stage, step.to) == (1, Peers::Nobody))
        && (sums_floats || reduction.op == RedOp::Copy)
        && (op.input | op.output | op.part_bytes).is_multiple_of(8)
        && op.part_bytes <= u64::from(op.channels) * u64::from(op.chunk_bytes);
    if !suits {
        return None;
    }

    let (all, root, own) =
        (u8::MAX >> (MAX_SHORT_RANKS - local.ranks), 1 << op.root, 1 << local.rank);
    let named = |peers| match peers {
        Peers::Nobody => 0,
        Peers::Root => root & !own,
        Peers::NonRoots => all & !root & !own,
        Peers::All => all & !own,
    };
    let stride_if = |has_parts: bool| if has_parts { op.stride } else { 0 };
    let input_stride = stride_if(steps.iter().any(|step| step.input == Place::Part));
    let output_stride = stride_if(steps.iter().any(|step| step.output == Place::Part));
    let rank = u64::from(local.rank);
    let is_in_place = op.input + rank * input_stride == op.output + rank * output_stride;
    let keeps_own = (sums_floats || !is_in_place)
        && steps.iter().any(|step| step.input != Place::Nowhere && step.output != Place::Nowhere);
    let own = if keeps_own { own } else { 0 };
    let to = steps.iter().fold(own, |ranks, step| ranks | named(step.to));
    let from = steps.iter().fold(own, |ranks, step| ranks | named(step.from));
    let shortcut = match sums_floats && (to, from, input_stride) == (all, all, 0) {
        true => Shortcut::AllReduce,
        false => Shortcut::Pattern,
    };
    Some(Pattern { shortcut, to, from, unused: [0; 5], input_stride, output_stride })
}
