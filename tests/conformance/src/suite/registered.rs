//! Collectives on registered buffers, which peers may read with no staging.
//!
//! That needs a large call, and aligned buffers that every rank has registered.
//! The results are the same either way, so these tests cannot tell which path a call took.

use anyhow::Result;
use fastrand::Rng;
use oxccl_harness::api::{DataType, RedOp};

use super::groups::{Cuts, run_batch};
use super::pools::{LEAD_BYTES, POOL_BYTES, Pool, Registration, Way, batch_in};
use super::{KIB, MIB};
use crate::case::{Generator, Kind, Op, OperatorKind, Placement, hash};
use crate::catalog::{Body, Catalog, Layout};
use crate::fixture::{Batch, BufferRequest, Comm, Context, group};

/// Calls whose larger buffer is smaller than this are always staged.
const LEAST: usize = 64 * KIB;
/// From here on, no call is staged for its size.
pub const THRESHOLD: usize = 256 * KIB;
pub const COLLECTIVES: [Kind; 8] = {
    use Kind::*;
    [AllReduce, Reduce, ReduceScatter, Broadcast, AllGather, AllToAll, Gather, Scatter]
};

pub fn register(catalog: &mut Catalog) {
    let ranks = catalog.typical_rank_count();
    let tests: [(&str, Body); 8] = [
        ("every_collective", |cx| every_collective(cx, Way::Register)),
        ("every_collective_in_a_window", |cx| every_collective(cx, Way::Window)),
        ("types_and_operators", types_and_operators),
        ("sizes", sizes),
        ("ranks_differ", ranks_differ),
        ("one_rank_unaligned", one_rank_unaligned),
        ("parts_of_an_allocation", parts_of_an_allocation),
        ("overlapping_registrations", overlapping),
    ];
    catalog.add_own("registered", ranks, &tests);
    for ranks in catalog.rank_counts() {
        catalog.add("registered::random_programs", ranks, random_programs).oxccl_only();
    }
    catalog.add_as(Layout::Threads, "registered::random_programs", ranks, random_programs);
    catalog.add_as(Layout::OneThread, "registered::a_group", ranks, one_thread);
}

/// A call that needs no staging if its buffers are registered: even its blocks are aligned.
pub fn eligible(generator: &mut Generator, kind: Kind) -> Op {
    let op = generator.sized(kind, THRESHOLD + 10 * KIB).aligned();
    Op { count: op.count.next_multiple_of(16), ..op }
}

/// An all-reduce, in which all ranks use both buffers, and one other collective.
pub fn eligible_pair(generator: &mut Generator) -> Vec<Op> {
    let other = generator.pick(&COLLECTIVES[1..]);
    vec![eligible(generator, Kind::AllReduce).out_of_place(), eligible(generator, other)]
}

pub fn run(comm: &Comm, batch: &Batch) -> Result<()> {
    comm.enqueue_all(batch)?;
    comm.finish(batch)
}

/// Runs each operation alone, at the same addresses.
fn run_each(comm: &Comm, way: Way, ops: Vec<Op>) -> Result<()> {
    let (cx, (pool, registration)) = (comm.cx, Pool::registered(comm, way)?);
    for op in ops {
        cx.case(format_args!("{op:?}"));
        run(comm, &pool.batch(cx, vec![op])?)?;
    }
    registration.end()?;
    pool.free(cx)
}

fn every_collective(cx: &Context, way: Way) -> Result<()> {
    let (mut generator, mut ops) = (cx.generator(), Vec::new());
    for kind in COLLECTIVES {
        for placement in [Placement::OutOfPlace, Placement::InPlace] {
            ops.push(Op { placement, ..eligible(&mut generator, kind) });
        }
        let op = eligible(&mut generator, kind);
        ops.push(Op { count: op.count + 1, ..op });
    }
    run_each(&Comm::new(cx)?, way, ops)
}

/// Each collective once, back to back, for the variants. Such a call takes two rounds of the LL
/// buffers, so one communicator starts with a call of one round.
pub fn sample(cx: &Context) -> Result<()> {
    let (mut generator, pool) = (cx.generator(), Pool::new(cx)?);
    for (small_calls, kinds) in COLLECTIVES.chunks(4).enumerate() {
        let comm = Comm::new(cx)?;
        cx.case(format_args!("{kinds:?}"));
        let registration = pool.register(&comm, Way::Register, 0..POOL_BYTES)?;
        let mut ops =
            Vec::from_iter((0..small_calls).map(|_| generator.sized(Kind::AllReduce, 64)));
        ops.extend(kinds.iter().map(|&kind| eligible(&mut generator, kind)));
        ops.push(generator.sized(Kind::AllReduce, KIB));
        run(&comm, &pool.batch(cx, ops)?)?;
        registration.end()?;
    }
    pool.free(cx)
}

