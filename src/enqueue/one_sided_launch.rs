//! Launches a group's one-sided calls. Each rank's run in the order in which they were made.

use std::mem::offset_of;

use arrayvec::ArrayVec;
use zerocopy::IntoBytes;

use super::one_sided_call::{OneSidedCall, OneSidedKind};
use super::work_list::Member;
use crate::device::{Arguments, Event, Kernel, Launch, Stream};
use crate::error::Result;
use crate::kernel_abi::{
    BLOCK_THREADS, MAX_ONE_SIDED_OPS, ONE_SIDED, OneSidedArguments, OneSidedOp,
};

const MOST_CALLS: usize = MAX_ONE_SIDED_OPS as usize;
/// What a thread of a GPU has in flight.
const THREAD_BYTES: u32 = 128;
const HOST_PIECE_BYTES: u32 = 1 << 20;
/// Two waves, so that a kernel's checks run side by side.
const FEWEST_THREADS: u32 = 128;

/// The last kernel carries `ended`, unless other work follows.
pub fn launch(
    members: &[Member],
    arguments: &mut Arguments,
    stream: Stream,
    ended: Option<&Event>,
) -> Result<()> {
    if members.iter().all(|member| member.work.one_sided.is_empty()) {
        return Ok(());
    }
    let ended = ended.filter(|_| !members.iter().any(|member| member.work.is_two_sided()));
    let mut left = Vec::from_iter(members.iter().map(|member| &member.work.one_sided[..]));
    while let Some(index) = next_member(members, &left) {
        let (calls, rest) = left[index].split_at(count_together(left[index], members.len() == 1));
        left[index] = rest;
        let ended = ended.filter(|_| left.iter().all(|calls| calls.is_empty()));
        launch_calls(&members[index], calls, arguments, stream, ended)?;
    }
    Ok(())
}

/// The members share a stream, so a wait must not get ahead of a put that it may need.
fn next_member(members: &[Member], left: &[&[OneSidedCall]]) -> Option<usize> {
    let has_put_for = |index: usize, wait: &OneSidedCall| {
        let Member { comm, engine, .. } = &members[index];
        let mut others = members.iter().zip(left).filter(|(other, _)| {
            other.engine.agreement.name == engine.agreement.name
                && other.comm.rank == usize::from(wait.op.rank)
        });
        let is_awaited = |it: &OneSidedCall| it.is_put() && usize::from(it.op.rank) == comm.rank;
        others.any(|(_, calls)| calls.iter().any(is_awaited))
    };
    (0..left.len()).filter(|&index| !left[index].is_empty()).min_by_key(|&index| {
        let mut waits = left[index].iter().take_while(|call| !call.is_put());
        let may_block = waits.any(|wait| has_put_for(index, wait));
        (!left[index][0].is_put(), may_block, !left[index].iter().any(OneSidedCall::is_put))
    })
}

/// How many of the first calls one kernel can run: some puts, and then some waits.
fn count_together(calls: &[OneSidedCall], may_mix: bool) -> usize {
    let breaks = |&at: &usize| {
        let (call, earlier) = (&calls[at], &calls[..at]);
        let changes_kind = call.is_put() != calls[at - 1].is_put();
        (changes_kind && (call.is_put() || !may_mix))
            || earlier.iter().any(|other| call.conflicts_with(other))
    };
    let most = calls.len().min(MOST_CALLS);
    (1..most).find(breaks).unwrap_or(most)
}

