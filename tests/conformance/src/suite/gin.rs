//! GIN's proxy, with the test's own code in the place of a kernel.

use std::ffi::c_void;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use anyhow::{Result, ensure};
use oxccl_harness::api::ResultCode;
use oxccl_harness::runtime::Buffer;

use super::MIB;
use super::dev_comms::field::*;
use super::dev_comms::{DevComm, NEWEST, RELEASES, wait_until, word};
use super::windows::{expect_bytes, mem_alloc, register_window};
use crate::case::noise;
use crate::catalog::{Body, Catalog};
use crate::fixture::{Comm, Context, expect_code, exported};
use crate::hosts::Hosts;

const PUT: u64 = 1;
const INLINE: u64 = 2;
const COUNTER: u64 = 4;
const INCREMENT: u64 = 8;
const ADD: u64 = 16;
const IN_WINDOW: u64 = 32;
const GET: u64 = 64;
const FLUSH: u64 = 128;

const PART: u64 = MIB as u64 + 3;
const WINDOW_BYTES: u64 = 4 * MIB as u64;
const QUEUE_DEPTH: u32 = 4;

pub fn register(catalog: &mut Catalog) {
    let tests: [(&str, Body); 4] = [
        ("every_format", every_format),
        ("bad_descriptors", bad_descriptors),
        ("destroy_sends_what_was_posted", destroy_sends_what_was_posted),
        ("revoke_makes_room", revoke_makes_room),
    ];
    for (name, body) in tests {
        catalog.add(&format!("gin::{name}"), 2, body).oxccl_only().host_only();
    }
    if catalog.options.hosts.is_none() {
        let test = catalog.add("gin::every_format::on_two_hosts", 4, every_format);
        test.on(&Hosts::Blocks(2)).oxccl_only().host_only();
    }
}

/// A descriptor's fields. Each place is a window's handle and an offset.
#[derive(Clone, Copy, Default)]
struct Descriptor {
    operation: u64,
    bytes: u64,
    source: [u64; 2],
    target: [u64; 2],
    counter: u64,
    signal: u64,
    addend: u64,
    format: Option<u64>,
}

/// `ncclGinProxyGpuCtx_t`, as far as all releases agree.
#[derive(Clone, Copy)]
#[repr(C)]
struct GinContext {
    peers: u32,
    depth: u32,
    slots: usize,
    claimed: *mut u32,
    completed: *mut u32,
    counters: usize,
    signals: usize,
}

/// The second of two contexts, and a window.
struct Gin {
    made: DevComm,
    context: GinContext,
    format: u64,
    memory: Buffer,
    window: u64,
}

impl Gin {
    fn new(comm: &Comm, version: u32) -> Result<Self> {
        let (handles_at, context_bytes, format) = match version {
            23004 => (152, 48, 1),
            23007 => (152, 72, 2),
            23102 => (104, 72, 2),
            23203 => (104, 80, 2),
            _ => (104, 80, 3),
        };
        let release = RELEASES.into_iter().find(|it| it.version == version).unwrap_or(NEWEST);
        let memory = mem_alloc(comm.cx, WINDOW_BYTES as usize)?;
        let window: *mut c_void = register_window(comm, memory.at(0), memory.len())?.get();
        let fields = [
            (CONNECTION, 1),
            (CONTEXTS, 2),
            (SIGNALS, 3),
            (COUNTERS, 2),
            (DEPTH, QUEUE_DEPTH as _),
        ];
        let made = DevComm::ask(release, &fields)?.create(comm)?;
        // SAFETY: the structs are live, and have these fields.
        let (context, window) = unsafe {
            let context = made.get::<*const GinContext>(handles_at).byte_add(context_bytes).read();
            (context, window.byte_add(40).cast::<u64>().read())
        };
        let got = (context.peers as usize, context.depth);
        ensure!(got == (comm.cx.ranks, QUEUE_DEPTH), "the context's peers and depth are {got:?}");
        Ok(Self { made, context, format, memory, window })
    }

    /// How many of a queue's slots were claimed, and how many are complete.
    fn counts(&self, peer: usize) -> [&AtomicU32; 2] {
        // SAFETY: each array has a word for each peer.
        [self.context.claimed, self.context.completed]
            .map(|it| unsafe { AtomicU32::from_ptr(it.add(peer)) })
    }

