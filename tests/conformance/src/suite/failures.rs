//! Peers that leave, calls that do not match, and abort.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use oxccl_harness::api::{DataType, RedOp, ResultCode};
use oxccl_harness::reference::Collective;

use super::{KIB, MIB};
use crate::case::{Generator, Kind, Op, OperatorKind, Shape};
use crate::catalog::{Body, Catalog, Layout};
use crate::fixture::{Batch, Comm, Context, Handle, expect_code, group};

/// Makes it likely that one rank gets somewhere before another. The tests hold in either order.
pub const HEAD_START: Duration = Duration::from_millis(50);

pub fn register(catalog: &mut Catalog) {
    let ranks = catalog.typical_rank_count();
    let tests: [(&str, usize, Body); 11] = [
        ("abort_unblocks_a_waiting_call", ranks, abort_unblocks),
        ("peer_destroyed", ranks, |cx| peer_leaves(cx, Handle::destroy)),
        ("peer_aborted", ranks, |cx| peer_leaves(cx, Handle::abort)),
        ("clean_departure_fails_nobody", ranks, clean_departure),
        ("mismatched_operator", 2, |cx| mismatch(cx, other_operator)),
        ("mismatched_type", 2, |cx| mismatch(cx, other_type)),
        ("mismatched_root", 2, |cx| mismatch(cx, other_root)),
        ("one_rank_has_count_zero", 2, lone_count_zero),
        ("unequal_send_and_receive", 2, unequal_transfer),
        ("two_claim_one_rank", 2, two_claim_one_rank),
        ("ranks_disagree_on_their_number", 2, disagree_on_size),
    ];
    for (name, ranks, body) in tests {
        catalog.add(&format!("failures::{name}"), ranks, body).oxccl_only();
    }
    catalog.add_as(
        Layout::Threads,
        "failures::abort_unblocks_a_waiting_call",
        ranks,
        abort_unblocks,
    );
}

/// Checks that the work whose call gave `enqueued` fails with `want`, and returns the message.
///
/// On the host the call returns the error. On a GPU it does only if the error is already known, and
/// otherwise holds the stream.
pub fn expect_failure(comm: &Comm, enqueued: Result<()>, want: ResultCode) -> Result<String> {
    let (cx, handle) = (comm.cx, comm.handle());
    if let Err(error) = enqueued {
        match error.downcast_ref() {
            Some(oxccl_harness::Error::Call { code, .. }) if *code == want => {}
            _ => return Err(error.context(format!("want {want}"))),
        }
    } else {
        ensure!(cx.runtime.is_gpu(), "the call succeeded; want {want}");
        while handle.async_error()? == ResultCode::SUCCESS {
            ensure!(!cx.stream().is_done()?, "the work finished with no error; want {want}");
            thread::sleep(Duration::from_millis(1));
        }
        thread::sleep(HEAD_START);
        ensure!(!cx.stream().is_done()?, "the failed operation let its stream go on");
    }
    expect_code(cx.api, "ncclCommGetAsyncError", handle.async_error()?, want)?;
    let message = handle.last_error();
    ensure!(!message.is_empty(), "ncclGetLastError has no message");
    Ok(message)
}

pub fn expect_blame(comm: &Comm, enqueued: Result<()>, culprit: usize) -> Result<()> {
    let message = expect_failure(comm, enqueued, ResultCode::REMOTE_ERROR)?;
    ensure!(
        message.contains(&format!("rank {culprit}")),
        "{message:?} does not name rank {culprit}"
    );
    Ok(())
}

fn abort_unblocks(cx: &Context) -> Result<()> {
    let mut generator = cx.generator();
    for op in [sum(&mut generator, 100), sum(&mut generator, MIB), generator.transfer(1, 0, 100)] {
        let comm = Comm::new(cx)?;
        cx.case(format_args!("aborting {op:?}, which only rank 0 calls"));
        let batch = Batch::new(cx, vec![op])?;
        if cx.rank() == 0 {
            let handle = comm.handle();
            let abort_soon = move || {
                thread::sleep(HEAD_START);
                handle.abort()
            };
            if cx.runtime.is_gpu() {
                comm.enqueue_all(&batch)?;
                ensure!(!cx.stream().is_done()?, "the operation finished without its peers");
            }
            let aborter = thread::spawn(abort_soon);
            if !cx.runtime.is_gpu() {
                ensure!(comm.enqueue_all(&batch).is_err(), "the call succeeded without its peers");
            }
            cx.stream().synchronize()?;
            aborter.join().expect("abort does not panic")?;
        }
        cx.barrier()?;
    }
    Comm::new(cx)?.check_every_kind(&mut generator)
}

pub fn sum(generator: &mut Generator, bytes: usize) -> Op {
    generator.op_with(Kind::AllReduce, OperatorKind::SUM, DataType::Int32, bytes / 4)
}

/// The last rank leaves, before the others call or while they wait.
fn peer_leaves(cx: &Context, leave: fn(Handle) -> Result<()>) -> Result<()> {
    let (mut generator, leaver) = (cx.generator(), cx.ranks - 1);
    for (round, bytes) in [100, 100, MIB, 0].into_iter().enumerate() {
        let comm = Comm::new(cx)?;
        comm.run(sum(&mut generator, 100))?;
        let (leaves_first, is_transfer) = (round == 0, bytes == 0);
        let op = match is_transfer {
            true => generator.transfer(leaver, 0, 100),
            false => sum(&mut generator, bytes),
        };
        cx.case(format_args!("rank {leaver} leaves (first: {leaves_first}) and skips {op:?}"));
        let batch = Batch::new(cx, vec![op])?;
        cx.barrier()?;
        if (cx.rank() == leaver) != leaves_first {
            thread::sleep(HEAD_START);
        }
        if cx.rank() == leaver {
            leave(comm.handle())?;
        } else if cx.rank() == 0 || !is_transfer {
            expect_blame(&comm, comm.enqueue_all(&batch), leaver)?;
        }
        // A survivor that left earlier could take the blame.
        cx.barrier()?;
        if cx.rank() != leaver {
            // Either way of leaving must also release a held stream.
            leave(comm.handle())?;
            cx.stream().synchronize()?;
        }
    }
    Ok(())
}

