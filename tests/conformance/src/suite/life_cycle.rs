//! Making, asking and releasing communicators.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_int};
use std::ptr;

use anyhow::{Context as _, Result, ensure};
use oxccl_harness::api::{Config, DataType, RawComm, RedOp, ResultCode};

use super::MIB;
use crate::case::{Kind, noise};
use crate::catalog::{Catalog, Layout};
use crate::fixture::{Batch, Comm, Context, Handle, compare, expect_code};

pub fn register(catalog: &mut Catalog) {
    for ranks in catalog.rank_counts() {
        catalog.add_as(Layout::OneThread, "life_cycle::init_all", ranks, init_all);
    }
    let ranks = catalog.typical_rank_count();
    for layout in [Layout::Processes, Layout::Threads, Layout::OneThread] {
        catalog.add_as(layout, "life_cycle::init_rank", ranks, init_rank);
        catalog.add_as(layout, "life_cycle::finalize_flushes", ranks, finalize_flushes);
    }
    catalog.add("life_cycle::init_rank_config", ranks, init_rank_config);
    catalog.add("life_cycle::again_and_again", ranks, again_and_again).oxccl_only();
    catalog.add("life_cycle::stale_handles", ranks, stale_handles).oxccl_only();
    catalog.add("life_cycle::mem_alloc", ranks, mem_alloc);
    catalog.add("life_cycle::null_handles", 1, null_handles);
    catalog.add("life_cycle::ids_and_error_strings", 1, ids_and_error_strings);
    catalog.add("life_cycle::version", 1, version).oxccl_only();
}

/// Checks the queries, then moves data.
fn check_new(comm: &Comm) -> Result<()> {
    comm.check_queries()?;
    comm.check_every_kind(&mut comm.cx.generator())
}

fn init_rank(cx: &Context) -> Result<()> {
    check_new(&Comm::new(cx)?)
}

/// With one device, the list repeats it.
fn init_all(cx: &Context) -> Result<()> {
    let devices: Vec<c_int> =
        cx.workspaces.iter().map(|workspace| workspace.device as c_int).collect();
    let mut raws = vec![ptr::null_mut(); cx.ranks];
    let before = cx.runtime.current_device()?;
    // SAFETY: both arrays have an entry for each rank.
    let code =
        unsafe { (cx.api.comm_init_all)(raws.as_mut_ptr(), cx.ranks as _, devices.as_ptr()) };
    cx.api.check("ncclCommInitAll", code)?;
    let handles = raws.into_iter().map(|raw| Handle::adopt(cx.api, raw)).collect::<Result<_>>()?;
    ensure!(cx.runtime.current_device()? == before, "ncclCommInitAll changed the current device");
    check_new(&Comm::of(cx, handles))
}

fn init_rank_config(cx: &Context) -> Result<()> {
    let comm_name = c"conformance".as_ptr();
    let set = Config { blocking: 1, min_ctas: 2, max_ctas: 2, comm_name, ..Config::default() };
    for mut config in [None, Some(Config::default()), Some(set)] {
        cx.case(format_args!("{config:?}"));
        let (id, mut raw) = (cx.unique_id()?, ptr::null_mut());
        let (ranks, rank) = (cx.ranks as c_int, cx.rank() as c_int);
        let config = config.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
        // SAFETY: the pointers are valid for the call.
        let code = unsafe { (cx.api.comm_init_rank_config)(&mut raw, ranks, id, rank, config) };
        cx.api.check("ncclCommInitRankConfig", code)?;
        check_new(&Comm::of(cx, vec![Handle::adopt(cx.api, raw)?]))?;
    }
    Ok(())
}

/// Nothing waits for the work before Finalize and Destroy do.
fn finalize_flushes(cx: &Context) -> Result<()> {
    let comm = Comm::new(cx)?;
    let batch = Batch::new(cx, cx.generator().every_kind(&[100, MIB]))?;
    cx.case("finalizing with work in flight");
    comm.enqueue_all(&batch)?;
    for handle in &comm.handles {
        cx.api.check("ncclCommFinalize", handle.finalize())?;
        expect_code(cx.api, "the state after it", handle.async_error()?, ResultCode::SUCCESS)?;
        expect_code(cx.api, "a second Finalize", handle.finalize(), ResultCode::INVALID_ARGUMENT)?;
    }
    comm.handles.iter().try_for_each(|handle| handle.destroy())?;
    batch.verify()
}

/// Later communicators may reuse the memory and the handle slots of earlier ones.
fn again_and_again(cx: &Context) -> Result<()> {
    let mut generator = cx.generator();
    let lasting = Comm::new(cx)?;
    for round in 0..8 {
        let comm = Comm::new(cx)?;
        comm.run_each(generator.mixture(12, MIB))?;
        cx.case(format_args!("releasing communicator {round}"));
        if round % 2 == 0 {
            comm.handle().destroy()?;
        } else {
            cx.barrier()?;
            comm.handle().abort()?;
        }
        lasting.run(generator.sized(Kind::AllReduce, 1000))?;
    }
    Ok(())
}

