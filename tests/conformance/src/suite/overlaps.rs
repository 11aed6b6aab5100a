//! Buffers that overlap, and ranks that give the same bytes different types.

use std::ffi::c_int;

use anyhow::Result;
use oxccl_harness::api::{DataType, RedOp, ResultCode};
use oxccl_harness::runtime::{Buffer, CaptureMode};

use super::MIB;
use super::windows::expect_bytes;
use crate::case::noise;
use crate::catalog::{Body, Catalog};
use crate::fixture::{Comm, Context, exported, group, refuses};

const BYTE: c_int = DataType::Uint8.raw();

pub fn register(catalog: &mut Catalog) {
    let ranks = catalog.typical_rank_count();
    let tests: [(&str, Body); 3] =
        [("refused", refused), ("in_place", in_place), ("other_types", other_types)];
    catalog.add_own("overlaps", ranks, &tests);
}

/// Only rank 0 calls, so a refused call that did anything would put it out of step.
fn refused(cx: &Context) -> Result<()> {
    let (api, comm, buffer) = (cx.api, Comm::new(cx)?, cx.runtime.alloc(MIB)?);
    let (handle, stream, sum, count) =
        (comm.handle().raw, cx.stream().raw(), RedOp::Sum.raw(), 1000);
    let (counts, offsets) =
        (vec![count; cx.ranks], Vec::from_iter((0..cx.ranks).map(|r| count * r)));
    let (counts, offsets, zeros) = (counts.as_ptr(), offsets.as_ptr(), vec![0; cx.ranks]);
    let (all_to_all, uneven) = (exported(api.allto_all)?, exported(api.allto_allv)?);
    let (gather, scatter) = (exported(api.gather)?, exported(api.scatter)?);
    for (from, to) in [(0, 400), (400, 0), (0, 999)].into_iter().filter(|_| cx.rank() == 0) {
        let (send, recv) = (buffer.at(from), buffer.at(to));
        // SAFETY: the buffer holds every call's ranges.
        let calls: [(&str, &dyn Fn() -> ResultCode); 9] = unsafe {
            [
                ("AllReduce", &|| (api.all_reduce)(send, recv, count, BYTE, sum, handle, stream)),
                ("Reduce", &|| (api.reduce)(send, recv, count, BYTE, sum, 0, handle, stream)),
                ("Broadcast", &|| (api.broadcast)(send, recv, count, BYTE, 0, handle, stream)),
                ("AllGather", &|| (api.all_gather)(send, recv, count, BYTE, handle, stream)),
                ("ReduceScatter", &|| {
                    (api.reduce_scatter)(send, recv, count, BYTE, sum, handle, stream)
                }),
                ("AlltoAll", &|| all_to_all(send, recv, count, BYTE, handle, stream)),
                ("Gather", &|| gather(send, recv, count, BYTE, 0, handle, stream)),
                ("Scatter", &|| scatter(send, recv, count, BYTE, 0, handle, stream)),
                ("AlltoAllv", &|| {
                    uneven(send, counts, offsets, recv, counts, offsets, BYTE, handle, stream)
                }),
            ]
        };
        for (name, call) in calls {
            refuses(
                cx,
                &format!("{name} from {from} to {to}"),
                ResultCode::INVALID_ARGUMENT,
                call,
            )?;
        }
    }
    if cx.rank() == 0 && cx.ranks > 1 {
        let (send, recv) = (buffer.at(0), buffer.at(MIB / 2));
        // SAFETY: as above.
        refuses(cx, "another rank's place", ResultCode::INVALID_ARGUMENT, || unsafe {
            (api.all_gather)(buffer.at(count), send, count, BYTE, handle, stream)
        })?;
        // SAFETY: as above.
        refuses(cx, "all parts in one place", ResultCode::INVALID_ARGUMENT, || unsafe {
            uneven(send, counts, offsets, recv, counts, zeros.as_ptr(), BYTE, handle, stream)
        })?;
    }
    comm.check()
}

fn part(round: usize, from: usize, to: usize, bytes: usize) -> Vec<u8> {
    noise((round << 32 | from << 16 | to) as u64, 0..bytes)
}

/// Runs `call` eagerly, and on a GPU from a graph too. The buffer has a part for each rank.
fn swaps(
    comm: &Comm,
    buffer: &Buffer,
    bytes: usize,
    call: impl Fn() -> Result<()>,
    check: impl Fn(usize) -> Result<()>,
) -> Result<()> {
    let cx = comm.cx;
    let graph = cx.runtime.is_gpu().then(|| cx.stream().capture(CaptureMode::ThreadLocal, &call));
    let graph = graph.transpose()?;
    for round in 0..2 {
        let parts: Vec<_> = (0..cx.ranks).map(|to| part(round, cx.rank(), to, bytes)).collect();
        buffer.upload(0, &parts.concat(), cx.stream())?;
        match graph.as_ref().filter(|_| round > 0) {
            Some(graph) => graph.launch(cx.stream())?,
            None => call()?,
        }
        comm.wait_for(cx.stream())?;
        check(round)?;
    }
    Ok(())
}

