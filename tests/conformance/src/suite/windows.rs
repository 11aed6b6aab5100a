//! Registered buffers, and windows, through which ranks reach each other's buffers.

use std::ffi::{c_int, c_void};
use std::time::Duration;
use std::{fs, ptr, thread};

use anyhow::{Context as _, Result, ensure};
use oxccl_harness::api::{DataType, RawWindow, RedOp, ResultCode, WindowHead};
use oxccl_harness::reference::{Operator, reduce};
use oxccl_harness::runtime::{Backend, Buffer};

use super::pools::{Pool, Way};
use super::registered::{eligible_pair, run};
use super::suspend::shared_mappings;
use super::{KIB, MIB};
use crate::case::{hash, noise};
use crate::catalog::{Body, Catalog, Layout};
use crate::fixture::{
    Comm, Context, Slot, code_of, compare, exported, group, refuses, refuses_each,
};
use crate::hosts::Hosts;

/// `NCCL_WIN_COLL_SYMMETRIC`.
pub const SYMMETRIC: c_int = 1;
pub const STRICT_ORDERING: c_int = 2;
pub const GIN_ONLY: c_int = 4;
const CFT_COUNTED: c_int = 8;
/// What each rank writes into each peer's buffer.
const NOTE_BYTES: usize = 100;

pub fn register(catalog: &mut Catalog) {
    let ranks = catalog.typical_rank_count();
    catalog.add_own("windows", 1, &[("whole_allocations", whole_allocations)]);
    let need_windows: [(&str, Body); 5] = [
        ("whole_allocations", whole_allocations),
        ("parts_of_an_allocation_in_a_group", parts_in_a_group),
        ("other_memory_gives_none", other_memory),
        ("deregistration", deregistration),
        ("bad_arguments", bad_arguments),
    ];
    for (name, body) in need_windows {
        catalog.add(&format!("windows::{name}"), ranks, body).oxccl_only().one_host_only();
    }
    catalog.add_own("windows", ranks, &[("plain_registration", plain_registration)]);
    catalog
        .add("windows::parts_share_their_mappings", ranks, parts_share_mappings)
        .isolated()
        .oxccl_only()
        .one_host_only();
    catalog.add_as(Layout::Threads, "windows::whole_allocations", ranks, whole_allocations);
    catalog.add_own("windows", ranks, &[("every_field", every_field), ("flags", flags)]);
    if catalog.options.hosts.is_none() {
        // In the second, a host has more ranks than its team, and they are not all in a row.
        for names in ["aabb", "aabbaa"] {
            let hosts = Hosts::Listed(names.chars().map(Into::into).collect());
            let name = format!("windows::every_field::on_{names}");
            catalog.add(&name, names.len(), every_field).on(&hosts).oxccl_only();
        }
    }
}

/// Memory from `ncclMemAlloc`. A test that fails leaves it allocated, since work may still use it.
pub fn mem_alloc(cx: &Context, len: usize) -> Result<Buffer> {
    let mut base = ptr::null_mut();
    // SAFETY: the pointer is valid for the call.
    cx.api.check("ncclMemAlloc", unsafe { exported(cx.api.mem_alloc)?(&mut base, len) })?;
    // SAFETY: the memory lasts until `mem_free` takes the view.
    Ok(unsafe { cx.runtime.view(base, len) })
}

pub fn mem_free(cx: &Context, memory: Buffer) -> Result<()> {
    // SAFETY: the memory came from `mem_alloc`, and its work is done.
    Ok(cx.api.check("ncclMemFree", unsafe { exported(cx.api.mem_free)?(memory.at(0)) })?)
}

/// The slot has the handle once the call, or its group, has ended.
pub fn register_window(comm: &Comm, start: *mut c_void, len: usize) -> Result<Slot> {
    register_with_flags(comm, start, len, SYMMETRIC)
}

pub fn register_with_flags(
    comm: &Comm,
    start: *mut c_void,
    len: usize,
    flags: c_int,
) -> Result<Slot> {
    let (api, slot) = (comm.cx.api, Slot::new());
    let register = exported(api.comm_window_register)?;
    // SAFETY: the slot lasts, and the library checks the range.
    let code = unsafe { register(comm.handle().raw, start, len, slot.pointer(), flags) };
    api.check("ncclCommWindowRegister", code)?;
    Ok(slot)
}

