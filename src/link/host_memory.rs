//! Inboxes in host memory, which both ranks map and both ranks' kernels reach.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;

use super::{Holdings, Medium, Site};
use crate::bootstrap::{self, Cancel, Offer};
use crate::device::Region;
use crate::error::Result;
use crate::os::{Mapping, PerProcess, SharedFile, Token};
use crate::settings::Backend;
use crate::wire::{Address, Link};

pub struct HostMemory<'a> {
    cancel: Cancel<'a>,
    offer: Option<Offer>,
}

impl<'a> HostMemory<'a> {
    pub fn new(cancel: Cancel<'a>) -> Self {
        Self { cancel, offer: None }
    }
}

/// This process's inboxes on the host back end, by their offers. Its ranks reach each at one
/// address, without which a race detector would see only one side of a link.
static OWN: PerProcess<Mutex<HashMap<Token, Weak<Mapping>>>> = PerProcess::new();

fn is_on_host(site: &Site) -> bool {
    site.device.info().backend == Backend::Host
}

fn attach(site: &Site, mapping: Arc<Mapping>, into: &mut Vec<Region>) -> Result<Address> {
    let region = site.device.attach(mapping)?;
    let address = region.address();
    into.push(region);
    Ok(address)
}

impl Medium for HostMemory<'_> {
    type Ticket = Token;

    fn create(
        &mut self,
        site: &Site,
        bytes: u64,
        holdings: &mut Holdings,
    ) -> Result<(Address, Token)> {
        let file = SharedFile::new("oxccl-inboxes", bytes)?;
        let mapping = Arc::new(file.map(0, bytes)?);
        let offer = self.offer.insert(Offer::new(vec![file])?).token();
        if is_on_host(site) {
            holdings.device_bytes += bytes;
            let mut own = OWN.get().lock();
            own.retain(|_, mapping| mapping.strong_count() > 0);
            own.insert(offer, Arc::downgrade(&mapping));
        }
        Ok((attach(site, mapping, &mut holdings.private)?, offer))
    }

    fn open(
        &self,
        site: &Site,
        peer: usize,
        offer: &Token,
        offset: u64,
        holdings: &mut Holdings,
    ) -> Result<Link> {
        let own = OWN.get().lock().get(offer).and_then(Weak::upgrade);
        let (mapping, offset) = match own.filter(|_| is_on_host(site)) {
            Some(whole) => (whole, offset),
            None => {
                let peer = &site.ends[peer];
                let [file] = bootstrap::fetch(peer.rank, peer.address, *offer, self.cancel)?;
                (Arc::new(file.map(offset, site.geometry.inbox_bytes())?), 0)
            }
        };
        let outbox = attach(site, mapping, &mut holdings.imported)? + offset;
        Ok(Link { outbox, ..Link::default() })
    }
}