/// Parts are larger than a FIFO, so a receive can come before the send that it overwrites.
pub fn in_place(cx: &Context) -> Result<()> {
    let (bytes, rank, ranks) = (3 * MIB + 4, cx.rank(), cx.ranks);
    let (buffer, api, comm) = (cx.runtime.alloc(ranks * bytes + MIB)?, cx.api, Comm::new(cx)?);
    let (handle, stream, start) = (comm.handle().raw, cx.stream().raw(), buffer.at(0));
    let holds = |place: usize, round, from, to| {
        expect_bytes(cx, &buffer, place, &part(round, from, to, bytes))
    };

    cx.case("AlltoAll");
    let all_to_all = exported(api.allto_all)?;
    let call = || {
        // SAFETY: here and below, the buffer holds the ranges and outlives the work.
        Ok(api
            .check("AlltoAll", unsafe { all_to_all(start, start, bytes, BYTE, handle, stream) })?)
    };
    let check = |round| (0..ranks).try_for_each(|from| holds(from * bytes, round, from, rank));
    swaps(&comm, &buffer, bytes, call, check)?;

    cx.case("AlltoAllv into the reverse order");
    let (counts, rising) = (vec![bytes; ranks], Vec::from_iter((0..ranks).map(|r| r * bytes)));
    let (falling, uneven) =
        (Vec::from_iter(rising.iter().rev().copied()), exported(api.allto_allv)?);
    let (counts, sent, received) = (counts.as_ptr(), rising.as_ptr(), falling.as_ptr());
    let call = || {
        // SAFETY: as above.
        let code =
            unsafe { uneven(start, counts, sent, start, counts, received, BYTE, handle, stream) };
        Ok(api.check("AlltoAllv", code)?)
    };
    let check = |round| (0..ranks).try_for_each(|from| holds(falling[from], round, from, rank));
    swaps(&comm, &buffer, bytes, call, check)?;

    let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
    let other = Comm::new(cx)?;
    // With two communicators, even ranks send on one and odd ranks on the other.
    for (shift, handles) in
        [(0, [handle; 2]), (MIB - 3, [handle; 2]), (0, [handle, other.handle().raw])]
    {
        cx.case(format_args!(
            "a ring on {handles:?} that receives {shift} bytes into what it sends"
        ));
        let (sender, receiver) = (handles[rank % 2], handles[previous % 2]);
        let call = || {
            // SAFETY: as above.
            group(api, || unsafe {
                let (to, from) = (next as c_int, previous as c_int);
                api.check("Send", (api.send)(start, bytes, BYTE, to, sender, stream))?;
                Ok(api.check(
                    "Recv",
                    (api.recv)(buffer.at(shift), bytes, BYTE, from, receiver, stream),
                )?)
            })
        };
        swaps(&comm, &buffer, bytes, call, |round| holds(shift, round, previous, 0))?;
    }
    Ok(())
}

/// Collectives that only copy compare bytes.
pub fn other_types(cx: &Context) -> Result<()> {
    let (rank, ranks, most) = (cx.rank(), cx.ranks, 2 * MIB);
    let (input, output) = (cx.runtime.alloc(most)?, cx.runtime.alloc(ranks * most)?);
    let (api, comm) = (cx.api, Comm::new(cx)?);
    let (handle, stream, send, recv) =
        (comm.handle().raw, cx.stream().raw(), input.at(0), output.at(0));
    let types = [(DataType::Float8E4M3, 1), (DataType::Uint8, 1), (DataType::Float64, 8)];
    let (data_type, size) = (types[rank % 3].0.raw(), types[rank % 3].1);
    for (round, bytes) in [4096, most].into_iter().enumerate() {
        cx.case(format_args!("{bytes} bytes"));
        input.upload(0, &part(round, rank, 0, bytes), cx.stream())?;
        // SAFETY: the buffers hold the ranges.
        let code =
            unsafe { (api.broadcast)(send, recv, bytes / size, data_type, 0, handle, stream) };
        api.check("Broadcast", code)?;
        comm.wait_for(cx.stream())?;
        expect_bytes(cx, &output, 0, &part(round, 0, 0, bytes))?;

        // SAFETY: as above.
        let code = unsafe { (api.all_gather)(send, recv, bytes / size, data_type, handle, stream) };
        api.check("AllGather", code)?;
        comm.wait_for(cx.stream())?;
        let all: Vec<_> = (0..ranks).map(|from| part(round, from, 0, bytes)).collect();
        expect_bytes(cx, &output, 0, &all.concat())?;
    }
    // Across hosts, ranks compare their calls once more here.
    cx.barrier()?;
    comm.handle().destroy()
}
