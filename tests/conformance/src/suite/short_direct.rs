//! Registered calls that are launched alone, which take a shortcut if all ranks can.

use anyhow::Result;
use oxccl_harness::api::{DataType, RedOp, ResultCode};

use super::failures::{expect_blame, expect_failure};
use super::pools::{Pool, Way};
use super::registered::{COLLECTIVES, run};
use super::{KIB, MIB};
use crate::case::{Generator, Kind, Op, OperatorKind, Placement};
use crate::catalog::{Body, Catalog};
use crate::fixture::{Comm, Context, group};

pub fn register(catalog: &mut Catalog) {
    let tests: [(&str, Body); 2] = [("ranks_differ", ranks_differ), ("failures", failures)];
    let all = catalog.rank_counts().into_iter().map(|ranks| (ranks, ("sizes", sizes as Body)));
    let typical = catalog.typical_rank_count();
    for (ranks, (name, body)) in Vec::from_iter(all.chain(tests.map(|test| (typical, test)))) {
        // A CPU block of one thread takes no shortcut, and one of few holds no sums in place.
        let test = catalog.add(&format!("registered::alone::{name}"), ranks, body).oxccl_only();
        test.set("OXCCL_HOST_THREADS", 64).set("NCCL_MIN_CTAS", 24);
    }
}

/// Of about `bytes` in all, in parts that end within a tile.
fn op(cx: &Context, generator: &mut Generator, kind: Kind, bytes: usize) -> Op {
    let data_type = generator.pick(&[DataType::Bfloat16, DataType::Float16, DataType::Float32]);
    let operator = OperatorKind::BuiltIn(generator.pick(&[RedOp::Sum, RedOp::Avg]));
    let count = (bytes / kind.blocks(cx.ranks) + 1).next_multiple_of(16) / data_type.size();
    generator.op_with(kind, operator, data_type, count).aligned()
}

fn sizes(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    let (pool, registration) = Pool::registered(&comm, Way::Register)?;
    let copies = COLLECTIVES.map(|kind| (kind, 200 * KIB));
    let sums = [64 * KIB, 100 * KIB, MIB].map(|bytes| (Kind::AllReduce, bytes));
    let two_steps = [Kind::Reduce, Kind::Broadcast].map(|kind| (kind, 2 * MIB));
    for (kind, bytes) in copies.into_iter().chain(sums).chain(two_steps) {
        for placement in [Placement::OutOfPlace, Placement::InPlace] {
            let op = Op { placement, ..op(cx, &mut generator, kind, bytes) };
            cx.case(format_args!("{op:?}"));
            run(&comm, &pool.batch(cx, vec![op])?)?;
        }
    }
    registration.end()?;
    pool.free(cx)
}

/// One rank works in place, or groups the calls, or has not registered.
fn ranks_differ(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    let (pool, registration) = Pool::registered(&comm, Way::Register)?;
    for difference in ["in place", "grouped", "unregistered"] {
        cx.case(format_args!("rank 1 is {difference}"));
        let is = |what| cx.rank() == 1 && difference == what;
        let placement = if is("in place") { Placement::InPlace } else { Placement::OutOfPlace };
        let ops = [64 * KIB, 200 * KIB, MIB]
            .map(|bytes| Op { placement, ..op(cx, &mut generator, Kind::AllReduce, bytes) });
        let batch = match is("unregistered") {
            true => comm.batch(ops.into())?,
            false => pool.batch(cx, ops.into())?,
        };
        match is("grouped") {
            true => group(cx.api, || comm.enqueue_all(&batch))?,
            false => comm.enqueue_all(&batch)?,
        }
        comm.finish(&batch)?;
    }
    registration.end()?;
    pool.free(cx)
}

fn failures(cx: &Context) -> Result<()> {
    let (mut generator, pool) = (cx.generator(), Pool::new(cx)?);
    let mut sum = |count| {
        generator.op_with(Kind::AllReduce, OperatorKind::SUM, DataType::Float32, count).aligned()
    };
    for is_absent in [false, true] {
        let comm = Comm::new(cx)?;
        pool.register(&comm, Way::Register, 0..4 * MIB)?;
        run(&comm, &pool.batch(cx, vec![sum(64 * KIB)])?)?;
        // The other call is too small to ask about its buffers.
        let batch = pool.batch(cx, vec![sum(if cx.rank() == 1 { 4 } else { 64 * KIB })])?;
        if !is_absent {
            expect_failure(&comm, comm.enqueue_all(&batch), ResultCode::INVALID_USAGE)?;
            cx.barrier()?;
        } else if cx.rank() != 1 {
            expect_blame(&comm, comm.enqueue_all(&batch), 1)?;
        }
        comm.handle().abort()?;
        cx.stream().synchronize()?;
    }
    pool.free(cx)
}
