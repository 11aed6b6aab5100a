//! The calls of the NCCL wrappers in vLLM and SGLang.

use std::ffi::c_int;
use std::thread;

use anyhow::{Result, ensure};
use oxccl_harness::api::{Config, DataType};

use super::tensors::{by_roots, by_transfers, in_place_at_root, on_tensors, token};
use crate::case::{Kind, Op, Placement};
use crate::fixture::{Comm, Context, GuardedStruct, Handle, Slot, exported};
use crate::suite::pools::{Pool, Way};
use crate::suite::registered::{eligible, run};
use crate::suite::suspend::{resume, suspend};
use crate::suite::windows::{
    deregister_window, has_virtual_memory, mem_alloc, mem_free, register_window, sum_in,
};
use crate::suite::{KIB, MIB};

/// The tokens on each rank. One with none passes a count of 0.
const TOKENS: [usize; 4] = [81, 0, 20, 57];
/// `NCCL_GIN_TYPE_PROXY`.
const GIN_PROXY: usize = 2;

/// After `distributed/device_communicators/pynccl.py` of vLLM 0.36, which only ever aborts.
pub fn vllm(cx: &Context) -> Result<()> {
    use DataType::*;
    let version = cx.api.version()?;
    ensure!(version >= 22703, "vLLM would not use windows with version {version}");
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    comm.run(token(&mut generator, Placement::OutOfPlace))?;
    expect_properties(&comm, version.min(23102))?;

    for data_type in [Bfloat16, Float16, Float32, Float8E4M3, Int64, Uint8] {
        for kind in [Kind::AllReduce, Kind::AllGather, Kind::ReduceScatter, Kind::Broadcast] {
            comm.run(in_place_at_root(cx, on_tensors(&mut generator, kind, data_type, 4096)))?;
        }
        by_roots(&comm, &mut generator, data_type, false, |root| TOKENS[root % 4] * 64)?;
    }
    let rows = |from: usize, to: usize| TOKENS[(from + 2 * to) % 4] * 128;
    by_transfers(&comm, &mut generator, |from, to| Some(rows(from, to)).filter(|&len| len > 0))?;
    // Pipeline stages hand on their activations by bare sends and receives.
    comm.run_each((1..cx.ranks).map(|to| generator.transfer(to - 1, to, 100 * KIB)))?;

    cx.case("symmetric memory, then sleep and wake-up");
    let memory = mem_alloc(cx, MIB)?;
    let window = register_window(&comm, memory.at(0), memory.len())?.get();
    ensure!(!window.is_null(), "the registration gave no window: {}", cx.api.last_error());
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

/// vLLM passes a struct of its own, of 144 bytes. It refuses DeepEP v2 where there is no GIN.
fn expect_properties(comm: &Comm, version: c_int) -> Result<()> {
    let (cx, mut room) = (comm.cx, GuardedStruct::versioned(144, Config::MAGIC, version as _, 0)?);
    let query = exported(cx.api.comm_query_properties)?;
    // SAFETY: the struct is as long as it says.
    cx.api.check("ncclCommQueryProperties", unsafe { query(comm.handle().raw, room.pointer()) })?;
    let got =
        [16, 20, 36, 48].map(|offset| DataType::Uint32.load(room.bytes(), offset / 4) as usize);
    // RCCL's kernels need virtual memory.
    let gin = if has_virtual_memory(cx) { GIN_PROXY } else { 0 };
    ensure!(got == [cx.rank(), cx.ranks, gin, gin], "rank, nRanks and both GIN types are {got:?}");
    Ok(())
}

/// SGLang's own copy of the config, which it gives as version 2.30.0.
#[repr(C)]
struct SglangConfig {
    head: Config,
    channels_per_net_peer: c_int,
    nvlink_centric_scheduling: c_int,
    graph_usage_mode: c_int,
    rma_contexts: c_int,
    most_p2p_peers: c_int,
}

/// With symmetric memory, and `NCCL_CTA_POLICY_ZERO`.
fn sglang_init<'a>(cx: &'a Context<'a>) -> Result<Comm<'a>> {
    let size = size_of::<SglangConfig>();
    let mut config = SglangConfig {
        head: Config { size, version: 23000, cta_policy: 2, ..Config::default() },
        channels_per_net_peer: Config::UNSET,
        nvlink_centric_scheduling: Config::UNSET,
        graph_usage_mode: 1,
        rma_contexts: Config::UNSET,
        most_p2p_peers: Config::UNSET,
    };
    let (id, slot, init) = (cx.unique_id()?, Slot::new(), cx.api.comm_init_rank_config);
    let config = (&raw mut config).cast();
    // SAFETY: the slot lasts, and the config is as long as it says.
    let code = unsafe { init(slot.pointer(), cx.ranks as _, id, cx.rank() as _, config) };
    cx.api.check("ncclCommInitRankConfig", code)?;
    Ok(Comm::of(cx, vec![Handle::adopt(cx.api, slot.get())?]))
}

/// After `pynccl.py` and `pynccl_allocator.py` in `srt/distributed` of SGLang 1.0.1.
pub fn sglang(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (sglang_init(cx)?, cx.generator());
    comm.run(token(&mut generator, Placement::InPlace))?;
    for kind in [Kind::AllReduce, Kind::AllGather, Kind::ReduceScatter, Kind::Broadcast] {
        comm.run(in_place_at_root(cx, on_tensors(&mut generator, kind, DataType::Bfloat16, 4096)))?;
    }
    by_roots(&comm, &mut generator, DataType::Bfloat16, false, |root| TOKENS[root % 4] * 64)?;
    by_transfers(&comm, &mut generator, |_, _| Some(16 * KIB))?;

    // Under the policy, calls that need a kernel alternate with calls that do not.
    let (pool, window) = Pool::registered(&comm, Way::Window)?;
    for placement in [Placement::InPlace, Placement::OutOfPlace] {
        cx.case(format_args!("calls in a window, {placement:?}"));
        let kinds = [Kind::AllGather, Kind::AllReduce, Kind::AllGather, Kind::ReduceScatter];
        let ops = kinds.map(|kind| Op { placement, ..eligible(&mut generator, kind) });
        run(&comm, &pool.batch(cx, ops.into())?)?;
    }
    window.end()?;
    pool.free(cx)
}
