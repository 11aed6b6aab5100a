//! Puts into peers' windows, signals, and waits for them.

mod failures;

use std::ffi::{c_int, c_void};
use std::{ptr, thread};

use anyhow::{Context as _, Result, ensure};
use oxccl_harness::api::{Config, DataType, RawWindow, ResultCode};
use oxccl_harness::runtime::{Buffer, CaptureMode, Stream};

use self::failures::{
    abort_ends_a_wait, deadlock, deregistered_target, local_target, nothing_after_abort,
    peer_leaves,
};
use super::failures::HEAD_START;
use super::suspend::{resume, suspend};
use super::windows::{
    GIN_ONLY, STRICT_ORDERING, SYMMETRIC, deregister_window, expect_bytes, mem_alloc, mem_free,
    register_with_flags,
};
use super::{KIB, MIB};
use crate::case::{hash, noise};
use crate::catalog::{Body, Catalog, Layout, Test};
use crate::fixture::{Comm, Context, Handle, Slot, code_of, exported, group, refuses_each};
use crate::hosts::Hosts;

/// What a window holds before any put.
const FILL: u8 = 0xee;

pub fn register(catalog: &mut Catalog) {
    let tests: [(&str, Body); 11] = [
        ("every_size", every_size),
        ("all_to_all_in_a_group", all_to_all),
        ("puts_land_in_order", in_order),
        ("signals_need_no_window", signals),
        ("the_target_makes_no_call", passive_target),
        ("bad_arguments", bad_arguments),
        ("a_peer_destroys", |cx| peer_leaves(cx, Handle::destroy)),
        ("a_peer_aborts", |cx| peer_leaves(cx, Handle::abort)),
        ("nothing_lands_after_an_abort", nothing_after_abort),
        ("abort_ends_a_wait", abort_ends_a_wait),
        ("waits_for_each_other", deadlock),
    ];
    let ranks = catalog.typical_rank_count();
    let spread = Hosts::Listed(["a", "b", "a"].map(Into::into).into());
    let mut placements = vec![("", catalog.options.hosts.clone())];
    placements.extend(catalog.options.hosts.is_none().then_some(("::on_a_b_a", Some(spread))));
    for (suffix, hosts) in placements {
        let add = |catalog: &mut Catalog, layout, name, body, adjust: fn(&mut Test)| {
            let test = catalog.add_as(layout, &format!("one_sided::{name}{suffix}"), ranks, body);
            hosts.iter().for_each(|hosts| _ = test.on(hosts));
            adjust(test.oxccl_only());
        };
        tests.iter().for_each(|&(name, body)| add(catalog, Layout::Processes, name, body, |_| {}));
        add(catalog, Layout::Processes, "replays", replays, |test| _ = test.gpu_only());
        add(catalog, Layout::Processes, "a_free_behind_a_wait", free_behind_wait, |test| {
            _ = test.gpu_only()
        });
        add(catalog, Layout::Processes, "a_deregistered_target", deregistered_target, |test| {
            let is_apart = test.hosts.first() != test.hosts.get(1);
            test.requires(is_apart, "needs ranks 0 and 1 on different hosts");
        });
        add(catalog, Layout::Processes, "a_deregistered_local_target", local_target, |test| {
            let is_near = test.hosts.first() == test.hosts.get(1);
            test.requires(is_near, "needs ranks 0 and 1 on one host");
        });
        add(catalog, Layout::OneThread, "a_relay_in_one_group", relay, |_| {});
    }
    catalog.add_own("one_sided", 1, &[("all_to_all_in_a_group", all_to_all)]);
    catalog.add_as(Layout::Threads, "one_sided::all_to_all_in_a_group", ranks, all_to_all);
    for (name, body) in [("all_to_all", all_to_all as Body), ("waits_for_each_other", deadlock)] {
        let test = catalog.add(&format!("one_sided::without_peer_memory::{name}"), ranks, body);
        test.set("NCCL_P2P_DISABLE", 1).oxccl_only();
    }
    let test = catalog.add("one_sided::every_size::3_threads_a_block", 2, every_size);
    test.set("OXCCL_HOST_THREADS", 3).host_only().oxccl_only();
}