fn types_and_operators(cx: &Context) -> Result<()> {
    let (mut generator, avg) = (cx.generator(), OperatorKind::BuiltIn(RedOp::Avg));
    let pairs = [
        (DataType::Bfloat16, avg),
        (DataType::Bfloat16, OperatorKind::PreMulSum { on_device: true }),
        (DataType::Float32, OperatorKind::PreMulSum { on_device: false }),
        (DataType::Int8, avg),
        (DataType::Float64, OperatorKind::BuiltIn(RedOp::Min)),
    ];
    let mut ops = Vec::new();
    for (data_type, operator) in pairs {
        for kind in Kind::REDUCING {
            let count = THRESHOLD.div_ceil(data_type.size() * kind.blocks(cx.ranks)) | 1;
            ops.push(generator.op_with(kind, operator, data_type, count).aligned());
        }
    }
    run_each(&Comm::new(cx)?, Way::Register, ops)
}

/// The last count that is always staged, the next, a larger one, and one of many chunks.
fn sizes(cx: &Context) -> Result<()> {
    let (mut generator, mut ops) = (cx.generator(), Vec::new());
    for kind in COLLECTIVES {
        let reaching = |bytes: usize| bytes.div_ceil(8 * kind.blocks(cx.ranks));
        let least = reaching(LEAST);
        for count in [least - 1, least, reaching(THRESHOLD), reaching(5 * MIB) / 2 * 2 + 2] {
            ops.push(generator.op(kind, DataType::Int64, count).aligned());
        }
    }
    run_each(&Comm::new(cx)?, Way::Register, ops)
}

fn one_rank_unaligned(cx: &Context) -> Result<()> {
    let (mut generator, mut ops) = (cx.generator(), Vec::new());
    for (unaligned, offsets) in [(0, [1, 0]), (cx.ranks - 1, [0, 1])] {
        let offsets = if cx.rank() == unaligned { offsets } else { [0, 0] };
        ops.extend(eligible_pair(&mut generator).into_iter().map(|op| Op { offsets, ..op }));
    }
    run_each(&Comm::new(cx)?, Way::Register, ops)
}

/// Where a buffer lies.
#[derive(Clone, Copy, Debug)]
enum Source {
    Registered,
    FirstWindow,
    SecondWindow,
    /// From `ncclMemAlloc`.
    Unregistered,
    /// Not from `ncclMemAlloc`, but given to `ncclCommRegister`.
    Ordinary,
    Arena,
}

impl Source {
    const SHARED: [Self; 3] = [Self::Registered, Self::FirstWindow, Self::SecondWindow];
    const PRIVATE: [Self; 3] = [Self::Unregistered, Self::Ordinary, Self::Arena];
}

/// A pool for each [`Source`] but the arena, in that order.
struct Sources {
    pools: [Pool; 5],
    registrations: [Registration; 4],
}

impl Sources {
    fn new(comm: &Comm) -> Result<Self> {
        let (cx, new) = (comm.cx, || Pool::new(comm.cx));
        let pools = [new()?, new()?, new()?, new()?, Pool::ordinary(cx)?];
        let register = |source, way| pools[source as usize].register(comm, way, 0..POOL_BYTES);
        let registrations = [
            register(Source::Registered, Way::Register)?,
            register(Source::FirstWindow, Way::Window)?,
            register(Source::SecondWindow, Way::Window)?,
            register(Source::Ordinary, Way::Register)?,
        ];
        // Ranks may be threads, which must not allocate or free under each other's work.
        cx.barrier()?;
        Ok(Self { pools, registrations })
    }

    fn batch<'a>(
        &self,
        cx: &'a Context<'a>,
        ops: Vec<Op>,
        mut choose: impl FnMut(BufferRequest) -> Source,
    ) -> Result<Batch<'a>> {
        batch_in(cx, ops, |request| self.pools.get(choose(request) as usize))
    }

    fn release(self, cx: &Context) -> Result<()> {
        cx.barrier()?;
        self.registrations.into_iter().try_for_each(Registration::end)?;
        let [allocated @ .., _ordinary] = self.pools;
        allocated.into_iter().try_for_each(|pool| pool.free(cx))
    }
}

fn ranks_differ(cx: &Context) -> Result<()> {
    use Source::*;
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    let sources = Sources::new(&comm)?;
    // One rank's input and output, and the others'. Those two swap on every other rank.
    for (one, others) in [
        ([Registered; 2], [Unregistered; 2]),
        ([Arena; 2], [Registered; 2]),
        ([Unregistered; 2], [FirstWindow; 2]),
        ([Registered, Arena], [Registered; 2]),
        ([Arena, Registered], [Registered; 2]),
        ([Registered; 2], [FirstWindow, SecondWindow]),
        ([Ordinary; 2], [Registered; 2]),
        ([Ordinary; 2], [Ordinary; 2]),
    ] {
        let odd = generator.rng.usize(..cx.ranks);
        cx.case(format_args!("rank {odd} uses {one:?}, and the others {others:?}"));
        let batch = sources.batch(cx, eligible_pair(&mut generator), |request| {
            let side = usize::from(request.is_output);
            if request.rank == odd { one[side] } else { others[(side + request.rank) % 2] }
        })?;
        run(&comm, &batch)?;
    }
    for sides in [[Registered, Unregistered], [Unregistered, Registered]] {
        cx.case(format_args!("all ranks use {sides:?}"));
        let choose = |request: BufferRequest| sides[usize::from(request.is_output)];
        run(&comm, &sources.batch(cx, eligible_pair(&mut generator), choose)?)?;
    }
    sources.release(cx)
}