pub fn deregister_window(comm: &Comm, window: RawWindow) -> Result<()> {
    // SAFETY: oxccl looks a window up before it uses it.
    let code = unsafe { exported(comm.cx.api.comm_window_deregister)?(comm.handle().raw, window) };
    Ok(comm.cx.api.check("ncclCommWindowDeregister", code)?)
}

pub fn peer_pointer(
    cx: &Context,
    window: RawWindow,
    offset: usize,
    rank: c_int,
) -> Result<*mut c_void> {
    let (get, mut pointer) = (exported(cx.api.get_peer_device_pointer)?, ptr::null_mut());
    // SAFETY: oxccl looks a window up before it uses it, and the pointer is valid for the call.
    cx.api.check("ncclGetPeerDevicePointer", unsafe { get(window, offset, rank, &mut pointer) })?;
    Ok(pointer)
}

/// Reads the handle from the device, as a caller's kernel would.
fn read_head(cx: &Context, window: RawWindow) -> Result<WindowHead> {
    ensure!(!window.is_null(), "the registration gave no window: {}", cx.api.last_error());
    let mut bytes = [0; size_of::<WindowHead>()];
    // SAFETY: a window is device memory that starts with a head, and any bits are one.
    unsafe {
        cx.runtime.view(window, bytes.len()).download(0, &mut bytes, cx.stream())?;
        Ok(bytes.as_ptr().cast::<WindowHead>().read_unaligned())
    }
}

pub fn expect_bytes(cx: &Context, buffer: &Buffer, offset: usize, want: &[u8]) -> Result<()> {
    let mut got = vec![0; want.len()];
    buffer.download(offset, &mut got, cx.stream())?;
    compare(DataType::Uint8, &got, want, offset)
}

/// Whether `ncclMemAlloc` gives that.
pub fn has_virtual_memory(cx: &Context) -> bool {
    let is_asked_for = std::env::var("NCCL_CUMEM_ENABLE").is_ok_and(|value| value == "1");
    cx.runtime.backend() != Backend::Hip || is_asked_for
}

/// Where a kernel finds the buffer of `rank`. On HIP it can only with `NCCL_CUMEM_ENABLE=1`, and
/// otherwise the host must tell it.
fn buffer_of(cx: &Context, window: RawWindow, rank: usize) -> Result<*mut c_void> {
    let head = read_head(cx, window)?;
    if has_virtual_memory(cx) {
        return Ok(head.buffer_of(rank));
    }
    ensure!(head.buffer_of(rank).is_null(), "{head:?} has a stride that plain memory cannot have");
    peer_pointer(cx, window, 0, rank as c_int)
}

/// Checks that the host's accessors agree with the struct on the device.
fn check_accessors(comm: &Comm, window: RawWindow, own: *mut c_void, len: usize) -> Result<()> {
    let (cx, head, mut got) = (comm.cx, read_head(comm.cx, window)?, ptr::null_mut());
    let rank = cx.own_members(&comm.members)[0].rank as c_int;
    ensure!((head.lsa_rank, head.world_rank) == (rank, rank), "rank {rank} has {head:?}");
    // SAFETY: the window is live, and the pointer is valid for the call.
    let code = unsafe { exported(cx.api.win_get_user_ptr)?(comm.handle().raw, window, &mut got) };
    cx.api.check("ncclWinGetUserPtr", code)?;
    ensure!(got == own, "ncclWinGetUserPtr: got {got:?}, want {own:?}");
    for peer in 0..cx.ranks {
        let (want, get) = (
            buffer_of(cx, window, peer)?.wrapping_byte_add(len - 1),
            cx.api.get_lsa_device_pointer,
        );
        // SAFETY: as above.
        let code = unsafe { exported(get)?(window, len - 1, peer as c_int, &mut got) };
        cx.api.check("ncclGetLsaDevicePointer", code)?;
        let both = [got, peer_pointer(cx, window, len - 1, peer as c_int)?];
        ensure!(both == [want; 2], "rank {peer}'s last byte is at {both:?}, but {head:?}");
    }
    Ok(())
}

