//! The application's buffers that a NIC may read and write, so that long sends need no staging.
//!
//! A connection registers the segments that it uses, when it first does. If it cannot, or the buffer
//! has been deregistered since the call, the kernel stages the chunk after all.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use rustix_futex_sync::RwLock;

use super::plugin::{NetBuffer, Pipe};
use super::slots::NicAccess;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::log;
use crate::mem::registry::NetworkUse;
use crate::mem::sharing;

/// Short enough to register quickly, and to show a peer little of the buffer.
const SEGMENT_BYTES: u64 = 32 << 20;
/// A segment reaches this far into the next, so that no chunk spans two.
pub const LONGEST_CHUNK: u64 = 256 << 10;

/// Those of one rank.
#[derive(Default)]
pub struct NetworkBuffers {
    all: RwLock<Vec<(Range<Address>, Weak<NetBuffer>)>>,
    has_warned: AtomicBool,
}

fn contains(outer: &Range<Address>, inner: &Range<Address>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

/// The range as a transport takes it, and the start of its allocation.
pub fn nic_buffer(
    range: &Range<Address>,
    device: &dyn Device,
    access: Option<NicAccess>,
) -> Result<(NetBuffer, Address)> {
    let sharing::Exported { export, start, hold, .. } = sharing::export(device, range)?;
    let whole = match (device.peer_memory(), access) {
        (None, _) => NetBuffer::applications(hold, start, export.bytes as usize),
        (Some(_), None) => return Err(Error::usage("the NIC cannot reach the GPU")),
        (Some(gpu), Some(access)) => {
            let dma_buf = access.by_dma_buf.then(|| gpu.dma_buf(start, export.bytes));
            let dma_buf = dma_buf.transpose()?.map(|(file, at)| (Arc::new(file), at));
            NetBuffer::gpu(hold, start, export.bytes as usize, dma_buf)
        }
    };
    Ok((whole.part(range.clone()), start))
}

impl NetworkBuffers {
    /// `access` is absent without GPUDirect.
    pub fn add(
        &self,
        range: &Range<Address>,
        device: &dyn Device,
        access: Option<NicAccess>,
    ) -> Result<NetworkUse> {
        let (buffer, allocation) = nic_buffer(range, device, access)?;
        let (buffer, mut all) = (Arc::new(buffer), self.all.write());
        all.retain(|known| known.1.strong_count() > 0);
        all.push((range.clone(), Arc::downgrade(&buffer)));
        Ok(NetworkUse { allocation, _permit: buffer })
    }

    pub fn holds(&self, range: Range<Address>) -> bool {
        self.all.read().iter().any(|it| contains(&it.0, &range) && it.1.strong_count() > 0)
    }

    fn find(&self, range: &Range<Address>) -> Option<Arc<NetBuffer>> {
        self.all.read().iter().filter(|it| contains(&it.0, range)).find_map(|it| it.1.upgrade())
    }
}

/// The segments that a pipe has after its other buffers, in its order.
#[derive(Default)]
pub struct PipeSegments(Vec<(Range<Address>, Weak<NetBuffer>)>);

impl PipeSegments {
    /// The pipe's buffer that holds `chunk`, and the offset in it.
    pub fn find(
        &mut self,
        buffers: &NetworkBuffers,
        chunk: Range<Address>,
        pipe: &mut Pipe,
        link: (usize, bool),
    ) -> Option<(usize, usize)> {
        let warn = |why: &Error| {
            if !buffers.has_warned.swap(true, Relaxed) {
                log::alert!("sends and receives on a registered buffer are staged: {why}");
            }
        };
        let suits = |it: &(_, Weak<_>)| contains(&it.0, &chunk) && it.1.strong_count() > 0;
        match self.0.iter().position(suits) {
            Some(index) => Some(self.place(index, chunk.start, pipe)),
            None => self.find_in(&buffers.find(&chunk)?, chunk, pipe, link).inspect_err(warn).ok(),
        }
    }

    /// The same for a chunk of `whole`.
    pub fn find_in(
        &mut self,
        whole: &Arc<NetBuffer>,
        chunk: Range<Address>,
        pipe: &mut Pipe,
        (peer, sending): (usize, bool),
    ) -> Result<(usize, usize)> {
        let suits = |it: &(_, Weak<_>)| contains(&it.0, &chunk) && it.1.as_ptr() == &**whole;
        if let Some(index) = self.0.iter().position(suits) {
            return Ok(self.place(index, chunk.start, pipe));
        }
        let start = chunk.start / SEGMENT_BYTES * SEGMENT_BYTES;
        let segment = whole.part(start..start + SEGMENT_BYTES + LONGEST_CHUNK);
        let range = segment.range();
        pipe.add(segment)?;
        let way = if sending { "sent to" } else { "received from" };
        log::info!(Reg, "the buffer at {:#x} is {way} rank {peer} with no staging", range.start);
        self.0.push((range, Arc::downgrade(whole)));
        Ok(self.place(self.0.len() - 1, chunk.start, pipe))
    }

    fn number(&self, index: usize, pipe: &Pipe) -> usize {
        pipe.buffer_count() - self.0.len() + index
    }

    fn place(&self, index: usize, address: Address, pipe: &Pipe) -> (usize, usize) {
        (self.number(index, pipe), (address - self.0[index].0.start) as usize)
    }

    pub fn has_stale(&self) -> bool {
        self.0.iter().any(|it| it.1.strong_count() == 0)
    }

    /// Takes the NIC's access away from buffers that are no longer registered.
    pub fn remove_stale(&mut self, pipe: &mut Pipe) -> Result<()> {
        for index in (0..self.0.len()).rev() {
            if self.0[index].1.strong_count() == 0 && pipe.remove(self.number(index, pipe))? {
                self.0.remove(index);
            }
        }
        Ok(())
    }
}