fn launch_calls(
    member: &Member,
    calls: &[OneSidedCall],
    arguments: &mut Arguments,
    stream: Stream,
    ended: Option<&Event>,
) -> Result<()> {
    let Member { engine, capture, .. } = member;
    for call in calls {
        let (peer, signature) = (call.op.rank.into(), ONE_SIDED | call.op.bytes);
        engine.health.note_one_sided(peer, call.is_put(), signature, capture.is_some());
        if capture.is_some() && !call.is_put() {
            engine.puts.windows().note_captured_wait();
        }
        if let Some((streams, capture)) = engine.device.streams().zip(*capture) {
            call.windows.iter().flatten().try_for_each(|it| streams.keep(capture, it.clone()))?;
        }
    }
    let (mut contents, threads) = encode(member, calls);
    if calls.iter().any(OneSidedCall::involves_proxy) {
        contents.number = engine.puts.note_launch(capture.is_some());
    }
    let count =
        (contents.direct_puts + contents.proxied_puts) as usize + usize::from(contents.waits);
    let bytes = offset_of!(OneSidedArguments, ops) + count * size_of::<OneSidedOp>();
    arguments.as_mut_bytes()[..bytes].copy_from_slice(&contents.as_bytes()[..bytes]);
    let (kernel, blocks) = (Kernel::OneSided, contents.blocks);
    engine.device.launch(
        &Launch { kernel, arguments, used_words: bytes / 8, blocks, threads },
        stream,
        ended,
    )?;
    // On the host the caller may reuse its sources as soon as it has the error.
    if !engine.has_streams() && engine.health.check().is_err() {
        engine.puts.close();
    }
    Ok(())
}

/// Also gives the number of threads.
fn encode(Member { engine, .. }: &Member, calls: &[OneSidedCall]) -> (OneSidedArguments, u32) {
    let of_kind = |kind| calls.iter().filter(move |call| call.kind == kind);
    let at = |word: usize| engine.status_page + 8 * word as u64;
    let direct = || of_kind(OneSidedKind::DirectPut);
    let most_blocks = direct().map(|call| call.most_blocks).max().unwrap_or(1);
    let serves = engine.puts.stages() && direct().count() < calls.len();
    // Small blocks spread a short copy over more of the GPU.
    let bytes: u64 = direct().map(|call| call.op.bytes).sum();
    let wanted =
        bytes.div_ceil(most_blocks.into()).div_ceil(THREAD_BYTES.into()).min(BLOCK_THREADS.into());
    let threads = if serves {
        BLOCK_THREADS
    } else {
        (wanted as u32).next_power_of_two().max(FEWEST_THREADS)
    };
    let piece_bytes = if engine.has_streams() { threads * THREAD_BYTES } else { HOST_PIECE_BYTES };
    let pieces = |op: &OneSidedOp| op.bytes.div_ceil(piece_bytes.into());
    let blocks = direct().map(|call| pieces(&call.op)).sum::<u64>().clamp(1, most_blocks.into());

    // A word has one writer in a kernel, so calls on the same signal are added up.
    let (mut ops, mut first_block) = (ArrayVec::<OneSidedOp, MOST_CALLS>::new(), 0);
    for call in direct() {
        let earlier = ops.iter_mut().find(|it| it.signal == call.op.signal);
        let signals = earlier.map(|earlier| earlier.signals += 1).map_or(1, |()| 0);
        ops.push(OneSidedOp { signals, first_block: first_block as u32, ..call.op });
        first_block = (first_block + pieces(&call.op)) % blocks;
    }
    let direct_puts = ops.len();
    for (index, call) in of_kind(OneSidedKind::ProxiedPut).enumerate() {
        ops.push(OneSidedOp { signal: at(engine.health.signals.done(index)), ..call.op });
    }
    let puts = ops.len();
    for call in of_kind(OneSidedKind::Wait) {
        match ops[puts..].iter_mut().find(|it| it.signal == call.op.signal) {
            Some(earlier) => earlier.bytes += call.op.bytes,
            None => ops.push(call.op),
        }
    }
    let contents = OneSidedArguments {
        blocks: blocks as u32,
        piece_bytes,
        serves: serves.into(),
        direct_puts: direct_puts as u32,
        proxied_puts: (puts - direct_puts) as u32,
        waits: (ops.len() - puts) as u16,
        ops: std::array::from_fn(|index| ops.get(index).copied().unwrap_or_default()),
        ..*engine.puts.arguments()
    };
    (contents, threads)
}
