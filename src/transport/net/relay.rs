//! Relay blocks (PXN): memory on a rank's GPU from which its local peers send, since the NIC that
//! they need is near it.
//!
//! The sender's kernel writes its share as it writes an outbox, and the sender's own proxy has the
//! NIC read it. So the owner does nothing after init, and may leave at any time.

use std::sync::Arc;

use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};

use super::slots::{GpuBlock, GpuSlots, NicAccess, PAGE_BYTES, PeersBlock, gpu};
use crate::algo::Class;
use crate::control::{self, SharedFiles, Tree};
use crate::error::{Error, Result};
use crate::mem::Role;
use crate::os::{SharedFile, Token};
use crate::transport::medium::LinkConfig;
use crate::transport::p2p::{GpuMemory, IpcExport};

/// The most that one block holds for all peers together.
const MOST_RELAY_BYTES: u64 = 144 << 20;

/// Fewer than on a rank's own GPU, since every local peer has a pool in the block.
pub const RELAY_POOL_SLOTS: u32 = 8;

/// What a sender needs on one peer's GPU.
#[derive(Clone, Copy, Default)]
pub struct RelayNeed {
    pub p2p_bytes: u64,
    /// With the pool of long sends.
    pub collective_bytes: u64,
}

impl RelayNeed {
    /// Collectives come first, so that an all-to-all cannot starve them.
    fn within(self, bytes: u64) -> Self {
        let collective_bytes = self.collective_bytes.min(bytes);
        Self { collective_bytes, p2p_bytes: self.p2p_bytes.min(bytes - collective_bytes) }
    }

    fn bytes(&self) -> u64 {
        self.p2p_bytes + self.collective_bytes
    }

    /// Adds a link, if the sum fits in `size`, and returns where it begins.
    fn add_link(&mut self, class: Class, bytes: u64, size: Self) -> Option<u64> {
        let mut after = *self;
        match class {
            Class::P2p => after.p2p_bytes += bytes,
            _ => after.collective_bytes += bytes,
        }
        let fits = after.bytes() <= size.bytes() && after.p2p_bytes <= size.p2p_bytes;
        fits.then(|| std::mem::replace(self, after).bytes())
    }
}

/// A sender's part of a peer's block.
pub struct RelayShare {
    /// Whose it is, in words.
    pub gpu: String,
    pub block: GpuBlock,
    size: RelayNeed,
    taken: Mutex<RelayNeed>,
}

impl RelayShare {
    /// This calls no runtime.
    pub fn take(&self, class: Class, bytes: u64, access: NicAccess) -> Result<GpuSlots> {
        let start =
            self.taken.lock().add_link(class, bytes.next_multiple_of(PAGE_BYTES), self.size);
        let start = start.ok_or_else(|| {
            let (kib, gpu) = (self.size.bytes() >> 10, &self.gpu);
            let text = format!("its {kib} KiB on {gpu} are used up; lower NCCL_BUFFSIZE");
            // The sends' limit is one that every rank meets alike, and is named once for a job.
            if class == Class::P2p { Error::usage(text) } else { Error::device(text) }
        })?;
        Ok(GpuSlots { access, block: self.block.clone(), start })
    }
}

#[derive(Serialize, Deserialize)]
struct RelayExport {
    memory: IpcExport,
    /// Fetches the dma-buf, in which the block begins at that offset.
    dma_buf: Result<(Token, u64)>,
}

/// The shares that a rank has asked for.
#[derive(Default)]
pub struct RelayShares {
    /// By local rank.
    pub shares: Vec<Option<Result<Arc<RelayShare>>>>,
    /// Peers can fetch this rank's dma-buf while this lives.
    _file: Option<SharedFiles>,
}

/// Collective. `needs` are by local rank. The result must be kept until all ranks have theirs.
pub fn exchange(
    tree: &mut Tree,
    config: &LinkConfig,
    needs: &[RelayNeed],
    may_lend: bool,
) -> Result<RelayShares> {
    let (own, local) = (config.local_rank(), config.ends.len());
    let most = MOST_RELAY_BYTES / (local as u64 - 1).max(1) / PAGE_BYTES * PAGE_BYTES;
    let needs: Vec<_> = needs.iter().map(|need| need.within(most)).collect();
    let all = tree.all_gather(Vec::from_iter(needs.iter().map(RelayNeed::bytes)))?;
    if all.iter().flatten().all(|&bytes| bytes == 0) {
        return Ok(RelayShares::default());
    }
    // Shares lie in the order of their senders.
    let offset = |owner: usize, sender: usize| -> u64 {
        config.ends[..sender].iter().filter_map(|end| all[end.rank].get(owner)).sum()
    };
    let (bytes, mut file) = (offset(own, local), None);
    let export = (bytes > 0).then(|| match may_lend {
        true => allocate(config, bytes, &mut file),
        false => Err(Error::device("that rank has NCCL_PXN_DISABLE=1")),
    });
    let exports = tree.all_gather(export)?;

    let map = |owner: usize, export: &Result<RelayExport>| {
        let (end, offset) = (&config.ends[owner], offset(owner, own));
        let export = export.as_ref().map_err(Error::clone)?;
        let start = GpuMemory(config).map(end, &export.memory, Role::PeersRelay(end.rank))?;
        let dma_buf = export.dma_buf.clone().and_then(|(token, start)| {
            let [file] = control::fetch(&tree.names()(end.rank), end.address, token, tree.cancel)?;
            Ok((file.0, start + offset))
        });
        let bus = end.device.bus.as_deref().unwrap_or("unknown");
        let is_mapped = end.address != config.ends[own].address;
        let (trial_key, _health) = (format!("{bus} {is_mapped}"), config.memory.health.clone());
        let block = PeersBlock { address: start + offset, dma_buf, trial_key, _health };
        Ok(Arc::new(RelayShare {
            gpu: format!("the GPU of rank {} ({bus})", end.rank),
            block: GpuBlock::Peers(Arc::new(block)),
            size: needs[owner],
            taken: Mutex::default(),
        }))
    };
    let share = |owner: usize| {
        let export = exports[config.ends[owner].rank].as_ref();
        export.filter(|_| needs[owner].bytes() > 0).map(|export| map(owner, export))
    };
    Ok(RelayShares { shares: (0..local).map(share).collect(), _file: file })
}

fn allocate(
    config: &LinkConfig,
    bytes: u64,
    file: &mut Option<SharedFiles>,
) -> Result<RelayExport> {
    let (piece, memory) = GpuMemory(config).allocate(bytes, Role::Relay)?;
    let dma_buf =
        gpu(config.device)?.dma_buf(piece.address(), piece.bytes).and_then(|(own, at)| {
            Ok((file.insert(SharedFiles::new(vec![SharedFile(Arc::new(own))])?).token(), at))
        });
    Ok(RelayExport { memory, dma_buf })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_all_to_all_that_uses_up_a_share_leaves_room_for_collectives() {
        let size = RelayNeed { p2p_bytes: 100, collective_bytes: 4 }.within(10);
        let mut taken = RelayNeed::default();
        let links = [Class::P2p, Class::P2p, Class::P2p, Class::Bulk, Class::Bulk];
        let starts = links.map(|class| taken.add_link(class, 3, size));
        assert_eq!(starts, [Some(0), Some(3), None, Some(6), None]);
    }
}
