//! Inboxes in host memory, which both ranks map and both ranks' kernels reach.

use std::sync::Arc;

use super::{Holdings, Medium, Site};
use crate::bootstrap::{self, Cancel, Offer};
use crate::device::Region;
use crate::error::Result;
use crate::os::{SharedFile, Token};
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

fn attach(
    site: &Site,
    file: &SharedFile,
    offset: u64,
    bytes: u64,
    into: &mut Vec<Region>,
) -> Result<Address> {
    let region = site.device.attach(Arc::new(file.map(offset, bytes)?))?;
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
        if site.device.info().backend == Backend::Host {
            holdings.device_bytes += bytes;
        }
        let address = attach(site, &file, 0, bytes, &mut holdings.private)?;
        Ok((address, self.offer.insert(Offer::new(vec![file])?).token()))
    }

    fn open(
        &self,
        site: &Site,
        peer: usize,
        offer: &Token,
        offset: u64,
        holdings: &mut Holdings,
    ) -> Result<Link> {
        let peer = &site.ends[peer];
        let [file] = bootstrap::fetch(peer.rank, peer.address, *offer, self.cancel)?;
        let bytes = site.geometry.inbox_bytes();
        let outbox = attach(site, &file, offset, bytes, &mut holdings.imported)?;
        Ok(Link { outbox, ..Link::default() })
    }
}