/// Every rank reads all of every buffer through the device struct, and then writes a note into
/// each through `ncclGetPeerDevicePointer`. The window is `len` bytes at `offset` of `memory`.
fn exchange(
    comm: &Comm,
    window: RawWindow,
    memory: &Buffer,
    offset: usize,
    len: usize,
) -> Result<()> {
    let cx = comm.cx;
    cx.case(format_args!("using a window of {len} bytes at offset {offset}"));
    check_accessors(comm, window, memory.at(offset), len)?;
    let rank = cx.own_members(&comm.members)[0].rank;
    let contents = |rank: usize| noise(hash(len as u64, rank as u64), 0..len);
    let note = |from: usize, to: usize| noise(hash(from as u64, to as u64), 0..NOTE_BYTES);
    let note_at = |from: usize| len - (from + 1) * NOTE_BYTES;
    memory.upload(offset, &contents(rank), cx.stream())?;
    cx.barrier()?;
    for peer in 0..cx.ranks {
        // SAFETY: the window maps so many bytes of each rank there.
        let theirs = unsafe { cx.runtime.view(buffer_of(cx, window, peer)?, len) };
        expect_bytes(cx, &theirs, 0, &contents(peer)).with_context(|| format!("reading {peer}"))?;
    }
    cx.barrier()?;
    let mut want = contents(rank);
    for peer in 0..cx.ranks {
        let target = peer_pointer(cx, window, note_at(rank), peer as c_int)?;
        // SAFETY: the note ends within the peer's buffer.
        unsafe { cx.runtime.view(target, NOTE_BYTES) }.upload(0, &note(rank, peer), cx.stream())?;
        want[note_at(peer)..][..NOTE_BYTES].copy_from_slice(&note(peer, rank));
    }
    cx.barrier()?;
    expect_bytes(cx, memory, offset, &want).context("the peers' writes")?;
    cx.barrier()
}

/// An in-place all-reduce over all of `memory`.
pub fn sum_in(comm: &Comm, memory: &Buffer) -> Result<()> {
    let (cx, data, len) = (comm.cx, memory.at(0), memory.len());
    let input = |rank: usize| noise(rank as u64, 0..len);
    memory.upload(0, &input(cx.rank()), cx.stream())?;
    let (bytes, sum, handle) = (DataType::Uint8.raw(), RedOp::Sum.raw(), comm.handle().raw);
    // SAFETY: the memory holds `len` bytes, and outlives the wait below.
    let code =
        unsafe { (cx.api.all_reduce)(data, data, len, bytes, sum, handle, cx.stream().raw()) };
    cx.api.check("ncclAllReduce", code)?;
    comm.wait_for(cx.stream())?;
    expect_bytes(cx, memory, 0, &reduce(DataType::Uint8, &Operator::Sum, cx.ranks, input))
}

/// The ranks are reversed, so that a window must follow its communicator's order.
fn whole_allocations(cx: &Context) -> Result<()> {
    let comm = Comm::new(cx)?.reversed(None)?;
    let mut windows = Vec::new();
    for len in [4 * KIB, 2 * MIB + 1] {
        let memory = mem_alloc(cx, len)?;
        windows.push((register_window(&comm, memory.at(0), len)?.get(), memory));
    }
    for (window, memory) in &windows {
        exchange(&comm, *window, memory, 0, memory.len())?;
        sum_in(&comm, memory)?;
        cx.barrier()?;
    }
    windows.into_iter().try_for_each(|(window, memory)| {
        deregister_window(&comm, window)?;
        mem_free(cx, memory)
    })
}

/// `length` little-endian numbers of `bytes` each, from the device.
fn read_numbers(cx: &Context, at: usize, bytes: usize, length: usize) -> Result<Vec<usize>> {
    let mut all = vec![0; bytes * length];
    // SAFETY: the callers pass a window, or what it points to.
    unsafe { cx.runtime.view(at as _, all.len()) }.download(0, &mut all, cx.stream())?;
    let number = |it: &[u8]| it.iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte));
    Ok(all.chunks(bytes).map(number).collect())
}