fn clean_departure(cx: &Context) -> Result<()> {
    let (mut generator, leaver) = (cx.generator(), cx.ranks - 1);
    for bytes in [100, 64 * KIB, 4 * MIB] {
        let comm = Comm::new(cx)?;
        cx.case(format_args!("rank {leaver} sends {bytes} bytes and destroys at once"));
        let last_send = Batch::new(cx, vec![generator.transfer(leaver, 0, bytes)])?;
        let later = generator.transfer(0, leaver - 1, bytes);
        if cx.rank() == leaver {
            comm.enqueue_all(&last_send)?;
            comm.handle().destroy()?;
            cx.barrier()?;
            continue;
        }
        thread::sleep(HEAD_START);
        comm.enqueue_all(&last_send)?;
        comm.finish(&last_send)?;
        cx.barrier()?;
        comm.run(later)?;
    }
    Ok(())
}

pub fn other_operator(generator: &mut Generator, rank: usize, count: usize) -> Op {
    let operator = OperatorKind::BuiltIn([RedOp::Sum, RedOp::Max][rank]);
    generator.op_with(Kind::AllReduce, operator, DataType::Float32, count)
}

fn other_type(generator: &mut Generator, rank: usize, count: usize) -> Op {
    let data_type = [DataType::Float32, DataType::Int32][rank];
    generator.op_with(Kind::AllReduce, OperatorKind::SUM, data_type, count)
}

/// Each rank waits for the other to send.
pub fn other_root(generator: &mut Generator, rank: usize, count: usize) -> Op {
    let shape = Shape::Collective(Collective::Broadcast { root: 1 - rank });
    Op { shape, ..generator.op(Kind::Broadcast, DataType::Float32, count) }
}

/// Two ranks make calls of one size that differ as `op_of` says. Each needs the other's data.
fn mismatch(cx: &Context, op_of: fn(&mut Generator, usize, usize) -> Op) -> Result<()> {
    for count in [25, MIB / 4] {
        let comm = Comm::new(cx)?;
        let op = op_of(&mut cx.generator(), cx.rank(), count);
        cx.case(format_args!("{op:?}"));
        let batch = Batch::new(cx, vec![op])?;
        expect_failure(&comm, comm.enqueue_all(&batch), ResultCode::INVALID_USAGE)?;
        cx.barrier()?;
        comm.handle().abort()?;
        batch.verify_guards()?;
    }
    Ok(())
}

/// A call of count 0 has its place in the order, so the calls after it do not match either.
fn lone_count_zero(cx: &Context) -> Result<()> {
    let comm = Comm::new(cx)?;
    let mut ops = vec![sum(&mut cx.generator(), 100)];
    if cx.rank() == 1 {
        ops.insert(0, sum(&mut cx.generator(), 0));
    }
    let batch = Batch::new(cx, ops)?;
    expect_failure(&comm, comm.enqueue_all(&batch), ResultCode::INVALID_USAGE)?;
    cx.barrier()?;
    comm.handle().abort()?;
    batch.verify_guards()
}

fn unequal_transfer(cx: &Context) -> Result<()> {
    for [sent, received] in [[100, 101], [101, 100], [0, 100], [MIB, 100], [100, MIB]] {
        let comm = Comm::new(cx)?;
        cx.case(format_args!("each rank sends {sent} bytes and receives {received}"));
        let (mut generator, own, peer) = (cx.generator(), cx.rank(), 1 - cx.rank());
        let ops = [(own, peer, sent), (peer, own, received)].map(|(from, to, count)| Op {
            data_type: DataType::Uint8,
            count,
            ..generator.transfer(from, to, 0)
        });
        let batch = Batch::new(cx, ops.into())?;
        let enqueued = group(cx.api, || comm.enqueue_all(&batch));
        expect_failure(&comm, enqueued, ResultCode::INVALID_USAGE)?;
        cx.barrier()?;
        comm.handle().abort()?;
        batch.verify_guards()?;
    }
    Ok(())
}

fn two_claim_one_rank(cx: &Context) -> Result<()> {
    (0..2).try_for_each(|rank| init_is_refused(cx, rank, 2))
}

fn disagree_on_size(cx: &Context) -> Result<()> {
    [[2, 3], [3, 2]]
        .into_iter()
        .try_for_each(|sizes| init_is_refused(cx, cx.rank(), sizes[cx.rank()]))
}

pub fn refusal_of_init(cx: &Context, rank: usize, ranks: usize) -> Result<(ResultCode, String)> {
    let joined = Handle::init(cx.api, cx.unique_id()?, rank, ranks);
    match joined.err().map(|error| error.downcast()) {
        Some(Ok(oxccl_harness::Error::Call { code, message, .. })) => Ok((code, message)),
        _ => anyhow::bail!("ncclCommInitRank succeeded"),
    }
}

fn init_is_refused(cx: &Context, rank: usize, ranks: usize) -> Result<()> {
    cx.case(format_args!("joining as rank {rank} of {ranks}"));
    let (_, message) = refusal_of_init(cx, rank, ranks)?;
    ensure!(message.contains("rank"), "{message:?} does not say what is wrong with the ranks");
    Comm::new(cx)?.run(sum(&mut cx.generator(), 100))
}
