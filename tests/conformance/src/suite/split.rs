//! `ncclCommSplit` on blocking communicators.

use std::ffi::c_int;
use std::ptr;

use anyhow::{Result, ensure};
use oxccl_harness::api::{Config, ResultCode};

use super::queries::channels;
use crate::catalog::{Catalog, Layout};
use crate::fixture::{Comm, Context, Handle, NO_COLOR, Slot, expect_code, exported};
use crate::fixture::{group, refuses_each, with_ctas};

pub fn register(catalog: &mut Catalog) {
    // Four ranks are the fewest that make two children with peers.
    let ranks = catalog.rank_count_near(4);
    catalog.add("split::colours_and_keys", ranks, colours_and_keys);
    catalog.add_as(Layout::OneThread, "split::colours_and_keys", ranks, colours_and_keys);
    catalog.add_own(
        "split",
        ranks,
        &[
            ("config_inheritance", inheritance),
            ("nested_with_parents_destroyed_first", nested),
            ("two_in_a_group", two_in_a_group),
            ("a_peer_that_left", peer_left),
            ("bad_arguments", bad_arguments),
        ],
    );
}

fn colours_and_keys(cx: &Context) -> Result<()> {
    let parent = Comm::new(cx)?;
    let places: [fn(c_int) -> (c_int, c_int); 6] = [
        |rank| (rank % 2, -rank),
        // Ties go to the lower old rank.
        |rank| (c_int::MAX, (rank + 1) % 2),
        |rank| (0, if rank == 0 { c_int::MAX } else { c_int::MIN }),
        |rank| (if rank == 0 { NO_COLOR } else { 7 }, 0),
        |_| (NO_COLOR, 0),
        |rank| (rank, 0),
    ];
    for place in places {
        let children = parent.split(None, |rank| place(rank as c_int))?;
        children.iter().try_for_each(Comm::check)?;
        parent.check()?;
    }
    Ok(())
}

fn inheritance(cx: &Context) -> Result<()> {
    let (default, parent) = (channels(&Comm::new(cx)?)?, Comm::with_config(cx, with_ctas(3))?);
    for (config, want) in [(None, 3), (Some(with_ctas(2)), 2), (Some(Config::default()), default)] {
        let child = parent.reversed(config)?;
        let got = channels(&child)?;
        ensure!(got == want, "a child with {config:?} has {got} channels, want {want}");
        child.check()?;
    }
    Ok(())
}

/// Nothing keeps a quick rank from destroying the parent while a slow one is still in the split.
fn nested(cx: &Context) -> Result<()> {
    let mut comm = Comm::new(cx)?;
    while comm.members.len() > 1 {
        let place = |rank| (if rank == 1 { NO_COLOR } else { 0 }, -(rank as c_int));
        let child = comm.split(None, place)?.remove(0);
        comm.handles.into_iter().try_for_each(Handle::destroy)?;
        child.check()?;
        comm = child;
    }
    Ok(())
}

fn two_in_a_group(cx: &Context) -> Result<()> {
    let (parent, rank, mut slots) = (Comm::new(cx)?, cx.rank() as c_int, Vec::new());
    cx.case("two splits of one parent in a group");
    group(cx.api, || {
        [rank, -rank].into_iter().try_for_each(|key| {
            let (slot, code) = parent.handle().start_split(0, key, None)?;
            slots.push(slot);
            Ok(cx.api.check("ncclCommSplit", code)?)
        })
    })?;
    let orders = [(0..cx.ranks).collect(), (0..cx.ranks).rev().collect()];
    for (slot, members) in slots.into_iter().zip(orders) {
        Comm { cx, members, handles: vec![Handle::adopt(cx.api, slot.get())?] }.check()?;
    }
    Ok(())
}

fn peer_left(cx: &Context) -> Result<()> {
    let parent = Comm::new(cx)?;
    cx.case("splitting a communicator that the last rank destroys");
    if cx.rank() == cx.ranks - 1 {
        return parent.handle().destroy();
    }
    let (slot, code) = parent.handle().start_split(0, 0, None)?;
    expect_code(cx.api, "ncclCommSplit", code, ResultCode::REMOTE_ERROR)?;
    ensure!(slot.get().is_null(), "the failed split left a handle");
    Ok(())
}

/// Only rank 0 makes them, so one that counted as a split would put it out of step.
fn bad_arguments(cx: &Context) -> Result<()> {
    let (parent, split) = (Comm::new(cx)?, exported(cx.api.comm_split)?);
    // SAFETY: each pointer is valid or NULL, which the library must refuse.
    let call = |handle, new| unsafe { split(handle, 0, 0, new, ptr::null_mut()) };
    if cx.rank() == 0 {
        refuses_each(
            cx,
            &[
                ("a NULL parent", &|| call(ptr::null_mut(), Slot::new().pointer())),
                ("a NULL result", &|| call(parent.handle().raw, ptr::null_mut())),
            ],
        )?;
    }
    parent.reversed(None)?.check()
}
