//! Giving a communicator's memory back for a while.

use std::ffi::c_int;
use std::ops::Range;
use std::{fs, ptr};

use anyhow::{Result, ensure};
use oxccl_harness::api::ResultCode;
use oxccl_harness::runtime::CaptureMode;

use super::failures::sum;
use super::{KIB, MIB};
use crate::catalog::{Catalog, Layout};
use crate::fixture::{Comm, Context, code_of, exported, group, refuses, refuses_each, together};

const SUSPEND_MEMORY: c_int = 1;

pub fn register(catalog: &mut Catalog) {
    let ranks = catalog.typical_rank_count();
    // Earlier tests' memory is released in the background, which would blur the measurement.
    catalog
        .add("suspend::memory_comes_back", 2, memory_comes_back)
        .isolated()
        .oxccl_only()
        .one_host_only();
    catalog.add_own("suspend", ranks, &[("with_work_in_flight", in_flight), ("misuse", misuse)]);
    catalog.add_as(Layout::OneThread, "suspend::with_work_in_flight", ranks, in_flight);
    catalog.add("suspend::an_earlier_graph", ranks, earlier_graph).gpu_only().oxccl_only();
    let pair_or_more = ranks.max(2);
    catalog.add("suspend::unreceived_sends_survive", pair_or_more, unreceived_sends).oxccl_only();
}

pub fn suspend(comm: &Comm) -> Result<()> {
    let (api, call) = (comm.cx.api, exported(comm.cx.api.comm_suspend)?);
    // SAFETY: the call takes no pointer but the handle.
    let mut codes = comm.handles.iter().map(|handle| unsafe { call(handle.raw, SUSPEND_MEMORY) });
    together(comm.cx, || Ok(codes.try_for_each(|code| api.check("ncclCommSuspend", code))?))
}

pub fn resume(comm: &Comm) -> Result<()> {
    let (api, call) = (comm.cx.api, exported(comm.cx.api.comm_resume)?);
    // SAFETY: the call takes no pointer but the handle.
    let mut codes = comm.handles.iter().map(|handle| unsafe { call(handle.raw) });
    together(comm.cx, || Ok(codes.try_for_each(|code| api.check("ncclCommResume", code))?))
}

/// The bytes that a suspension gives back, once the statistics are seen to be consistent.
fn suspendable_bytes(comm: &Comm, is_suspended: bool) -> Result<i64> {
    let (api, mut values) = (comm.cx.api, [u64::MAX; 4]);
    for (statistic, value) in (0..).zip(&mut values) {
        // SAFETY: the pointer is valid for the call.
        let code = unsafe { exported(api.comm_mem_stats)?(comm.handle().raw, statistic, value) };
        api.check("ncclCommMemStats", code)?;
    }
    let [suspendable, suspended, lasting, total] = values;
    ensure!(
        suspended == u64::from(is_suspended) && suspendable.checked_add(lasting) == Some(total),
        "ncclCommMemStats gives {values:?} when suspended is {is_suspended}"
    );
    Ok(suspendable as i64)
}

/// The addresses at which this process maps memory that others can share.
pub fn shared_mappings() -> Result<Vec<Range<usize>>> {
    let shared = |line: &str| {
        let mut fields = line.split(' ');
        let ((start, end), access) = (fields.next()?.split_once('-')?, fields.next()?);
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
        access.ends_with('s').then_some(start?..end?)
    };
    Ok(fs::read_to_string("/proc/self/maps")?.lines().filter_map(shared).collect())
}

/// The memory in use as the system sees it, up to a constant, while no rank is in a call.
fn bytes_in_use(cx: &Context) -> Result<i64> {
    cx.barrier()?;
    let bytes = match cx.runtime.is_gpu() {
        true => -(cx.runtime.free_memory()? as i64),
        false => shared_mappings()?.iter().map(|range| range.len() as i64).sum(),
    };
    cx.barrier()?;
    Ok(bytes)
}

fn memory_comes_back(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    comm.check_every_kind(&mut generator)?;
    let promised = suspendable_bytes(&comm, false)?;
    ensure!(promised > 0, "ncclCommMemStats says that nothing can be suspended");
    for round in 0..3 {
        cx.case(format_args!("suspension {round}"));
        let before = bytes_in_use(cx)?;
        suspend(&comm)?;
        let during = bytes_in_use(cx)?;
        ensure!(before - during >= promised, "{} of {promised} bytes came back", before - during);
        ensure!(suspendable_bytes(&comm, true)? == promised, "suspending changed the statistics");
        resume(&comm)?;
        let taken = bytes_in_use(cx)? - during;
        ensure!(taken >= promised, "resuming took {taken} bytes, not {promised}");
        ensure!(suspendable_bytes(&comm, false)? == promised, "resuming changed the statistics");
        comm.check_every_kind(&mut generator)?;
    }
    Ok(())
}

