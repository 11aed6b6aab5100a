//! TensorFlow once stopped on a Radeon with one thread stuck inside HIP, and nothing was reported.

use std::thread;

use anyhow::{Result, ensure};
use oxccl_harness::api::ResultCode;

use crate::case::{Case, Needs, RankContext};
use crate::rank::{
    Comm, LARGE, Op, RUNTIME, Workspace, eventually, group, library_error, pause, promptly,
};

pub fn cases() -> Vec<Case> {
    let wedged = |name, body| {
        Case::new(name, 2, body)
            .needs(Needs::StandIn)
            .set("OXCCL_TEST_HIP_HANG", "hipEventElapsedTime")
            .set("OXCCL_STALL_WARNING", "2")
    };
    let cases = [
        Case::new("known::enqueueing_never_waits_for_the_device", 2, never_waits).needs(Needs::Gpu),
        wedged("known::a_wedged_runtime_hides_no_stall_and_no_departure", wedged_after_the_launch),
        wedged("known::abort_returns_while_a_call_is_stuck_in_the_runtime", wedged_in_the_launch),
    ];
    cases.into_iter().flat_map(Case::both_ways).collect()
}

/// Rank 0's first kernel cannot end before rank 0 has made all its calls, first uses among them.
fn never_waits(cx: &mut RankContext) -> Result<()> {
    let (comm, bystander, last) = (cx.join()?, cx.join_and_check()?, Op::AllGather(1000));
    cx.workspace.prepare(comm, last, 0)?;
    cx.job.barrier()?;
    if cx.rank == 1 {
        cx.job.barrier()?;
    }
    let workspace = &cx.workspace;
    for op in [Op::AllReduce(10), Op::AllReduce(LARGE), Op::Shift(LARGE, 1), Op::Broadcast(9, 1)] {
        workspace.enqueue(comm, op)?;
    }
    // More than a kernel's arguments hold.
    for calls in [100, 1500] {
        group(|| (0..calls).try_for_each(|_| workspace.enqueue(comm, Op::Shift(1, 1))))?;
    }
    bystander.destroy()?;
    workspace.enqueue(comm, last)?;
    if cx.rank == 0 {
        ensure!(!workspace.stream.is_done()?, "the work finished without its peer");
        cx.job.barrier()?;
    }
    workspace.finish(comm, last)?;
    Ok(cx.job.barrier()?)
}

/// From now on, every call of this process into the runtime hangs.
fn wedge() -> Result<()> {
    let events = (RUNTIME.event()?, RUNTIME.event()?);
    thread::spawn(move || events.0.since(&events.1));
    let is_wedged = || {
        let probe = thread::spawn(|| RUNTIME.free_memory());
        pause(300);
        ensure!(!probe.is_finished(), "the runtime still answers");
        Ok(())
    };
    eventually(is_wedged)
}

fn await_departure(comm: Comm, of: &str) -> Result<()> {
    eventually(|| {
        let error = comm.check().err();
        let library_error = error.as_ref().and_then(library_error);
        let is_named = |(code, message): (_, &str)| {
            code == ResultCode::REMOTE_ERROR && message.contains(of) && message.contains("aborted")
        };
        ensure!(library_error.is_some_and(is_named), "the state is {library_error:?}");
        Ok(())
    })
}

fn wedged_after_the_launch(cx: &mut RankContext) -> Result<()> {
    let comm = cx.join_and_check()?;
    if cx.rank == 1 {
        cx.job.barrier()?;
        return comm.abort();
    }
    cx.workspace.enqueue(comm, Op::AllReduce(10))?;
    pause(300);
    wedge()?;
    cx.await_line(&["WARN", "for rank 1 (job rank 1, pid"])?;
    cx.job.barrier()?;
    await_departure(comm, "rank 1")?;
    promptly("abort", || comm.abort())
}

fn wedged_in_the_launch(cx: &mut RankContext) -> Result<()> {
    let comm = cx.join_and_check()?;
    if cx.rank == 1 {
        cx.job.barrier()?;
        cx.workspace.enqueue(comm, Op::AllReduce(10))?;
        await_departure(comm, "rank 0")?;
        return comm.abort();
    }
    let workspace = Workspace::new(0)?;
    wedge()?;
    let caller =
        thread::spawn(move || workspace.enqueue(comm, Op::AllReduce(10)).map(|()| workspace));
    cx.job.barrier()?;
    // Either rank may report it first.
    cx.await_line(&["WARN", "rank 0 (job rank 0, pid", "stuck in a call to the GPU runtime"])?;
    ensure!(!caller.is_finished(), "the call did not get stuck");
    comm.check()?;
    promptly("abort", || comm.abort())
}
