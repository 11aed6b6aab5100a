//! Communicators whose calls go on in the background while the caller polls.

use std::thread;

use anyhow::{Result, ensure};
use oxccl_harness::api::{Config, ResultCode};

use super::failures::{HEAD_START, sum};
use crate::catalog::{Catalog, Layout};
use crate::fixture::{Comm, Context, Handle, code_of, expect_code, group, init_with};
use crate::fixture::{non_blocking, refuses, refuses_each};

const IN_PROGRESS: ResultCode = ResultCode::IN_PROGRESS;

pub fn register(catalog: &mut Catalog) {
    let ranks = catalog.typical_rank_count();
    catalog.add_own(
        "non_blocking",
        ranks,
        &[
            ("init_with_a_rank_late", late_init),
            ("abort_with_a_rank_missing", aborted_init),
            ("a_failed_init_shows_in_the_state", failed_init),
            ("mixed_modes", mixed_modes),
            ("split_with_a_rank_late", late_split),
            ("abort_during_a_split", aborted_split),
            ("teardown_with_an_unused_child", unused_child),
        ],
    );
    catalog.add_as(Layout::OneThread, "non_blocking::init_and_split", ranks, from_one_thread);
}

/// Makes a call on every rank, but on `late` only after the others have run `meanwhile`.
fn staggered<T>(
    cx: &Context,
    late: usize,
    call: impl FnOnce() -> Result<(T, ResultCode)>,
    meanwhile: impl FnOnce(&T) -> Result<()>,
) -> Result<T> {
    cx.case(format_args!("a call to which rank {late} is late"));
    if cx.rank() == late {
        cx.barrier()?;
    }
    let (made, code) = call()?;
    expect_code(cx.api, "the call", code, IN_PROGRESS)?;
    if cx.rank() != late {
        thread::sleep(HEAD_START);
        meanwhile(&made)?;
        cx.barrier()?;
    }
    Ok(made)
}

/// Checks that a call is in progress, and that the communicator takes no other.
fn expect_busy(comm: &Comm) -> Result<()> {
    let (cx, handle) = (comm.cx, comm.handle());
    expect_code(cx.api, "the state with a rank missing", handle.async_error()?, IN_PROGRESS)?;
    let batch = comm.batch(vec![sum(&mut cx.generator(), 100)])?;
    refuses_each(
        cx,
        &[
            ("an all-reduce while in progress", &|| code_of(comm.enqueue_all(&batch))),
            ("ncclCommFinalize while in progress", &|| handle.finalize()),
        ],
    )?;
    let (_, code) = handle.start_split(0, 0, None)?;
    expect_code(cx.api, "a split while in progress", code, ResultCode::INVALID_ARGUMENT)?;
    expect_code(cx.api, "the state after the refusals", handle.async_error()?, IN_PROGRESS)?;
    batch.verify_untouched()
}

fn late_init(cx: &Context) -> Result<()> {
    for late in [0, cx.ranks - 1] {
        let id = cx.unique_id()?;
        let init = || init_with(cx, id, cx.rank(), non_blocking());
        let handle = staggered(cx, late, init, |&handle| expect_busy(&Comm::of(cx, vec![handle])))?;
        handle.complete("the init", IN_PROGRESS)?;
        Comm::of(cx, vec![handle]).check()?;
    }
    Ok(())
}

fn aborted_init(cx: &Context) -> Result<()> {
    for (missing, at_once) in [(0, false), (cx.ranks - 1, false), (cx.ranks - 1, true)] {
        cx.case(format_args!("aborting an init without rank {missing} (at once: {at_once})"));
        let id = cx.unique_id()?;
        if cx.rank() != missing {
            let (handle, code) = init_with(cx, id, cx.rank(), non_blocking())?;
            expect_code(cx.api, "the init", code, IN_PROGRESS)?;
            if !at_once {
                thread::sleep(HEAD_START);
            }
            handle.abort()?;
        }
    }
    Comm::with_config(cx, non_blocking())?.check()
}

/// Every rank claims to be rank 0, but only two call, so that both are heard.
fn failed_init(cx: &Context) -> Result<()> {
    let id = cx.unique_id()?;
    if cx.rank() >= 2 {
        return Ok(());
    }
    let (handle, _) = init_with(cx, id, 0, non_blocking())?;
    let (state, message) = (handle.settled_state()?, handle.last_error());
    ensure!(state != ResultCode::SUCCESS, "two ranks joined as rank 0");
    ensure!(message.contains("rank"), "{message:?} does not say what is wrong with the ranks");
    handle.abort()
}

