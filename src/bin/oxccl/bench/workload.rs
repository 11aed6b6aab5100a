//! A case laid out in one rank's buffers, ready to enqueue.

use std::ffi::c_int;

use oxccl_harness::Result;
use oxccl_harness::runtime::{Buffer, Runtime, Stream};

use super::case::Case;
use super::communicator::Communicator;
use super::memory::Memory;
use super::options::Method;
use super::pattern::Pattern;

/// Slots start at multiples of this, so that only `-u` misaligns a call.
const SLOT_ALIGNMENT: usize = 256;
const WIDEST_ELEMENT: usize = 8;

/// The two buffers of a run, each large enough for its largest case.
pub struct Buffers {
    send: Memory,
    receive: Memory,
    /// Bytes in each, not counting the room for `-u`.
    capacity: usize,
}

impl Buffers {
    pub fn new(
        comm: &Communicator,
        runtime: &Runtime,
        cases: &[Case],
        method: &Method,
    ) -> anyhow::Result<Self> {
        let capacity = cases.iter().map(slot_bytes).max().unwrap_or(SLOT_ALIGNMENT);
        let len = capacity + method.unalign as usize * WIDEST_ELEMENT;
        let memory = || Memory::new(comm, runtime, len, method.local_register);
        Ok(Self { send: memory()?, receive: memory()?, capacity })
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

/// Successive calls move through the buffers slot by slot, so that they do not find their data in
/// the cache.
pub struct Workload<'a> {
    pub comm: &'a Communicator<'a>,
    pub case: &'a Case,
    pub method: &'a Method,
    pub pattern: &'a Pattern,
    pub buffers: &'a Buffers,
    pub operator: c_int,
    pub in_place: bool,
}

impl Workload<'_> {
    /// How many distinct slots the first `calls` calls use.
    pub fn slots(&self, calls: usize) -> usize {
        let available = self.buffers.capacity / slot_bytes(self.case);
        if self.method.fixed_buffers { 1 } else { available.min(calls) }
    }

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

    /// Enqueues `groups` groups of `calls` calls; a lone call is not put in a group.
    pub fn enqueue(&self, groups: usize, calls: usize) -> Result<()> {
        let mut slots = (0..self.slots(groups * calls)).cycle();
        let mut next = || {
            let (input, output) = self.places(slots.next().unwrap_or(0));
            let (from, to) = (input.buffer.at(input.offset), output.buffer.at(output.offset));
            // SAFETY: every slot lies inside the buffers and holds the case's larger side. The
            // buffers are freed only once the stream is idle.
            unsafe { self.comm.enqueue(self.case, self.operator, from, to) }
        };
        (0..groups).try_for_each(|_| match calls {
            1 => next(),
            _ => self.comm.api.group(|| (0..calls).try_for_each(|_| next())),
        })
    }
}