    /// The first word goes first, so the proxy may see a part of the slot.
    fn post(&self, peer: usize, it: Descriptor) -> Result<()> {
        let [claimed, completed] = self.counts(peer);
        let (number, format) = (claimed.fetch_add(1, Relaxed), it.format.unwrap_or(self.format));
        wait_until("room in a queue", || number - completed.load(Acquire) < QUEUE_DEPTH)?;
        let [first, second] = match it.operation & INLINE {
            0 => [it.source[1] << 1, it.source[0] << 1],
            _ => [it.source[1] << 16 >> 8, it.source[1] >> 48 << 8],
        };
        let words = [
            format << 1 | it.bytes << 7,
            first,
            second,
            it.target[1] << 1,
            it.target[0] << 1,
            it.counter << 1 | it.signal << 24 | it.addend << 48,
            it.addend >> 16 << 8,
            it.operation << 8,
        ];
        let slot =
            self.context.slots + 128 * (peer as u32 * QUEUE_DEPTH + number % QUEUE_DEPTH) as usize;
        for index in 0..if format < 3 { 16 } else { 8 } {
            // SAFETY: a slot has 16 words.
            unsafe { word(slot + 8 * index) }.store(words.get(index).unwrap_or(&0) | 1, Release);
        }
        Ok(())
    }

    fn flush(&self, peer: usize) -> Result<()> {
        let [claimed, completed] = self.counts(peer);
        wait_until("a flush", || completed.load(Acquire) == claimed.load(Relaxed))
    }

    fn wait_for(&self, what: &str, address: usize, want: u64) -> Result<()> {
        // SAFETY: the tests name signals, counters and words of the window.
        wait_until(what, || unsafe { word(address) }.load(Acquire) == want)
    }

    fn signal(&self, number: u64) -> Descriptor {
        Descriptor { operation: PUT | INCREMENT, signal: number, ..Descriptor::default() }
    }

    fn copy(&self, operation: u64, source: u64, target: u64, bytes: u64) -> Descriptor {
        let (source, target) = ([self.window, source], [self.window, target]);
        Descriptor { operation, bytes, source, target, ..Descriptor::default() }
    }
}

/// Each rank puts to the next and gets from it, and then does so to itself.
fn every_format(cx: &Context) -> Result<()> {
    const WIDE: u64 = 0x8877_6655_4433_2211;
    let (comm, rank) = (Comm::new(cx)?, cx.rank());
    let data = |rank: usize| noise(rank as u64, 0..PART as usize);
    let (value_at, word_at) = (WINDOW_BYTES - 16, WINDOW_BYTES - 8);
    for (version, distance) in [(23004, 1), (23007, 2), (23102, 0), (23203, 1), (23207, 1)] {
        cx.case(format_args!("GIN of version {version}, {distance} ranks on"));
        let gin = Gin::new(&comm, version)?;
        let (next, previous) =
            ((rank + distance) % cx.ranks, (rank + cx.ranks - distance) % cx.ranks);
        gin.memory.upload(0, &data(rank), cx.stream())?;
        cx.barrier()?;

        gin.post(next, Descriptor { counter: 1, ..gin.copy(PUT | COUNTER, 0, PART, PART) })?;
        gin.post(next, gin.copy(GET, 0, 2 * PART, PART))?;
        gin.post(
            next,
            Descriptor {
                signal: 2,
                addend: WIDE,
                ..gin.copy(PUT | INLINE | ADD, WIDE, value_at, 7)
            },
        )?;
        // More than the queue holds.
        (0..10).try_for_each(|_| gin.post(next, gin.signal(1)))?;
        gin.post(next, Descriptor { addend: 5, ..gin.copy(IN_WINDOW | ADD, word_at, 0, 0) })?;
        gin.post(rank, gin.copy(FLUSH, 0, 0, 0))?;

        gin.wait_for("a signal that follows two puts", gin.context.signals + 16, WIDE)?;
        expect_bytes(cx, &gin.memory, PART as usize, &data(previous))?;
        expect_bytes(cx, &gin.memory, value_at as usize, &(WIDE << 8 >> 8).to_ne_bytes())?;
        gin.wait_for("a signal in the window", gin.memory.at(word_at as usize) as usize, 5)?;
        gin.wait_for("the signals before that", gin.context.signals + 8, 10)?;
        gin.flush(next).and(gin.flush(rank))?;
        gin.wait_for("the counter", gin.context.counters + 8, 1)?;
        expect_bytes(cx, &gin.memory, 2 * PART as usize, &data(next))?;
        cx.barrier()?;
        cx.api.check("ncclDevCommDestroy", gin.made.destroy(&comm))?;
    }
    comm.check()
}