/// One rank's calls, on one signal.
#[derive(Clone, Copy)]
pub struct Calls<'a> {
    pub handle: Handle,
    pub stream: &'a Stream,
    pub context: c_int,
    pub signal: c_int,
}

impl<'a> Calls<'a> {
    pub fn of(comm: &Comm<'a>) -> Self {
        Self { handle: comm.handle(), stream: &comm.cx.workspaces[0].stream, context: 0, signal: 0 }
    }

    pub fn put(
        self,
        (source, len): (*mut c_void, usize),
        peer: usize,
        to: (RawWindow, usize),
    ) -> Result<()> {
        let Self { handle: Handle { api, raw }, stream, context, signal } = self;
        let (put, bytes) = (exported(api.put_signal)?, DataType::Uint8.raw());
        // SAFETY: the tests keep a source until its stream has drained. The library checks the rest.
        let code = unsafe {
            put(
                source,
                len,
                bytes,
                peer as c_int,
                to.0,
                to.1,
                signal,
                context,
                0,
                raw,
                stream.raw(),
            )
        };
        Ok(api.check("ncclPutSignal", code)?)
    }

    pub fn signal(self, peer: usize) -> Result<()> {
        let Self { handle: Handle { api, raw }, stream, context, signal } = self;
        // SAFETY: the library checks all of it.
        let code =
            unsafe { exported(api.signal)?(peer as c_int, signal, context, 0, raw, stream.raw()) };
        Ok(api.check("ncclSignal", code)?)
    }

    /// For so many signals of each peer.
    pub fn wait(self, waits: &[(usize, c_int)]) -> Result<()> {
        let Self { handle: Handle { api, raw }, stream, context, signal } = self;
        let all = Vec::from_iter(
            waits.iter().map(|&(peer, count)| [count, peer as c_int, signal, context]),
        );
        // SAFETY: the descriptors are read only during the call.
        let code = unsafe {
            exported(api.wait_signal)?(all.len() as c_int, all.as_ptr(), raw, stream.raw())
        };
        Ok(api.check("ncclWaitSignal", code)?)
    }
}

struct Exposed {
    memory: Buffer,
    window: RawWindow,
}

impl Exposed {
    fn new(comm: &Comm, len: usize, flags: c_int) -> Result<Self> {
        let (cx, memory) = (comm.cx, mem_alloc(comm.cx, len)?);
        memory.upload(0, &vec![FILL; len], cx.stream())?;
        let window = register_with_flags(comm, memory.at(0), len, flags)?.get();
        ensure!(!window.is_null(), "the registration gave no window");
        Ok(Self { memory, window })
    }

    fn free(self, comm: &Comm) -> Result<()> {
        comm.cx.barrier()?;
        deregister_window(comm, self.window)?;
        mem_free(comm.cx, self.memory)
    }
}

/// The next rank, and the one before.
pub fn neighbours(cx: &Context) -> (usize, usize) {
    ((cx.rank() + 1) % cx.ranks, (cx.rank() + cx.ranks - 1) % cx.ranks)
}

pub fn data(rank: usize, round: usize, len: usize) -> Vec<u8> {
    noise(hash(rank as u64, round as u64), 0..len)
}

