//! The calls of `c10d/nccl2`, the default back end from PyTorch 2.15.

use std::ffi::c_int;
use std::ptr;

use anyhow::{Result, anyhow};
use oxccl_harness::api::{Config, DataType, ResultCode, UniqueId};

use super::tensors::{by_roots, by_transfers, on_tensors, token};
use crate::case::{Kind, Op, OperatorKind, Placement};
use crate::fixture::{Comm, Context, Handle, NO_COLOR, Slot, exported, non_blocking};
use crate::suite::shrink::{SHRINK_ABORT, interrupt, revoke};
use crate::suite::{KIB, MIB};

/// Every communicator has its group's name.
fn named(config: Config) -> Config {
    Config { comm_name: c"0".as_ptr(), ..config }
}

/// After `ProcessGroupNCCL.cpp`, which destroys a communicator without finalizing it.
pub fn collectives(cx: &Context) -> Result<()> {
    use DataType::*;
    let (comm, mut generator) = (Comm::with_config(cx, named(Config::default()))?, cx.generator());
    comm.check_queries()?;
    for data_type in [Bfloat16, Float32, Int64] {
        for kind in [Kind::AllReduce, Kind::Reduce, Kind::Bcast] {
            let op = on_tensors(&mut generator, kind, data_type, 1001);
            comm.run(Op { placement: Placement::InPlace, ..op })?;
        }
        for kind in [Kind::AllGather, Kind::ReduceScatter, Kind::AllToAll] {
            let op = on_tensors(&mut generator, kind, data_type, 1001);
            comm.run(Op { rccl_spelling: false, ..op })?;
        }
        // These are the forms that take lists of tensors.
        by_roots(&comm, &mut generator, data_type, true, |_| 1001)?;
    }
    let scaled = OperatorKind::PreMulSum { on_device: false };
    comm.run(generator.op_with(Kind::ReduceScatter, scaled, Float32, 1001).aligned())?;
    // An uneven all-to-all sends its empty parts too.
    by_transfers(&comm, &mut generator, |from, to| Some((from + 2 * to) % 3 * 5 * KIB))?;
    for to in 1..cx.ranks {
        cx.case("a send, and its receive, each in a group of its own");
        comm.run_as_group(vec![generator.transfer(to - 1, to, 100 * KIB)])?;
    }
    comm.run(token(&mut generator, Placement::InPlace))?;

    // A subgroup's colour is its lowest rank, and the ranks outside it call too.
    let place = |rank| if rank == 0 { (NO_COLOR, 0) } else { (1, rank as c_int - 1) };
    let subgroup = comm.split(Some(named(Config::default())), place)?.remove(0);
    subgroup.check()?;
    subgroup.handles.into_iter().try_for_each(Handle::destroy)?;
    comm.handle().destroy()
}

/// Rank 0's watchdog revokes a sum that no other rank has joined. Then the others revoke too.
fn revoke_during_a_sum(comm: &Comm) -> Result<()> {
    let (cx, handle) = (comm.cx, comm.handle());
    cx.case("revoking during a sum");
    let batch = comm.batch(vec![cx.generator().sized(Kind::AllReduce, MIB)])?;
    let end = move || revoke(handle.api, handle).and_then(|()| handle.settled_state().map(drop));
    if cx.rank() == 0 {
        interrupt(comm, &batch, end)?;
    }
    cx.barrier()?;
    if cx.rank() == 0 { Ok(()) } else { end() }
}

/// Sees to its end a call that makes a communicator from `parent`, which is then aborted.
fn replace(parent: Handle, name: &str, call: impl FnOnce(Slot) -> ResultCode) -> Result<Handle> {
    let slot = Slot::new();
    parent.complete(name, call(slot))?;
    let child = Handle::adopt(parent.api, slot.get())?;
    child.complete(name, ResultCode::IN_PROGRESS)?;
    parent.abort()?;
    Ok(child)
}

/// The other ranks shrink the last one away, and it joins them anew.
fn shrink_and_grow<'a>(old: &Comm<'a>, mut config: Config) -> Result<Comm<'a>> {
    let (cx, api, config) = (old.cx, old.cx.api, &raw mut config);
    let (shrink, grow) = (exported(api.comm_shrink)?, exported(api.comm_grow)?);
    let (ranks, last) = (cx.ranks as c_int, cx.ranks as c_int - 1);
    cx.case("shrinking a revoked communicator");
    let shrunk = if cx.rank() < cx.ranks - 1 {
        // SAFETY: the slot lasts, and the rest is read only during the call.
        Some(replace(old.handle(), "ncclCommShrink", |slot| unsafe {
            shrink(old.handle().raw, &last, 1, slot.pointer(), config, SHRINK_ABORT)
        })?)
    } else {
        old.handle().abort().map(|()| None)?
    };

    cx.case("growing it again");
    let mut id = UniqueId::default();
    if let (0, Some(shrunk)) = (cx.rank(), shrunk) {
        // SAFETY: the pointer is valid for the call.
        let code = unsafe { exported(api.comm_get_unique_id)?(shrunk.raw, &mut id) };
        api.check("ncclCommGetUniqueId", code)?;
    }
    id.0 = cx.share(id.0.into())?.try_into().map_err(|_| anyhow!("rank 0 sent no id"))?;
    // Only the newcomer passes the id.
    let grown = if let Some(shrunk) = shrunk {
        // SAFETY: as for the shrink.
        replace(shrunk, "ncclCommGrow", |slot| unsafe {
            grow(shrunk.raw, ranks, ptr::null(), -1, slot.pointer(), config)
        })?
    } else {
        let slot = Slot::new();
        // SAFETY: as for the shrink.
        let code = unsafe { grow(ptr::null_mut(), ranks, &id, last, slot.pointer(), config) };
        let joined = Handle::adopt(api, slot.get())?;
        joined.complete("a newcomer's ncclCommGrow", code)?;
        joined
    };
    Ok(Comm::of(cx, vec![grown]))
}

/// After `ReconfigureNCCL.cpp`, whose communicators never block. It has two ways to recover.
pub fn reconfigure(cx: &Context) -> Result<()> {
    let config = named(non_blocking());
    let first = Comm::with_config(cx, config)?;
    revoke_during_a_sum(&first)?;
    first.handle().abort()?;
    let second = Comm::with_config(cx, config)?;
    second.check()?;
    revoke_during_a_sum(&second)?;
    shrink_and_grow(&second, config)?.check()
}
