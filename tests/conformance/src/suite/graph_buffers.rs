//! The application's own memory, which a capture or `ncclCommRegister` shares with the peers.
//!
//! Besides the results, these tests check by the log how many calls ran with no staging.

use std::io::{Read, Seek};
use std::thread;

use anyhow::{Context as _, Result, ensure};
use oxccl_harness::api::DataType;
use oxccl_harness::runtime::{Backend, CaptureMode, Graph, MappedPieces};
use rustix::stdio::{dup2_stdout, stdout};

use super::MIB;
use super::failures::HEAD_START;
use super::pools::{POOL_BYTES, Pool, Way};
use super::registered::{COLLECTIVES, eligible, run};
use crate::case::{Generator, Kind, Op};
use crate::catalog::{Body, Catalog, Layout, Test};
use crate::fixture::{Batch, Comm, Context, Peers, group};

pub fn register(catalog: &mut Catalog) {
    let ranks = catalog.typical_rank_count();
    let tests: [(&str, Body); 10] = [
        ("every_collective", every_collective),
        ("allocations_side_by_side", side_by_side),
        ("new_memory_between_replays", new_memory_between_replays),
        ("captures_at_different_times", different_times),
        ("a_peer_maps_and_unmaps_during_its_capture", during_a_capture),
        ("mixed_with_eager_calls", mixed_with_eager_calls),
        ("freed_with_the_graph", freed_with_the_graph),
        ("freed_before_the_graph", freed_before_the_graph),
        ("many_graphs_ask_once", many_graphs),
        ("one_rank_cannot_share", one_rank_cannot_share),
    ];
    let name = |test| format!("graph_buffers::{test}");
    for (test, body) in tests {
        logged(catalog.add(&name(test), ranks, body)).gpu_only();
    }
    logged(catalog.add(&name("registered_by_hand"), ranks, registered_by_hand));
    let test = logged(catalog.add(&name("turned_off_on_one_rank"), ranks, stays_staged));
    test.set_on_last_rank("NCCL_GRAPH_REGISTER", 0).gpu_only();
    let in_one_process = name("staged_within_a_process");
    logged(catalog.add_as(Layout::Threads, &in_one_process, ranks, stays_staged)).gpu_only();
}

/// With Simple alone, which calls can be direct does not depend on the number of blocks.
fn logged(test: &mut Test) -> &mut Test {
    test.set("NCCL_DEBUG", "INFO").set("NCCL_DEBUG_SUBSYS", "INIT,REG").set("NCCL_PROTO", "Simple");
    test.one_host_only().oxccl_only()
}

/// What the process prints while all ranks run `work`. Of several threads, only the first gets it.
pub fn printed_by(cx: &Context, work: impl FnOnce() -> Result<()>) -> Result<Option<String>> {
    let listens = cx.rank() == 0 || matches!(cx.peers, Peers::Processes(_));
    let (mut file, original) = (tempfile::tempfile()?, stdout().try_clone_to_owned()?);
    cx.barrier()?;
    listens.then(|| dup2_stdout(&file)).transpose()?;
    let outcome = cx.barrier().and_then(|()| work()).and_then(|()| cx.barrier());
    listens.then(|| dup2_stdout(original)).transpose()?;
    let mut text = String::new();
    file.rewind()?;
    file.read_to_string(&mut text)?;
    print!("{text}");
    outcome.map(|()| listens.then_some(text))
}

/// Destroys the communicator, which then says how many calls were direct.
fn direct_calls(comm: Comm) -> Result<Option<usize>> {
    let Some(log) = printed_by(comm.cx, || comm.handle().destroy())? else { return Ok(None) };
    let count =
        log.split_once(" with no staging").and_then(|(before, _)| before.rsplit(' ').next());
    Ok(Some(count.context("the log has no count of calls; unset NCCL_DEBUG_FILE")?.parse()?))
}

/// Over PCIe, not even buffers from `ncclMemAlloc` are read directly.
pub fn links_allow_direct_calls(cx: &Context) -> Result<bool> {
    let comm = Comm::new(cx)?;
    let (pool, _registration) = Pool::registered(&comm, Way::Register)?;
    run(&comm, &pool.batch(cx, sums(&mut cx.generator(), 1))?)?;
    let count = direct_calls(comm)?;
    pool.free(cx).map(|()| count != Some(0))
}

fn expect_direct(comm: Comm, wanted: usize) -> Result<()> {
    let cx = comm.cx;
    cx.case("counting the calls that ran with no staging");
    let found = direct_calls(comm)?.unwrap_or(wanted);
    let is_right = found == wanted || (found == 0 && !links_allow_direct_calls(cx)?);
    ensure!(is_right, "{found} calls ran with no staging, not {wanted}");
    Ok(())
}

fn sums(generator: &mut Generator, count: usize) -> Vec<Op> {
    (0..count).map(|_| eligible(generator, Kind::AllReduce).out_of_place()).collect()
}