/// Nothing waits for the work before the suspension does.
fn in_flight(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for round in 0..2 {
        cx.case(format_args!("suspension {round}"));
        let batch = comm.batch(generator.every_kind(&[100, MIB / 2]))?;
        comm.enqueue_all(&batch)?;
        suspend(&comm)?;
        comm.finish(&batch)?;
        resume(&comm)?;
    }
    comm.check()?;
    cx.case("destroying a suspended communicator");
    suspend(&comm)?;
    comm.handles.iter().try_for_each(|handle| handle.destroy())
}

/// Rank 0 sends before two suspensions and after them, and only then does the last rank receive.
fn unreceived_sends(cx: &Context) -> Result<()> {
    let (comm, mut generator, last) = (Comm::new(cx)?, cx.generator(), cx.ranks - 1);
    // Moves the counters on, so that the waiting sends wrap around the end of a FIFO.
    comm.run_each([(0, last), (0, last), (last, 0)].map(|(a, b)| generator.transfer(a, b, 8)))?;
    for is_captured in [false, cx.runtime.is_gpu()] {
        cx.case(format_args!("sends before a suspension, from a graph: {is_captured}"));
        // The first and the last can be told apart only by their order.
        let sends = [1000, 0, 20 * KIB + 1, 1000].map(|bytes| generator.transfer(0, last, bytes));
        let batch = comm.batch(sends.into())?;
        let early = || (0..3).try_for_each(|index| comm.enqueue(&batch, index));
        if cx.rank() == 0 && is_captured {
            cx.stream().capture(CaptureMode::Global, early)?.launch(cx.stream())?;
        } else if cx.rank() == 0 {
            early()?;
        }
        (0..2).try_for_each(|_| suspend(&comm).and_then(|()| resume(&comm)))?;
        if cx.rank() == 0 { comm.enqueue(&batch, 3) } else { comm.enqueue_all(&batch) }?;
        comm.finish(&batch)?;
    }
    comm.check()
}

/// Only rank 0 makes the bad calls, so one that counted would put it out of step.
fn misuse(cx: &Context) -> Result<()> {
    let (comm, usage) = (Comm::new(cx)?, ResultCode::INVALID_USAGE);
    let (call, stats) = (exported(cx.api.comm_suspend)?, exported(cx.api.comm_mem_stats)?);
    let (handle, batch) = (comm.handle().raw, comm.batch(vec![sum(&mut cx.generator(), 100)])?);
    if cx.rank() == 0 {
        refuses(cx, "resuming what is not suspended", usage, || code_of(resume(&comm)))?;
        // Nor may the calls that are given up leave this rank out of step with the others.
        let twice = || group(cx.api, || suspend(&comm).and_then(|()| suspend(&comm)));
        refuses(cx, "suspending twice in a group", usage, || code_of(twice()))?;
        // SAFETY: each pointer is valid or NULL, which the library must refuse.
        unsafe {
            refuses_each(
                cx,
                &[
                    ("suspending NULL", &|| call(ptr::null_mut(), SUSPEND_MEMORY)),
                    ("suspend flags 2", &|| call(handle, 2)),
                    ("statistic 4", &|| stats(handle, 4, &mut 0)),
                    ("a statistic into NULL", &|| stats(handle, 0, ptr::null_mut())),
                ],
            )
        }?;
    }
    suspend(&comm)?;
    if cx.rank() == 0 {
        refuses(cx, "suspending twice", usage, || code_of(suspend(&comm)))?;
        refuses(cx, "an all-reduce meanwhile", usage, || code_of(comm.enqueue_all(&batch)))?;
    }
    resume(&comm)?;
    comm.check()?;
    batch.verify_untouched()
}

fn earlier_graph(cx: &Context) -> Result<()> {
    let comm = Comm::new(cx)?;
    let mut batch = comm.batch(cx.generator().every_kind(&[KIB, 600 * KIB]))?;
    let graph = cx.stream().capture(CaptureMode::Global, || comm.enqueue_all(&batch))?;
    let mut placeholders = Vec::new();
    for round in 0..3 {
        cx.case(format_args!("a replay after {round} suspensions"));
        graph.launch(cx.stream())?;
        comm.finish(&batch)?;
        batch.renew_inputs()?;
        suspend(&comm)?;
        // Takes the addresses that came free, so that the links move.
        placeholders.push(cx.runtime.alloc(suspendable_bytes(&comm, true)? as usize)?);
        resume(&comm)?;
    }
    comm.check()
}
