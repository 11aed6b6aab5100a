//! TensorFlow's calls.

use std::ffi::c_int;

use anyhow::Result;
use oxccl_harness::api::DataType;
use rustix_futex_sync::Mutex;

use super::tensors::{in_place_at_root, on_tensors};
use crate::case::Kind;
use crate::fixture::{Comm, Context, Handle, Slot, group};

/// `NcclManager::GetCommunicator`: one thread makes every device's communicator in a group.
fn init_all(cx: &Context) -> Result<Vec<Handle>> {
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
pub fn manager(cx: &Context) -> Result<()> {
    use DataType::*;
    static MANAGER: Mutex<Vec<Vec<Handle>>> = Mutex::new(Vec::new());
    let (mut generator, mut comms) = (cx.generator(), Vec::new());
    // A communicator is made when a collective first needs it, with the earlier ones still in use.
    for index in 0..2 {
        if cx.rank() == 0 {
            let handles = init_all(cx)?;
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
