//! Puts and waits whose window, peer or own rank has gone, and waits that can never end.

use std::thread;

use anyhow::{Result, ensure};
use oxccl_harness::api::ResultCode;

use super::{Calls, Exposed, FILL, data, neighbours};
use crate::fixture::{Comm, Context, Handle, code_of, group, refuses_each};
use crate::suite::failures::{HEAD_START, expect_blame, expect_failure};
use crate::suite::windows::{SYMMETRIC, deregister_window, expect_bytes, mem_free};
use crate::suite::{KIB, MIB};

/// Once all have seen their failures.
fn abort_all(comm: &Comm) -> Result<()> {
    comm.cx.barrier()?;
    comm.handle().abort()?;
    Ok(comm.cx.stream().synchronize()?)
}

/// Only the target can know that its window has gone.
pub fn deregistered_target(cx: &Context) -> Result<()> {
    let (comm, len) = (Comm::new(cx)?, 4 * KIB);
    let (calls, both) = (Calls::of(&comm), Exposed::new(&comm, len, SYMMETRIC)?);
    let (next, before) = neighbours(cx);
    calls.signal(next).and_then(|()| calls.wait(&[(before, 1)]))?;
    comm.wait_for(cx.stream())?;
    match cx.rank() {
        1 => deregister_window(&comm, both.window)?,
        _ => both.memory.upload(0, &data(0, 0, len), cx.stream())?,
    }
    cx.barrier()?;
    if cx.rank() == 0 {
        // It fails too if it hears of the refusal in time.
        _ = calls.put((both.memory.at(0), len), 1, (both.window, 0));
    } else if cx.rank() == 1 {
        let message = expect_failure(&comm, calls.wait(&[(0, 1)]), ResultCode::INVALID_ARGUMENT)?;
        ensure!(message.contains("a put from rank 0"), "{message:?} does not name the sender");
    }
    abort_all(&comm)?;
    if cx.rank() == 1 {
        expect_bytes(cx, &both.memory, 0, &vec![FILL; len])?;
    }
    mem_free(cx, both.memory)
}

/// On one host the sender can know. A wait from before the deregistration keeps the window open.
pub fn local_target(cx: &Context) -> Result<()> {
    let (comm, len) = (Comm::new(cx)?, 4 * KIB);
    let (calls, source) = (Calls::of(&comm), Exposed::new(&comm, len, SYMMETRIC)?);
    let (gone, awaited) = (Exposed::new(&comm, len, 0)?, Exposed::new(&comm, len, 0)?);
    source.memory.upload(0, &data(0, 0, len), cx.stream())?;
    let put = |target: &Exposed| calls.put((source.memory.at(0), len), 1, (target.window, 0));
    if cx.rank() == 1 {
        deregister_window(&comm, gone.window)?;
        group(cx.api, || {
            calls.wait(&[(0, 1)])?;
            deregister_window(&comm, awaited.window)?;
            cx.barrier()
        })?;
    } else {
        cx.barrier()?;
    }
    if cx.rank() == 0 {
        refuses_each(cx, &[("a put into a deregistered window", &|| code_of(put(&gone)))])?;
        let message = comm.handle().last_error();
        ensure!(
            message.contains("rank 1 has deregistered"),
            "{message:?} does not name the target"
        );
        put(&awaited).and_then(|()| comm.wait_for(cx.stream()))?;
    } else if cx.rank() == 1 {
        comm.wait_for(cx.stream())?;
        expect_bytes(cx, &awaited.memory, 0, &data(0, 0, len))?;
        expect_bytes(cx, &gone.memory, 0, &vec![FILL; len])?;
    }
    source.free(&comm)?;
    [gone, awaited].into_iter().try_for_each(|it| mem_free(cx, it.memory))
}

/// Rank 1 sends one signal of the two that each other rank waits for, or none.
pub fn peer_leaves(cx: &Context, leave: fn(Handle) -> Result<()>) -> Result<()> {
    for has_signalled in [false, true] {
        let comm = Comm::new(cx)?;
        let (calls, mut others) = (Calls::of(&comm), (0..cx.ranks).filter(|&rank| rank != 1));
        cx.case(format_args!("rank 1 leaves, having signalled: {has_signalled}"));
        if cx.rank() == 1 {
            if has_signalled {
                others.try_for_each(|peer| calls.signal(peer))?;
                comm.wait_for(cx.stream())?;
                thread::sleep(HEAD_START);
            }
            leave(comm.handle())?;
            cx.barrier()?;
        } else {
            expect_blame(&comm, calls.wait(&[(1, 2)]), 1)?;
            ensure!(comm.handle().last_error().contains("a wait for 2 signals from rank 1"));
            abort_all(&comm)?;
        }
    }
    Ok(())
}

/// Rank 1 aborts while all the others keep putting.
pub fn nothing_after_abort(cx: &Context) -> Result<()> {
    let (comm, len) = (Comm::new(cx)?, 2 * MIB);
    let (calls, both) = (Calls::of(&comm), Exposed::new(&comm, len, SYMMETRIC)?);
    if cx.rank() == 1 {
        calls.wait(&Vec::from_iter((0..cx.ranks).filter(|&it| it != 1).map(|peer| (peer, 3))))?;
        comm.wait_for(cx.stream())?;
        comm.handle().abort()?;
        both.memory.upload(0, &vec![0; len], cx.stream())?;
        cx.barrier()?;
        expect_bytes(cx, &both.memory, 0, &vec![0; len])?;
    } else {
        let put = || calls.put((both.memory.at(0), len), 1, (both.window, 0));
        while put().and_then(|()| comm.wait_for(cx.stream())).is_ok() {}
        expect_blame(&comm, put(), 1)?;
        abort_all(&comm)?;
    }
    cx.barrier()?;
    mem_free(cx, both.memory)
}

pub fn abort_ends_a_wait(cx: &Context) -> Result<()> {
    let comm = Comm::new(cx)?;
    if cx.rank() == 0 {
        let handle = comm.handle();
        let abort_soon = move || {
            thread::sleep(HEAD_START);
            handle.abort()
        };
        let early = cx.runtime.is_gpu().then(|| Calls::of(&comm).wait(&[(1, 1)])).transpose()?;
        let aborter = thread::spawn(abort_soon);
        ensure!(early.is_some() || Calls::of(&comm).wait(&[(1, 1)]).is_err(), "the wait succeeded");
        cx.stream().synchronize()?;
        aborter.join().expect("abort does not panic")?;
    }
    cx.barrier()
}

/// A wait that can never end is an error.
pub fn deadlock(cx: &Context) -> Result<()> {
    let comm = Comm::new(cx)?;
    if cx.rank() < 2 {
        let (calls, peer) = (Calls::of(&comm), 1 - cx.rank());
        let enqueued = group(cx.api, || calls.wait(&[(peer, 1)]).and_then(|()| calls.signal(peer)));
        let message = expect_failure(&comm, enqueued, ResultCode::INVALID_USAGE)?;
        ensure!(message.contains("a wait for a signal from rank"), "{message:?} names no wait");
    }
    abort_all(&comm)
}