/// Round a ring, from a window and from other memory.
fn every_size(cx: &Context) -> Result<()> {
    let (comm, (next, before), room) = (Comm::new(cx)?, neighbours(cx), 5 * MIB);
    let (source, target) = (Exposed::new(&comm, room, SYMMETRIC)?, Exposed::new(&comm, room, 0)?);
    let (calls, ordinary) = (Calls::of(&comm), cx.runtime.alloc(room)?);
    let cases = [
        (0, 0, 0),
        (1, 3, 5),
        (16, 0, 16),
        (4099, 0, 0),
        (70_001, 1, 2),
        (256 * KIB, 16, 0),
        (256 * KIB + 1, 0, 7),
        (4 * MIB + 300 * KIB + 17, 32, 4 * KIB),
        (100, room - 100, room - 100),
        (0, room, room),
    ];
    for (round, (len, from, to)) in cases.into_iter().enumerate() {
        cx.case(format_args!("{len} bytes from offset {from} to offset {to}"));
        let (start, end) = (to.saturating_sub(64), room.min(to + len + 64));
        let mut want = vec![FILL; end - start];
        target.memory.upload(start, &want, cx.stream())?;
        for (memory, salt) in [(&source.memory, 2 * round), (&ordinary, 2 * round + 1)] {
            memory.upload(from, &data(cx.rank(), salt, len), cx.stream())?;
            cx.barrier()?;
            calls.put((memory.at(from), len), next, (target.window, to))?;
            // The source is free as soon as the put has ended.
            memory.fill(from, len, 0, cx.stream())?;
            calls.wait(&[(before, 1)])?;
            comm.wait_for(cx.stream())?;
            want[to - start..][..len].copy_from_slice(&data(before, salt, len));
            expect_bytes(cx, &target.memory, start, &want)?;
        }
    }
    source.free(&comm).and_then(|()| target.free(&comm))
}

/// More puts than one kernel takes, to every rank and to itself, and a collective beside them.
fn all_to_all(cx: &Context) -> Result<()> {
    const PIECES: usize = 14;
    let (comm, rank, piece) = (Comm::new(cx)?, cx.rank(), 20 * KIB + 4);
    let (part, calls) = (PIECES * piece, Calls::of(&comm));
    let both = Exposed::new(&comm, 2 * cx.ranks * part, SYMMETRIC)?;
    let (sent, mut generator) = (cx.ranks * part, cx.generator());
    for round in 0..3 {
        cx.case(format_args!("round {round}"));
        both.memory.upload(sent, &data(rank, round, sent), cx.stream())?;
        let batch = comm.batch(generator.mixture(round, KIB))?;
        cx.barrier()?;
        let waits = Vec::from_iter((0..2 * cx.ranks).map(|it| (it / 2, PIECES as c_int / 2)));
        group(cx.api, || {
            for (index, peer) in
                (0..PIECES).flat_map(|it| (0..cx.ranks).map(move |peer| (it, peer)))
            {
                let source = both.memory.at(sent + peer * part + index * piece);
                calls.put((source, piece), peer, (both.window, rank * part + index * piece))?;
            }
            calls.wait(&waits)?;
            comm.enqueue_all(&batch)
        })?;
        comm.finish(&batch)?;
        for peer in 0..cx.ranks {
            let want = &data(peer, round, sent)[rank * part..][..part];
            expect_bytes(cx, &both.memory, peer * part, want)
                .with_context(|| format!("from {peer}"))?;
        }
    }
    both.free(&comm)
}

/// Each put overwrites part of the one before it.
fn in_order(cx: &Context) -> Result<()> {
    let (comm, (next, before), room) = (Comm::new(cx)?, neighbours(cx), 2 * MIB);
    let (calls, source) = (Calls::of(&comm), Exposed::new(&comm, room, SYMMETRIC)?);
    let puts = [(0, 0, room), (7, room - 100, 100), (MIB, 0, MIB), (5, 9, 600 * KIB), (99, 8, 1)];
    source.memory.upload(0, &data(cx.rank(), 0, room), cx.stream())?;
    let (theirs, mut want) = (data(before, 0, room), vec![0; room]);
    puts.iter()
        .for_each(|&(from, to, len)| want[to..][..len].copy_from_slice(&theirs[from..][..len]));
    for (flags, is_grouped) in [(0, true), (0, false), (STRICT_ORDERING, true)] {
        cx.case(format_args!("flags {flags}, in a group: {is_grouped}"));
        let target = Exposed::new(&comm, room, flags)?;
        let put_all = || {
            puts.iter().try_for_each(|&(from, to, len)| {
                calls.put((source.memory.at(from), len), next, (target.window, to))
            })
        };
        if is_grouped { group(cx.api, put_all) } else { put_all() }?;
        calls.wait(&[(before, puts.len() as c_int)])?;
        // The calls that were made before this still work.
        deregister_window(&comm, target.window)?;
        comm.wait_for(cx.stream())?;
        expect_bytes(cx, &target.memory, 0, &want)?;
        cx.barrier()?;
        mem_free(cx, target.memory)?;
    }
    source.free(&comm)
}

