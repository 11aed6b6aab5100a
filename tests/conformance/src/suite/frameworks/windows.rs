//! What PyTorch and XLA do with windows.

use std::ffi::c_int;

use anyhow::{Context as _, Result, ensure};
use oxccl_harness::api::{Config, RawWindow};
use oxccl_harness::runtime::{Backend, Buffer};

use super::tensors::token;
use crate::case::Placement;
use crate::fixture::{Comm, Context, Handle, Slot, exported, group};
use crate::suite::dev_comms::{DevComm, RELEASES, field, lsa_size};
use crate::suite::one_sided::{Calls, data, neighbours};
use crate::suite::pools::{Pool, Way};
use crate::suite::windows::{
    SYMMETRIC, deregister_window, expect_bytes, mem_alloc, mem_free, peer_pointer, register_window,
    sum_in,
};
use crate::suite::{KIB, MIB};

/// PyTorch makes each one-sided call in a group of its own, and polls for the group's end.
fn alone(handle: Handle, call: impl FnOnce() -> Result<()>) -> Result<()> {
    // SAFETY: the call takes no argument.
    handle.api.check("ncclGroupStart", unsafe { (handle.api.group_start)() })?;
    let made = call();
    // SAFETY: `call` has vouched for the buffers of the work that this launches.
    made.and(handle.complete("ncclGroupEnd", unsafe { (handle.api.group_end)() }))
}

fn window_of(handle: Handle, memory: &Buffer) -> Result<RawWindow> {
    let (register, slot) = (exported(handle.api.comm_window_register)?, Slot::new());
    // SAFETY: the range is the memory's, and the slot lasts.
    let code =
        unsafe { register(handle.raw, memory.at(0), memory.len(), slot.pointer(), SYMMETRIC) };
    handle.complete("ncclCommWindowRegister", code)?;
    Ok(slot.get())
}

/// After `c10d/nccl2/WindowNCCL.cpp` of PyTorch 2.15. The allocator has already registered the
/// segment that becomes a window, and each rank's tensor lies elsewhere in it.
pub fn pytorch_puts(cx: &Context, config: Config) -> Result<()> {
    let (comm, (next, before), len) = (Comm::with_config(cx, config)?, neighbours(cx), 100_004);
    let (handle, (pool, registration)) = (comm.handle(), Pool::registered(&comm, Way::Register)?);
    let (window, side) = (window_of(handle, &pool.memory)?, cx.runtime.stream()?);
    let (tensor_on, source) = (|rank: usize| MIB + rank * 512, 8 * MIB);
    // An asynchronous call goes on the group's own stream.
    for (round, stream) in [cx.stream(), &side, cx.stream()].into_iter().enumerate() {
        cx.case(format_args!("round {round} of a put, a signal and two waits"));
        pool.memory.upload(source, &data(cx.rank(), round, len), cx.stream())?;
        comm.run(token(&mut cx.generator(), Placement::InPlace))?;
        let calls = Calls { stream, ..Calls::of(&comm) };
        let (from, to) = ((pool.memory.at(source), len), (window, tensor_on(next)));
        alone(handle, || calls.put(from, next, to))?;
        alone(handle, || calls.signal(next))?;
        alone(handle, || calls.wait(&[(before, 1)]))?;
        comm.wait_for(stream)?;
        expect_bytes(cx, &pool.memory, tensor_on(cx.rank()), &data(before, round, len))?;
        alone(handle, || calls.wait(&[(before, 1)]))?;
        comm.wait_for(stream)?;
    }
    comm.run(token(&mut cx.generator(), Placement::InPlace))?;
    deregister_window(&comm, window)?;
    registration.end()?;
    pool.free(cx)
}

/// After `NCCLSymmetricMemory.cu` of PyTorch 2.11, which frees memory that is still a window, and
/// takes the new memory of a signal pad for zeros.
pub fn pytorch_symmetric_memory(cx: &Context) -> Result<()> {
    let comm = Comm::new(cx)?;
    for round in 0..3 {
        cx.case(format_args!("allocation {round}"));
        for len in [4004, 9216] {
            let memory = mem_alloc(cx, len)?;
            expect_bytes(cx, &memory, 0, &vec![0; len]).context("new memory")?;
            let window = register_window(&comm, memory.at(0), len)?.get();
            ensure!(!window.is_null(), "the registration gave no window");
            sum_in(&comm, &memory)?;
            cx.barrier()?;
            mem_free(cx, memory)?;
        }
    }
    comm.check()?;
    comm.handle().destroy()
}