/// Inside a pool's first buffer, on every rank.
const CUT: usize = LEAD_BYTES + THRESHOLD / 2;

fn parts_of_an_allocation(cx: &Context) -> Result<()> {
    let (comm, mut generator, pool) = (Comm::new(cx)?, cx.generator(), Pool::new(cx)?);
    let (head, tail) = (0..CUT, CUT..POOL_BYTES);
    let around = LEAD_BYTES..POOL_BYTES - LEAD_BYTES;
    for way in Way::BOTH {
        for ranges in [&[&around][..], &[&head], &[&tail], &[&head, &tail]] {
            cx.case(format_args!("{way:?} of {ranges:?}"));
            let register = |&range| pool.register(&comm, way, Clone::clone(range));
            let registrations: Vec<_> = ranges.iter().map(register).collect::<Result<_>>()?;
            let op = eligible(&mut generator, Kind::AllReduce);
            run(&comm, &pool.batch(cx, vec![Op { placement: Placement::InPlace, ..op }])?)?;
            registrations.into_iter().try_for_each(Registration::end)?;
        }
    }
    pool.free(cx)
}

/// Each rank ends them in an order of its own.
fn overlapping(cx: &Context) -> Result<()> {
    let (comm, mut generator, pool) = (Comm::new(cx)?, cx.generator(), Pool::new(cx)?);
    let mut registrations = vec![
        pool.register(&comm, Way::Register, 0..CUT)?,
        pool.register(&comm, Way::Register, 0..POOL_BYTES)?,
        pool.register(&comm, Way::Register, 0..POOL_BYTES)?,
        pool.register(&comm, Way::Register, LEAD_BYTES..4 * MIB)?,
        pool.register(&comm, Way::Window, 4 * KIB..POOL_BYTES)?,
    ];
    registrations.rotate_left(cx.rank() % 5);
    for (ended, registration) in registrations.into_iter().enumerate() {
        cx.case(format_args!("after {ended} of them have ended"));
        run(&comm, &pool.batch(cx, eligible_pair(&mut generator))?)?;
        registration.end()?;
    }
    pool.free(cx)
}

/// Calls that need no staging, among others and transfers, in groups that ranks cut differently.
fn random_programs(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    let sources = Sources::new(&comm)?;
    let mut own_rng = Rng::with_seed(hash(generator.rng.u64(..), cx.rank() as u64));
    for round in 0..(12 / cx.ranks).clamp(1, 4) {
        cx.case(format_args!("program {round}"));
        let mut ops = generator.mixture(6, 2 * THRESHOLD);
        ops.push(generator.transfer(0, cx.ranks - 1, 2 * THRESHOLD).aligned());
        ops.extend(COLLECTIVES.map(|kind| eligible(&mut generator, kind)));
        generator.rng.shuffle(&mut ops);
        // In a quarter of the calls, one rank keeps its buffers to itself.
        let private_ranks: Vec<_> =
            ops.iter().map(|_| generator.rng.usize(..4 * cx.ranks)).collect();
        let batch = sources.batch(cx, ops, |request| {
            let is_private = private_ranks[request.op] == request.rank;
            (if is_private { Source::PRIVATE } else { Source::SHARED })[own_rng.usize(..3)]
        })?;
        run_batch(&comm, &mut generator, &batch, Cuts::Differently)?;
    }
    sources.release(cx)
}

/// Ranks that one thread groups on one GPU share a launch.
fn one_thread(cx: &Context) -> Result<()> {
    let (comm, mut generator, mut pools) = (Comm::new(cx)?, cx.generator(), Vec::new());
    for (workspace, &handle) in cx.workspaces.iter().zip(&comm.handles) {
        cx.runtime.set_device(workspace.device)?;
        pools.push(Pool::registered(&Comm::of(cx, vec![handle]), Way::Register)?);
    }
    let ops = COLLECTIVES.map(|kind| eligible(&mut generator, kind));
    let batch = batch_in(cx, ops.into(), |request| Some(&pools[request.rank].0))?;
    group(cx.api, || comm.enqueue_all(&batch))?;
    comm.finish(&batch)?;
    pools.into_iter().try_for_each(|(pool, registration)| {
        registration.end()?;
        pool.free(cx)
    })
}
