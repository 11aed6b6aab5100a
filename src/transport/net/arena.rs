//! The GPU memory of a rank's remote links: a block from init, and more as links need it.

use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::plugin::NetBuffer;
use crate::algo::Class;
use crate::device::{Device, HdpRegister, PeerMemory};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::mem::pool::{self, DEDICATED_BYTES, Piece, PieceKind};
use crate::mem::{RankMemory, Role};

/// A multiple of every page size in use. A block's first page is the scratch memory of flushes.
pub const PAGE_BYTES: u64 = 64 << 10;
/// Enough for an all-to-all of 1,024 ranks. Collectives have few links, and need no limit.
const MOST_P2P_BYTES: u64 = 256 << 20;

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

/// One link's part of a block.
pub struct GpuSlots {
    pub access: NicAccess,
    pub block: Arc<Piece>,
    pub start: u64,
}

impl GpuSlots {
    pub fn address(&self) -> Address {
        self.block.address() + self.start
    }

    /// A range, ready to be registered.
    pub fn buffer(&self, device: &dyn Device, offset: u64, bytes: u64) -> Result<NetBuffer> {
        let (address, offset) = (self.address() + offset, self.start + offset);
        let mut dma_buf = None;
        if self.access.by_dma_buf {
            let whole = (offset + bytes).next_multiple_of(PAGE_BYTES);
            let (file, start) = gpu(device)?.dma_buf(&self.block.region, whole)?;
            dma_buf = Some((Arc::new(file), start + offset));
        }
        let buffer = NetBuffer::gpu(self.block.clone(), address, bytes as usize, dma_buf);
        Ok(buffer.with_scratch_before(offset))
    }
}

fn gpu(device: &dyn Device) -> Result<&dyn PeerMemory> {
    device.peer_memory().ok_or_else(|| Error::internal("this back end has no GPU memory"))
}

pub struct Arena {
    pub access: NicAccess,
    blocks: Mutex<ArenaBlocks>,
}

struct ArenaBlocks {
    /// Each with the bytes that are taken.
    all: Vec<(Arc<Piece>, u64)>,
    p2p_bytes: u64,
}

impl Arena {
    pub fn new(access: NicAccess, first: Arc<Piece>) -> Self {
        let blocks = Mutex::new(ArenaBlocks { all: vec![(first, PAGE_BYTES)], p2p_bytes: 0 });
        Self { access, blocks }
    }

    pub fn scratch_page(&self) -> GpuSlots {
        GpuSlots { access: self.access, block: self.blocks.lock().all[0].0.clone(), start: 0 }
    }

    /// `None` if another block is needed. This calls no runtime.
    pub fn take(&self, class: Class, bytes: u64) -> Result<Option<GpuSlots>> {
        let (mut blocks, bytes) = (self.blocks.lock(), bytes.next_multiple_of(PAGE_BYTES));
        let p2p_bytes = blocks.p2p_bytes + if class == Class::P2p { bytes } else { 0 };
        if p2p_bytes > MOST_P2P_BYTES {
            return Err(Error::usage(format!(
                "sends and receives have taken their {} MiB of the GPU; lower NCCL_BUFFSIZE",
                MOST_P2P_BYTES >> 20
            )));
        }
        let has_room = |(block, taken): &&mut (Arc<Piece>, u64)| taken + bytes <= block.bytes;
        let Some((block, taken)) = blocks.all.iter_mut().find(has_room) else { return Ok(None) };
        let slots = GpuSlots { access: self.access, block: block.clone(), start: *taken };
        *taken += bytes;
        blocks.p2p_bytes = p2p_bytes;
        Ok(Some(slots))
    }

    /// Adds a block with room for `bytes`. Slots need no zeroing, which could wait for a kernel.
    pub fn grow(&self, bytes: u64, memory: &RankMemory) -> Result<()> {
        let (device, kind) = (&*memory.device, PieceKind::Coherent);
        let bytes = (PAGE_BYTES + bytes).next_multiple_of(DEDICATED_BYTES);
        let allocate = || Piece::new(kind, bytes, || gpu(device)?.allocate_for_nic(bytes));
        let block = pool::spare(device, kind, bytes).map_or_else(|| allocate().map(Arc::new), Ok);
        let block = block.map_err(|error| {
            error.within(format_args!("it needs {} MiB more of free GPU memory", bytes >> 20))
        })?;
        memory.keep(Role::Private, block.clone());
        self.blocks.lock().all.push((block, PAGE_BYTES));
        Ok(())
    }
}
