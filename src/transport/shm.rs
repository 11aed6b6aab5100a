//! Inboxes in host memory, which both ranks map and both ranks' kernels reach.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};

use super::{Holdings, LinkConfig, Medium};
use crate::control::{self, Cancel, Names, SharedFiles, Tree};
use crate::device::pool::{self, Kind, Piece};
use crate::error::Result;
use crate::kernel_abi::{Address, Link};
use crate::os::{Mapping, PerProcess, Token};
use crate::settings::Backend;

pub struct HostMemory<'a> {
    cancel: Cancel<'a>,
    names: Names,
    offer: Option<SharedFiles>,
}

impl<'a> HostMemory<'a> {
    pub fn new(tree: &Tree<'a>) -> Self {
        Self { cancel: tree.cancel, names: tree.names(), offer: None }
    }
}

/// This process's inboxes on the host back end, by their offers. Its ranks reach each at one
/// address, without which a race detector would see only one side of a link.
static OWN: PerProcess<Mutex<HashMap<Token, Weak<Mapping>>>> = PerProcess::new();

fn is_on_host(config: &LinkConfig) -> bool {
    config.device.info().backend == Backend::Host
}

#[derive(Serialize, Deserialize)]
pub struct Ticket {
    offer: Token,
    id: Token,
}

impl Medium for HostMemory<'_> {
    type Ticket = Ticket;

    fn create(
        &mut self,
        config: &LinkConfig,
        bytes: u64,
        holdings: &mut Holdings,
    ) -> Result<(Address, Ticket)> {
        let (piece, file) =
            pool::shared_host(config.device, Kind::HostInboxes, "oxccl-inboxes", bytes)?;
        holdings.inboxes.push(piece.clone());
        let offer = self.offer.insert(SharedFiles::new(vec![file])?).token();
        if is_on_host(config) {
            holdings.device_bytes += bytes;
            let mut own = OWN.get().lock();
            own.retain(|_, mapping| mapping.strong_count() > 0);
            own.extend(piece.mapping.as_ref().map(|mapping| (offer, Arc::downgrade(mapping))));
        }
        Ok((piece.address(), Ticket { offer, id: piece.id }))
    }

    fn open(
        &self,
        config: &LinkConfig,
        peer: usize,
        ticket: &Ticket,
        offset: u64,
        holdings: &mut Holdings,
    ) -> Result<Link> {
        let (peer, bytes) = (&config.ends[peer], config.geometry.inbox_bytes());
        let kind = Kind::Import { id: ticket.id, offset };
        let attach =
            |mapping| Piece::new(kind, bytes, || config.device.attach(mapping)).map(Arc::new);
        let own = OWN.get().lock().get(&ticket.offer).and_then(Weak::upgrade);
        let (piece, offset) = if let Some(whole) = own.filter(|_| is_on_host(config)) {
            (attach(whole)?, offset)
        } else if let Some(spare) = pool::spare_import(config.device, kind, bytes) {
            (spare, 0)
        } else {
            let [file] =
                control::fetch(&(self.names)(peer.rank), peer.address, ticket.offer, self.cancel)?;
            (attach(Arc::new(file.map(offset, bytes)?))?, 0)
        };
        let outbox = piece.address() + offset;
        holdings.imported.push((peer.rank, piece));
        Ok(Link { outbox, ..Link::default() })
    }
}
