//! Operations whose buffers are in place between guard bytes, ready to be run and checked.

use std::ptr;

use anyhow::{Context as _, Result, bail, ensure};
use oxccl_harness::api::DataType;
use oxccl_harness::runtime::{Buffer, Stream};

use super::calls::Caller;
use super::{Comm, Context, Seat, Station};
use crate::case::{Buffers, Op, Region, Spot, hash, noise};

const GUARD_BYTES: usize = 256;

/// Where a region and its guards lie.
struct Home {
    /// `None` in the station's arena.
    allocation: Option<Buffer>,
    start: usize,
    guard_before: Vec<u8>,
    guard_after: Vec<u8>,
}

/// A buffer that needs memory.
#[derive(Clone, Copy)]
pub struct Claim {
    /// Its operation's index in the batch.
    pub op: usize,
    pub rank: usize,
    /// Whether it is the receive buffer, which in place is also the send buffer.
    pub is_output: bool,
    /// In bytes, with its guards.
    pub len: usize,
}

/// One rank's part in one operation.
struct Part {
    buffers: Buffers,
    homes: Vec<Home>,
}

/// Batches borrow from the arena as from a stack: drop the newest first, once its work is done.
pub struct Batch<'a> {
    cx: &'a Context<'a>,
    pub ops: Vec<Op>,
    seats: Vec<Seat<'a>>,
    ranks: usize,
    /// By seat, then by operation.
    parts: Vec<Vec<Part>>,
    arena_marks: Vec<usize>,
}

impl<'a> Batch<'a> {
    /// Uploads the inputs and poisons the outputs. The stations' streams must be able to drain.
    pub fn new(cx: &'a Context<'a>, ops: Vec<Op>) -> Result<Self> {
        Self::among(cx, &Vec::from_iter(0..cx.ranks), ops)
    }

    /// The same for a communicator of `members`, as in [`Context::seats`].
    pub fn among(cx: &'a Context<'a>, members: &[usize], ops: Vec<Op>) -> Result<Self> {
        Self::build(cx, members, ops, |_| Ok(None))
    }

    /// A batch whose buffers lie in the memory that `place` gives, or for `None` where they would.
    pub fn placed(
        cx: &'a Context<'a>,
        ops: Vec<Op>,
        place: impl FnMut(Claim) -> Result<Option<Buffer>>,
    ) -> Result<Self> {
        Self::build(cx, &Vec::from_iter(0..cx.ranks), ops, place)
    }

    fn build(
        cx: &'a Context<'a>,
        members: &[usize],
        ops: Vec<Op>,
        mut place: impl FnMut(Claim) -> Result<Option<Buffer>>,
    ) -> Result<Self> {
        let (seats, ranks) = (cx.seats(members), members.len());
        let arena_marks = cx.stations.iter().map(|station| station.arena_used.get()).collect();
        let mut part = |seat: &Seat, index: usize| {
            let buffers = Buffers::new(&ops[index], seat.rank, ranks);
            let home = |(number, region): (usize, &Region)| {
                let is_output = buffers.recv.is_some_and(|spot| spot.region == number);
                let place = |len| place(Claim { op: index, rank: seat.rank, is_output, len });
                Home::new(cx, seat.station, hash(ops[index].seed, number as u64), region, place)
            };
            let homes = buffers.regions.iter().enumerate().map(home).collect::<Result<_>>()?;
            Ok(Part { buffers, homes })
        };
        let place_all = |seat| (0..ops.len()).map(|index| part(seat, index)).collect();
        let parts = seats.iter().map(place_all).collect::<Result<_>>()?;
        let batch = Self { cx, ops, seats, ranks, parts, arena_marks };
        batch.upload()?;
        Ok(batch)
    }

    /// Puts other inputs and fresh poison at the same addresses.
    pub fn renew_inputs(&mut self) -> Result<()> {
        self.ops.iter_mut().for_each(Op::renew_inputs);
        for (seat, parts) in self.seats.iter().zip(&mut self.parts) {
            for (op, part) in self.ops.iter().zip(parts) {
                part.buffers = Buffers::new(op, seat.rank, self.ranks);
            }
        }
        self.upload()
    }

    /// Makes the calls of operation `index` for the thread's rank number `local`.
    pub fn call(&self, index: usize, local: usize, comm: Comm, stream: &Stream) -> Result<()> {
        let (Seat { station, rank }, part) = (self.seats[local], &self.parts[local][index]);
        let address = |spot: Option<Spot>| {
            spot.map_or(ptr::null_mut(), |Spot { region, offset }| {
                let home = &part.homes[region];
                home.memory(station).at(home.start + home.guard_before.len() + offset)
            })
        };
        let caller = Caller {
            api: self.cx.api,
            rank,
            ranks: self.ranks,
            send: address(part.buffers.send),
            recv: address(part.buffers.recv),
            scalar: address(part.buffers.scalar),
            bias: address(part.buffers.bias),
            comm: comm.raw,
            stream: stream.raw(),
        };
        // SAFETY: these are the operation's buffers. The arena outlives every test, and freeing
        // any other buffer waits for the device.
        unsafe { caller.call(&self.ops[index]) }.with_context(|| self.describe(index))
    }

    /// Checks that outputs are right, and that inputs and guards are unchanged.
    pub fn verify(&self) -> Result<()> {
        self.compare_all(|region| Some(&region.after))
    }