fn capture(comm: &Comm, batch: &Batch) -> Result<Graph> {
    comm.cx.stream().capture(CaptureMode::Global, || comm.enqueue_all(batch))
}

/// Leaves new inputs for the next.
fn replay(comm: &Comm, graph: &Graph, batch: &mut Batch) -> Result<()> {
    graph.launch(comm.cx.stream())?;
    comm.finish(batch)?;
    batch.renew_inputs()
}

fn every_collective(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for mode in CaptureMode::ALL {
        cx.case(format_args!("captured in {mode:?} mode"));
        let (pool, half) = (Pool::ordinary(cx)?, COLLECTIVES.len() / 2);
        let ops = COLLECTIVES.map(|kind| eligible(&mut generator, kind).out_of_place());
        let mut batch = pool.batch(cx, ops.into())?;
        let graph = cx.stream().capture(mode, || {
            (0..half).try_for_each(|index| comm.enqueue(&batch, index))?;
            group(cx.api, || (half..2 * half).try_for_each(|index| comm.enqueue(&batch, index)))
        })?;
        cx.barrier()?;
        (0..2).try_for_each(|_| replay(&comm, &graph, &mut batch))?;
    }
    expect_direct(comm, CaptureMode::ALL.len() * 2 * COLLECTIVES.len())
}

/// The second round maps other memory, most likely at the same addresses.
fn side_by_side(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for round in 0..2 {
        cx.case(format_args!("round {round}"));
        // SAFETY: the pool is dropped first.
        let (_pieces, memory) =
            unsafe { cx.runtime.map_pieces(POOL_BYTES / MappedPieces::PIECE_BYTES, true) }?;
        let pool = Pool { memory };
        let mut ops = sums(&mut generator, 1);
        let count = MappedPieces::PIECE_BYTES / 4;
        ops.push(generator.op(Kind::AllReduce, DataType::Int32, count).aligned().out_of_place());
        let mut batch = pool.batch(cx, ops)?;
        let graph = capture(&comm, &batch)?;
        (0..2).try_for_each(|_| replay(&comm, &graph, &mut batch))?;
        let registration = pool.register(&comm, Way::Register, 0..POOL_BYTES)?;
        run(&comm, &batch)?;
        registration.end()?;
    }
    // HIP has no safe way to ask for the handle of the application's virtual memory.
    expect_direct(comm, if cx.runtime.backend() == Backend::Cuda { 2 * 3 * 2 } else { 0 })
}

/// As a server does that lets its model sleep, and keeps its graphs.
fn new_memory_between_replays(cx: &Context) -> Result<()> {
    let comm = Comm::new(cx)?;
    // SAFETY: the pool is dropped first.
    let (mut pieces, memory) =
        unsafe { cx.runtime.map_pieces(POOL_BYTES / MappedPieces::PIECE_BYTES, false) }?;
    let pool = Pool { memory };
    let mut batch = pool.batch(cx, sums(&mut cx.generator(), 1))?;
    let graph = capture(&comm, &batch)?;
    replay(&comm, &graph, &mut batch)?;
    pieces.replace()?;
    batch.renew_inputs()?;
    replay(&comm, &graph, &mut batch)?;
    drop(graph);
    expect_direct(comm, 0)
}

/// Each rank captures only once the replays of those before it are waiting for it.
fn different_times(cx: &Context) -> Result<()> {
    let (comm, pool) = (Comm::new(cx)?, Pool::ordinary(cx)?);
    let (batch, mut graph) = (pool.batch(cx, sums(&mut cx.generator(), 2))?, None);
    for turn in 0..cx.ranks {
        cx.case(format_args!("rank {turn} captures"));
        if turn == cx.rank() {
            graph.insert(capture(&comm, &batch)?).launch(cx.stream())?;
            thread::sleep(HEAD_START);
        }
        cx.barrier()?;
    }
    comm.finish(&batch)?;
    expect_direct(comm, 2)
}

/// In global mode, an unsafe call on any thread of theirs would spoil the others' captures.
fn during_a_capture(cx: &Context) -> Result<()> {
    let (comm, pool) = (Comm::new(cx)?, Pool::ordinary(cx)?);
    let mut batch = pool.batch(cx, sums(&mut cx.generator(), 1))?;
    let graph = if cx.rank() == 0 {
        cx.barrier()?;
        let brief = Pool::ordinary(cx)?;
        drop(capture(&comm, &brief.batch(cx, batch.ops.clone())?)?);
        thread::sleep(2 * HEAD_START);
        let graph = capture(&comm, &batch)?;
        cx.barrier().map(|()| graph)?
    } else {
        cx.stream().capture(CaptureMode::Global, || {
            comm.enqueue_all(&batch)?;
            (0..2).try_for_each(|_| cx.barrier())
        })?
    };
    replay(&comm, &graph, &mut batch)?;
    expect_direct(comm, 1)
}

