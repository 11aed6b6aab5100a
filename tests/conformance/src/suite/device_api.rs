//! Teams, and device communicators in the layout of each release.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release as ReleaseOrder};

use anyhow::{Result, ensure};
use oxccl_harness::api::{RawComm, ResultCode};
use oxccl_harness::runtime::Backend;

use super::dev_comms::field::*;
use super::dev_comms::{
    DevComm, NEWEST, RCCL_2_28, RELEASES, Release, function, lsa_size, wait_until, word,
};
use super::windows::{deregister_window, mem_alloc, mem_free, register_window};
use crate::catalog::{Body, Catalog, Layout};
use crate::fixture::{Comm, Context, expect_code, exported, group, refuses};
use crate::hosts::Hosts;

pub fn register(catalog: &mut Catalog) {
    let ranks = catalog.typical_rank_count();
    catalog.add_own("device_api", ranks, &[("teams", teams), ("every_release", every_release)]);
    let on_host: [(&str, Body); 4] = [
        ("finding_windows", finding_windows),
        ("refusals", refusals),
        ("ranks_that_differ", ranks_that_differ),
        ("revoke_releases_kernels", revoke_releases_kernels),
    ];
    for (name, body) in on_host {
        catalog.add(&format!("device_api::{name}"), ranks, body).oxccl_only().host_only();
    }
    catalog.add_as(Layout::OneThread, "device_api::in_a_group", ranks, in_a_group).host_only();
    if catalog.options.hosts.is_none() {
        let across: [(&str, Body); 3] =
            [("teams", teams), ("every_release", every_release), ("old_gin", old_gin)];
        for (name, body) in across {
            let test = catalog.add(&format!("device_api::{name}::on_two_hosts"), 4, body);
            test.on(&Hosts::Blocks(2)).oxccl_only().host_only();
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
struct Team([c_int; 3]);

fn teams(cx: &Context) -> Result<()> {
    type Ask = unsafe extern "C" fn(RawComm) -> Team;
    type Convert = unsafe extern "C" fn(RawComm, Team, c_int) -> c_int;
    let comm = Comm::new(cx)?;
    let [rank, ranks, size] = [cx.rank(), cx.ranks, lsa_size(cx)].map(|it| it as c_int);
    let (handle, lsa) = (comm.handle().raw, Team([size, rank % size, 1]));
    let rail = Team([ranks / size, rank / size, size]);
    // SAFETY: these are the calls' types, and the library looks the handle up.
    unsafe {
        for (name, want) in [("World", Team([ranks, rank, 1])), ("Lsa", lsa), ("Rail", rail)] {
            let ask: Ask = function(cx, &format!("ncclTeam{name}"))?;
            let got = [ask(handle), ask(ptr::null_mut())];
            ensure!(got == [want, Team([0; 3])], "{name}: got {got:?}, want {want:?} and none");
        }
        let (to_world, to_lsa): (Convert, Convert) =
            (function(cx, "ncclTeamRankToWorld")?, function(cx, "ncclTeamRankToLsa")?);
        let got =
            [to_world(handle, rail, 0), to_world(handle, lsa, 0), to_lsa(handle, lsa, size - 1)];
        ensure!(got == [rank % size, rank - rank % size, size - 1], "the conversions give {got:?}");
    }
    Ok(())
}

/// What NCCL's kernels do for barrier `index`.
fn lsa_barrier(cx: &Context, made: &DevComm, index: usize) -> Result<()> {
    let [handle, count] = made.get::<[u32; 2]>(made.release.lsa_barrier_at);
    let (size, count) = (lsa_size(cx), count as usize);
    let at = |owner, word: usize| {
        // SAFETY: the word lies in the barriers' buffer, which outlives this call.
        unsafe { AtomicU32::from_ptr((made.resource(handle, owner) + 4 * word) as *mut u32) }
    };
    let own = cx.rank() % size;
    let epoch = at(own, count + index).fetch_add(1, Relaxed) + 1;
    (0..size).for_each(|peer| at(peer, 3 * count + index * size + own).store(epoch, ReleaseOrder));
    let has_come = |peer| at(own, 3 * count + index * size + peer).load(Acquire) >= epoch;
    wait_until("the barrier", || (0..size).all(has_come))
}

fn every_release(cx: &Context) -> Result<()> {
    let (comm, size) = (Comm::new(cx)?, lsa_size(cx));
    let is_hip = cx.runtime.backend() == Backend::Hip;
    let has_stride = super::windows::has_virtual_memory(cx);
    for release in RELEASES.map(|it| if is_hip && it.version < 22900 { RCCL_2_28 } else { it }) {
        cx.case(format_args!("a device communicator of version {}", release.version));
        // Two nodes: the next, the bytes, the alignment, and where the handle goes.
        let handles = [const { AtomicU32::new(u32::MAX) }; 2];
        let second = [0, 8 * size, 1024, handles[1].as_ptr() as usize, 0, 0, 0];
        let first = [second.as_ptr() as usize, 130, 0, handles[0].as_ptr() as usize, 0, 0, 0];
        let mut asked = DevComm::ask(release, &[(LSA_BARRIERS, 32)])?;
        asked.set(RESOURCES, &(first.as_ptr() as usize).to_ne_bytes());
        if release.version == 22809 {
            // As PyTorch 2.11 does.
            asked.set(RAIL_BARRIERS, &32i32.to_ne_bytes());
        }
        if !has_stride {
            let create = || asked.try_create(cx, comm.handle().raw);
            refuses(cx, "RCCL's header on plain memory", ResultCode::INVALID_USAGE, create)?;
            continue;
        }
        let made = asked.create(&comm)?;
        let [rank, ranks, _, lsa_rank, lsa_size, _] = made.get::<[u32; 6]>(release.rank_at);
        let barriers = made.get::<[u32; 2]>(release.lsa_barrier_at)[1];
        let got = [rank, ranks, lsa_rank, lsa_size, barriers].map(|it| it as usize);
        let want = [cx.rank(), cx.ranks, cx.rank() % size, size, 32];
        ensure!(got == want, "the ranks, teams and barriers are {got:?}, want {want:?}");
        let [small, notes] = handles.map(AtomicU32::into_inner);
        ensure!(
            notes % 8 == 0 && small.abs_diff(notes) >= 2,
            "the handles are {small} and {notes}"
        );

        let (own, mut seen) = (cx.rank() % size, vec![0xff; 8 * size]);
        // SAFETY: the buffer is this rank's, and has these bytes.
        let buffer = unsafe { cx.runtime.view(made.resource(notes, own) as *mut _, seen.len()) };
        buffer.download(0, &mut seen, cx.stream())?;
        ensure!(seen.iter().all(|&byte| byte == 0), "the buffer starts as {seen:?}");
        // SAFETY: each rank's buffer has a word for each rank of the team.
        let note = |owner, sender: usize| unsafe { word(made.resource(notes, owner) + 8 * sender) };
        for round in (1..4).filter(|_| !cx.runtime.is_gpu()) {
            lsa_barrier(cx, &made, 0)?;
            (0..size).for_each(|peer| note(peer, own).store(100 * round + rank as u64, Relaxed));
            lsa_barrier(cx, &made, 31)?;
            let got = Vec::from_iter((0..size).map(|peer| note(own, peer).load(Relaxed)));
            let first = 100 * round + (cx.rank() - own) as u64;
            ensure!(got.iter().copied().eq(first..first + size as u64), "the peers stored {got:?}");
        }
        cx.api.check("ncclDevCommDestroy", made.destroy(&comm))?;
        refuses(cx, "a second destroy", ResultCode::INVALID_ARGUMENT, || made.destroy(&comm))?;
    }
    comm.check()
}

fn in_a_group(cx: &Context) -> Result<()> {
    let comm = Comm::new(cx)?;
    let all = comm.handles.iter().map(|_| DevComm::ask(NEWEST, &[(LSA_BARRIERS, 1)]));
    let all = all.collect::<Result<Vec<_>>>()?;
    group(cx.api, || {
        let mut each = all.iter().zip(&comm.handles);
        each.try_for_each(|(it, handle)| {
            Ok(cx.api.check("creating", it.try_create(cx, handle.raw))?)
        })
    })?;
    let ranks = Vec::from_iter(all.iter().map(|it| it.get::<u32>(NEWEST.rank_at) as usize));
    ensure!(ranks == comm.members, "the ranks are {ranks:?}");
    Ok(())
}

/// What `ncclFindWindow` does.
fn find_window(made: &DevComm, address: usize) -> Option<usize> {
    let mut table = made.get::<*const [usize; 97]>(NEWEST.rank_at + 24);
    // SAFETY: a table has 32 entries of three words, and then NULL or the next table.
    while let Some(words) = unsafe { table.as_ref() } {
        if let Some(entry) = words.chunks_exact(3).find(|it| address.wrapping_sub(it[0]) < it[1]) {
            return Some(entry[2]);
        }
        table = words[96] as *const _;
    }
    None
}

fn finding_windows(cx: &Context) -> Result<()> {
    const PAGE: usize = 4096;
    let (comm, memory) = (Comm::new(cx)?, mem_alloc(cx, 34 * PAGE)?);
    let open = |page, len| anyhow::Ok(register_window(&comm, memory.at(page * PAGE), len)?.get());
    let mut windows = vec![open(0, PAGE)?];
    let made = DevComm::ask(NEWEST, &[])?.create(&comm)?;
    for page in 1..34 {
        windows.push(open(page, 100)?);
    }
    deregister_window(&comm, windows[0])?;
    ensure!(find_window(&made, memory.at(0) as usize).is_none(), "a deregistered window is listed");
    windows[0] = open(0, 100)?;
    for (page, &window) in windows.iter().enumerate() {
        let got = [99, 100].map(|at| find_window(&made, memory.at(page * PAGE + at) as usize));
        ensure!(got == [Some(window as usize), None], "page {page} gives {got:x?}");
        deregister_window(&comm, window)?;
    }
    mem_free(cx, memory)
}

fn refusals(cx: &Context) -> Result<()> {
    let (comm, own_version) = (Comm::new(cx)?, cx.api.version()?);
    let name = |version: c_int| format!("2.{}.{}", version / 100 % 100, version % 100);
    let (usage, argument) = (ResultCode::INVALID_USAGE, ResultCode::INVALID_ARGUMENT);
    let (full, rail) = ((CONNECTION, 1), (CONNECTION, 2));
    let of = |version| {
        let mut release = NEWEST;
        release.version = version;
        release
    };
    let cases: [(&str, Release, &[_], _); 13] = [
        ("a newer version", of(23301), &[], usage),
        ("a version that was never released", of(22904), &[], usage),
        ("GIN in 2.28", RELEASES[0], &[(SIGNALS, 1)], usage),
        ("GIN in 2.29", RELEASES[2], &[full, (BARRIERS, 1)], usage),
        ("multimem", NEWEST, &[(MULTIMEM, 1)], argument),
        ("a negative count", NEWEST, &[(LSA_BARRIERS, -1)], argument),
        ("signals without GIN", NEWEST, &[(SIGNALS, 1)], argument),
        ("too many signals", NEWEST, &[full, (SIGNALS, c_int::MAX)], argument),
        ("too many contexts", NEWEST, &[full, (CONTEXTS, c_int::MAX)], argument),
        ("another kind of GIN", NEWEST, &[full, (GIN_TYPE, 3)], argument),
        ("a stride of 0", NEWEST, &[(CONNECTION, 3), (STRIDE, 0)], argument),
        ("a world barrier on rails", NEWEST, &[rail, (WORLD_BARRIERS, 1)], argument),
        ("a list that starts at 8", NEWEST, &[(RESOURCES, 8)], usage),
    ];
    for (what, release, fields, want) in cases.into_iter().filter(|_| cx.rank() == 0) {
        let asked = DevComm::ask(release, fields)?;
        refuses(cx, what, want, || asked.try_create(cx, comm.handle().raw))?;
        let (message, versions) = (cx.api.last_error(), [release.version as c_int, own_version]);
        let names_both = versions.iter().all(|&version| message.contains(&name(version)));
        ensure!(release.version == NEWEST.version || names_both, "a version is missing: {message}");
    }
    DevComm::ask(NEWEST, &[])?.create(&comm)?;
    comm.check()
}

/// One LSA team can do without GIN, and several cannot.
fn old_gin(cx: &Context) -> Result<()> {
    let comm = Comm::new(cx)?;
    for (release, field) in [(RELEASES[0], BARRIERS), (RELEASES[2], CONNECTION)] {
        let asked = DevComm::ask(release, &[(field, 1)])?;
        let create = || asked.try_create(cx, comm.handle().raw);
        refuses(cx, "GIN before 2.30", ResultCode::INVALID_USAGE, create)?;
    }
    comm.check()
}

fn ranks_that_differ(cx: &Context) -> Result<()> {
    let comm = Comm::new(cx)?;
    let asked = DevComm::ask(NEWEST, &[(LSA_BARRIERS, 1 + c_int::from(cx.rank() == 1))])?;
    let code = asked.try_create(cx, comm.handle().raw);
    expect_code(cx.api, "other counts of barriers", code, ResultCode::INVALID_USAGE)?;
    comm.check()
}

fn revoke_releases_kernels(cx: &Context) -> Result<()> {
    let comm = Comm::new(cx)?;
    let made = DevComm::ask(NEWEST, &[])?.create(&comm)?;
    // SAFETY: the flag lasts as long as the communicator.
    let flag = unsafe { AtomicU32::from_ptr(made.get(168)) };
    ensure!(flag.load(Relaxed) == 0, "the abort flag is set from the start");
    cx.barrier()?;
    // SAFETY: the handle is live.
    cx.api.check("revoking", unsafe { exported(cx.api.comm_revoke)?(comm.handle().raw, 0) })?;
    ensure!(flag.load(Relaxed) != 0, "the abort flag is not set");
    Ok(())
}
