//! Going on without some ranks: `ncclCommShrink` and `ncclCommRevoke`.

use std::ffi::c_int;
use std::{ptr, thread};

use anyhow::{Result, ensure};
use oxccl_harness::api::{Api, ResultCode};

use super::MIB;
use super::failures::{HEAD_START, expect_blame, sum};
use super::queries::channels;
use crate::catalog::Catalog;
use crate::fixture::{Batch, Comm, Context, Handle, Slot, code_of, expect_code, exported};
use crate::fixture::{non_blocking, refuses, refuses_each, with_ctas};

pub const SHRINK_DEFAULT: c_int = 0;
pub const SHRINK_ABORT: c_int = 1;

pub fn register(catalog: &mut Catalog) {
    catalog.add_own(
        "shrink",
        catalog.rank_count_near(4),
        &[
            ("keeps_the_order_and_the_parent", keeps_order),
            ("non_blocking_and_repeated", repeated),
            ("the_abort_flag_ends_pending_work", abort_flag),
            ("bad_arguments", bad_arguments),
        ],
    );
    catalog.add_own(
        "revoke",
        catalog.typical_rank_count(),
        &[("ends_pending_work", revoke_pending), ("fails_a_waiting_peer", revoke_fails_peer)],
    );
}

fn shrink_one(
    api: &'static Api,
    parent: Handle,
    excluded: &[usize],
    flags: c_int,
) -> Result<Handle> {
    let (shrink, slot) = (exported(api.comm_shrink)?, Slot::new());
    let list = Vec::from_iter(excluded.iter().map(|&rank| rank as c_int));
    let (count, config) = (list.len() as c_int, ptr::null_mut());
    // SAFETY: the slot lasts, and the list is read only during the call.
    let code = unsafe { shrink(parent.raw, list.as_ptr(), count, slot.pointer(), config, flags) };
    parent.complete("ncclCommShrink", code)?;
    Handle::adopt(api, slot.get())
}

/// The communicator of those ranks of `parent` that are not `excluded`. Only they make the call.
pub fn shrink<'a>(parent: &Comm<'a>, excluded: &[usize], flags: c_int) -> Result<Comm<'a>> {
    let cx = parent.cx;
    cx.case(format_args!("shrinking {:?} by its ranks {excluded:?}", parent.members));
    let kept = (0..parent.members.len()).filter(|rank| !excluded.contains(rank));
    let members = Vec::from_iter(kept.map(|rank| parent.members[rank]));
    let own = members.contains(&cx.rank());
    let handle = own.then(|| shrink_one(cx.api, parent.handle(), excluded, flags)).transpose()?;
    Ok(Comm { cx, members, handles: Vec::from_iter(handle) })
}

fn keeps_order(cx: &Context) -> Result<()> {
    let (parent, last) = (Comm::with_config(cx, with_ctas(3))?, cx.ranks - 1);
    // The same list comes twice, and the last is unsorted.
    for excluded in [&[0][..], &[0], &[last], &[last - 1, 0]] {
        if excluded.len() >= cx.ranks {
            continue;
        }
        let child = shrink(&parent, excluded, SHRINK_DEFAULT)?;
        child.check()?;
        if !child.handles.is_empty() {
            ensure!(channels(&child)? == 3, "the child did not inherit the config");
        }
    }
    parent.check()?;
    // Ranks that sat some shrinks out must still be in step for a split.
    parent.reversed(None)?.check()
}

fn repeated(cx: &Context) -> Result<()> {
    let mut comm = Comm::with_config(cx, non_blocking())?;
    while comm.members.len() > 1 {
        cx.barrier()?;
        let child = shrink(&comm, &[comm.members.len() / 2], SHRINK_DEFAULT)?;
        comm.handles.into_iter().try_for_each(Handle::destroy)?;
        child.check()?;
        comm = child;
    }
    Ok(())
}

/// Starts work that cannot finish, and checks that `stop` ends it.
pub fn interrupt<T: Send>(
    comm: &Comm,
    batch: &Batch,
    stop: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let cx = comm.cx;
    let stopped = if cx.runtime.is_gpu() {
        comm.enqueue_all(batch)?;
        thread::sleep(HEAD_START);
        ensure!(!cx.stream().is_done()?, "the operation finished without its peers");
        stop()
    } else {
        thread::scope(|scope| {
            let stopper = scope.spawn(|| {
                thread::sleep(HEAD_START);
                stop()
            });
            ensure!(comm.enqueue_all(batch).is_err(), "the call succeeded without its peers");
            stopper.join().expect("stopping does not panic")
        })
    }?;
    cx.stream().synchronize()?;
    batch.verify_guards()?;
    Ok(stopped)
}