/// A call is direct only where every rank replays it.
fn mixed_with_eager_calls(cx: &Context) -> Result<()> {
    let (comm, pool) = (Comm::new(cx)?, Pool::ordinary(cx)?);
    let mut batch = pool.batch(cx, sums(&mut cx.generator(), 2))?;
    let graph = capture(&comm, &batch)?;
    for eager_ranks in [0, 1, 0, cx.ranks - 1, cx.ranks, 0] {
        cx.case(format_args!("{eager_ranks} ranks call eagerly"));
        if cx.rank() < eager_ranks {
            run(&comm, &batch)?;
            batch.renew_inputs()?;
        } else {
            replay(&comm, &graph, &mut batch)?;
        }
    }
    expect_direct(comm, 3 * 2)
}

/// A peer that took the new memory for the old, whose address it likely has, would read old data.
fn freed_with_the_graph(cx: &Context) -> Result<()> {
    const ROUNDS: usize = 4;
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    let (lasting, mut other) = (Batch::new(cx, sums(&mut generator, 1))?, None);
    for round in 0..ROUNDS {
        if round == ROUNDS / 2 {
            other = Some(capture(&comm, &lasting)?);
        }
        cx.case(format_args!("round {round}, beside another graph: {}", other.is_some()));
        let pool = Pool::ordinary(cx)?;
        let mut batch = pool.batch(cx, sums(&mut generator, 1))?;
        let graph = capture(&comm, &batch)?;
        // A peer unmaps the old memory only while no call of its own is waiting.
        cx.barrier()?;
        replay(&comm, &graph, &mut batch)?;
    }
    expect_direct(comm, ROUNDS)
}

/// The first graph, which is never replayed again, still holds the registration of that address.
fn freed_before_the_graph(cx: &Context) -> Result<()> {
    let (comm, mut generator, mut graphs) = (Comm::new(cx)?, cx.generator(), Vec::new());
    for round in 0..2 {
        cx.case(format_args!("round {round}"));
        let pool = Pool::ordinary(cx)?;
        let mut batch = pool.batch(cx, sums(&mut generator, 2))?;
        graphs.push(capture(&comm, &batch)?);
        replay(&comm, &graphs[round], &mut batch)?;
    }
    Ok(())
}

fn many_graphs(cx: &Context) -> Result<()> {
    const GRAPHS: usize = 20;
    const CALLS: usize = 8;
    let (comm, pool, mut graphs) = (Comm::new(cx)?, Pool::ordinary(cx)?, Vec::new());
    let mut batch = pool.batch(cx, sums(&mut cx.generator(), CALLS))?;
    let log = printed_by(cx, || {
        graphs = (0..GRAPHS).map(|_| capture(&comm, &batch)).collect::<Result<_>>()?;
        Ok(())
    })?;
    let requests = log.unwrap_or_default().matches("asks its peers to map").count();
    let is_right = requests == 1 || (requests == 0 && !links_allow_direct_calls(cx)?);
    ensure!(is_right, "one allocation took {requests} requests to the peers");
    // The graph that made the registration goes first.
    graphs.drain(..GRAPHS - 1);
    thread::sleep(HEAD_START);
    replay(&comm, &graphs[0], &mut batch)?;
    expect_direct(comm, CALLS)
}

/// A runtime would share a small allocation together with its neighbours.
fn one_rank_cannot_share(cx: &Context) -> Result<()> {
    let (comm, bytes) = (Comm::new(cx)?, if cx.rank() == 1 { MIB } else { POOL_BYTES });
    let pool = Pool { memory: cx.runtime.alloc(bytes)? };
    let mut batch = pool.batch(cx, sums(&mut cx.generator(), 1))?;
    replay(&comm, &capture(&comm, &batch)?, &mut batch)?;
    expect_direct(comm, 0)
}

fn stays_staged(cx: &Context) -> Result<()> {
    let comm = Comm::new(cx)?;
    let mut batch = Batch::new(cx, sums(&mut cx.generator(), 1))?;
    // In global mode, one thread's capture would forbid another's instantiation.
    let graph = cx.stream().capture(CaptureMode::ThreadLocal, || comm.enqueue_all(&batch))?;
    cx.barrier()?;
    replay(&comm, &graph, &mut batch)?;
    expect_direct(comm, 0)
}

/// The last memory is freed with its registration still there, which covers the likely next address.
fn registered_by_hand(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for (registers, deregisters) in [(true, true), (true, false), (false, false)] {
        cx.case(format_args!("registering: {registers}; deregistering: {deregisters}"));
        let pool = Pool::ordinary(cx)?;
        let register = || pool.register(&comm, Way::Register, 0..POOL_BYTES);
        let registration = registers.then(register).transpose()?;
        cx.barrier()?;
        run(&comm, &pool.batch(cx, sums(&mut generator, 1))?)?;
        registration.filter(|_| deregisters).map_or(Ok(()), |it| it.end())?;
    }
    // The host's ordinary memory cannot be shared.
    expect_direct(comm, if cx.runtime.is_gpu() { 2 } else { 0 })
}
