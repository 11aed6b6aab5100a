//! Sends, receives and all-to-alls between hosts: long ones, whose slots come from a pool or which
//! need none, and short ones, which are gathered for each rail.

use anyhow::{Context as _, Result};
use oxccl_harness::api::{DataType, RedOp, ResultCode};

use super::failures::{HEAD_START, expect_blame, expect_failure};
use super::pools::{Pool, Way};
use super::registered::run;
use super::registered_lives::while_waiting;
use super::transfers::ring;
use super::windows::expect_bytes;
use super::{KIB, MIB};
use crate::case::{Generator, Kind, Op, OperatorKind, Placement, noise};
use crate::catalog::{Body, Catalog, Test};
use crate::fixture::{Comm, Context, group};
use crate::hosts::Hosts;

/// With this `NCCL_BUFFSIZE`, a chunk is a quarter as long, and a link's FIFOs hold 16 chunks.
const FIFO_BYTES: usize = 16 * KIB;
const CHUNK: usize = FIFO_BYTES / 4;

pub fn register(catalog: &mut Catalog) {
    let add = |catalog: &mut Catalog,
               name: &str,
               hosts: Hosts,
               ranks,
               body: Body,
               adjust: fn(&mut Test)| {
        let test = catalog.add(&format!("hosts::transfers::{name}"), ranks, body);
        adjust(test.on(&hosts).oxccl_only());
    };
    let short = |test: &mut Test| _ = test.set("NCCL_BUFFSIZE", FIFO_BYTES).set("NCCL_MIN_CTAS", 8);
    let seeded = |test: &mut Test| {
        test.set("NCCL_BUFFSIZE", FIFO_BYTES).set("NCCL_MIN_CTAS", 4);
        test.set("OXCCL_HOST_THREADS", 3).host_only();
    };
    let two = || Hosts::Blocks(2);
    add(catalog, "long", two(), 4, long, short);
    add(catalog, "long::3_threads_a_block", two(), 2, long, seeded);
    add(catalog, "long::unequal", two(), 2, unequal, short);
    add(catalog, "registered", two(), 2, registered, short);
    add(catalog, "registered::default_chunks", two(), 2, default_chunks, |_| {});
    add(catalog, "registered::aborted", two(), 2, aborted, short);
    add(catalog, "by_rail", two(), 4, by_rail, |_| {});
    add(catalog, "one_trip", Hosts::Blocks(3), 3, one_trip, |test| {
        _ = test.set("NCCL_MIN_CTAS", 8)
    });
    add(catalog, "one_trip::mismatch_and_absence", two(), 2, one_trip_fails, |_| {});
    if catalog.options.hosts.is_none() {
        add(catalog, "one_trip::3_threads_a_block", Hosts::Blocks(10), 10, one_trip, |test| {
            test.set("NCCL_MIN_CTAS", 20).set("OXCCL_HOST_THREADS", 3).host_only();
        });
        let interleaved = Hosts::Listed("abcbacbca".chars().map(Into::into).collect());
        add(catalog, "by_rail::3_threads_a_block", interleaved, 9, by_rail, |test| {
            test.set("NCCL_MIN_CTAS", 2).set("OXCCL_HOST_THREADS", 3).host_only();
        });
        add(catalog, "more_peers_than_slots", Hosts::Blocks(35), 35, many_peers, |test| {
            test.set("NCCL_BUFFSIZE", FIFO_BYTES).host_only();
        });
    }
}

/// Mostly beside a whole number of chunks, on either side of what the FIFOs hold.
fn message(cx: &Context, generator: &mut Generator) -> Op {
    let from = generator.pick(&[0, 0, cx.ranks - 1]);
    let chunks = generator.pick(&[1, 16, 17, 18, 20, 33, 34, 100]);
    let count = chunks * CHUNK + generator.pick(&[0, 1, 2, 1001]) - 1;
    let to = if from == 0 { generator.pick(&[cx.ranks / 2, cx.ranks - 1]) } else { 0 };
    Op { data_type: DataType::Uint8, count, ..generator.transfer(from, to, 0) }
}

