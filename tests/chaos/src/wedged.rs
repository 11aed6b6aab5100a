//! TensorFlow once stopped on a Radeon with one thread stuck inside HIP, and nothing was reported.

use std::thread;

use anyhow::{Result, ensure};
use oxccl_harness::api::ResultCode;

use crate::crew::{Case, Member, Needs};
use crate::rank::{Comm, LARGE, Op, RUNTIME, Station, eventually, group, pause, promptly, refusal};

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
fn never_waits(member: &mut Member) -> Result<()> {
    let (comm, bystander, last) = (member.join()?, member.proven()?, Op::AllGather(1000));
    member.station.prepare(comm, last, 0)?;
    member.job.barrier()?;
    if member.rank == 1 {
        member.job.barrier()?;
    }
    let station = &member.station;
    for op in [Op::AllReduce(10), Op::AllReduce(LARGE), Op::Shift(LARGE, 1), Op::Broadcast(9, 1)] {
        station.enqueue(comm, op)?;
    }
    // More than a kernel's arguments hold.
    for calls in [100, 1500] {
        group(|| (0..calls).try_for_each(|_| station.enqueue(comm, Op::Shift(1, 1))))?;
    }
    bystander.destroy()?;
    station.enqueue(comm, last)?;
    if member.rank == 0 {
        ensure!(!station.stream.is_done()?, "the work finished without its peer");
        member.job.barrier()?;
    }
    station.finish(comm, last)?;
    Ok(member.job.barrier()?)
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
        let refusal = error.as_ref().and_then(refusal);
        let is_named = |(code, message): (_, &str)| {
            code == ResultCode::REMOTE_ERROR && message.contains(of) && message.contains("aborted")
        };
        ensure!(refusal.is_some_and(is_named), "the state is {refusal:?}");
        Ok(())
    })
}

fn wedged_after_the_launch(member: &mut Member) -> Result<()> {
    let comm = member.proven()?;
    if member.rank == 1 {
        member.job.barrier()?;
        return comm.abort();
    }
    member.station.enqueue(comm, Op::AllReduce(10))?;
    pause(300);
    wedge()?;
    member.await_line(&["WARN", "for rank 1 (job rank 1, pid"])?;
    member.job.barrier()?;
    await_departure(comm, "rank 1")?;
    promptly("abort", || comm.abort())
}

fn wedged_in_the_launch(member: &mut Member) -> Result<()> {
    let comm = member.proven()?;
    if member.rank == 1 {
        member.job.barrier()?;
        member.station.enqueue(comm, Op::AllReduce(10))?;
        await_departure(comm, "rank 0")?;
        return comm.abort();
    }
    let station = Station::new(0)?;
    wedge()?;
    let caller = thread::spawn(move || station.enqueue(comm, Op::AllReduce(10)).map(|()| station));
    member.job.barrier()?;
    member.await_line(&["WARN", ": rank 0 (job rank 0, pid"])?;
    ensure!(!caller.is_finished(), "the call did not get stuck");
    comm.check()?;
    promptly("abort", || comm.abort())
}
