//! The zero CTA policy. Besides the results, these tests check by the log how many calls ran on the
//! copy engines.

use std::collections::HashSet;
use std::thread;

use anyhow::{Result, ensure};
use oxccl_harness::api::{CollConfig, Config, ResultCode};
use oxccl_harness::runtime::CaptureMode;

use super::failures::{HEAD_START, expect_blame, expect_failure};
use super::graph_buffers::{links_allow_direct_calls, printed_by};
use super::groups::{Cuts, run_batch};
use super::pools::{POOL_BYTES, Pool, Way};
use super::registered::run;
use super::{KIB, MIB};
use crate::case::{Generator, Kind, Op, Placement, Variant};
use crate::catalog::{Body, Catalog, Layout, Test};
use crate::fixture::{Batch, BufferRequest, Comm, Context, Handle, group};

/// `NCCL_CTA_POLICY_ZERO`.
const ZERO: i32 = 2;
const KINDS: [Kind; 5] =
    [Kind::AllGather, Kind::AllToAll, Kind::Broadcast, Kind::Gather, Kind::Scatter];
/// Too large for LL with few blocks, and no multiple of anything.
const LARGE: usize = 300 * KIB + 24;
/// Room for one buffer of that size.
const SLOT_BYTES: usize = 320 * KIB;

pub fn register(catalog: &mut Catalog) {
    let (ranks, name) = (catalog.typical_rank_count(), |test| format!("copy_engines::{test}"));
    for ranks in catalog.rank_counts_from(2) {
        with_policy(catalog.add(&name("every_collective"), ranks, every_collective));
    }
    let tests: [(&str, Body); 7] = [
        ("beside_kernels", beside_kernels),
        ("ranks_differ", ranks_differ),
        ("random_programs", random_programs),
        ("graphs", graphs),
        ("a_peer_leaves", a_peer_leaves),
        ("mismatches", mismatches),
        ("abort_frees_the_stream", abort_frees_the_stream),
    ];
    for (test, body) in tests {
        with_policy(catalog.add(&name(test), ranks, body)).gpu_only();
    }
    logged(catalog.add(&name("by_config"), ranks, by_config));
    with_policy(catalog.add(&name("counters_wrap"), ranks, beside_kernels))
        .set("OXCCL_FIRST_SEQUENCE", u64::MAX - 7)
        .gpu_only();
    with_policy(catalog.add(&name("one_rank_has_no_policy"), ranks, only_kernels))
        .set_on_last_rank("NCCL_CTA_POLICY", "DEFAULT")
        .gpu_only();
    let in_one_process = name("kernels_within_a_process");
    with_policy(catalog.add_as(Layout::Threads, &in_one_process, ranks, only_kernels)).gpu_only();
}

fn logged(test: &mut Test) -> &mut Test {
    test.set("NCCL_DEBUG", "INFO").set("NCCL_DEBUG_SUBSYS", "INIT").one_host_only().oxccl_only()
}

fn with_policy(test: &mut Test) -> &mut Test {
    logged(test).set("NCCL_CTA_POLICY", "ZERO")
}

/// A communicator with a window.
struct Job<'a> {
    comm: Comm<'a>,
    pool: Pool,
}

impl<'a> Job<'a> {
    fn new(comm: Comm<'a>) -> Result<Self> {
        Ok(Self { pool: Pool::registered(&comm, Way::Window)?.0, comm })
    }