fn long(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    let messages: Vec<Op> = (0..30).map(|_| message(cx, &mut generator)).collect();
    cx.case("in one group");
    comm.run_as_group(messages.clone())?;
    cx.case("back to back");
    comm.run_back_to_back(messages)?;
    cx.case("beside collectives");
    let mut ops = ring(cx, &mut generator, 1, 50 * CHUNK + 3);
    ops.extend([Kind::AllReduce, Kind::AllToAll].map(|kind| generator.sized(kind, 100 * CHUNK)));
    comm.run_as_group(ops)?;
    let all_to_all = generator.sized(Kind::AllToAll, 200 * CHUNK);
    comm.run(Op { placement: Placement::InPlace, ..all_to_all })
}

fn many_peers(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    let ops = (1..cx.ranks).flat_map(|peer| [(0, peer), (peer, 0)]);
    comm.run_as_group(ops.map(|(from, to)| generator.transfer(from, to, 18 * CHUNK + 8)).collect())
}

/// A receiver must learn of the difference before a transport complains of a chunk that is too long.
fn unequal(cx: &Context) -> Result<()> {
    let (pool, long) = (Pool::new(cx)?, 20 * CHUNK + 100);
    for [sent, received] in
        [[long + 1, long], [long, long + CHUNK], [long, 96], [96, long], [96, 112]]
    {
        let comm = Comm::new(cx)?;
        cx.case(format_args!("each rank sends {sent} bytes and receives {received}"));
        pool.register(&comm, Way::Register, 0..MIB)?;
        let (mut generator, own, peer) = (cx.generator(), cx.rank(), 1 - cx.rank());
        let ops = [(own, peer, sent), (peer, own, received)].map(|(from, to, count)| Op {
            data_type: DataType::Uint8,
            count,
            ..generator.transfer(from, to, 0)
        });
        let batch = pool.batch(cx, ops.into())?;
        let enqueued = group(cx.api, || comm.enqueue_all(&batch));
        expect_failure(&comm, enqueued, ResultCode::INVALID_USAGE)?;
        cx.barrier()?;
        comm.handle().abort()?;
        cx.stream().synchronize()?;
        batch.verify_guards()?;
    }
    pool.free(cx)
}

/// Each round has new memory, perhaps at the old address, which either rank registers, or both.
fn registered(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for registering in [[true, true], [true, false], [false, true], [true, true]] {
        cx.case(format_args!("the ranks register: {registering:?}"));
        let pool = Pool::new(cx)?;
        let register = || pool.register(&comm, Way::Register, 0..pool.memory.len());
        let registration = registering[cx.rank()].then(register).transpose()?;
        let batch = pool.batch(cx, (0..10).map(|_| message(cx, &mut generator)).collect())?;
        run(&comm, &batch)?;

        let batch = pool.batch(cx, vec![generator.transfer(1, 0, 200 * CHUNK)])?;
        let end = move || registration.map_or(Ok(()), |it| it.end());
        // Rank 0 deregisters under its receive, of which the rest is then staged.
        if cx.rank() == 0 {
            while_waiting(&comm, &batch, end)??;
        } else {
            std::thread::sleep(2 * HEAD_START);
            comm.enqueue_all(&batch).and_then(|()| end())?;
        }
        comm.finish(&batch)?;
        pool.free(cx)?;
    }
    Ok(())
}

fn default_chunks(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    let (pool, _registration) = Pool::registered(&comm, Way::Register)?;
    let batch = pool.batch(cx, ring(cx, &mut generator, 1, 7 * MIB + 24))?;
    group(cx.api, || comm.enqueue_all(&batch))?;
    comm.finish(&batch)?;
    pool.free(cx)
}

