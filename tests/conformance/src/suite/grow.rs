//! Taking in new ranks: `ncclCommGetUniqueId` and `ncclCommGrow`.

use std::ffi::c_int;
use std::ptr;

use anyhow::{Result, anyhow};
use oxccl_harness::api::{Config, UniqueId};

use super::shrink::{SHRINK_DEFAULT, shrink};
use crate::catalog::Catalog;
use crate::rig::{Comm, Context, Slot, Team, exported, non_blocking, refuses_each};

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
fn grow<'a>(old: &Team<'a>, newcomers: &[usize], all_know_the_id: bool) -> Result<Team<'a>> {
    let (cx, api) = (old.cx, old.cx.api);
    cx.case(format_args!("growing {:?} by {newcomers:?}", old.members));
    let mut id = UniqueId::default();
    if cx.rank() == 0 {
        // SAFETY: the pointer is valid for the call.
        let code = unsafe { exported(api.comm_get_unique_id)?(old.comm().raw, &mut id) };
        api.check("ncclCommGetUniqueId", code)?;
    }
    id.0 = cx.share(id.0.into())?.try_into().map_err(|_| anyhow!("rank 0 sent no id"))?;

    let (members, slot) = ([&old.members, newcomers].concat(), Slot::new());
    let Some(seat) = cx.seats(&members).pop() else {
        return Ok(Team { cx, members, comms: Vec::new() });
    };
    let (grow, ranks) = (exported(api.comm_grow)?, members.len() as c_int);
    // SAFETY: the slot lasts, and the id is read only during the call.
    let call =
        |comm, id, rank| unsafe { grow(comm, ranks, id, rank, slot.pointer(), ptr::null_mut()) };
    if let Some(&parent) = old.comms.first() {
        let id = if all_know_the_id || cx.rank() == 0 { &raw const id } else { ptr::null() };
        parent.complete("ncclCommGrow", call(parent.raw, id, -1))?;
    } else {
        api.check("a newcomer's ncclCommGrow", call(ptr::null_mut(), &id, seat.rank as c_int))?;
    }
    Ok(Team { cx, members, comms: vec![Comm::adopt(api, slot.get())?] })
}

fn one_by_one(cx: &Context, config: Config) -> Result<()> {
    let all = Team::with_config(cx, config)?;
    let mut team = shrink(&all, &Vec::from_iter(1..cx.ranks), SHRINK_DEFAULT)?;
    for newcomer in (1..cx.ranks).rev() {
        let grown = grow(&team, &[newcomer], false)?;
        grown.check()?;
        team.check()?;
        team = grown;
    }
    Ok(())
}

/// Ranks that were dropped come back at the end, and the old communicator goes first.
fn after_a_shrink(cx: &Context) -> Result<()> {
    let all = Team::new(cx)?;
    for dropped in [vec![1], Vec::from_iter((1..cx.ranks).rev())] {
        let rest = shrink(&all, &dropped, SHRINK_DEFAULT)?;
        let grown = grow(&rest, &dropped, true)?;
        rest.comms.into_iter().try_for_each(Comm::destroy)?;
        grown.check()?;
    }
    Ok(())
}

fn bad_arguments(cx: &Context) -> Result<()> {
    let (team, id, grow) = (Team::new(cx)?, cx.unique_id()?, exported(cx.api.comm_grow)?);
    let (get_id, comm) = (exported(cx.api.comm_get_unique_id)?, team.comm().raw);
    let (new, null, config) = (Slot::new().pointer(), ptr::null_mut(), ptr::null_mut());
    let more = cx.ranks as c_int + 1;
    if cx.rank() == 0 {
        // SAFETY: each pointer is valid or NULL, which the library must refuse.
        unsafe {
            refuses_each(
                cx,
                &[
                    ("an id of no communicator", &|| get_id(null, &mut UniqueId::default())),
                    ("an id into NULL", &|| get_id(comm, ptr::null_mut())),
                    ("growing by nothing", &|| grow(comm, more - 1, &id, -1, new, config)),
                    ("growing to -1 ranks", &|| grow(comm, -1, &id, -1, new, config)),
                    ("an old rank with a number", &|| grow(comm, more, &id, 0, new, config)),
                    ("a NULL result", &|| grow(comm, more, &id, -1, null.cast(), config)),
                    ("a newcomer with no id", &|| grow(null, 2, ptr::null(), 1, new, config)),
                    ("a newcomer with no number", &|| grow(null, 2, &id, -1, new, config)),
                    ("a newcomer past the last", &|| grow(null, 2, &id, 2, new, config)),
                ],
            )
        }?;
    }
    team.reversed(None)?.check()
}