    /// With each buffer at the same offset on all ranks.
    fn batch(&self, ops: Vec<Op>) -> Result<Batch<'a>> {
        self.batch_at(ops, |_| Some(0))
    }

    /// `shift` moves a buffer, or with `None` takes it out of the window.
    fn batch_at(
        &self,
        ops: Vec<Op>,
        shift: impl Fn(BufferRequest) -> Option<usize>,
    ) -> Result<Batch<'a>> {
        let (cx, memory) = (self.comm.cx, &self.pool.memory);
        let mut taken = HashSet::new();
        Batch::placed(cx, ops, |request| {
            // A scalar comes after the send buffer, and stays in the arena.
            let is_first = taken.insert((request.op, request.is_output));
            let Some(shift) = shift(request).filter(|_| is_first) else { return Ok(None) };
            let start = (2 * request.op + usize::from(request.is_output)) * SLOT_BYTES;
            ensure!(shift + request.len <= SLOT_BYTES && start + SLOT_BYTES <= POOL_BYTES);
            // SAFETY: the range is the pool's, which is freed after its batches' last use.
            Ok(Some(unsafe { cx.runtime.view(memory.at(start + shift), request.len) }))
        })
    }

    /// Destroys the communicator, which then says how many calls the copy engines ran.
    fn expect_copied(self, wanted: usize) -> Result<()> {
        let cx = self.comm.cx;
        let found = self.copied()?.unwrap_or(wanted);
        let could = || Ok::<_, anyhow::Error>(cx.runtime.is_gpu() && links_allow_direct_calls(cx)?);
        let is_right = found == wanted || (found == 0 && !could()?);
        ensure!(is_right, "{found} calls ran on the copy engines, not {wanted}");
        Ok(())
    }

    fn copied(self) -> Result<Option<usize>> {
        let cx = self.comm.cx;
        cx.case("counting the calls that ran on the copy engines");
        let log = printed_by(cx, || self.comm.handle().destroy())?;
        self.pool.free(cx)?;
        let count = |log: String| {
            let before = log.split_once(" on the copy engines, in comm").map(|parts| parts.0);
            before.and_then(|text| text.rsplit(' ').next()).map_or(Ok(0), str::parse)
        };
        Ok(log.map(count).transpose()?)
    }
}

/// A call for which all ranks pass like pointers.
fn symmetric(generator: &mut Generator, kind: Kind, bytes: usize) -> Op {
    let op = generator.sized(kind, bytes).out_of_place();
    Op { offsets: [op.offsets[0]; 2], offset_step: 0, null_if_unused: false, ..op }
}

fn each_kind(generator: &mut Generator, bytes: usize) -> Vec<Op> {
    KINDS.map(|kind| symmetric(generator, kind, bytes)).into()
}

fn every_collective(cx: &Context) -> Result<()> {
    let (job, mut generator, mut count) = (Job::new(Comm::new(cx)?)?, cx.generator(), 0);
    for bytes in [1, 3001, LARGE] {
        let mut ops = each_kind(&mut generator, bytes);
        for kind in [Kind::AllGather, Kind::Broadcast, Kind::Bcast, Kind::Scatter] {
            ops.push(Op {
                placement: Placement::InPlace,
                ..symmetric(&mut generator, kind, bytes)
            });
        }
        cx.case(format_args!("calls of {bytes} bytes"));
        count += ops.len();
        run(&job.comm, &job.batch(ops)?)?;
    }
    let output_alone = [Kind::AllGather, Kind::Broadcast].map(|kind| (kind, true));
    let input_alone = [Kind::AllGather, Kind::AllToAll, Kind::Gather, Kind::Scatter];
    for (kind, is_output) in output_alone.into_iter().chain(input_alone.map(|kind| (kind, false))) {
        cx.case(format_args!("{kind:?} with one buffer in the window (output: {is_output})"));
        let ops = vec![symmetric(&mut generator, kind, LARGE)];
        count += 1;
        run(&job.comm, &job.batch_at(ops, |it| (it.is_output == is_output).then_some(0))?)?;
    }
    job.expect_copied(count)
}

/// Each collective that copies, between reductions of both protocols.
fn interleaved(generator: &mut Generator) -> Vec<Op> {
    let mut ops = Vec::new();
    for (index, kind) in KINDS.into_iter().enumerate() {
        let (bytes, other) = [(LARGE, 100), (100, LARGE), (LARGE, LARGE)][index % 3];
        ops.push(symmetric(generator, kind, bytes).aligned());
        ops.push(symmetric(generator, Kind::REDUCING[index % 3], other).aligned());
    }
    ops
}

fn beside_kernels(cx: &Context) -> Result<()> {
    let (job, mut generator) = (Job::new(Comm::new(cx)?)?, cx.generator());
    let comm = &job.comm;
    cx.case("back to back, with a late rank");
    let batch = job.batch(interleaved(&mut generator))?;
    thread::sleep(HEAD_START * u32::from(cx.rank() == 1));
    run(comm, &batch)?;
    drop(batch);
    cx.case("in one group");
    let batch = job.batch(interleaved(&mut generator))?;
    group(cx.api, || comm.enqueue_all(&batch))?;
    comm.finish(&batch)?;
    drop(batch);
    for round in 0..3 {
        cx.case(format_args!("in groups of each rank's choice, round {round}"));
        let batch = job.batch(interleaved(&mut generator))?;
        run_batch(comm, &mut generator, &batch, Cuts::Differently)?;
    }
    job.expect_copied(5 * KINDS.len())
}

