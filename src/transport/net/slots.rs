//! A remote link's slots in GPU memory, and how a NIC reaches them.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::plugin::NetBuffer;
use crate::device::{Device, HdpRegister, PeerMemory};
use crate::error::{Error, Result};
use crate::health::Health;
use crate::kernel_abi::Address;
use crate::mem::pool::Piece;

/// A multiple of every page size in use.
pub const PAGE_BYTES: u64 = 64 << 10;

/// How a NIC reaches the GPU.
#[derive(Clone, Copy)]
pub struct NicAccess {
    /// If not, the NIC's driver takes the GPU's addresses as they are.
    pub by_dma_buf: bool,
    /// To be flushed before the NIC reads what a kernel wrote.
    pub hdp: Option<HdpRegister>,
}

impl NicAccess {
    pub fn way(self) -> &'static str {
        if self.by_dma_buf { "dma-buf" } else { "peer memory" }
    }
}

/// This rank's part of a block on a local peer's GPU.
pub struct PeersBlock {
    pub address: Address,
    /// With the offset of `address` in it.
    pub dma_buf: Result<(Arc<OwnedFd>, u64)>,
    /// Equal for blocks that a NIC will treat alike.
    pub trial_key: String,
    /// The peer reuses the block once this rank has retired, which holding this puts off.
    pub _health: Arc<Health>,
}

#[derive(Clone)]
pub enum GpuBlock {
    /// Its first page is the scratch memory of flushes.
    Own(Arc<Piece>),
    /// For sending only.
    Peers(Arc<PeersBlock>),
}

/// One link's part of a block, or a pool's.
#[derive(Clone)]
pub struct GpuSlots {
    pub access: NicAccess,
    pub block: GpuBlock,
    pub start: u64,
}

impl GpuSlots {
    pub fn address(&self) -> Address {
        match &self.block {
            GpuBlock::Own(block) => block.address() + self.start,
            GpuBlock::Peers(block) => block.address + self.start,
        }
    }

    /// A range, ready to be registered.
    pub fn buffer(&self, device: &dyn Device, offset: u64, bytes: u64) -> Result<NetBuffer> {
        let (address, offset) = (self.address() + offset, self.start + offset);
        let export = || match &self.block {
            GpuBlock::Own(block) => {
                let whole = (offset + bytes).next_multiple_of(PAGE_BYTES);
                gpu(device)?.dma_buf(block.address(), whole).map(|(file, at)| (Arc::new(file), at))
            }
            GpuBlock::Peers(block) => block.dma_buf.clone(),
        };
        let dma_buf = self.access.by_dma_buf.then(export).transpose()?;
        let (dma_buf, bytes) =
            (dma_buf.map(|(file, start)| (file, start + offset)), bytes as usize);
        Ok(match &self.block {
            GpuBlock::Own(block) => {
                NetBuffer::gpu(block.clone(), address, bytes, dma_buf).with_scratch_before(offset)
            }
            GpuBlock::Peers(block) => NetBuffer::gpu(block.clone(), address, bytes, dma_buf),
        })
    }
}

pub fn gpu(device: &dyn Device) -> Result<&dyn PeerMemory> {
    device.peer_memory().ok_or_else(|| Error::internal("this back end has no GPU memory"))
}
