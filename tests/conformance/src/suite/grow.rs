//! Taking in new ranks: `ncclCommGetUniqueId` and `ncclCommGrow`.

use std::ffi::c_int;
use std::ptr;

use anyhow::{Result, anyhow};
use oxccl_harness::api::{Config, UniqueId};

use super::shrink::{SHRINK_DEFAULT, shrink};
use crate::catalog::Catalog;
use crate::fixture::{Comm, Context, Handle, Slot, exported, non_blocking, refuses_each};

pub fn register(catalog: &mut Catalog) {
    catalog.add_own(
        "grow",
        catalog.typical_rank_count(),
        &[
            ("a_rank_at_a_time", |cx| one_by_one(cx, Config::default())),
            ("non_blocking", |cx| one_by_one(cx, non_blocking())),
            ("after_a_shrink", after_a_shrink),
            ("bad_arguments", bad_arguments),
        ],
    );
}

/// Appends the test's ranks `newcomers`. Rank 0 of the test must be in `old`, and makes the id.
fn grow<'a>(old: &Comm<'a>, newcomers: &[usize], all_know_the_id: bool) -> Result<Comm<'a>> {
    let (cx, api) = (old.cx, old.cx.api);
    cx.case(format_args!("growing {:?} by {newcomers:?}", old.members));
    let mut id = UniqueId::default();
    if cx.rank() == 0 {
        // SAFETY: the pointer is valid for the call.
        let code = unsafe { exported(api.comm_get_unique_id)?(old.handle().raw, &mut id) };
        api.check("ncclCommGetUniqueId", code)?;
    }
    id.0 = cx.share(id.0.into())?.try_into().map_err(|_| anyhow!("rank 0 sent no id"))?;

    let (members, slot) = ([&old.members, newcomers].concat(), Slot::new());
    let Some(member) = cx.own_members(&members).pop() else {
        return Ok(Comm { cx, members, handles: Vec::new() });
    };
    let (grow, ranks) = (exported(api.comm_grow)?, members.len() as c_int);
    // SAFETY: the slot lasts, and the id is read only during the call.
    let call = |handle, id, rank| unsafe {
        grow(handle, ranks, id, rank, slot.pointer(), ptr::null_mut())
    };
    if let Some(&parent) = old.handles.first() {
        let id = if all_know_the_id || cx.rank() == 0 { &raw const id } else { ptr::null() };
        parent.complete("ncclCommGrow", call(parent.raw, id, -1))?;
    } else {
        api.check("a newcomer's ncclCommGrow", call(ptr::null_mut(), &id, member.rank as c_int))?;
    }
    Ok(Comm { cx, members, handles: vec![Handle::adopt(api, slot.get())?] })
}

fn one_by_one(cx: &Context, config: Config) -> Result<()> {
    let all = Comm::with_config(cx, config)?;
    let mut comm = shrink(&all, &Vec::from_iter(1..cx.ranks), SHRINK_DEFAULT)?;
    for newcomer in (1..cx.ranks).rev() {
        let grown = grow(&comm, &[newcomer], false)?;
        grown.check()?;
        comm.check()?;
        comm = grown;
    }
    Ok(())
}

/// Ranks that were dropped come back at the end, and the old communicator goes first.
fn after_a_shrink(cx: &Context) -> Result<()> {
    let all = Comm::new(cx)?;
    for dropped in [vec![1], Vec::from_iter((1..cx.ranks).rev())] {
        let rest = shrink(&all, &dropped, SHRINK_DEFAULT)?;
        let grown = grow(&rest, &dropped, true)?;
        rest.handles.into_iter().try_for_each(Handle::destroy)?;
        grown.check()?;
    }
    Ok(())
}

fn bad_arguments(cx: &Context) -> Result<()> {
    let (comm, id, grow) = (Comm::new(cx)?, cx.unique_id()?, exported(cx.api.comm_grow)?);
    let (get_id, handle) = (exported(cx.api.comm_get_unique_id)?, comm.handle().raw);
    let (new, null, config) = (Slot::new().pointer(), ptr::null_mut(), ptr::null_mut());
    let more = cx.ranks as c_int + 1;
    if cx.rank() == 0 {
        // SAFETY: each pointer is valid or NULL, which the library must refuse.
        unsafe {
            refuses_each(
                cx,
                &[
                    ("an id of no communicator", &|| get_id(null, &mut UniqueId::default())),
                    ("an id into NULL", &|| get_id(handle, ptr::null_mut())),
                    ("growing by nothing", &|| grow(handle, more - 1, &id, -1, new, config)),
                    ("growing to -1 ranks", &|| grow(handle, -1, &id, -1, new, config)),
                    ("an old rank with a number", &|| grow(handle, more, &id, 0, new, config)),
                    ("a NULL result", &|| grow(handle, more, &id, -1, null.cast(), config)),
                    ("a newcomer with no id", &|| grow(null, 2, ptr::null(), 1, new, config)),
                    ("a newcomer with no number", &|| grow(null, 2, &id, -1, new, config)),
                    ("a newcomer past the last", &|| grow(null, 2, &id, 2, new, config)),
                ],
            )
        }?;
    }
    comm.reversed(None)?.check()
}
