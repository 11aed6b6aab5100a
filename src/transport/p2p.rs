//! Inboxes in the receiver's GPU memory, written directly by the sender's kernels.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::medium::{LinkConfig, LinkEnd, Medium};
use crate::device::{self, IpcUser};
use crate::error::{Error, Result};
use crate::kernel_abi::{Address, Link};
use crate::mem::Role;
use crate::mem::pool::{self, DEDICATED_BYTES, Piece, PieceKind};
use crate::os::Token;
use crate::settings::Backend;

pub struct GpuMemory<'a>(pub &'a LinkConfig<'a>);

#[derive(Serialize, Deserialize)]
pub struct IpcExport {
    /// For ranks in the same process, which cannot open its handles.
    address: Address,
    handle: Result<Vec<u8>>,
    id: Token,
    bytes: u64,
}

pub fn suits(a: &LinkEnd, b: &LinkEnd) -> bool {
    let backend = a.device.backend;
    backend == b.device.backend && backend != Backend::Host && !a.p2p_disable && !b.p2p_disable
}

fn access<'a>(config: &LinkConfig<'a>) -> Result<&'a dyn device::PeerMemory> {
    config.device.peer_memory().ok_or_else(|| Error::internal("this back end has no peer memory"))
}

impl GpuMemory<'_> {
    /// Memory for peers' kernels to write, which the rank keeps in `role`.
    pub(super) fn allocate(&self, bytes: u64, role: Role) -> Result<(Arc<Piece>, IpcExport)> {
        let (config, bytes) = (self.0, bytes.next_multiple_of(DEDICATED_BYTES));
        let piece = pool::coherent(config.device, bytes)?;
        config.memory.keep(role, piece.clone());
        let handle = access(config)?.export(piece.address(), bytes, IpcUser::OurKernels);
        let export = IpcExport { address: piece.address(), handle, id: piece.id, bytes };
        Ok((piece, export))
    }

    /// Where this rank's kernels see what `peer` has allocated. Any mapping is kept in `role`.
    pub(super) fn map(&self, peer: &LinkEnd, export: &IpcExport, role: Role) -> Result<Address> {
        let config = self.0;
        Ok(if config.ends[config.local_rank()].address == peer.address {
            access(config)?.reach(peer.device.ordinal)?;
            export.address
        } else {
            let kind = PieceKind::Import { id: export.id, offset: 0 };
            let handle = export.handle.as_ref().map_err(Error::clone);
            let import = || access(config)?.import(handle?, IpcUser::OurKernels);
            let piece = match pool::spare(config.device, kind, export.bytes) {
                Some(spare) => spare,
                None => Arc::new(Piece::new(kind, export.bytes, import)?),
            };
            config.memory.keep(role, piece)
        })
    }
}

impl Medium for GpuMemory<'_> {
    type Export = IpcExport;

    fn create(&mut self, bytes: u64) -> Result<(Address, IpcExport)> {
        self.allocate(bytes, Role::Inbox).map(|(piece, export)| (piece.address(), export))
    }

    fn open(&self, peer: &LinkEnd, export: &IpcExport, offset: u64) -> Result<Link> {
        let start = self.map(peer, export, Role::Outbox(peer.rank))?;
        let flush = access(self.0)?.flush_register(peer.device)?.unwrap_or(0);
        Ok(Link { inbox: 0, outbox: start + offset, flush })
    }
}
