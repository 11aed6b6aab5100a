//! Host memory of a remote link, which the proxy and the kernels both use.

use std::sync::{Arc, OnceLock};

use crate::error::Result;
use crate::kernel_abi::Address;
use crate::mem::pool::{self, Piece, PieceKind};
use crate::mem::{RankMemory, Role};
use crate::os::{Mapping, SharedFile};

pub struct HostBlock {
    pub mapping: Arc<Mapping>,
    /// Where kernels see it.
    attached: OnceLock<Address>,
}

impl HostBlock {
    /// This calls no runtime. `memory` is absent if the rank has gone.
    pub fn new(bytes: u64, memory: Option<&RankMemory>) -> Result<Self> {
        let spare = memory.and_then(|memory| {
            let piece = pool::spare_host(&*memory.device, PieceKind::RemoteLink, bytes)?;
            let mapping = piece.mapping.clone()?;
            Some(Self { mapping, attached: memory.keep(Role::RemoteLink, piece).into() })
        });
        if let Some(spare) = spare {
            return Ok(spare);
        }
        let mapping = Arc::new(SharedFile::new("oxccl-remote-link", bytes)?.map(0, bytes)?);
        Ok(Self { mapping, attached: OnceLock::new() })
    }

    /// Lets kernels reach it. This may call the runtime, so the connector never does it.
    pub fn address(&self, memory: &RankMemory) -> Result<Address> {
        if let Some(&address) = self.attached.get() {
            return Ok(address);
        }
        let piece = Piece::attach(&*memory.device, PieceKind::RemoteLink, self.mapping.clone())?;
        let address = memory.keep(Role::RemoteLink, Arc::new(piece));
        Ok(*self.attached.get_or_init(|| address))
    }
}
