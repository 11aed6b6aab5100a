//! A case laid out in the buffers of a thread's ranks, ready to enqueue.

use std::ops::Range;

use oxccl_harness::Result;
use oxccl_harness::runtime::{Buffer, Stream};

use super::case::Case;
use super::communicator::{Communicator, Prepared};
use super::memory::Memory;
use super::options::Method;
use super::own_ranks::{OwnRanks, grouped};
use super::pattern::Pattern;

/// Slots start at multiples of this, so that only `-u` misaligns a call.
const SLOT_ALIGNMENT: usize = 256;
const WIDEST_ELEMENT: usize = 8;

/// A rank's two buffers for a run, each large enough for its largest case.
pub struct Buffers {
    send: Memory,
    receive: Memory,
    /// Bytes in each, not counting the room for `-u`.
    capacity: usize,
}

impl Buffers {
    pub fn for_each(
        ranks: &OwnRanks,
        cases: &[Case],
        method: &Method,
    ) -> anyhow::Result<Vec<Self>> {
        let capacity = cases.iter().map(slot_bytes).max().unwrap_or(SLOT_ALIGNMENT);
        let len = capacity + method.unalign as usize * WIDEST_ELEMENT;
        let memory = || Memory::for_each(ranks, len, method.local_register);
        let pairs = memory()?.into_iter().zip(memory()?);
        Ok(pairs.map(|(send, receive)| Self { send, receive, capacity }).collect())
    }

    /// How many slots they have for `case`.
    pub fn slots(&self, case: &Case, method: &Method) -> usize {
        if method.fixed_buffers { 1 } else { self.capacity / slot_bytes(case) }
    }

    pub fn release(self, comm: &Communicator) -> anyhow::Result<()> {
        self.send.release(comm)?;
        self.receive.release(comm)
    }
}

fn slot_bytes(case: &Case) -> usize {
    case.bytes.max(1).next_multiple_of(SLOT_ALIGNMENT)
}

/// A position in a buffer.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub buffer: &'a Buffer,
    pub offset: usize,
}

impl Place<'_> {
    /// Fills `len` bytes with copies of `period`. Only the first crosses from the host.
    pub fn tile(self, period: &[u8], len: usize, stream: &Stream) -> Result<()> {
        let Self { buffer, offset } = self;
        let mut filled = period.len().min(len);
        buffer.upload(offset, &period[..filled], stream)?;
        while filled > 0 && filled < len {
            let more = filled.min(len - filled);
            buffer.copy_from(offset + filled, buffer, offset, more, stream)?;
            filled += more;
        }
        Ok(())
    }
}

/// One rank's part.
pub struct Workload<'a> {
    pub comm: &'a Communicator<'a>,
    pub case: &'a Case,
    pub method: &'a Method,
    pub pattern: &'a Pattern,
    pub buffers: &'a Buffers,
    pub prepared: &'a Prepared,
    pub in_place: bool,
}

impl Workload<'_> {
    /// Where a call in `slot` reads and where it writes.
    pub fn places(&self, slot: usize) -> (Place<'_>, Place<'_>) {
        let width = self.case.data_type.size();
        let start = slot * slot_bytes(self.case) + self.method.unalign as usize * width;
        let (send, receive) = (&self.buffers.send.buffer, &self.buffers.receive.buffer);
        let at_start = |buffer| Place { buffer, offset: start };
        if !self.in_place {
            return (at_start(send), at_start(receive));
        }
        let part = |part| Place { buffer: receive, offset: start + part * self.case.count * width };
        let (input, output) = self.case.collective.in_place_parts(self.comm.rank);
        (part(input), part(output))
    }

    /// Writes this rank's input to `slot`, taking the pattern from the element `phase` on.
    pub fn write_input(&self, slot: usize, phase: usize) -> Result<()> {
        let count = self.case.input_count(self.comm.rank, self.comm.ranks);
        let period = self.pattern.input(self.comm.rank, phase, count);
        self.places(slot).0.tile(&period, count * self.case.data_type.size(), &self.comm.stream)
    }

    fn enqueue(&self, slot: usize) -> Result<()> {
        let (input, output) = self.places(slot);
        let (from, to) = (input.buffer.at(input.offset), output.buffer.at(output.offset));
        // SAFETY: every slot lies inside the buffers and holds the case's larger side. The buffers
        // are freed only once the stream is idle.
        unsafe { self.comm.enqueue(self.case, self.prepared, from, to) }
    }
}

/// The parts of all of a thread's ranks. Successive calls move through the buffers slot by slot, so
/// that they do not find their data in the cache.
pub struct Workloads<'a> {
    pub ranks: &'a OwnRanks<'a>,
    pub method: &'a Method,
    pub slots: usize,
    pub each: Vec<Workload<'a>>,
}

impl<'a> Workloads<'a> {
    /// `buffers` and `prepared` are by rank.
    pub fn new(
        ranks: &'a OwnRanks<'a>,
        (case, in_place): (&'a Case, bool),
        method: &'a Method,
        pattern: &'a Pattern,
        (buffers, prepared): (&'a [Buffers], &'a [Prepared]),
    ) -> Self {
        let each = ranks.comms.iter().zip(buffers).zip(prepared);
        let each = Vec::from_iter(each.map(|((comm, buffers), prepared)| Workload {
            comm,
            case,
            method,
            pattern,
            buffers,
            prepared,
            in_place,
        }));
        Self { ranks, method, slots: buffers[0].slots(case, method), each }
    }

    /// Enqueues `iterations`, each a group of `calls` calls on every rank.
    pub fn enqueue(&self, iterations: Range<usize>, calls: usize) -> Result<()> {
        let mut slots = (0..self.slots).cycle().skip(iterations.start * calls % self.slots);
        iterations.into_iter().try_for_each(|_| {
            grouped(self.ranks.api, calls * self.each.len() > 1, || {
                let mut slots = slots.by_ref().take(calls);
                slots.try_for_each(|slot| self.each.iter().try_for_each(|work| work.enqueue(slot)))
            })
        })
    }

    /// Waits until the process's other threads have prepared too. The runtime may hold a copy or a
    /// new graph back until running kernels end, and those would be waiting for that thread.
    pub fn settle(&self) -> Result<()> {
        if self.ranks.peers.has_other_threads() { self.ranks.peers.barrier() } else { Ok(()) }
    }
}
