//! Nothing grows with the communicators made or the calls made, and waiting costs little.

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use oxccl_harness::api::DataType;
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};

use crate::case::{Case, Needs, RankContext, is_full, is_stand_in};
use crate::rank::{API, Comm, Op, RUNTIME, Workspace, call, eventually, group, pause};

pub fn cases() -> Vec<Case> {
    // Or glibc's arenas and its caches of freed blocks would look like growth.
    let plain_heap = "glibc.malloc.arena_max=1:glibc.malloc.tcache_count=0";
    let flat = |name, body| Case::new(name, 2, body).set("GLIBC_TUNABLES", plain_heap);
    let cases = [
        flat("leaks::flat_over_many_lives", many_lives).set("NCCL_BUFFSIZE", "65536"),
        flat("leaks::flat_over_many_calls", many_calls),
        Case::new("leaks::idle_communicators_cost_under_a_hundredth_of_a_core", 2, idle),
        Case::new("leaks::pending_receives_back_off", 2, pending).needs(Needs::NoStandIn),
    ];
    cases.into_iter().flat_map(Case::both_ways).collect()
}

#[derive(Clone, Copy, Debug)]
struct Footprint {
    descriptors: usize,
    threads: usize,
    mappings: usize,
    heap_bytes: usize,
    resident_bytes: usize,
    free_gpu_bytes: usize,
}

impl Footprint {
    fn now() -> Result<Self> {
        let statm = fs::read_to_string("/proc/self/statm")?;
        let resident_pages: usize = statm.split(' ').nth(1).context("no size")?.parse()?;
        // SAFETY: neither call takes a pointer.
        let (heap, page_bytes) = unsafe { (libc::mallinfo2(), libc::sysconf(libc::_SC_PAGESIZE)) };
        // The stand-in keeps every freed address reserved, so that a touch of it crashes.
        let counts = |mapping: &&str| !(is_stand_in() && mapping.contains(" ---p "));
        Ok(Self {
            descriptors: fs::read_dir("/proc/self/fd")?.count(),
            threads: fs::read_dir("/proc/self/task")?.count(),
            mappings: fs::read_to_string("/proc/self/maps")?.lines().filter(counts).count(),
            heap_bytes: heap.uordblks + heap.hblkhd,
            resident_bytes: resident_pages * page_bytes as usize,
            free_gpu_bytes: if RUNTIME.is_gpu() { RUNTIME.free_memory()? } else { 0 },
        })
    }

    /// The slack is for glibc's cache of stacks, and for tables that have doubled.
    fn is_within(self, base: Self) -> bool {
        self.descriptors <= base.descriptors
            && self.threads <= base.threads
            && self.mappings <= base.mappings + 12
            && self.heap_bytes <= base.heap_bytes + (16 << 10)
            && self.resident_bytes <= base.resident_bytes + (2 << 20)
            && self.free_gpu_bytes >= base.free_gpu_bytes
    }
}

/// Takes the footprint after a tenth of the rounds, and must come back to it after them all.
fn stays_flat(
    cx: &mut RankContext,
    rounds: usize,
    mut round: impl FnMut(&mut RankContext, usize) -> Result<()>,
) -> Result<String> {
    let mut round = |cx: &mut RankContext, index| {
        round(cx, index)?;
        anyhow::Ok(cx.job.report(&index)?)
    };
    (0..rounds / 10).try_for_each(|index| round(cx, index))?;
    cx.job.barrier()?;
    // Things are released in the background.
    pause(1000);
    let base = Footprint::now()?;
    cx.job.barrier()?;
    (rounds / 10..rounds).try_for_each(|index| round(cx, index))?;
    cx.job.barrier()?;
    let mut end = base;
    eventually(|| {
        end = Footprint::now()?;
        ensure!(end.is_within(base), "the footprint grew from {base:?} to {end:?}");
        Ok(())
    })?;
    cx.job.barrier()?;
    Ok(format!("{base:?}, then {end:?}"))
}

fn limit(resource: Resource, current: Option<u64>) -> Result<()> {
    Ok(setrlimit(resource, Rlimit { current, maximum: current })?)
}