/// Each case has sizes of its own, since a call that has once needed a kernel keeps it.
fn ranks_differ(cx: &Context) -> Result<()> {
    let (job, mut generator) = (Job::new(Comm::new(cx)?)?, cx.generator());
    let (comm, last) = (&job.comm, cx.ranks - 1);
    for bytes in [1000, LARGE - 4 * KIB] {
        cx.case(format_args!("the last rank's {bytes} bytes lie further on"));
        let ops = each_kind(&mut generator, bytes);
        let mut batch = job.batch_at(ops, |it| Some(usize::from(it.rank == last) * 256))?;
        for _ in 0..2 {
            run(comm, &batch)?;
            batch.renew_inputs()?;
        }
        drop(batch);
        cx.case("rank 0's buffers are in no window");
        let ops = each_kind(&mut generator, bytes + KIB);
        run(comm, &job.batch_at(ops, |it| (it.rank != 0).then_some(0))?)?;
        cx.case("rank 0 has a send in its group");
        let mut ops = each_kind(&mut generator, bytes + 2 * KIB);
        ops.push(generator.transfer(0, last, bytes));
        let batch = job.batch(ops)?;
        match cx.rank() {
            0 => group(cx.api, || comm.enqueue_all(&batch))?,
            _ => comm.enqueue_all(&batch)?,
        }
        comm.finish(&batch)?;
    }
    cx.case("the ranks agree again");
    run(comm, &job.batch(each_kind(&mut generator, LARGE))?)?;
    job.expect_copied(KINDS.len())
}

/// Any operations in any form, so that the ranks agree on some and differ on others.
fn random_programs(cx: &Context) -> Result<()> {
    let (job, mut generator) = (Job::new(Comm::new(cx)?)?, cx.generator());
    for round in 0..8 {
        cx.case(format_args!("program {round}"));
        let mut ops = generator.mixture(12, MIB / 16);
        ops.extend(each_kind(&mut generator, 100 << round));
        generator.rng.shuffle(&mut ops);
        run_batch(&job.comm, &mut generator, &job.batch(ops)?, Cuts::Differently)?;
    }
    job.copied().map(drop)
}

fn only_kernels(cx: &Context) -> Result<()> {
    let (job, mut generator) = (Job::new(Comm::new(cx)?)?, cx.generator());
    for bytes in [100, LARGE] {
        run(&job.comm, &job.batch(each_kind(&mut generator, bytes))?)?;
    }
    job.expect_copied(0)
}

fn graphs(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    let (pool, window) = Pool::registered(&comm, Way::Window)?;
    let job = Job { comm, pool };
    let (comm, mut ops) = (&job.comm, interleaved(&mut generator));
    // The ranks differ on this one in every replay.
    let skewed = ops.len();
    ops.push(symmetric(&mut generator, Kind::AllGather, 5000));
    ops.push(symmetric(&mut generator, Kind::AllToAll, 5000));
    let mut batch = job.batch_at(ops, |it| Some(usize::from(it.op == skewed) * it.rank * 256))?;
    // The communicator's first call on the copy engines is a captured one.
    let graph = cx.stream().capture(CaptureMode::Global, || {
        (0..4).try_for_each(|index| comm.enqueue(&batch, index))?;
        group(cx.api, || (4..batch.ops.len()).try_for_each(|index| comm.enqueue(&batch, index)))
    })?;
    let mut window = Some(window);
    for round in 0..4 {
        cx.case(format_args!("round {round}"));
        match (round, cx.rank()) {
            (1, 0) | (2, 1..) => comm.enqueue_all(&batch)?,
            _ => graph.launch(cx.stream())?,
        }
        comm.finish(&batch)?;
        batch.renew_inputs()?;
        if let Some(window) = window.take_if(|_| round == 2) {
            window.end()?;
            thread::sleep(HEAD_START);
        }
    }
    drop((graph, batch));
    job.expect_copied(4 * (KINDS.len() + 1))
}