fn stale_handles(cx: &Context) -> Result<()> {
    let (destroyed, aborted) = (Comm::new(cx)?.handle(), Comm::new(cx)?.handle());
    destroyed.destroy()?;
    aborted.abort()?;
    let successor = Comm::new(cx)?;
    let buffer = cx.runtime.alloc(4)?;
    for (name, stale) in [("destroyed", destroyed.raw), ("aborted", aborted.raw)] {
        cx.case(format_args!("calls on a handle that was {name}"));
        let (api, data, stream) = (cx.api, buffer.at(0), cx.stream().raw());
        let (float, sum) = (DataType::Float32.raw(), RedOp::Sum.raw());
        let (mut number, mut state) = (0, ResultCode::SUCCESS);
        // SAFETY: oxccl's handles are never pointers, and every other argument is valid.
        let codes = unsafe {
            [
                ("ncclCommCount", (api.comm_count)(stale, &mut number)),
                ("ncclCommUserRank", (api.comm_user_rank)(stale, &mut number)),
                ("ncclCommCuDevice", (api.comm_cu_device)(stale, &mut number)),
                ("ncclCommGetAsyncError", (api.comm_get_async_error)(stale, &mut state)),
                ("ncclAllReduce", (api.all_reduce)(data, data, 1, float, sum, stale, stream)),
                ("ncclSend", (api.send)(data, 1, float, 0, stale, stream)),
                ("ncclCommFinalize", (api.comm_finalize)(stale)),
                ("ncclCommDestroy", (api.comm_destroy)(stale)),
                ("ncclCommAbort", (api.comm_abort)(stale)),
            ]
        };
        for (call, code) in codes {
            expect_code(api, call, code, ResultCode::INVALID_ARGUMENT)?;
        }
    }
    check_new(&successor)
}

fn mem_alloc(cx: &Context) -> Result<()> {
    let (api, len, stream) = (cx.api, MIB + 1, cx.stream());
    let (alloc, free) = api.mem_alloc.zip(api.mem_free).context("ncclMemAlloc is not exported")?;
    let (comm, mut memory) = (Comm::new(cx)?, ptr::null_mut());
    // SAFETY: the pointer is valid for the call.
    api.check("ncclMemAlloc", unsafe { alloc(&mut memory, len) })?;
    ensure!(!memory.is_null(), "ncclMemAlloc gave NULL");

    cx.case("broadcasting into the memory, then out of it");
    let (buffer, want) = (cx.runtime.alloc(2 * len)?, noise(0, 0..len));
    buffer.upload(0, &noise(cx.rank() as u64, 0..len), stream)?;
    buffer.fill(len, len, 0, stream)?;
    let (bytes, handle, last) = (DataType::Uint8.raw(), comm.handle().raw, cx.ranks as c_int - 1);
    for (from, to, root) in [(buffer.at(0), memory, 0), (memory, buffer.at(len), last)] {
        // SAFETY: both buffers hold `len` bytes, and outlive the wait below.
        let code = unsafe { (api.broadcast)(from, to, len, bytes, root, handle, stream.raw()) };
        api.check("ncclBroadcast", code)?;
    }
    comm.wait_for(stream)?;
    let mut got = vec![0; len];
    buffer.download(len, &mut got, stream)?;
    compare(DataType::Uint8, &got, &want, 0)?;
    // SAFETY: the memory came from `alloc`, and its work is done.
    Ok(api.check("ncclMemFree", unsafe { free(memory) })?)
}

fn null_handles(cx: &Context) -> Result<()> {
    let (api, null): (_, RawComm) = (cx.api, ptr::null_mut());
    // SAFETY: each of these calls checks for NULL.
    unsafe {
        api.check("ncclCommFinalize(NULL)", (api.comm_finalize)(null))?;
        api.check("ncclCommDestroy(NULL)", (api.comm_destroy)(null))?;
        api.check("ncclCommAbort(NULL)", (api.comm_abort)(null))?;
        ensure!(!(api.get_last_error)(null).is_null(), "ncclGetLastError(NULL) gave NULL");
        let code = (api.comm_count)(null, &mut 0);
        expect_code(api, "ncclCommCount(NULL)", code, ResultCode::INVALID_ARGUMENT)
    }
}

fn ids_and_error_strings(cx: &Context) -> Result<()> {
    ensure!(cx.api.unique_id()? != cx.api.unique_id()?, "two unique ids are equal");
    let mut seen = BTreeSet::new();
    for code in (0..=7).chain([1000]).map(ResultCode) {
        // SAFETY: the call accepts any code.
        let text = unsafe { (cx.api.get_error_string)(code) };
        ensure!(!text.is_null(), "the string for {code} is NULL");
        // SAFETY: error strings are static C strings.
        let text = unsafe { CStr::from_ptr(text) };
        ensure!(!text.is_empty() && seen.insert(text), "the string for {code} is {text:?}");
    }
    Ok(())
}

fn version(cx: &Context) -> Result<()> {
    let version = cx.api.version()?;
    let is_rccl = cx.api.origin().rsplit('/').next().is_some_and(|name| name.contains("rccl"));
    let want = if is_rccl { 23004 } else { 23207 };
    ensure!(version == want, "ncclGetVersion: got {version}, want {want}");
    Ok(())
}
