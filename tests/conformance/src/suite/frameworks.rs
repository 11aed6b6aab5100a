//! The calls that frameworks make, in their order, for those that are too large to install.

use std::ffi::c_int;
use std::thread;

use anyhow::{Result, ensure};
use oxccl_harness::api::{DataType, RedOp};
use oxccl_harness::reference::{Collective, Operator};
use rustix_futex_sync::Mutex;

use super::suspend::{resume, suspend};
use super::windows::{deregister_window, mem_alloc, mem_free, register_window, sum_in};
use super::{KIB, MIB};
use crate::case::{Generator, Kind, Op, OperatorKind, Placement, Shape};
use crate::catalog::{Catalog, Layout};
use crate::fixture::{Comm, Context, Handle, Slot, group};

pub fn register(catalog: &mut Catalog) {
    let ranks = catalog.rank_count_near(4);
    let (fits, reason) = (catalog.keeps_apart(ranks), "needs a GPU for each rank");
    catalog
        .add_as(Layout::Threads, "frameworks::tensorflow", ranks, tensorflow)
        .requires(fits, reason);
    catalog.add("frameworks::vllm", ranks, vllm).requires(fits, reason).oxccl_only();
}

/// An operation on whole tensors. Both frameworks pass NULL for a buffer that a rank lacks.
fn on_tensors(generator: &mut Generator, kind: Kind, data_type: DataType, count: usize) -> Op {
    let operator = generator.pick(&[RedOp::Sum, RedOp::Prod, RedOp::Max, RedOp::Min]);
    let op = generator.op_with(kind, OperatorKind::BuiltIn(operator), data_type, count);
    Op { null_if_unused: true, ..op.aligned().out_of_place() }
}

/// `NcclManager::GetCommunicator`: one thread makes every device's communicator in a group.
fn tensorflow_init(cx: &Context) -> Result<Vec<Handle>> {
    let (id, slots) = (cx.api.unique_id()?, Vec::from_iter((0..cx.ranks).map(|_| Slot::new())));
    group(cx.api, || {
        slots.iter().enumerate().try_for_each(|(rank, slot)| {
            cx.runtime.set_device(rank % cx.runtime.device_count())?;
            // SAFETY: the slot lasts.
            let code = unsafe {
                (cx.api.comm_init_rank)(slot.pointer(), cx.ranks as c_int, id, rank as c_int)
            };
            Ok(cx.api.check("ncclCommInitRank", code)?)
        })
    })?;
    cx.runtime.set_device(cx.workspaces[0].device)?;
    slots.iter().map(|slot| Handle::adopt(cx.api, slot.get())).collect()
}

/// After `tensorflow/core/nccl/nccl_manager.cc`. Each device's thread makes bare calls, on
/// communicators that another thread made and will destroy.
fn tensorflow(cx: &Context) -> Result<()> {
    use DataType::*;
    static MANAGER: Mutex<Vec<Vec<Handle>>> = Mutex::new(Vec::new());
    let (mut generator, mut comms) = (cx.generator(), Vec::new());
    // A communicator is made when a collective first needs it, with the earlier ones still in use.
    for index in 0..2 {
        if cx.rank() == 0 {
            let handles = tensorflow_init(cx)?;
            MANAGER.lock().push(handles);
        }
        cx.barrier()?;
        comms.push(Comm::of(cx, vec![MANAGER.lock()[index][cx.rank()]]));
        for data_type in [Float16, Float32, Float64, Int32, Int64] {
            for kind in [Kind::AllReduce, Kind::Broadcast, Kind::Reduce, Kind::AllGather] {
                let count = generator.pick(&[1, 1000, 50_000]);
                let mut op = on_tensors(&mut generator, kind, data_type, count);
                // The source of a broadcast may have no output, and then passes its input twice.
                if kind == Kind::Broadcast && generator.rng.bool() {
                    op = in_place_at_root(cx, op);
                }
                comms[generator.rng.usize(..=index)].run(op)?;
            }
        }
    }
    cx.barrier()?;
    cx.case("destroying each device's communicator in turn, from one thread");
    let all = if cx.rank() == 0 { std::mem::take(&mut *MANAGER.lock()) } else { Vec::new() };
    all.into_iter().flatten().try_for_each(Handle::destroy)
}

/// A broadcast whose root passes one buffer twice, while the others pass no send buffer.
fn in_place_at_root(cx: &Context, op: Op) -> Op {
    match op.shape {
        Shape::Collective(Collective::Broadcast { root }) if root == cx.rank() => {
            Op { placement: Placement::InPlace, ..op }
        }
        _ => op,
    }
}

/// After `vllm/distributed/device_communicators/pynccl.py`, which only ever aborts.
fn vllm(cx: &Context) -> Result<()> {
    use DataType::*;
    let version = cx.api.version()?;
    ensure!(version >= 22703, "vLLM would not use windows with version {version}");
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    // The constructor warms up with one float.
    comm.run(generator.op_with(Kind::AllReduce, OperatorKind::SUM, Float32, 1).out_of_place())?;

    for data_type in [Bfloat16, Float16, Float32, Float8E4M3, Int64, Uint8] {
        for kind in [Kind::AllReduce, Kind::AllGather, Kind::ReduceScatter, Kind::Broadcast] {
            comm.run(in_place_at_root(cx, on_tensors(&mut generator, kind, data_type, 4096)))?;
        }
        // `all_gatherv` and `reduce_scatterv` are a group with a call for each root. A rank with
        // no tokens has a count of 0.
        let tokens = [81, 0, 20, 57];
        let gather = |root| Collective::Broadcast { root };
        let scatter = |root| Collective::Reduce { operator: Operator::Sum, root };
        for collective in [gather, scatter] {
            cx.case(format_args!("a group like {:?} of {data_type}", collective(0)));
            let part = |root: usize| Op {
                shape: Shape::Collective(collective(root)),
                null_if_unused: false,
                ..generator
                    .op_with(Kind::Reduce, OperatorKind::SUM, data_type, tokens[root % 4] * 64)
                    .aligned()
                    .out_of_place()
            };
            comm.run_as_group((0..cx.ranks).map(part).collect())?;
        }
    }
    // Pipeline stages hand on their activations by bare sends and receives.
    comm.run_each((1..cx.ranks).map(|to| generator.transfer(to - 1, to, 100 * KIB)))?;

    cx.case("symmetric memory, then sleep and wake-up");
    let memory = mem_alloc(cx, MIB)?;
    let window = register_window(&comm, memory.at(0), memory.len())?.get();
    ensure!(!window.is_null(), "the registration gave {window:?}");
    sum_in(&comm, &memory)?;
    suspend(&comm)?;
    resume(&comm)?;
    sum_in(&comm, &memory)?;
    deregister_window(&comm, window)?;
    mem_free(cx, memory)?;

    cx.case("aborting from a thread of its own");
    cx.barrier()?;
    let handle = comm.handle();
    thread::spawn(move || handle.abort()).join().expect("abort does not panic")
}