fn by_config(cx: &Context) -> Result<()> {
    let mut generator = cx.generator();
    let mut calls = |job: &Job, cta_policy, bytes| {
        let config = Some(CollConfig { cta_policy, ..CollConfig::default() });
        let ops = each_kind(&mut generator, bytes).into_iter();
        run(&job.comm, &job.batch(ops.map(|op| op.through(Variant::Configured(config))).collect())?)
    };
    for (for_comm, wanted) in [(Config::UNSET, 1), (ZERO, 2)] {
        cx.case(format_args!("the communicator's CTAPolicy is {for_comm}"));
        let config = Config { cta_policy: for_comm, ..Config::default() };
        let job = Job::new(Comm::with_config(cx, config)?)?;
        [Config::UNSET, 0, ZERO].into_iter().try_for_each(|it| calls(&job, it, 2000))?;
        job.expect_copied(wanted * KINDS.len())?;
    }
    Ok(())
}

/// After a failure.
fn abort(job: Job, batch: &Batch) -> Result<()> {
    let cx = job.comm.cx;
    cx.barrier()?;
    job.comm.handle().abort()?;
    cx.stream().synchronize()?;
    batch.verify_guards()?;
    cx.barrier()?;
    job.pool.free(cx)
}

/// The last rank leaves before the others call, while they wait, or while it waits for them.
fn a_peer_leaves(cx: &Context) -> Result<()> {
    let (mut generator, leaver) = (cx.generator(), cx.ranks - 1);
    type Ending = fn(Handle) -> Result<()>;
    let ways: [(bool, Ending, bool); 3] = [
        (true, Handle::destroy, false),
        (false, Handle::abort, false),
        (true, Handle::abort, true),
    ];
    for (is_first, leave, calls) in ways {
        let job = Job::new(Comm::new(cx)?)?;
        run(&job.comm, &job.batch(each_kind(&mut generator, 100))?)?;
        cx.case(format_args!("rank {leaver} leaves (first: {is_first}, in the call: {calls})"));
        let batch = job.batch(vec![symmetric(&mut generator, Kind::AllGather, LARGE)])?;
        cx.barrier()?;
        if cx.rank() != leaver {
            is_first.then(|| cx.barrier()).transpose()?;
            expect_blame(&job.comm, job.comm.enqueue_all(&batch), leaver)?;
            abort(job, &batch)?;
            continue;
        }
        calls.then(|| job.comm.enqueue_all(&batch)).transpose()?;
        thread::sleep(HEAD_START);
        leave(job.comm.handle())?;
        cx.stream().synchronize()?;
        (0..2 + u32::from(is_first)).try_for_each(|_| cx.barrier())?;
        job.pool.free(cx)?;
    }
    Ok(())
}

fn mismatches(cx: &Context) -> Result<()> {
    let others = [(Kind::AllGather, 2000), (Kind::AllToAll, 1000), (Kind::AllReduce, 1000)];
    for (kind, bytes) in others {
        let job = Job::new(Comm::new(cx)?)?;
        cx.case(format_args!("rank 0 calls {kind:?} of {bytes} bytes"));
        let (kind, bytes) = if cx.rank() == 0 { (kind, bytes) } else { (Kind::AllGather, 1000) };
        let batch = job.batch(vec![symmetric(&mut cx.generator(), kind, bytes)])?;
        let enqueued = job.comm.enqueue_all(&batch);
        let message = expect_failure(&job.comm, enqueued, ResultCode::INVALID_USAGE)?;
        let is_named =
            ["collective 1", "allgather(", "rank 0"].iter().all(|it| message.contains(it));
        ensure!(is_named, "{message:?} does not name the calls");
        abort(job, &batch)?;
    }
    Ok(())
}

fn abort_frees_the_stream(cx: &Context) -> Result<()> {
    let job = Job::new(Comm::new(cx)?)?;
    let batch = job.batch(interleaved(&mut cx.generator()))?;
    if cx.rank() == 0 {
        job.comm.enqueue_all(&batch)?;
        thread::sleep(HEAD_START);
        ensure!(!cx.stream().is_done()?, "the calls finished without their peers");
    }
    abort(job, &batch)
}