/// Each fails its sender's communicator, never completes, and changes nothing at its target.
fn bad_descriptors(cx: &Context) -> Result<()> {
    type Bad = fn(&Gin) -> Descriptor;
    let cases: [(&str, Bad); 12] = [
        ("signal 3", |gin| gin.signal(3)),
        ("counter 2", |gin| Descriptor { counter: 2, ..gin.copy(PUT | COUNTER, 0, 8, 8) }),
        ("is unknown", |gin| gin.copy(PUT | GET, 0, 8, 8)),
        ("is unknown", |gin| gin.copy(IN_WINDOW, 8, 0, 0)),
        ("9 bytes", |gin| gin.copy(PUT | INLINE, 1, 8, 9)),
        ("format", |gin| Descriptor { format: Some(1), ..gin.signal(0) }),
        ("window", |gin| Descriptor {
            target: [1 << 32 | gin.window, 8],
            ..gin.copy(PUT, 0, 0, 8)
        }),
        ("window", |gin| Descriptor { source: [999, 0], ..gin.copy(PUT, 0, 8, 8) }),
        ("", |gin| gin.copy(PUT, 0, WINDOW_BYTES - 7, 8)),
        ("", |gin| gin.copy(PUT, WINDOW_BYTES - 7, 8, 8)),
        ("", |gin| gin.copy(GET, u64::MAX >> 1, 8, 8)),
        ("", |gin| gin.copy(IN_WINDOW | INCREMENT, 12, 0, 0)),
    ];
    for (index, (words, bad)) in cases.into_iter().enumerate() {
        let comm = Comm::new(cx)?;
        let gin = Gin::new(&comm, NEWEST.version)?;
        cx.case(format_args!("bad descriptor {index}"));
        if cx.rank() == 0 {
            gin.memory.upload(0, &[0xff; 8], cx.stream())?;
            gin.post(1, bad(&gin))?;
            let state = || comm.handle().async_error().unwrap_or(ResultCode(-1));
            wait_until("the failure", || state() != ResultCode::SUCCESS)?;
            let want = if words == "format" {
                ResultCode::INVALID_USAGE
            } else {
                ResultCode::INVALID_ARGUMENT
            };
            expect_code(cx.api, "the failure", state(), want)?;
            let message = comm.handle().last_error();
            let is_named = message.contains("to rank 1 on context 1") && message.contains(words);
            ensure!(is_named, "the message is {message:?}");
            ensure!(gin.counts(1)[1].load(Acquire) == 0, "it counts as complete");
        }
        cx.barrier()?;
        expect_bytes(cx, &gin.memory, 8, &[0; 16])?;
        expect_bytes(cx, &gin.memory, WINDOW_BYTES as usize - 8, &[0; 8])?;
        comm.handle().abort()?;
    }
    Ok(())
}

/// A kernel may end, and its rank leave, before the proxy has looked at its last descriptor.
fn destroy_sends_what_was_posted(cx: &Context) -> Result<()> {
    for ends_communicator in [false, true] {
        let comm = Comm::new(cx)?;
        let gin = Gin::new(&comm, NEWEST.version)?;
        if cx.rank() == 1 {
            gin.wait_for("the last signal", gin.context.signals, 1)?;
        } else {
            gin.post(1, gin.copy(PUT, 0, 0, WINDOW_BYTES))?;
            gin.post(1, gin.signal(0))?;
            match ends_communicator {
                true => comm.handle().destroy()?,
                false => cx.api.check("ncclDevCommDestroy", gin.made.destroy(&comm))?,
            }
        }
        cx.barrier()?;
    }
    Ok(())
}

/// NCCL's kernels wait for room without looking at the abort flag.
fn revoke_makes_room(cx: &Context) -> Result<()> {
    let comm = Comm::new(cx)?;
    let gin = Gin::new(&comm, NEWEST.version)?;
    if cx.rank() == 0 {
        // SAFETY: the handle is live.
        cx.api.check("revoking", unsafe { exported(cx.api.comm_revoke)?(comm.handle().raw, 0) })?;
        (0..3 * QUEUE_DEPTH).try_for_each(|_| gin.post(1, gin.signal(0)))?;
        gin.flush(1)?;
    }
    cx.barrier()?;
    // SAFETY: the context has this signal.
    ensure!(unsafe { word(gin.context.signals) }.load(Acquire) == 0, "a revoked rank signalled");
    comm.handle().abort()
}