/// An `ncclConfig_t` of 2.31.
#[repr(C)]
struct LongConfig {
    head: Config,
    later: [c_int; 10],
}

fn init_with_signals(cx: &Context, contexts: c_int, signals: c_int) -> Result<Handle> {
    let head = Config { size: size_of::<LongConfig>(), version: 23100, ..Config::default() };
    let mut config = LongConfig { head, later: [Config::UNSET; 10] };
    (config.later[3], config.later[7]) = (contexts, signals);
    let (id, mut raw, init) = (cx.unique_id()?, ptr::null_mut(), cx.api.comm_init_rank_config);
    // SAFETY: the config is as long as it says, and both pointers are used only during the call.
    let code =
        unsafe { init(&mut raw, cx.ranks as _, id, cx.rank() as _, (&raw mut config).cast()) };
    cx.api.check("ncclCommInitRankConfig", code)?;
    Handle::adopt(cx.api, raw)
}

/// Checks that a wait on `calls` lasts until the rank before sends one more signal.
fn expect_none_left(comm: &Comm, calls: Calls) -> Result<()> {
    let (cx, (next, before)) = (comm.cx, neighbours(comm.cx));
    let now = || std::time::SystemTime::UNIX_EPOCH.elapsed().map(|it| it.as_nanos());
    cx.barrier()?;
    let time = if cx.rank() == 0 {
        thread::sleep(HEAD_START);
        let time = now()?;
        calls.signal(next).and_then(|()| comm.wait_for(cx.stream())).map(|()| time)?
    } else if before == 0 {
        calls.wait(&[(0, 1)]).and_then(|()| comm.wait_for(cx.stream()))?;
        now()?
    } else {
        0
    };
    let times = cx.gather(time.to_be_bytes().into())?;
    ensure!(times[0] <= times[1], "a wait ended before its signal was sent");
    Ok(())
}

fn signals(cx: &Context) -> Result<()> {
    let unequal = code_of(init_with_signals(cx, 1 + c_int::from(cx.rank() == 1), 1).map(drop));
    ensure!(unequal == ResultCode::INVALID_USAGE, "unequal numbers of contexts gave {unequal}");
    let off = Comm::of(cx, vec![init_with_signals(cx, 0, 1)?]);
    refuses_each(cx, &[("a signal with no contexts", &|| code_of(Calls::of(&off).signal(0)))])?;
    Exposed::new(&off, KIB, SYMMETRIC)?.free(&off)?;
    let (comm, (next, before)) = (Comm::of(cx, vec![init_with_signals(cx, 2, 3)?]), neighbours(cx));
    let named = |context, signal| Calls { context, signal, ..Calls::of(&comm) };
    cx.case("extra signals stay, also over a suspension");
    (0..5).try_for_each(|_| named(1, 2).signal(next))?;
    named(1, 2).wait(&[(before, 2)])?;
    comm.wait_for(cx.stream())?;
    suspend(&comm).and_then(|()| resume(&comm))?;
    cx.case("each signal counts alone");
    [(0, 2), (1, 1)].into_iter().try_for_each(|(c, s)| expect_none_left(&comm, named(c, s)))?;
    cx.case("waits take what they wait for");
    named(1, 2).wait(&[(before, 1), (before, 2)])?;
    expect_none_left(&comm, named(1, 2))
}

/// Rank 0 puts more than any buffer on the way holds, and ends its communicator.
fn passive_target(cx: &Context) -> Result<()> {
    let (comm, len, times) = (Comm::new(cx)?, 3 * MIB, 8);
    let (calls, both) = (Calls::of(&comm), Exposed::new(&comm, len, SYMMETRIC)?);
    if cx.rank() == 0 {
        both.memory.upload(0, &data(0, 0, len), cx.stream())?;
        for peer in (1..cx.ranks).flat_map(|peer| vec![peer; times]) {
            calls.put((both.memory.at(0), len), peer, (both.window, 0))?;
        }
        comm.handle().destroy()?;
    }
    cx.barrier()?;
    if cx.rank() != 0 {
        thread::sleep(HEAD_START);
        calls.wait(&[(0, times as c_int)])?;
        comm.wait_for(cx.stream())?;
        expect_bytes(cx, &both.memory, 0, &data(0, 0, len))?;
    }
    cx.barrier()?;
    mem_free(cx, both.memory)
}