/// Checks the struct of NCCL 2.32.7, and finds each peer as its `ncclGetPeerPointer` does.
/// Returns the network's handle.
fn check_fields(comm: &Comm, memory: &Buffer, flags: c_int) -> Result<usize> {
    let (cx, rank, hosts) = (comm.cx, comm.cx.rank(), &comm.cx.test.hosts);
    let fits = |size: &usize| {
        cx.ranks.is_multiple_of(*size)
            && hosts.chunks(*size).all(|team| team.iter().all(|host| *host == team[0]))
    };
    let size = (1..=cx.ranks).rfind(fits).unwrap_or(1);
    let window = register_with_flags(comm, memory.at(0), memory.len(), flags)?.get();
    let head = read_head(cx, window)?;
    let field = |offset, bytes| anyhow::Ok(read_numbers(cx, window.addr() + offset, bytes, 1)?[0]);
    let got =
        [field(16, 4)?, field(20, 4)?, field(28, 4)?, field(32, 4)?, field(36, 4)?, field(80, 4)?];
    let want = [rank % size, rank, 0, 0, flags as usize, 1];
    ensure!(got == want, "the window has {got:?}, not {want:?}");
    let handles = read_numbers(cx, window.addr() + 40, 8, 4)?;
    let segment = read_numbers(cx, field(72, 8)?, 8, 5)?;
    ensure!(segment[..4] == handles && segment[4] == memory.len(), "its segment is {segment:?}");
    let all = cx.gather(handles[0].to_le_bytes()[..4].into())?;
    ensure!(handles[0] != 0 && all.iter().all(|it| *it == all[0]), "the handles are {all:?}");

    memory.upload(0, &noise(rank as u64, 0..100), cx.stream())?;
    cx.barrier()?;
    for (peer, distance) in read_numbers(cx, field(96, 8)?, 4, cx.ranks)?.into_iter().enumerate() {
        let is_reached = peer / size == rank / size && (flags & GIN_ONLY == 0 || peer == rank);
        let pointer = peer_pointer(cx, window, 0, peer as c_int)?;
        ensure!(pointer.is_null() != is_reached, "rank {peer}'s buffer is at {pointer:?}");
        let has_place = is_reached && !head.lsa_flat_base.is_null();
        ensure!((distance as i32 != i32::MIN) == has_place, "rank {peer} is {distance:#x} away");
        if has_place {
            let found =
                [head.lsa_flat_base.wrapping_byte_add(distance << 32), head.buffer_of(peer % size)];
            ensure!(found == [pointer; 2], "rank {peer} is at {found:?}, not {pointer:?}");
        }
        if is_reached {
            // SAFETY: the window maps the peer's buffer there.
            let theirs = unsafe { cx.runtime.view(pointer, 100) };
            expect_bytes(cx, &theirs, 0, &noise(peer as u64, 0..100))?;
        }
    }
    cx.barrier()?;
    sum_in(comm, memory)?;
    deregister_window(comm, window).map(|()| handles[0])
}

fn every_field(cx: &Context) -> Result<()> {
    let (comm, memory) = (Comm::new(cx)?, mem_alloc(cx, 64 * KIB)?);
    let handles = [check_fields(&comm, &memory, SYMMETRIC)?, check_fields(&comm, &memory, 0)?];
    ensure!(handles[0] != handles[1], "two windows have the handle {}", handles[0]);
    mem_free(cx, memory)
}

fn flags(cx: &Context) -> Result<()> {
    let (comm, memory) = (Comm::new(cx)?, mem_alloc(cx, 64 * KIB)?);
    let register = |flags| code_of(register_with_flags(&comm, memory.at(0), KIB, flags).map(drop));
    refuses_each(
        cx,
        &[("counted", &|| register(CFT_COUNTED)), ("unknown", &|| register(1 << 20))],
    )?;
    let lone = || register(if cx.rank() == 0 { GIN_ONLY } else { 0 });
    refuses(cx, "a flag on one rank", ResultCode::INVALID_USAGE, lone)?;
    check_fields(&comm, &memory, GIN_ONLY)?;
    check_fields(&comm, &memory, SYMMETRIC | STRICT_ORDERING)?;
    mem_free(cx, memory)
}

