//! Inboxes in host memory, which both ranks map and both ranks' kernels reach.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};

use super::medium::{LinkConfig, LinkEnd, Medium};
use crate::control::{self, Cancel, RankNames, SharedFiles};
use crate::error::Result;
use crate::kernel_abi::{Address, Link};
use crate::mem::Role;
use crate::mem::pool::{self, Piece, PieceKind};
use crate::os::{Mapping, PerProcess, Token};
use crate::settings::Backend;

pub struct HostMemory<'a> {
    config: &'a LinkConfig<'a>,
    cancel: Cancel<'a>,
    names: RankNames,
    file: Option<SharedFiles>,
}

impl<'a> HostMemory<'a> {
    pub fn new(config: &'a LinkConfig<'a>, cancel: Cancel<'a>, names: RankNames) -> Self {
        Self { config, cancel, names, file: None }
    }
}

/// This process's inboxes on the host back end, by their files' tokens. Ranks in the process
/// share one mapping, since a race detector cannot tell that two addresses are the same memory.
static OWN: PerProcess<Mutex<HashMap<Token, Weak<Mapping>>>> = PerProcess::new();

fn is_on_host(config: &LinkConfig) -> bool {
    config.device.info().backend == Backend::Host
}

#[derive(Serialize, Deserialize)]
pub struct ShmExport {
    file: Token,
    id: Token,
}

impl Medium for HostMemory<'_> {
    type Export = ShmExport;

    fn create(&mut self, bytes: u64) -> Result<(Address, ShmExport)> {
        let config = self.config;
        let (piece, file) =
            pool::shared_host(config.device, PieceKind::HostInboxes, "oxccl-inboxes", bytes)?;
        config.memory.keep(Role::Inbox, piece.clone());
        let token = self.file.insert(SharedFiles::new(vec![file])?).token();
        if is_on_host(config) {
            let mut own = OWN.get().lock();
            own.retain(|_, mapping| mapping.strong_count() > 0);
            own.extend(piece.mapping.as_ref().map(|mapping| (token, Arc::downgrade(mapping))));
        }
        Ok((piece.address(), ShmExport { file: token, id: piece.id }))
    }

    fn open(&self, peer: &LinkEnd, export: &ShmExport, offset: u64) -> Result<Link> {
        let (config, bytes) = (self.config, self.config.geometry.inbox_bytes());
        let kind = PieceKind::Import { id: export.id, offset };
        let attach =
            |mapping| Piece::new(kind, bytes, || config.device.attach(mapping)).map(Arc::new);
        let own = OWN.get().lock().get(&export.file).and_then(Weak::upgrade);
        let (piece, offset) = if let Some(whole) = own.filter(|_| is_on_host(config)) {
            (attach(whole)?, offset)
        } else if let Some(spare) = pool::spare(config.device, kind, bytes) {
            (spare, 0)
        } else {
            let [fetched] =
                control::fetch(&(self.names)(peer.rank), peer.address, export.file, self.cancel)?;
            (attach(Arc::new(fetched.map(offset, bytes)?))?, 0)
        };
        let outbox = config.memory.keep(Role::Outbox(peer.rank), piece) + offset;
        Ok(Link { outbox, ..Link::default() })
    }
}
