//! Registrations that end, and calls that fail, while peers may still reach the buffers.

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context as _, Result, ensure};
use oxccl_harness::api::{DataType, ResultCode};
use oxccl_harness::runtime::CaptureMode;

use super::failures::{HEAD_START, expect_blame, expect_failure, other_operator, other_root, sum};
use super::pools::{POOL_BYTES, Pool, Registration, Way};
use super::registered::{THRESHOLD, eligible, eligible_pair, run};
use super::windows::{expect_bytes, mem_alloc, mem_free, register_window};
use super::{KIB, MIB};
use crate::case::{Kind, OperatorKind, noise};
use crate::catalog::{Body, Catalog, Test};
use crate::fixture::{Batch, Comm, Context, exported, group, stall_on_first_touch};

const STALL_MS: u64 = 500;

pub fn register(catalog: &mut Catalog) {
    let ranks = catalog.typical_rank_count();
    let tests: [(&str, Body); 5] = [
        ("deregistering_under_a_waiting_call", under_a_waiting_call),
        ("deregistering_in_an_open_group", in_an_open_group),
        ("allocating_again", allocating_again),
        ("freeing_without_deregistering", freeing_without_deregistering),
        ("an_aborted_rank_keeps_its_buffer", aborted_rank),
    ];
    catalog.add_own("registered", ranks, &tests);
    catalog.add_own("registered", 2, &[("mismatched_calls", mismatched_calls)]);
    catalog.add("registered::replays_after_deregistering", ranks, replays).gpu_only().oxccl_only();
    let on_one_host =
        |test: &mut Test| _ = test.isolated().host_only().one_host_only().oxccl_only();
    let name = "registered::nobody_takes_an_aborted_ranks_later_data";
    let general: Body = |cx| aborted_under_a_reader(cx, DataType::Int32, THRESHOLD);
    // In one step, so that rank 1 has signalled that it is done.
    let shortcut: Body = |cx| aborted_under_a_reader(cx, DataType::Float32, 64 * KIB);
    for (name, body) in [(name.into(), general), (format!("{name}::alone"), shortcut)] {
        on_one_host(catalog.add(&name, 3, body).set("OXCCL_HOST_THREADS", 4));
    }
    let name = "registered::a_paused_peer_leaves_an_aborted_ranks_buffer_alone";
    on_one_host(catalog.add(name, 3, aborted_beside_a_paused_peer));
    let name = "registered::a_slow_call_is_not_stalled";
    on_one_host(catalog.add(name, 2, slow_call).set("OXCCL_TIMEOUT", 2));
    on_one_host(catalog.add("registered::peers_let_go", ranks, peers_let_go));
}

/// Makes a call that waits for peers, and runs `action` meanwhile. Gives the call's own outcome.
pub fn while_waiting(
    comm: &Comm,
    batch: &Batch,
    action: impl FnOnce() -> Result<()> + Send,
) -> Result<Result<()>> {
    let act_soon = move || {
        thread::sleep(HEAD_START);
        action()
    };
    if comm.cx.runtime.is_gpu() {
        comm.enqueue_all(batch)?;
        return act_soon().map(Ok);
    }
    // On the host the call itself waits.
    thread::scope(|scope| {
        let actor = scope.spawn(act_soon);
        let outcome = comm.enqueue_all(batch);
        actor.join().expect("the action does not panic").map(|()| outcome)
    })
}

fn under_a_waiting_call(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    // On a GPU the late rank can wait for the others, which shows that they do not wait for it.
    let meet_on_gpu = || if cx.runtime.is_gpu() { cx.barrier() } else { Ok(()) };
    for (way, is_first_use) in [(Way::Register, true), (Way::Register, false), (Way::Window, false)]
    {
        cx.case(format_args!("{way:?}, in its first use: {is_first_use}"));
        let (pool, registration) = Pool::registered(&comm, way)?;
        let mut batch = pool.batch(cx, vec![eligible(&mut generator, Kind::AllReduce)])?;
        if !is_first_use {
            run(&comm, &batch)?;
            batch.renew_inputs()?;
        }
        cx.barrier()?;
        if cx.rank() == cx.ranks - 1 {
            thread::sleep(2 * HEAD_START);
            meet_on_gpu()?;
            comm.enqueue_all(&batch)?;
            registration.end()?;
        } else {
            while_waiting(&comm, &batch, move || registration.end())??;
            meet_on_gpu()?;
        }
        comm.finish(&batch)?;
        pool.free(cx)?;
    }
    Ok(())
}