fn parts_in_a_group(cx: &Context) -> Result<()> {
    let (comm, memory) = (Comm::new(cx)?, mem_alloc(cx, 6 * MIB)?);
    // Offsets may differ between ranks by whole pages, of which a GPU's have 2 MiB.
    let uneven = 8 * KIB + cx.rank() % 2 * 2 * MIB;
    let parts = [(0, 4 * KIB), (2 * MIB - 4 * KIB, 8 * KIB), (uneven, 5000), (5 * MIB, MIB)];
    let mut slots = Vec::new();
    cx.case("registering in a group");
    group(cx.api, || {
        for (offset, len) in parts {
            slots.push(register_window(&comm, memory.at(offset), len)?);
        }
        Ok(())
    })?;
    // The later windows must survive the end of the earlier ones.
    for (slot, (offset, len)) in slots.into_iter().zip(parts) {
        exchange(&comm, slot.get(), &memory, offset, len)?;
        deregister_window(&comm, slot.get())?;
    }
    mem_free(cx, memory)
}

/// Nothing else in these processes is from `ncclMemAlloc`.
fn parts_share_mappings(cx: &Context) -> Result<()> {
    let (comm, pool, len) = (Comm::new(cx)?, Pool::new(cx)?, 4 * KIB);
    // Only the host's mappings can be told apart.
    let expect_mappings = |most: usize| {
        cx.barrier()?;
        let found = fs::read_to_string("/proc/self/maps")?.matches("oxccl-buffer").count();
        ensure!(found <= most, "the process has {found} mappings of buffers, not {most}");
        cx.barrier()
    };
    cx.case("1,000 registrations");
    let register = |part| pool.register(&comm, Way::Register, part * len..(part + 1) * len);
    let parts = (0..1000).map(register).collect::<Result<Vec<_>>>()?;
    let whole = pool.register(&comm, Way::Register, 0..pool.memory.len())?;
    expect_mappings(cx.ranks)?;
    parts.into_iter().try_for_each(|part| part.end())?;
    run(&comm, &pool.batch(cx, eligible_pair(&mut cx.generator()))?)?;

    cx.case("20 windows, half of them in a group");
    let mut slots = Vec::new();
    let mut add = |mut parts: std::ops::Range<usize>| {
        parts.try_for_each(|part| {
            register_window(&comm, pool.memory.at(part * len), len).map(|slot| slots.push(slot))
        })
    };
    group(cx.api, || add(0..10))?;
    add(10..20)?;
    expect_mappings(2 * cx.ranks)?;
    for (part, slot) in slots.into_iter().enumerate() {
        if part % 6 == 1 {
            exchange(&comm, slot.get(), &pool.memory, part * len, len)?;
        }
        deregister_window(&comm, slot.get())?;
    }
    whole.end()?;
    pool.free(cx)
}

fn other_memory(cx: &Context) -> Result<()> {
    let (comm, len) = (Comm::new(cx)?, 4 * KIB);
    let (ordinary, shareable) = (cx.runtime.alloc(len)?, mem_alloc(cx, len)?);
    for first_ordinary in [0, cx.ranks - 1] {
        cx.case(format_args!("ordinary memory on rank {first_ordinary} and above"));
        let memory = if cx.rank() >= first_ordinary { &ordinary } else { &shareable };
        let window = register_window(&comm, memory.at(0), len)?.get();
        ensure!(window.is_null(), "the registration gave {window:?}, not NULL");
        deregister_window(&comm, window)?;
        sum_in(&comm, memory)?;
    }
    // The communicator's end takes this window with it.
    exchange(&comm, register_window(&comm, shareable.at(0), len)?.get(), &shareable, 0, len)?;
    comm.handle().destroy()?;
    mem_free(cx, shareable)
}