fn abort_flag(cx: &Context) -> Result<()> {
    for bytes in [100, MIB] {
        let parent = Comm::new(cx)?;
        cx.case(format_args!("shrinking during a sum of {bytes} bytes that rank 0 never calls"));
        if cx.rank() != 0 {
            let (api, handle) = (cx.api, parent.handle());
            let batch = parent.batch(vec![sum(&mut cx.generator(), bytes)])?;
            let stop = move || shrink_one(api, handle, &[0], SHRINK_ABORT);
            let handles = vec![interrupt(&parent, &batch, stop)?];
            Comm { cx, members: (1..cx.ranks).collect(), handles }.check()?;
        }
    }
    Ok(())
}

fn bad_arguments(cx: &Context) -> Result<()> {
    let (comm, shrink) = (Comm::new(cx)?, exported(cx.api.comm_shrink)?);
    let (revoke, handle, null) =
        (exported(cx.api.comm_revoke)?, comm.handle().raw, ptr::null_mut());
    let (new, config, past) = (Slot::new().pointer(), ptr::null_mut(), cx.ranks as c_int);
    if cx.rank() == 0 {
        // SAFETY: each pointer is valid or NULL, which the library must refuse. With the abort
        // flag, a refusal that came too late would leave the communicator stopped.
        unsafe {
            refuses_each(
                cx,
                &[
                    ("a NULL parent", &|| shrink(null, &1, 1, new, config, SHRINK_ABORT)),
                    ("a NULL list", &|| shrink(handle, ptr::null(), 1, new, config, SHRINK_ABORT)),
                    ("an empty list", &|| shrink(handle, &1, 0, new, config, SHRINK_ABORT)),
                    ("excluding itself", &|| shrink(handle, &0, 1, new, config, SHRINK_ABORT)),
                    ("excluding -1", &|| shrink(handle, &-1, 1, new, config, SHRINK_ABORT)),
                    ("excluding no rank", &|| shrink(handle, &past, 1, new, config, SHRINK_ABORT)),
                    ("a NULL result", &|| shrink(handle, &1, 1, null.cast(), config, SHRINK_ABORT)),
                    ("shrink flags 3", &|| shrink(handle, &1, 1, new, config, 3)),
                    ("revoke flags 1", &|| revoke(handle, 1)),
                ],
            )
        }?;
    }
    comm.check()
}

pub fn revoke(api: &Api, handle: Handle) -> Result<()> {
    // SAFETY: the call takes no pointer but the handle.
    Ok(api.check("ncclCommRevoke", unsafe { exported(api.comm_revoke)?(handle.raw, 0) })?)
}

/// A revoked communicator carries nothing more, but is in good order and can have children.
fn revoke_pending(cx: &Context) -> Result<()> {
    let comm = Comm::new(cx)?;
    let (api, handle) = (cx.api, comm.handle());
    let batch = comm.batch(vec![sum(&mut cx.generator(), MIB)])?;
    cx.case("revoking during a sum that only rank 0 calls");
    if cx.rank() == 0 {
        interrupt(&comm, &batch, move || revoke(api, handle))?;
    }
    cx.barrier()?;
    if cx.rank() != 0 {
        revoke(api, handle)?;
    }
    expect_code(api, "the state after it", handle.async_error()?, ResultCode::SUCCESS)?;
    let all_reduce = || code_of(comm.enqueue_all(&batch));
    refuses(cx, "an all-reduce after it", ResultCode::INVALID_USAGE, all_reduce)?;
    refuses_each(
        cx,
        &[
            ("a second revoke", &|| code_of(revoke(api, handle))),
            ("ncclCommFinalize after it", &|| handle.finalize()),
        ],
    )?;
    comm.reversed(None)?.check()?;
    shrink(&comm, &[0], SHRINK_DEFAULT)?.check()?;
    handle.destroy()
}

fn revoke_fails_peer(cx: &Context) -> Result<()> {
    let (comm, last) = (Comm::new(cx)?, cx.ranks - 1);
    let batch = comm.batch(vec![cx.generator().transfer(last, 0, 100)])?;
    cx.case("receiving from a rank that revokes");
    if cx.rank() == last {
        revoke(cx.api, comm.handle())?;
    } else if cx.rank() == 0 {
        expect_blame(&comm, comm.enqueue_all(&batch), last)?;
        revoke(cx.api, comm.handle())?;
        cx.stream().synchronize()?;
    }
    comm.reversed(None)?.check()
}
