//! Counts past 2^32.
//!
//! The data repeats with a prime period, so it is cheap to write and check, and an offset that lost
//! its high bits still finds other bytes.

use std::fs;

use anyhow::{Context as _, Result};
use oxccl_harness::api::{DataType, RedOp};
use oxccl_harness::reference::{Operator, reduce};
use oxccl_harness::runtime::Buffer;

use crate::case::{hash, noise};
use crate::catalog::Catalog;
use crate::fixture::{Comm, Context, compare};

const COUNT: usize = (1 << 32) + 3;
const PERIOD: usize = 4_194_301;
const GUARD: usize = 4096;
/// Each of the two ranks touches `COUNT` bytes.
const HOST_MEMORY_NEEDED: usize = 10 << 30;
const INT8: DataType = DataType::Int8;

pub fn register(catalog: &mut Catalog) {
    let fits = catalog.on_gpu || host_memory_available() >= HOST_MEMORY_NEEDED;
    catalog
        .add("huge::counts_past_2_to_the_32", 2, huge)
        .slow()
        .requires(fits, "needs 10 GiB of free memory");
}

fn host_memory_available() -> usize {
    let number = |path, prefix| {
        let text = fs::read_to_string(path).ok()?;
        let line = text.lines().find_map(|line| line.strip_prefix(prefix))?;
        line.split_whitespace().next()?.parse::<usize>().ok()
    };
    let machine = number("/proc/meminfo", "MemAvailable:").map_or(0, |kib| kib << 10);
    machine.min(number("/sys/fs/cgroup/memory.max", "").unwrap_or(usize::MAX))
}

fn huge(cx: &Context) -> Result<()> {
    // Rank 0 has room to gather into, but works in its second half, so that the first, which is
    // its own block, takes no real memory on the host.
    let blocks = if cx.rank() == 0 { 2 } else { 1 };
    let memory = Memory { cx, buffer: cx.runtime.alloc(blocks * COUNT + 2 * GUARD)? };
    if !cx.runtime.is_gpu() {
        // SAFETY: the range is the buffer's mapping, and the advice only spares it page faults.
        unsafe { libc::madvise(memory.buffer.at(0), memory.buffer.len(), libc::MADV_HUGEPAGE) };
    }
    let block = GUARD + (blocks - 1) * COUNT;
    let aligned = block - block % 16;
    let pattern =
        |step: u64, rank: usize| noise(hash(cx.options.seed ^ step, rank as u64), 0..PERIOD);

    let comm = Comm::new(cx)?;
    let (api, handle, stream, int8) = (cx.api, comm.handle().raw, cx.stream().raw(), INT8.raw());
    let data = memory.buffer.at(aligned);

    cx.case("an all-reduce in place");
    memory.fill(aligned, &pattern(1, cx.rank()))?;
    // SAFETY: the buffer holds `COUNT` bytes there, and outlives the wait.
    let code =
        unsafe { (api.all_reduce)(data, data, COUNT, int8, RedOp::Sum.raw(), handle, stream) };
    api.check("ncclAllReduce", code)?;
    comm.wait_for(cx.stream())?;
    memory.verify(aligned, &reduce(INT8, &Operator::Sum, 2, |rank| pattern(1, rank)))?;

    cx.case("a send from rank 1 to rank 0");
    memory.fill(aligned, &pattern(2, cx.rank()))?;
    // SAFETY: as above.
    let code = unsafe {
        match cx.rank() {
            0 => (api.recv)(data, COUNT, int8, 1, handle, stream),
            _ => (api.send)(data, COUNT, int8, 0, handle, stream),
        }
    };
    api.check("the transfer", code)?;
    comm.wait_for(cx.stream())?;
    memory.verify(aligned, &pattern(2, 1))?;

    cx.case("a gather to rank 0, in place");
    memory.fill(block, &pattern(3, cx.rank()))?;
    let (gather, start) =
        (api.gather.context("ncclGather is not exported")?, memory.buffer.at(GUARD));
    // SAFETY: the root holds two blocks there, the other rank one, and they outlive the wait.
    api.check("ncclGather", unsafe { gather(start, start, COUNT, int8, 0, handle, stream) })?;
    comm.wait_for(cx.stream())?;
    memory.verify(block, &pattern(3, 1))
}

struct Memory<'a> {
    cx: &'a Context<'a>,
    buffer: Buffer,
}

impl Memory<'_> {
    /// Writes `COUNT` bytes of `period` over and over, between guards.
    fn fill(&self, start: usize, period: &[u8]) -> Result<()> {
        let stream = self.cx.stream();
        for (offset, guard) in self.guards(start) {
            self.buffer.upload(offset, &guard, stream)?;
        }
        self.buffer.upload(start, period, stream)?;
        for offset in (PERIOD..COUNT).step_by(PERIOD) {
            let len = PERIOD.min(COUNT - offset);
            self.buffer.copy_from(start + offset, &self.buffer, start, len, stream)?;
        }
        Ok(stream.synchronize()?)
    }

    fn verify(&self, start: usize, period: &[u8]) -> Result<()> {
        let mut scratch = vec![0; PERIOD];
        let mut expect = |offset, want: &[u8], first_index| {
            let got = &mut scratch[..want.len()];
            self.buffer.download(offset, got, self.cx.stream())?;
            compare(INT8, got, want, first_index)
        };
        for index in (0..COUNT).step_by(PERIOD) {
            expect(start + index, &period[..PERIOD.min(COUNT - index)], index)?;
        }
        let mut guards = self.guards(start).into_iter();
        guards.try_for_each(|(offset, guard)| expect(offset, &guard, 0)).context("a guard")
    }

    fn guards(&self, start: usize) -> [(usize, Vec<u8>); 2] {
        let guard = |offset| (offset, noise(hash(offset as u64, self.cx.rank() as u64), 0..GUARD));
        [start - GUARD, start + COUNT].map(guard)
    }
}
