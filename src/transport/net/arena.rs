//! The GPU memory of a rank's remote links: a block from init, and more as links need it.

use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::slots::{GpuBlock, GpuSlots, NicAccess, PAGE_BYTES, gpu};
use crate::algo::Class;
use crate::error::{Error, Result};
use crate::mem::pool::{self, DEDICATED_BYTES, Piece, PieceKind};
use crate::mem::{RankMemory, Role};

/// What links of sends and receives may add to the first block: enough for an all-to-all of 900
/// ranks. Collectives have few links, and need no limit.
const MOST_P2P_BYTES: u64 = 256 << 20;

/// The size of a block that is allocated for one link. Its first page is for flushes.
fn block_bytes(link_bytes: u64) -> u64 {
    (PAGE_BYTES + link_bytes).next_multiple_of(DEDICATED_BYTES)
}

pub struct Arena {
    pub access: NicAccess,
    blocks: Mutex<ArenaBlocks>,
}

struct ArenaBlocks {
    /// Each with the bytes that are taken.
    all: Vec<(Arc<Piece>, u64)>,
    /// The whole size of those that were allocated for sends and receives.
    p2p_bytes: u64,
}

impl Arena {
    pub fn new(access: NicAccess, first: Arc<Piece>) -> Self {
        let blocks = Mutex::new(ArenaBlocks { all: vec![(first, PAGE_BYTES)], p2p_bytes: 0 });
        Self { access, blocks }
    }

    pub fn scratch_page(&self) -> GpuSlots {
        let block = GpuBlock::Own(self.blocks.lock().all[0].0.clone());
        GpuSlots { access: self.access, block, start: 0 }
    }

    /// `None` if another block is needed. This calls no runtime.
    pub fn take(&self, class: Class, bytes: u64) -> Result<Option<GpuSlots>> {
        let (mut blocks, bytes) = (self.blocks.lock(), bytes.next_multiple_of(PAGE_BYTES));
        let has_room = |(block, taken): &&mut (Arc<Piece>, u64)| taken + bytes <= block.bytes;
        if let Some((block, taken)) = blocks.all.iter_mut().find(has_room) {
            let (block, start) = (GpuBlock::Own(block.clone()), *taken);
            *taken += bytes;
            return Ok(Some(GpuSlots { access: self.access, block, start }));
        }
        if class == Class::P2p && blocks.p2p_bytes + block_bytes(bytes) > MOST_P2P_BYTES {
            return Err(Error::usage(format!(
                "sends and receives have taken their {} MiB of the GPU; lower NCCL_BUFFSIZE",
                MOST_P2P_BYTES >> 20
            )));
        }
        Ok(None)
    }

    /// Adds a block with room for `bytes`. Slots need no zeroing, which could wait for a kernel.
    pub fn grow(&self, class: Class, bytes: u64, memory: &RankMemory) -> Result<()> {
        let (device, kind, bytes) = (&*memory.device, PieceKind::Coherent, block_bytes(bytes));
        let allocate = || Piece::new(kind, bytes, || gpu(device)?.allocate_for_nic(bytes));
        let block = pool::spare(device, kind, bytes).map_or_else(|| allocate().map(Arc::new), Ok);
        let block = block.map_err(|error| {
            error.within(format_args!("it needs {} MiB more of free GPU memory", bytes >> 20))
        })?;
        memory.keep(Role::Private, block.clone());
        self.add(class, block);
        Ok(())
    }

    fn add(&self, class: Class, block: Arc<Piece>) {
        let mut blocks = self.blocks.lock();
        blocks.p2p_bytes += if class == Class::P2p { block.bytes } else { 0 };
        blocks.all.push((block, PAGE_BYTES));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::Region;

    #[test]
    fn the_limit_on_sends_and_receives_counts_whole_blocks() {
        let block = |bytes| {
            let region = || Ok(Region::without_memory());
            Arc::new(Piece::new(PieceKind::Coherent, bytes, region).unwrap())
        };
        let arena = Arena::new(NicAccess { by_dma_buf: true, hdp: None }, block(PAGE_BYTES));
        // Each leaves half of its block unused.
        let (link, mut allocated) = (DEDICATED_BYTES, 0);
        while let Ok(slots) = arena.take(Class::P2p, link) {
            if slots.is_none() {
                arena.add(Class::P2p, block(block_bytes(link)));
                allocated += block_bytes(link);
            }
        }
        assert_eq!(allocated, MOST_P2P_BYTES);
        assert!(matches!(arena.take(Class::Bulk, link), Ok(None)));
    }
}