    /// What the receive buffer of operation `index` holds, on the thread's first rank. The
    /// operation must be out of place.
    pub fn received(&self, index: usize) -> Result<Vec<u8>> {
        let (station, part) = (self.seats[0].station, &self.parts[0][index]);
        let Some(Spot { region, .. }) = part.buffers.recv else { return Ok(Vec::new()) };
        let (home, mut bytes) = (&part.homes[region], part.buffers.regions[region].before.clone());
        let start = home.start + home.guard_before.len();
        home.memory(station).download(start, &mut bytes, &station.stream)?;
        Ok(bytes)
    }

    /// Checks that nothing ran.
    pub fn verify_untouched(&self) -> Result<()> {
        self.compare_all(|region| Some(&region.before)).context("nothing should have run")
    }

    /// Checks that a failed operation, which may leave anything in its buffers, stayed inside them.
    pub fn verify_guards(&self) -> Result<()> {
        self.compare_all(|_| None)
    }

    fn upload(&self) -> Result<()> {
        self.each_region(|station, _, home, region| {
            let image = [&home.guard_before[..], &region.before, &home.guard_after].concat();
            Ok(home.memory(station).upload(home.start, &image, &station.stream)?)
        })
    }

    fn compare_all(&self, wanted: impl Fn(&Region) -> Option<&Vec<u8>>) -> Result<()> {
        self.each_region(|station, index, home, region| {
            let len = region.before.len();
            let mut image = vec![0; home.guard_before.len() + len + home.guard_after.len()];
            home.memory(station).download(home.start, &mut image, &station.stream)?;
            let (guard_before, rest) = image.split_at(home.guard_before.len());
            let (got, guard_after) = rest.split_at(len);
            let outcome = wanted(region)
                .map_or(Ok(()), |want| compare(self.ops[index].data_type, got, want, 0))
                .and_then(|()| {
                    compare(DataType::Uint8, guard_before, &home.guard_before, 0)
                        .context("the guard before it")
                })
                .and_then(|()| {
                    compare(DataType::Uint8, guard_after, &home.guard_after, 0)
                        .context("the guard after it")
                });
            outcome.with_context(|| {
                format!("{}\nrank {}'s {}", self.describe(index), station.rank, region.role)
            })
        })
    }

    fn each_region(
        &self,
        mut visit: impl FnMut(&Station, usize, &Home, &Region) -> Result<()>,
    ) -> Result<()> {
        for (seat, parts) in self.seats.iter().zip(&self.parts) {
            for (index, part) in parts.iter().enumerate() {
                for (home, region) in part.homes.iter().zip(&part.buffers.regions) {
                    visit(seat.station, index, home, region)?;
                }
            }
        }
        Ok(())
    }

    fn describe(&self, index: usize) -> String {
        format!("operation {index} of {}, {:?}", self.ops.len(), self.ops[index])
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        for (station, &mark) in self.cx.stations.iter().zip(&self.arena_marks) {
            station.arena_used.set(mark);
        }
    }
}

impl Home {
    fn new(
        cx: &Context,
        station: &Station,
        seed: u64,
        region: &Region,
        place: impl FnOnce(usize) -> Result<Option<Buffer>>,
    ) -> Result<Self> {
        let guard_bytes = if cx.test.exact_buffers { 0 } else { GUARD_BYTES };
        let start = station.arena_used.get();
        // No two guards are alike, or an overrun could copy one onto another unseen.
        let seed = hash(hash(seed, station.rank as u64), start as u64);
        let guard_before = noise(seed, 0..guard_bytes + region.misalignment);
        let guard_after = noise(!seed, 0..guard_bytes);
        let len = guard_before.len() + region.before.len() + guard_after.len();
        if let allocation @ Some(_) = place(len)? {
            return Ok(Self { allocation, start: 0, guard_before, guard_after });
        }
        if cx.test.exact_buffers {
            cx.runtime.set_device(station.device)?;
            let allocation = Some(cx.runtime.alloc(len)?);
            return Ok(Self { allocation, start: 0, guard_before, guard_after });
        }
        ensure!(start + len <= station.arena.len(), "the test's buffers overflow its arena");
        station.arena_used.set((start + len).next_multiple_of(GUARD_BYTES));
        Ok(Self { allocation: None, start, guard_before, guard_after })
    }

    fn memory<'a>(&'a self, station: &'a Station) -> &'a Buffer {
        self.allocation.as_ref().unwrap_or(&station.arena)
    }
}

/// Names the first element that differs, counting from `first_index`.
pub fn compare(data_type: DataType, got: &[u8], want: &[u8], first_index: usize) -> Result<()> {
    if got == want {
        return Ok(());
    }
    let count = want.len() / data_type.size();
    let differs = |&index: &usize| data_type.load(got, index) != data_type.load(want, index);
    let mut wrong = (0..count).filter(differs);
    let first = wrong.next().context("the lengths differ")?;
    let show = |bytes| {
        let bits = data_type.load(bytes, first);
        format!("{bits:#x} ({:?})", data_type.value_of(bits))
    };
    bail!(
        "{} of {count} elements are wrong; the first is at index {}: got {}, want {}",
        1 + wrong.count(),
        first_index + first,
        show(got),
        show(want),
    )
}
