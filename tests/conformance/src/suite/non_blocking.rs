//! Communicators whose calls go on in the background while the caller polls.

use std::thread;

use anyhow::{Result, ensure};
use oxccl_harness::api::{Config, ResultCode};

use super::failures::{HEAD_START, sum};
use crate::catalog::{Catalog, Layout};
use crate::rig::{Comm, Context, Team, code_of, expect_code, group, init_with};
use crate::rig::{non_blocking, refuses, refuses_each};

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
fn expect_busy(team: &Team) -> Result<()> {
    let (cx, comm) = (team.cx, team.comm());
    expect_code(cx.api, "the state with a rank missing", comm.async_error()?, IN_PROGRESS)?;
    let batch = team.batch(vec![sum(&mut cx.generator(), 100)])?;
    refuses_each(
        cx,
        &[
            ("an all-reduce while in progress", &|| code_of(team.enqueue_all(&batch))),
            ("ncclCommFinalize while in progress", &|| comm.finalize()),
        ],
    )?;
    let (_, code) = comm.start_split(0, 0, None)?;
    expect_code(cx.api, "a split while in progress", code, ResultCode::INVALID_ARGUMENT)?;
    expect_code(cx.api, "the state after the refusals", comm.async_error()?, IN_PROGRESS)?;
    batch.verify_untouched()
}

fn late_init(cx: &Context) -> Result<()> {
    for late in [0, cx.ranks - 1] {
        let id = cx.unique_id()?;
        let init = || init_with(cx, id, cx.rank(), non_blocking());
        let comm = staggered(cx, late, init, |&comm| expect_busy(&Team::of(cx, vec![comm])))?;
        comm.complete("the init", IN_PROGRESS)?;
        Team::of(cx, vec![comm]).check()?;
    }
    Ok(())
}

fn aborted_init(cx: &Context) -> Result<()> {
    for (missing, at_once) in [(0, false), (cx.ranks - 1, false), (cx.ranks - 1, true)] {
        cx.case(format_args!("aborting an init without rank {missing} (at once: {at_once})"));
        let id = cx.unique_id()?;
        if cx.rank() != missing {
            let (comm, code) = init_with(cx, id, cx.rank(), non_blocking())?;
            expect_code(cx.api, "the init", code, IN_PROGRESS)?;
            if !at_once {
                thread::sleep(HEAD_START);
            }
            comm.abort()?;
        }
    }
    Team::with_config(cx, non_blocking())?.check()
}

/// Every rank claims to be rank 0, but only two call, so that both are heard.
fn failed_init(cx: &Context) -> Result<()> {
    let id = cx.unique_id()?;
    if cx.rank() >= 2 {
        return Ok(());
    }
    let (comm, _) = init_with(cx, id, 0, non_blocking())?;
    let (state, message) = (comm.settled_state()?, comm.last_error());
    ensure!(state != ResultCode::SUCCESS, "two ranks joined as rank 0");
    ensure!(message.contains("rank"), "{message:?} does not say what is wrong with the ranks");
    comm.abort()
}

fn mixed_modes(cx: &Context) -> Result<()> {
    let (blocking, polled) = (Team::new(cx)?, Team::with_config(cx, non_blocking())?);
    let batch = blocking.batch(vec![sum(&mut cx.generator(), 100)])?;
    if cx.rank() == 0 {
        for teams in [[&blocking, &polled], [&polled, &blocking]] {
            refuses(cx, "a group of both modes", ResultCode::INVALID_ARGUMENT, || {
                code_of(group(cx.api, || teams.iter().try_for_each(|t| t.enqueue_all(&batch))))
            })?;
        }
    }
    blocking.check()?;
    polled.check()?;
    batch.verify_untouched()?;
    // The mode is each rank's own affair.
    let own_mode = Config { blocking: (cx.rank() % 2) as _, ..Config::default() };
    Team::with_config(cx, own_mode)?.check()
}

fn late_split(cx: &Context) -> Result<()> {
    let mut parent = Team::with_config(cx, non_blocking())?;
    // The second round splits the child, which must have inherited the mode.
    for late in [cx.ranks - 1, 0] {
        let split = || parent.comm().start_split(0, 0, None);
        let slot = staggered(cx, late, split, |slot| {
            ensure!(slot.get().is_null(), "the new handle is not NULL while a rank is missing");
            expect_busy(&parent)
        })?;
        parent.comm().complete("the split", IN_PROGRESS)?;
        let child = Team::of(cx, vec![Comm::adopt(cx.api, slot.get())?]);
        child.check()?;
        parent.check()?;
        parent = child;
    }
    Ok(())
}

fn aborted_split(cx: &Context) -> Result<()> {
    let parent = Team::with_config(cx, non_blocking())?;
    cx.barrier()?;
    cx.case("aborting a split that the last rank never calls");
    let mut pending = None;
    if cx.rank() != cx.ranks - 1 {
        let (slot, code) = parent.comm().start_split(0, 0, None)?;
        expect_code(cx.api, "the split", code, IN_PROGRESS)?;
        thread::sleep(HEAD_START);
        parent.comm().abort()?;
        pending = Some(slot);
    }
    Team::new(cx)?.check()?;
    ensure!(pending.is_none_or(|slot| slot.get().is_null()), "an aborted split gave a handle");
    Ok(())
}

/// NCCL 2.25 crashed here, following a stale group link in `ncclCommFinalize`.
fn unused_child(cx: &Context) -> Result<()> {
    for order in [[0, 1], [1, 0]] {
        let first = Team::with_config(cx, non_blocking())?;
        let second = first.split(Some(non_blocking()), |rank| (0, rank as _))?.remove(0);
        first.run(sum(&mut cx.generator(), 4))?;
        cx.case(format_args!("finalizing, then destroying, in the order {order:?}"));
        let comms = order.map(|index| [first.comm(), second.comm()][index]);
        comms.iter().try_for_each(|comm| comm.complete("ncclCommFinalize", comm.finalize()))?;
        comms.into_iter().try_for_each(Comm::destroy)?;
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
        cx.stations.iter().try_for_each(|station| {
            cx.runtime.set_device(station.device)?;
            let (result, code) = call(station.rank)?;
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
        parents.iter().try_for_each(|comm| comm.complete("the init", IN_PROGRESS))?;
        let slots = start_each(cx, grouped, |rank| parents[rank].start_split(0, 0, None))?;
        parents.iter().try_for_each(|comm| comm.complete("the split", IN_PROGRESS))?;
        let children = slots.iter().map(|slot| Comm::adopt(cx.api, slot.get()));
        Team::of(cx, children.collect::<Result<_>>()?).check()?;
        Team::of(cx, parents).check()?;
    }
    Ok(())
}