fn deregistration(cx: &Context) -> Result<()> {
    let (comm, memory) = (Comm::new(cx)?, mem_alloc(cx, 64 * KIB)?);
    for round in 0..2 {
        let window = register_window(&comm, memory.at(0), memory.len())?.get();
        exchange(&comm, window, &memory, 0, memory.len())?;
        let peer = buffer_of(cx, window, (cx.rank() + 1) % cx.ranks)?.addr();
        let is_mapped = || anyhow::Ok(shared_mappings()?.iter().any(|range| range.contains(&peer)));
        ensure!(cx.runtime.is_gpu() || is_mapped()?, "the peer's buffer is not a shared mapping");
        deregister_window(&comm, window)?;
        refuses_each(
            cx,
            &[
                ("deregistering twice", &|| code_of(deregister_window(&comm, window))),
                ("a stale window", &|| code_of(peer_pointer(cx, window, 0, 0).map(drop))),
            ],
        )?;
        cx.case(format_args!("waiting for the mappings of window {round} to go"));
        while !cx.runtime.is_gpu() && is_mapped()? {
            thread::sleep(Duration::from_millis(1));
        }
        sum_in(&comm, &memory)?;
    }
    mem_free(cx, memory)
}

fn bad_arguments(cx: &Context) -> Result<()> {
    let (comm, other, len) = (Comm::new(cx)?, Comm::new(cx)?, 4 * KIB);
    let (memory, register) = (mem_alloc(cx, len)?, exported(cx.api.comm_window_register)?);
    let (start, handle, null) = (memory.at(0), comm.handle().raw, ptr::null_mut());
    let (window, out) = (register_window(&comm, start, len)?.get(), Slot::new().pointer());
    let pointer = |offset, rank| code_of(peer_pointer(cx, window, offset, rank).map(drop));
    if cx.rank() == 0 {
        // SAFETY: each pointer is valid or NULL, which the library must refuse.
        unsafe {
            refuses_each(
                cx,
                &[
                    ("a NULL communicator", &|| register(null, start, len, out, SYMMETRIC)),
                    ("a NULL buffer", &|| register(handle, null, len, out, SYMMETRIC)),
                    ("an empty buffer", &|| register(handle, start, 0, out, SYMMETRIC)),
                    ("a NULL result", &|| register(handle, start, len, null.cast(), SYMMETRIC)),
                    ("an offset past the end", &|| pointer(len, 0)),
                    ("rank -1", &|| pointer(0, -1)),
                    ("a rank past the last", &|| pointer(0, cx.ranks as c_int)),
                    ("another's window", &|| code_of(deregister_window(&other, window))),
                ],
            )
        }?;
    }
    for window in [window, register_window(&comm, start, len)?.get()] {
        exchange(&comm, window, &memory, 0, len)?;
        deregister_window(&comm, window)?;
    }
    mem_free(cx, memory)
}

/// `ncclCommRegister` is local, so only rank 0 calls it.
fn plain_registration(cx: &Context) -> Result<()> {
    let (api, comm, other) = (cx.api, Comm::new(cx)?, Comm::new(cx)?);
    let (register, deregister) = (exported(api.comm_register)?, exported(api.comm_deregister)?);
    let (memory, handle, null) = (cx.runtime.alloc(MIB)?, comm.handle().raw, ptr::null_mut());
    let (start, slots) = (memory.at(0), [Slot::new(), Slot::new()]);
    for slot in slots.iter().filter(|_| cx.rank() == 0) {
        // SAFETY: the range is the buffer's, and the slot lasts.
        api.check("ncclCommRegister", unsafe { register(handle, start, MIB, slot.pointer()) })?;
    }
    sum_in(&comm, &memory)?;
    if cx.rank() == 0 {
        let ([first, second], out) = (slots.map(Slot::get), Slot::new().pointer());
        // SAFETY: oxccl looks a handle up before it uses it, and must refuse each NULL.
        unsafe {
            api.check("ncclCommDeregister", deregister(handle, first))?;
            refuses_each(
                cx,
                &[
                    ("deregistering twice", &|| deregister(handle, first)),
                    ("another's handle", &|| deregister(other.handle().raw, second)),
                    ("a NULL communicator", &|| register(null, start, MIB, out)),
                    ("a NULL buffer", &|| register(handle, null, MIB, out)),
                    ("a NULL result", &|| register(handle, start, MIB, null.cast())),
                ],
            )?;
            api.check("deregistering the second handle", deregister(handle, second))?;
            api.check("deregistering NULL", deregister(handle, null))?;
        }
    }
    sum_in(&comm, &memory)
}