/// After `symm_mem` of PyTorch 2.15. It asks for each peer's pointer, and each operator makes a
/// device communicator of its own, which is left for the communicator's end to free.
pub fn pytorch_operators(cx: &Context) -> Result<()> {
    let (comm, memory, team) = (Comm::new(cx)?, mem_alloc(cx, 4 * KIB)?, lsa_size(cx));
    memory.upload(0, &data(cx.rank(), 0, memory.len()), cx.stream())?;
    let window = window_of(comm.handle(), &memory)?;
    cx.barrier()?;
    for peer in 0..cx.ranks {
        let theirs = peer_pointer(cx, window, 0, peer as c_int)?;
        let is_near = peer / team == cx.rank() / team;
        ensure!(theirs.is_null() != is_near, "rank {peer}'s buffer is at {theirs:?}");
        if is_near {
            // SAFETY: the window maps so many bytes of that rank there.
            let theirs = unsafe { cx.runtime.view(theirs, memory.len()) };
            expect_bytes(cx, &theirs, 0, &data(peer, 0, memory.len()))?;
        }
    }
    let release = RELEASES.into_iter().find(|it| it.version == 23007).context("no 2.30.7")?;
    // PyTorch for ROCm is built without those operators.
    let operators: &[c_int] = if cx.runtime.backend() == Backend::Hip { &[] } else { &[256, 16] };
    for &barriers in operators {
        cx.case(format_args!("a device communicator with {barriers} barriers"));
        let made = DevComm::ask(release, &[(field::LSA_BARRIERS, barriers)])?.create(&comm)?;
        let got = [0, 4, 16].map(|at| made.get::<u32>(release.rank_at + at) as usize);
        ensure!(got == [cx.rank(), cx.ranks, team], "rank, nRanks and lsaSize are {got:?}");
    }
    cx.barrier()?;
    comm.handle().destroy()?;
    mem_free(cx, memory)
}

/// After `ragged_all_to_all_thunk.cc` of XLA. The source is in no window, every rank puts to itself
/// too, and an empty slice counts as any other.
pub fn xla_ragged_all_to_all(cx: &Context) -> Result<()> {
    const SLICES: usize = 2;
    const ROOM: usize = 10 * KIB;
    let (comm, rank, whole) = (Comm::new(cx)?, cx.rank(), cx.ranks * SLICES * ROOM);
    let (calls, input, pool) = (Calls::of(&comm), cx.runtime.alloc(whole)?, Pool::new(cx)?);
    let start = 2 * MIB + 4 * KIB;
    let window = register_window(&comm, pool.memory.at(start), whole)?.get();
    let len = |from: usize, to: usize, slice: usize| (from + 2 * to + slice) % 3 * 4004;
    let place = |peer: usize, slice: usize| (peer * SLICES + slice) * ROOM;
    let slices = || (0..cx.ranks).flat_map(|peer| (0..SLICES).map(move |slice| (peer, slice)));
    for round in 0..2 {
        cx.case(format_args!("round {round}"));
        input.upload(0, &data(rank, round, whole), cx.stream())?;
        let mut want = vec![0xee; whole];
        pool.memory.upload(start, &want, cx.stream())?;
        cx.barrier()?;
        group(cx.api, || {
            slices().try_for_each(|(peer, slice)| {
                let source = (input.at(place(peer, slice)), len(rank, peer, slice));
                calls.put(source, peer, (window, place(rank, slice)))
            })
        })?;
        (0..cx.ranks).try_for_each(|peer| calls.wait(&[(peer, SLICES as c_int)]))?;
        comm.wait_for(cx.stream())?;
        for (peer, slice) in slices() {
            let sent = &data(peer, round, whole)[place(rank, slice)..][..len(peer, rank, slice)];
            want[place(peer, slice)..][..sent.len()].copy_from_slice(sent);
        }
        expect_bytes(cx, &pool.memory, start, &want)?;
    }
    cx.barrier()?;
    deregister_window(&comm, window)?;
    pool.free(cx)
}