fn many_lives(cx: &mut RankContext) -> Result<()> {
    limit(Resource::Nofile, Some(256))?;
    let lives = if is_full() { 2000 } else { 200 };
    let figures = stays_flat(cx, lives, |cx, life| {
        let _never_used = API.unique_id()?;
        let comm = cx.join_and_check()?;
        if life % 5 == 0 {
            comm.split(2)?.destroy()?;
            cx.job.barrier()?;
        }
        // Each pair of endings comes up.
        if life >> cx.rank & 1 == 0 { comm.destroy() } else { comm.abort() }
    })?;
    cx.note(format!("{lives} lives: {figures}"))
}

fn many_calls(cx: &mut RankContext) -> Result<()> {
    const ROUND: usize = 500;
    let (comm, calls) = (cx.join_and_check()?, if is_full() { 10_000_000 } else { 50_000 });
    let figures = stays_flat(cx, calls / ROUND, |RankContext { workspace, .. }, round| {
        let (op, calls_in_op) = match round % 3 {
            0 => (Op::AllReduce(4), 1),
            1 => (Op::AllGather(4), 1),
            _ => (Op::Shift(4, 1), 2),
        };
        workspace.prepare(comm, op, round)?;
        let enqueue = || (0..ROUND / calls_in_op).try_for_each(|_| workspace.enqueue(comm, op));
        if round % 2 == 0 { enqueue() } else { group(enqueue) }?;
        workspace.finish(comm, op)
    })?;
    cx.note(format!("{calls} calls: {figures}"))
}

const COMMUNICATORS: usize = 8;

/// The share of a core that this process uses while this thread sleeps.
fn load() -> Result<f64> {
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    pause(1000);
    let (before, start) = (used()?, Instant::now());
    pause(3000);
    Ok((used()? - before).div_duration_f64(start.elapsed()))
}

fn several(cx: &mut RankContext) -> Result<Vec<Comm>> {
    (0..COMMUNICATORS).map(|_| cx.join_and_check()).collect()
}

fn idle(cx: &mut RankContext) -> Result<()> {
    cx.join_and_check()?;
    let threads_for_one = Footprint::now()?.threads;
    let comms = several(cx)?;
    let (load, threads) = (load()?, Footprint::now()?.threads);
    ensure!(load < 0.01, "idle communicators use {:.2}% of a core", 100.0 * load);
    // The stand-in has a thread for each of a GPU's four queues.
    ensure!(
        threads < threads_for_one + COMMUNICATORS / 2,
        "{threads_for_one} threads became {threads}"
    );
    comms.into_iter().try_for_each(|comm| cx.workspace.check_traffic(comm))?;
    cx.job.barrier()?;
    cx.note(format!("{:.3}% of a core, {threads} threads", 100.0 * load))
}

fn pending(cx: &mut RankContext) -> Result<()> {
    let (comms, int) = (several(cx)?, DataType::Int32.raw());
    if cx.rank == 1 {
        let (data, stream) = (cx.workspace.input.at(0), &cx.workspace.stream);
        cx.job.barrier()?;
        comms.iter().try_for_each(|comm| call!(send, data, 1, int, 0, comm.raw(), stream.raw()))?;
        return Ok(stream.synchronize()?);
    }
    let workspaces = comms.iter().map(|_| Workspace::new(0)).collect::<Result<Vec<_>>>()?;
    let receive = |(comm, workspace): (Comm, Workspace)| {
        thread::spawn(move || {
            RUNTIME.set_device(0)?;
            let (data, stream) = (workspace.output.at(0), workspace.stream.raw());
            call!(recv, data, 1, int, 1, comm.raw(), stream).map(|()| workspace)
        })
    };
    let receivers: Vec<_> = comms.into_iter().zip(workspaces).map(receive).collect();
    let load = load()?;
    cx.job.barrier()?;
    let workspaces = receivers.into_iter().map(|thread| thread.join().expect("it does not panic"));
    for workspace in workspaces.collect::<Result<Vec<_>>>()?.iter() {
        workspace.stream.synchronize()?;
    }
    ensure!(load < 0.1, "{COMMUNICATORS} pending receives use {:.1}% of a core", 100.0 * load);
    cx.note(format!("{:.2}% of a core for {COMMUNICATORS}", 100.0 * load))
}