fn in_an_open_group(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for way in Way::BOTH {
        cx.case(format_args!("{way:?}"));
        let (pool, registration) = Pool::registered(&comm, way)?;
        let batch = pool.batch(cx, eligible_pair(&mut generator))?;
        group(cx.api, || {
            comm.enqueue(&batch, 0)?;
            registration.end()?;
            comm.enqueue(&batch, 1)
        })?;
        comm.finish(&batch)?;
        pool.free(cx)?;
    }
    Ok(())
}

/// A peer that kept its mapping of the old memory would read old data, and its writes would
/// be lost.
fn allocating_again(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    let (mut pool, mut registration) = Pool::registered(&comm, Way::Register)?;
    run(&comm, &pool.batch(cx, eligible_pair(&mut generator))?)?;
    let last = cx.ranks - 1;
    for (way, from) in
        [(Way::Register, last), (Way::Window, 0), (Way::Window, 0), (Way::Register, 0)]
    {
        cx.case(format_args!("new memory and {way:?}, on rank {from} and above"));
        if cx.rank() >= from {
            registration.end()?;
            pool.free(cx)?;
            (pool, registration) = Pool::registered(&comm, way)?;
        }
        run(&comm, &pool.batch(cx, eligible_pair(&mut generator))?)?;
    }
    registration.end()?;
    pool.free(cx)
}

/// The new memory is likely to get the old address, which the stale registration still covers.
fn freeing_without_deregistering(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for way in Way::BOTH {
        let mut check_every_kind = |pool: &Pool, what: &str| {
            cx.case(format_args!("{way:?}: {what}"));
            run(&comm, &pool.batch(cx, vec![eligible(&mut generator, Kind::AllReduce)])?)
        };
        let (old, stale) = Pool::registered(&comm, way)?;
        check_every_kind(&old, "the old memory")?;
        old.free(cx)?;
        let new = Pool::new(cx)?;
        check_every_kind(&new, "new memory, not registered")?;
        let fresh = new.register(&comm, way, 0..POOL_BYTES)?;
        check_every_kind(&new, "new memory, registered")?;
        stale.end()?;
        check_every_kind(&new, "the same, once the stale registration has ended")?;
        fresh.end()?;
        new.free(cx)?;
    }
    Ok(())
}

/// Rank 0 registers one buffer after another. Nothing else in these processes is from
/// `ncclMemAlloc`.
fn peers_let_go(cx: &Context) -> Result<()> {
    const CYCLES: usize = 40;
    let comm = Comm::new(cx)?;
    let mappings = || Ok(fs::read_to_string("/proc/self/maps")?.matches("oxccl-buffer").count());
    let descriptors = || Ok(fs::read_dir("/proc/self/fd")?.count());
    let register = || (cx.rank() == 0).then(|| Pool::registered(&comm, Way::Register)).transpose();
    let release = |registered: Option<(Pool, Registration)>| {
        registered
            .map_or(Ok(()), |(pool, registration)| registration.end().and_then(|()| pool.free(cx)))
    };

    cx.case("one buffer");
    let registered = register()?;
    eventually("mappings while it is registered", mappings, |count| count > 0)?;
    cx.barrier()?;
    release(registered)?;
    eventually("mappings after it was freed", mappings, |count| count == 0)?;
    // There is room for a few connections that open late, but not for one in each cycle.
    let most = descriptors()? + CYCLES / 4;
    cx.barrier()?;

    cx.case("many buffers");
    (0..CYCLES).try_for_each(|_| release(register()?))?;
    cx.barrier()?;
    eventually("mappings after all were freed", mappings, |count| count == 0)?;
    eventually(&format!("descriptors, not {most} at most"), descriptors, |count| count <= most)?;
    // A peer that leaves would make the others let go.
    cx.barrier()
}

