//! Work whose result shows whether it ran in order, and a way to let it pile up first.

use anyhow::{Context as _, Result, ensure};
use oxccl_harness::api::{DataType, RedOp};
use oxccl_harness::reference::{Operator, reduce};
use oxccl_harness::runtime::{Buffer, Stream};

use super::failures::{HEAD_START, sum};
use crate::case::{hash, noise};
use crate::fixture::{Batch, Comm, Context, compare};

const DATA_TYPE: DataType = DataType::Uint64;

#[derive(Clone, Copy)]
pub enum Link {
    /// A copy by the GPU runtime, which the library knows nothing of.
    Copy,
    AllReduce,
}

/// A row of slots, in which each link reads one and writes the next. A link that runs early reads
/// noise. Ranks must be processes, since it allocates.
pub struct Chain<'a> {
    comm: &'a Comm<'a>,
    links: Vec<Link>,
    slot_bytes: usize,
    slots: Buffer,
    seed: u64,
}

impl<'a> Chain<'a> {
    pub fn new(comm: &'a Comm<'a>, links: &[Link], slot_bytes: usize) -> Result<Self> {
        let slots = comm.cx.runtime.alloc((links.len() + 1) * slot_bytes)?;
        let seed = hash(comm.cx.options.seed, slot_bytes as u64);
        let mut chain = Self { comm, links: links.to_vec(), slot_bytes, slots, seed };
        chain.renew_inputs()?;
        Ok(chain)
    }

    pub fn renew_inputs(&mut self) -> Result<()> {
        let cx = self.comm.cx;
        self.seed = hash(self.seed, 0);
        let contents = noise(hash(self.seed, cx.rank() as u64), 0..self.slots.len());
        Ok(self.slots.upload(0, &contents, cx.stream())?)
    }

    pub fn enqueue(&self, link: usize, stream: &Stream) -> Result<()> {
        let (from, to) = (link * self.slot_bytes, (link + 1) * self.slot_bytes);
        if let Link::Copy = self.links[link] {
            return Ok(self.slots.copy_from(to, &self.slots, from, self.slot_bytes, stream)?);
        }
        let (api, handle) = (self.comm.cx.api, self.comm.handle().raw);
        let (from, to) = (self.slots.at(from), self.slots.at(to));
        let (count, sum) = (self.slot_bytes / DATA_TYPE.size(), RedOp::Sum.raw());
        // SAFETY: both slots are in the buffer, and freeing it waits for the device.
        let code = unsafe {
            (api.all_reduce)(from, to, count, DATA_TYPE.raw(), sum, handle, stream.raw())
        };
        Ok(api.check("ncclAllReduce", code)?)
    }

    /// Runs every link on one stream. A kernel's first use may wait for all running kernels, so
    /// this must come before any use behind a blocker.
    pub fn warm_up(&mut self) -> Result<()> {
        let stream = self.comm.cx.stream();
        (0..self.links.len()).try_for_each(|link| self.enqueue(link, stream))?;
        self.verify(&[])?;
        self.renew_inputs()
    }

    /// Waits for `streams` and the rank's own, then checks every slot.
    pub fn verify(&self, streams: &[Stream]) -> Result<()> {
        let cx = self.comm.cx;
        streams.iter().chain([cx.stream()]).try_for_each(|stream| self.comm.wait_for(stream))?;
        let first_slot = |rank| noise(hash(self.seed, rank as u64), 0..self.slot_bytes);
        let mut wanted: Vec<Vec<u8>> = (0..cx.ranks).map(first_slot).collect();
        let mut got = vec![0; self.slot_bytes];
        for (index, link) in self.links.iter().enumerate() {
            if let Link::AllReduce = link {
                let total =
                    reduce(DATA_TYPE, &Operator::Sum, cx.ranks, |rank| wanted[rank].clone());
                wanted.fill(total);
            }
            self.slots.download((index + 1) * self.slot_bytes, &mut got, cx.stream())?;
            compare(DATA_TYPE, &got, &wanted[cx.rank()], 0)
                .with_context(|| format!("the output of link {index}"))?;
        }
        Ok(())
    }
}

/// Holds a stream with an all-reduce, on a communicator of its own, to which the last rank is late.
pub struct StreamBlocker<'a>(Comm<'a>);

impl<'a> StreamBlocker<'a> {
    pub fn new(cx: &'a Context<'a>) -> Result<Self> {
        let comm = Comm::new(cx)?;
        // A library may wait for its peers in a first call, to connect to them.
        comm.run(sum(&mut cx.generator(), 4))?;
        Ok(Self(comm))
    }

    /// Runs `enqueue` while `stream` is held, and waits until the stream has drained. If `enqueue`
    /// waits for its work, the last rank never arrives and the case hangs.
    pub fn hold(&self, stream: &Stream, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        let cx = self.0.cx;
        let is_late = cx.rank() == cx.ranks - 1;
        let batch = Batch::new(cx, vec![sum(&mut cx.generator(), 4)])?;
        if is_late {
            cx.barrier()?;
        }
        batch.call(0, 0, self.0.handle(), stream)?;
        enqueue()?;
        if !is_late {
            // Work that is wrongly free to run gets the time to.
            std::thread::sleep(HEAD_START / 10);
            ensure!(!stream.is_done()?, "an all-reduce finished before its last rank had called");
            cx.barrier()?;
        }
        self.0.wait_for(stream)?;
        batch.verify()
    }
}