/// The free waits for the kernel, and holds up the process's other calls to the runtime meanwhile.
fn free_behind_wait(cx: &Context) -> Result<()> {
    let (comm, len) = (Comm::new(cx)?, MIB);
    let (calls, both) = (Calls::of(&comm), Exposed::new(&comm, len, SYMMETRIC)?);
    let other = cx.runtime.alloc(4 * MIB)?;
    if cx.rank() == 0 {
        calls.wait(&[(1, 1)])?;
        drop(other);
        comm.wait_for(cx.stream())?;
        expect_bytes(cx, &both.memory, 0, &data(1, 0, len))?;
    } else if cx.rank() == 1 {
        both.memory.upload(0, &data(1, 0, len), cx.stream())?;
        thread::sleep(HEAD_START);
        calls.put((both.memory.at(0), len), 0, (both.window, 0))?;
        drop(other);
    }
    both.free(&comm)
}

/// Each rank passes on what the rank after it has put, so they cannot run in the group's order.
fn relay(cx: &Context) -> Result<()> {
    let (comm, len, last) = (Comm::new(cx)?, 300 * KIB, cx.ranks - 1);
    let (mut memories, slots) = (Vec::new(), Vec::from_iter((0..cx.ranks).map(|_| Slot::new())));
    for workspace in cx.workspaces {
        cx.runtime.set_device(workspace.device)?;
        memories.push(mem_alloc(cx, len)?);
        memories[workspace.rank].upload(0, &data(workspace.rank, 0, len), &workspace.stream)?;
    }
    let register = exported(cx.api.comm_window_register)?;
    group(cx.api, || {
        for ((handle, memory), slot) in comm.handles.iter().zip(&memories).zip(&slots) {
            // SAFETY: the slot lasts, and the range is the buffer's.
            let code =
                unsafe { register(handle.raw, memory.at(0), len, slot.pointer(), SYMMETRIC) };
            cx.api.check("ncclCommWindowRegister", code)?;
        }
        Ok(())
    })?;
    let windows = Vec::from_iter(slots.into_iter().map(Slot::get));
    group(cx.api, || {
        for (rank, (&handle, workspace)) in comm.handles.iter().zip(cx.workspaces).enumerate() {
            let calls = Calls { handle, stream: &workspace.stream, context: 0, signal: 0 };
            if rank < last {
                calls.wait(&[(rank + 1, 1)])?;
            }
            if rank > 0 {
                calls.put((memories[rank].at(0), len), rank - 1, (windows[rank], 0))?;
            }
        }
        Ok(())
    })?;
    cx.workspaces.iter().try_for_each(|workspace| comm.wait_for(&workspace.stream))?;
    cx.runtime.set_device(cx.workspaces[0].device)?;
    expect_bytes(cx, &memories[0], 0, &data(last, 0, len))?;
    memories.into_iter().try_for_each(|memory| mem_free(cx, memory))
}

/// A rank that replays meets one that calls eagerly, and the graph outlives a deregistration.
fn replays(cx: &Context) -> Result<()> {
    let (comm, (next, before), len) = (Comm::new(cx)?, neighbours(cx), 600 * KIB);
    let (source, target) = (Exposed::new(&comm, len, SYMMETRIC)?, Exposed::new(&comm, len, 0)?);
    let calls = Calls::of(&comm);
    let exchange = || {
        calls.put((source.memory.at(0), len), next, (target.window, 0))?;
        group(cx.api, || calls.signal(next).and_then(|()| calls.wait(&[(before, 2)])))
    };
    let graph = cx.stream().capture(CaptureMode::Global, exchange)?;
    for round in 0..6 {
        cx.case(format_args!("round {round}"));
        source.memory.upload(0, &data(cx.rank(), round, len), cx.stream())?;
        if round == 4 {
            deregister_window(&comm, source.window)?;
        }
        cx.barrier()?;
        match round < 4 && (round + cx.rank()) % 2 == 1 {
            true => exchange()?,
            false => graph.launch(cx.stream())?,
        }
        comm.wait_for(cx.stream())?;
        expect_bytes(cx, &target.memory, 0, &data(before, round, len))?;
    }
    drop(graph);
    target.free(&comm).and_then(|()| mem_free(cx, source.memory))
}