/// For what the library's own threads do in their own time.
fn eventually(
    what: &str,
    count: fn() -> Result<usize>,
    is_right: impl Fn(usize) -> bool,
) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(20);
    loop {
        let found = count()?;
        if is_right(found) {
            return Ok(());
        }
        ensure!(Instant::now() < deadline, "the process has {found} {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

fn replays(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for way in Way::BOTH {
        cx.case(format_args!("{way:?}: capturing its first use"));
        let (pool, registration) = Pool::registered(&comm, way)?;
        let mut registration = Some(registration);
        let mut batch = pool.batch(cx, eligible_pair(&mut generator))?;
        let graph = cx.stream().capture(CaptureMode::Global, || comm.enqueue_all(&batch))?;
        for ended in [0, 0, 1, cx.ranks] {
            cx.case(format_args!("{way:?}: a replay after {ended} ranks have deregistered"));
            if let Some(registration) = registration.take_if(|_| cx.rank() < ended) {
                registration.end()?;
                // Time for the library to unmap whatever it thinks is no longer needed.
                thread::sleep(HEAD_START);
            }
            graph.launch(cx.stream())?;
            comm.finish(&batch)?;
            batch.renew_inputs()?;
        }
        drop(graph);
        pool.free(cx)?;
    }
    Ok(())
}

fn mismatched_calls(cx: &Context) -> Result<()> {
    let (mut generator, rank, pool) = (cx.generator(), cx.rank(), Pool::new(cx)?);
    for op in [
        other_operator(&mut generator, rank, THRESHOLD),
        other_root(&mut generator, rank, THRESHOLD),
        sum(&mut generator, [MIB, THRESHOLD][rank]),
        sum(&mut generator, [THRESHOLD, THRESHOLD - KIB][rank]),
    ] {
        let comm = Comm::new(cx)?;
        cx.case(format_args!("{op:?}"));
        pool.register(&comm, Way::Register, 0..POOL_BYTES)?;
        let batch = pool.batch(cx, vec![op.aligned()])?;
        expect_failure(&comm, comm.enqueue_all(&batch), ResultCode::INVALID_USAGE)?;
        cx.barrier()?;
        comm.handle().abort()?;
        cx.stream().synchronize()?;
        batch.verify_guards()?;
    }
    pool.free(cx)
}

/// Rank 2 stalls inside the call. Meanwhile rank 1, which has done its share, aborts and refills
/// its input. What rank 2 then computes reaches rank 0, which must not take it for a result.
fn aborted_under_a_reader(cx: &Context, data_type: DataType, bytes: usize) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    let (pool, _registration) = Pool::registered(&comm, Way::Register)?;
    let op = generator.op_with(Kind::AllReduce, OperatorKind::SUM, data_type, bytes / 4);
    let op = op.aligned().out_of_place();
    let (handle, batch, garbage) = (comm.handle(), pool.batch(cx, vec![op])?, noise(0, 0..2 * MIB));
    run(&comm, &batch)?;
    if cx.rank() == 2 {
        // SAFETY: a pool is whole pages, and the call or the check below touches it.
        unsafe { stall_on_first_touch(pool.memory.at(0), POOL_BYTES, 1, STALL_MS) }?;
    }
    cx.barrier()?;
    if cx.rank() == 1 {
        _ = while_waiting(&comm, &batch, move || handle.abort())?;
        pool.memory.upload(0, &garbage, cx.stream())?;
    } else if comm.enqueue_all(&batch).is_ok() {
        batch.verify().context("the call reported success")?;
    } else {
        batch.verify_guards()?;
    }
    cx.barrier()?;
    if cx.rank() != 1 {
        handle.abort()?;
    }
    pool.free(cx)
}

/// The last rank stalls inside the call. The others abort and refill their memory meanwhile.
fn aborted_beside_a_paused_peer(cx: &Context) -> Result<()> {
    let (mut generator, pool, pattern) = (cx.generator(), Pool::new(cx)?, noise(0, 0..POOL_BYTES));
    let is_paused = cx.rank() == cx.ranks - 1;
    for kind in [Kind::AllReduce, Kind::Reduce, Kind::Broadcast, Kind::AllGather, Kind::AllToAll] {
        let comm = Comm::new(cx)?;
        cx.case(format_args!("{kind:?}"));
        pool.register(&comm, Way::Register, 0..POOL_BYTES)?;
        let op = eligible(&mut generator, kind).out_of_place();
        let (handle, batch) = (comm.handle(), pool.batch(cx, vec![op])?);
        run(&comm, &batch)?;
        if is_paused {
            // SAFETY: a pool is whole pages, and the call or the upload below touches it.
            unsafe { stall_on_first_touch(pool.memory.at(0), POOL_BYTES, 1, STALL_MS) }?;
        }
        cx.barrier()?;
        if is_paused {
            _ = comm.enqueue_all(&batch);
            handle.abort()?;
        } else {
            _ = while_waiting(&comm, &batch, move || handle.abort())?;
        }
        pool.memory.upload(0, &pattern, cx.stream())?;
        cx.barrier()?;
        expect_bytes(cx, &pool.memory, 0, &pattern).context("a peer wrote after the abort")?;
    }
    pool.free(cx)
}

/// The root works for longer than the timeout and waits for nobody, while its peer waits for it.
fn slow_call(cx: &Context) -> Result<()> {
    let (comm, bytes) = (Comm::new(cx)?, 64 * MIB);
    let (memory, handle) = (mem_alloc(cx, 3 * bytes)?, comm.handle().raw);
    register_window(&comm, memory.at(0), memory.len())?;
    memory.fill(2 * bytes, bytes, 1 + cx.rank() as u8, cx.stream())?;
    let (gather, uint8) = (exported(cx.api.gather)?, DataType::Uint8.raw());
    // SAFETY: the memory is whole pages, and holds the ranges; the call touches all of the output.
    unsafe {
        if cx.rank() == 0 {
            stall_on_first_touch(memory.at(0), 2 * bytes, 32, 150)?;
        }
        let (send, recv) = (memory.at(2 * bytes), memory.at(0));
        cx.api
            .check("ncclGather", gather(send, recv, bytes, uint8, 0, handle, cx.stream().raw()))?;
    }
    if cx.rank() == 0 {
        expect_bytes(cx, &memory, bytes - 2, &[1, 1, 2, 2])?;
    }
    mem_free(cx, memory)
}

/// Rank 0 aborts a call that its peers have yet to make, and puts its memory to another use.
fn aborted_rank(cx: &Context) -> Result<()> {
    const LARGEST_LL: usize = 2 * MIB;
    let (mut generator, pool, pattern) = (cx.generator(), Pool::new(cx)?, noise(0, 0..POOL_BYTES));
    for (way, kind) in [
        (Way::Register, Kind::AllReduce),
        (Way::Window, Kind::AllReduce),
        (Way::Register, Kind::AllGather),
    ] {
        let comm = Comm::new(cx)?;
        cx.case(format_args!("{way:?} and {kind:?}"));
        pool.register(&comm, way, 0..POOL_BYTES)?;
        // Too large for LL on any number of channels, which would stage all of rank 0's input.
        let count = (LARGEST_LL / 4 / kind.blocks(cx.ranks)).next_multiple_of(KIB) + KIB;
        let op = generator.op(kind, DataType::Int32, count).aligned();
        let (handle, batch) = (comm.handle(), pool.batch(cx, vec![op])?);
        // So that the peers have already mapped the buffers.
        run(&comm, &batch)?;
        if cx.rank() == 0 {
            let outcome = while_waiting(&comm, &batch, move || handle.abort())?;
            ensure!(outcome.is_err() || cx.runtime.is_gpu(), "the call succeeded with no peers");
            pool.memory.upload(0, &pattern, cx.stream())?;
        }
        cx.barrier()?;
        match (cx.rank(), kind) {
            (0, _) => {}
            (_, Kind::AllReduce) => expect_blame(&comm, comm.enqueue_all(&batch), 0)?,
            // It may succeed, if rank 0 had staged all of its input.
            _ => _ = comm.enqueue_all(&batch).and_then(|()| comm.wait_for(cx.stream())),
        }
        // A peer that left earlier could take the blame.
        cx.barrier()?;
        if cx.rank() > 0 {
            handle.abort()?;
            cx.stream().synchronize()?;
        }
        cx.barrier()?;
        if cx.rank() == 0 {
            expect_bytes(cx, &pool.memory, 0, &pattern).context("a peer wrote after the abort")?;
        }
    }
    pool.free(cx)
}
