//! Launches a group that has calls on the copy engines: each of those in its turn, and a kernel for
//! each run of other collectives between them.

use std::mem::offset_of;
use std::ops::Range;

use zerocopy::IntoBytes;

use super::copy_call::{CopyCall, Obstacle};
use super::encode::{Encoder, kernel_for, new_task};
use super::work_list::{Member, WorkList, append};
use crate::device::{self, Arguments, Event, GateOp, Kernel, Launch, Stream};
use crate::error::{Error, Result};
use crate::kernel_abi::status::gate_of;
use crate::kernel_abi::{Address, BLOCK_THREADS, CopyArguments, GateWord, Task, Traffic};

/// A thread for each rank.
const GATE_THREADS: u32 = 64;

/// The member whose calls may use the copy engines, if any. They run one after another, so nothing
/// else in the launch may need to advance beside them.
pub fn sole_member(members: &[Member]) -> Option<&Member> {
    let wanting = members.iter().find(|member| !member.work.copies.is_empty())?;
    let work = &wanting.work;
    if members.len() > 1
        || work.p2p_ops().next().is_some()
        || !work.additions.is_empty()
        || !work.one_sided.is_empty()
    {
        Obstacle::Group.log(&wanting.engine);
        return None;
    }
    Some(wanting)
}

/// For `ended` see [`device::Device::launch`].
pub fn launch(
    member: &Member,
    encoder: &mut Encoder,
    stream: Stream,
    ended: Option<&Event>,
) -> Result<()> {
    let (mut next, count) = (0, member.work.collectives.len());
    for (index, call) in &member.work.copies {
        if next < *index {
            encoder.launch(&[part_of(member, next..*index)], stream, None)?;
        }
        next = index + 1;
        launch_call(part_of(member, *index..next), call, stream, ended.filter(|_| next == count))?;
    }
    if next < count {
        encoder.launch(&[part_of(member, next..count)], stream, ended)?;
    }
    Ok(())
}

/// The member with only these of its collectives.
fn part_of(Member { comm, engine, work, capture }: &Member, range: Range<usize>) -> Member {
    let appendix_from = |index: usize| {
        let found = work.collectives[index..].iter().find(|op| op.appendix != 0);
        found.map_or(work.appendices.len(), |op| op.appendix as usize / 8)
    };
    let words = appendix_from(range.start)..appendix_from(range.end);
    let mut part = Box::<WorkList>::default();
    part.collectives.extend(&work.collectives[range.clone()]);
    for op in part.collectives.iter_mut().filter(|op| op.appendix != 0) {
        op.appendix -= 8 * words.start as u32;
    }
    part.appendices.extend(&work.appendices[words]);
    part.short_direct.resize(range.len(), None);
    (part.blocks_a_channel, part.most_blocks) = (work.blocks_a_channel, work.most_blocks);
    Member { comm: comm.clone(), engine: engine.clone(), work: part, capture: *capture }
}

/// `member` has the call as a kernel would run it, which one block does if the ranks' claims differ.
fn launch_call(
    member: Member,
    call: &CopyCall,
    stream: Stream,
    ended: Option<&Event>,
) -> Result<()> {
    let Member { engine, work, capture, .. } = &member;
    let (device, setup) = (&*engine.device, engine.copy_setup().map_err(Error::clone)?);
    let engines = device.copy_engines()?;

    let task = new_task(&member, Traffic::Collectives, 1, 1)?;
    let task = Task { offset: size_of::<Task>() as u32, ..task };
    let mut list = Vec::new();
    append(&mut list, &work.collectives);
    list.extend(&work.appendices);
    let task_words = size_of::<Task>() / 8;
    let mut gates = CopyArguments {
        signature: work.collectives[0].signature,
        place: call.place,
        spill: engine.spill_area(task_words + list.len())?,
        words: 0,
        is_end: false,
        waits: !engines.has_gate_ops(),
        unused: 0,
        states: setup.states,
        task,
        list: [0; _],
    };
    let (carried, rest) = list.split_at(list.len().min(gates.list.len()));
    gates.list[..carried.len()].copy_from_slice(carried);
    gates.words = (task_words + carried.len()) as u32;
    device::store(device, gates.spill + 8 * u64::from(gates.words), rest, stream)?;

    let mut arguments: Arguments = [0; _];
    let mut launch_gates = |gates: &CopyArguments| {
        arguments.as_mut_bytes()[..size_of_val(gates)].copy_from_slice(gates.as_bytes());
        let launch = Launch::one_block(Kernel::CopyEngines, &arguments, size_of_val(gates) / 8);
        device.launch(&Launch { threads: GATE_THREADS, ..launch }, stream, None)
    };
    let ops =
        (!gates.waits).then(|| gate_ops(&setup.states[..member.comm.ranks], member.comm.rank));

    engines.copy(call.first.as_slice(), stream, capture.is_some())?;
    launch_gates(&gates)?;
    ops.iter().try_for_each(|[before, _]| engines.enqueue_gate_ops(before, stream))?;
    engines.copy(&call.copies, stream, capture.is_some())?;
    ops.iter().try_for_each(|[_, after]| engines.enqueue_gate_ops(after, stream))?;
    launch_gates(&CopyArguments { is_end: true, ..gates })?;

    arguments[0] = gates.spill;
    let launch = Launch::one_block(kernel_for(std::slice::from_ref(&member)), &arguments, 1);
    device.launch(&Launch { threads: BLOCK_THREADS, ..launch }, stream, ended)
}

/// What the stream does at the gates before the copies, and after them.
fn gate_ops(states: &[Address], rank: usize) -> [Vec<GateOp>; 2] {
    let peers = Vec::from_iter((0..states.len()).filter(|&peer| peer != rank));
    let (mut before, mut after) = (Vec::new(), Vec::new());
    let done_at = offset_of!(GateWord, done) as u64;
    for in_word in peers.chunk_by(|&a, &b| gate_of(a).0 == gate_of(b).0) {
        let word = states[rank] + gate_of(in_word[0]).0;
        let all: u32 = in_word.iter().map(|&peer| gate_of(peer).1).sum();
        before.push(GateOp::AwaitValue(word, all));
        // It closes `ready` too, which a peer may open for its next call as soon as it sees `done`.
        after.push(GateOp::Write(word, u64::from(all) << (8 * done_at)));
    }
    let (word_at, bit) = gate_of(rank);
    after.extend(
        peers.iter().map(|&peer| GateOp::AwaitAnyBit(states[peer] + word_at + done_at, bit)),
    );
    [before, after]
}