fn mixed_modes(cx: &Context) -> Result<()> {
    let (blocking, polled) = (Comm::new(cx)?, Comm::with_config(cx, non_blocking())?);
    let batch = blocking.batch(vec![sum(&mut cx.generator(), 100)])?;
    if cx.rank() == 0 {
        for comms in [[&blocking, &polled], [&polled, &blocking]] {
            refuses(cx, "a group of both modes", ResultCode::INVALID_ARGUMENT, || {
                code_of(group(cx.api, || comms.iter().try_for_each(|t| t.enqueue_all(&batch))))
            })?;
        }
    }
    blocking.check()?;
    polled.check()?;
    batch.verify_untouched()?;
    // The mode is each rank's own choice.
    let own_mode = Config { blocking: (cx.rank() % 2) as _, ..Config::default() };
    Comm::with_config(cx, own_mode)?.check()
}

fn late_split(cx: &Context) -> Result<()> {
    let mut parent = Comm::with_config(cx, non_blocking())?;
    // The second round splits the child, which must have inherited the mode.
    for late in [cx.ranks - 1, 0] {
        let split = || parent.handle().start_split(0, 0, None);
        let slot = staggered(cx, late, split, |slot| {
            ensure!(slot.get().is_null(), "the new handle is not NULL while a rank is missing");
            expect_busy(&parent)
        })?;
        parent.handle().complete("the split", IN_PROGRESS)?;
        let child = Comm::of(cx, vec![Handle::adopt(cx.api, slot.get())?]);
        child.check()?;
        parent.check()?;
        parent = child;
    }
    Ok(())
}

fn aborted_split(cx: &Context) -> Result<()> {
    let parent = Comm::with_config(cx, non_blocking())?;
    cx.barrier()?;
    cx.case("aborting a split that the last rank never calls");
    let mut pending = None;
    if cx.rank() != cx.ranks - 1 {
        let (slot, code) = parent.handle().start_split(0, 0, None)?;
        expect_code(cx.api, "the split", code, IN_PROGRESS)?;
        thread::sleep(HEAD_START);
        parent.handle().abort()?;
        pending = Some(slot);
    }
    Comm::new(cx)?.check()?;
    ensure!(pending.is_none_or(|slot| slot.get().is_null()), "an aborted split gave a handle");
    Ok(())
}

/// NCCL 2.25 crashed here, following a stale group link in `ncclCommFinalize`.
fn unused_child(cx: &Context) -> Result<()> {
    for order in [[0, 1], [1, 0]] {
        let first = Comm::with_config(cx, non_blocking())?;
        let second = first.split(Some(non_blocking()), |rank| (0, rank as _))?.remove(0);
        first.run(sum(&mut cx.generator(), 4))?;
        cx.case(format_args!("finalizing, then destroying, in the order {order:?}"));
        let handles = order.map(|index| [first.handle(), second.handle()][index]);
        handles
            .iter()
            .try_for_each(|handle| handle.complete("ncclCommFinalize", handle.finalize()))?;
        handles.into_iter().try_for_each(Handle::destroy)?;
    }
    Ok(())
}

/// Makes a call for each rank. In a group, only its end may report that they are in progress.
fn start_each<T>(
    cx: &Context,
    grouped: bool,
    call: impl Fn(usize) -> Result<(T, ResultCode)>,
) -> Result<Vec<T>> {
    let (mut made, want) = (Vec::new(), if grouped { ResultCode::SUCCESS } else { IN_PROGRESS });
    let mut calls = || {
        cx.workspaces.iter().try_for_each(|workspace| {
            cx.runtime.set_device(workspace.device)?;
            let (result, code) = call(workspace.rank)?;
            made.push(result);
            expect_code(cx.api, "a rank's call", code, want)
        })
    };
    if grouped {
        let mut inside = Ok(());
        let ended = code_of(group(cx.api, || {
            inside = calls();
            Ok(())
        }));
        inside?;
        expect_code(cx.api, "ncclGroupEnd", ended, IN_PROGRESS)?;
    } else {
        calls()?;
    }
    Ok(made)
}

/// No call waits, so one thread may drive all ranks even without a group.
fn from_one_thread(cx: &Context) -> Result<()> {
    for grouped in [true, false] {
        cx.case(format_args!("init and split, grouped: {grouped}"));
        let id = cx.unique_id()?;
        let parents = start_each(cx, grouped, |rank| init_with(cx, id, rank, non_blocking()))?;
        parents.iter().try_for_each(|handle| handle.complete("the init", IN_PROGRESS))?;
        let slots = start_each(cx, grouped, |rank| parents[rank].start_split(0, 0, None))?;
        parents.iter().try_for_each(|handle| handle.complete("the split", IN_PROGRESS))?;
        let children = slots.iter().map(|slot| Handle::adopt(cx.api, slot.get()));
        Comm::of(cx, children.collect::<Result<_>>()?).check()?;
        Comm::of(cx, parents).check()?;
    }
    Ok(())
}