/// Rank 0 aborts a receive that the transport already has, and puts its memory to another use.
fn aborted(cx: &Context) -> Result<()> {
    let (comm, mut generator, pattern) = (Comm::new(cx)?, cx.generator(), noise(0, 0..MIB));
    let (pool, _registration) = Pool::registered(&comm, Way::Register)?;
    let (handle, batch) =
        (comm.handle(), pool.batch(cx, vec![generator.transfer(1, 0, 40 * CHUNK)])?);
    run(&comm, &batch)?;
    if cx.rank() == 0 {
        _ = while_waiting(&comm, &batch, move || handle.abort())?;
        cx.stream().synchronize()?;
        pool.memory.upload(0, &pattern, cx.stream())?;
    }
    cx.barrier()?;
    if cx.rank() == 1 {
        _ = comm.enqueue_all(&batch).and_then(|()| comm.wait_for(cx.stream()));
        handle.abort()?;
        cx.stream().synchronize()?;
    }
    cx.barrier()?;
    if cx.rank() == 0 {
        expect_bytes(cx, &pool.memory, 0, &pattern).context("a peer wrote after the abort")?;
    }
    pool.free(cx)
}

/// Small calls that are launched alone take a shortcut, and must meet those of ranks that group them.
fn one_trip(cx: &Context) -> Result<()> {
    use Kind::*;
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    let kinds = [AllReduce, Reduce, Broadcast, AllGather, ReduceScatter, AllToAll, Gather, Scatter];
    for grouping in [None, Some(1)] {
        let mut ops = ring(cx, &mut generator, 1, 1024);
        for kind in kinds {
            for (data_type, count) in [(DataType::Bfloat16, 8), (DataType::Float32, 1028)] {
                let operator = OperatorKind::BuiltIn(generator.pick(&[RedOp::Sum, RedOp::Avg]));
                ops.push(generator.op_with(kind, operator, data_type, count).aligned());
            }
        }
        let batch = comm.batch(ops)?;
        match grouping == Some(cx.rank()) {
            true => group(cx.api, || comm.enqueue_all(&batch))?,
            false => comm.enqueue_all(&batch)?,
        }
        comm.finish(&batch)?;
    }
    Ok(())
}

fn one_trip_fails(cx: &Context) -> Result<()> {
    let mut generator = cx.generator();
    let mut sum = |count| {
        generator.op_with(Kind::AllReduce, OperatorKind::SUM, DataType::Float32, count).aligned()
    };
    let comm = Comm::new(cx)?;
    let batch = comm.batch(vec![sum(64 << cx.rank())])?;
    expect_failure(&comm, comm.enqueue_all(&batch), ResultCode::INVALID_USAGE)?;
    cx.barrier()?;
    comm.handle().abort()?;

    let comm = Comm::new(cx)?;
    comm.run(sum(64))?;
    let batch = comm.batch(vec![sum(64)])?;
    if cx.rank() == 0 {
        expect_blame(&comm, comm.enqueue_all(&batch), 1)?;
    }
    comm.handle().abort()?;
    Ok(cx.stream().synchronize()?)
}

/// Up to the longest part that is gathered and past it, between calls that share the local FIFOs.
fn by_rail(cx: &Context) -> Result<()> {
    let (comm, mut generator, mut ops) = (Comm::new(cx)?, cx.generator(), Vec::new());
    for count in [0, 1, 15, 16, 17, 1000, 10_912, 10_913, 16 * KIB, 16 * KIB + 1] {
        for placement in [Placement::OutOfPlace, Placement::InPlace] {
            ops.push(Op { placement, ..generator.op(Kind::AllToAll, DataType::Uint8, count) });
        }
        ops.push(generator.sized(Kind::AllReduce, 8 * count));
    }
    comm.run_back_to_back(ops.clone())?;
    cx.case("in one group");
    comm.run_as_group(ops)
}