fn bad_arguments(cx: &Context) -> Result<()> {
    let (comm, other, (next, before)) = (Comm::new(cx)?, Comm::new(cx)?, neighbours(cx));
    // Rank 1's window is the shortest.
    let len = if cx.rank() == 1 { 4 * KIB } else { 8 * KIB };
    let (own, others) = (Exposed::new(&comm, len, SYMMETRIC)?, Exposed::new(&other, len, 0)?);
    let (calls, unmapped) = (Calls::of(&comm), Exposed::new(&comm, len, GIN_ONLY)?);
    let (start, window, null) = (own.memory.at(0), own.window, ptr::null_mut());
    let put = |source, peer, target| code_of(calls.put(source, peer, target));
    let (raw, stream) = (comm.handle().raw, cx.stream().raw());
    let (put_signal, signal) = (exported(cx.api.put_signal)?, exported(cx.api.signal)?);
    let wait_signal = exported(cx.api.wait_signal)?;
    if cx.rank() == 0 {
        // SAFETY: each pointer is valid or NULL, which the library must refuse.
        unsafe {
            refuses_each(
                cx,
                &[
                    ("one byte past the end", &|| put((start, 1), 1, (window, 4 * KIB))),
                    ("a put that only our window would hold", &|| {
                        put((start, 5000), 1, (window, 0))
                    }),
                    ("an offset that wraps", &|| put((start, 2), 1, (window, usize::MAX))),
                    ("an empty put past the end", &|| put((start, 0), 1, (window, 4 * KIB + 1))),
                    ("a NULL source", &|| put((null, 1), 1, (window, 0))),
                    ("a NULL window", &|| put((start, 1), 1, (null, 0))),
                    ("another's window", &|| put((start, 1), 1, (others.window, 0))),
                    ("a peer past the last", &|| put((start, 1), cx.ranks, (window, 0))),
                    ("a put onto its own source", &|| put((start, 16), 0, (window, 8))),
                    ("a count that overflows", &|| {
                        put_signal(start, 1 << 62, 7, 1, window, 0, 0, 0, 0, raw, stream)
                    }),
                    ("an unknown type", &|| {
                        put_signal(start, 1, 99, 1, window, 0, 0, 0, 0, raw, stream)
                    }),
                    ("a put with flags", &|| {
                        put_signal(start, 1, 0, 1, window, 0, 0, 0, 1, raw, stream)
                    }),
                    ("a signal with flags", &|| signal(1, 0, 0, 1, raw, stream)),
                    ("peer -1", &|| signal(-1, 0, 0, 0, raw, stream)),
                    ("signal 1", &|| signal(1, 1, 0, 0, raw, stream)),
                    ("context -1", &|| signal(1, 0, -1, 0, raw, stream)),
                    ("a NULL communicator", &|| signal(1, 0, 0, 0, null, stream)),
                    ("no descriptors", &|| code_of(calls.wait(&[]))),
                    ("NULL descriptors", &|| wait_signal(1, ptr::null(), raw, stream)),
                    ("a count of 0 after a good one", &|| code_of(calls.wait(&[(1, 1), (1, 0)]))),
                    ("a wait for no rank", &|| code_of(calls.wait(&[(cx.ranks, 1)]))),
                ],
            )
        }?;
        if cx.test.host_count() == 1 {
            refuses_each(
                cx,
                &[("an unmapped window", &|| put((start, 1), 1, (unmapped.window, 0)))],
            )?;
        }
    }
    calls.signal(next).and_then(|()| calls.wait(&[(before, 1)]))?;
    expect_none_left(&comm, calls)?;
    expect_bytes(cx, &own.memory, 0, &vec![FILL; len])?;
    comm.check()?;
    unmapped.free(&comm).and_then(|()| others.free(&other)).and_then(|()| own.free(&comm))
}
