//! Inboxes in the receiver's GPU memory, written directly by the sender's kernels.

use serde::{Deserialize, Serialize};

use super::{End, Holdings, Medium, Site};
use crate::device;
use crate::error::{Error, Result};
use crate::settings::Backend;
use crate::wire::{Address, Link};

/// Smaller allocations may be pieces of a block, and a runtime exports the whole block.
pub const DEDICATED_BYTES: u64 = 2 << 20;

pub struct PeerMemory;

#[derive(Serialize, Deserialize)]
pub struct Ticket {
    /// For ranks in the same process, which cannot open its handles.
    address: Address,
    handle: Result<Vec<u8>>,
}

pub fn suits(a: &End, b: &End) -> bool {
    let backend = a.device.backend;
    backend == b.device.backend && backend != Backend::Host && !a.p2p_disable && !b.p2p_disable
}

fn access<'a>(site: &Site<'a>) -> Result<&'a dyn device::PeerMemory> {
    site.device.peer_memory().ok_or_else(|| Error::internal("this back end has no peer memory"))
}

impl Medium for PeerMemory {
    type Ticket = Ticket;

    fn create(
        &mut self,
        site: &Site,
        bytes: u64,
        holdings: &mut Holdings,
    ) -> Result<(Address, Ticket)> {
        let bytes = bytes.next_multiple_of(DEDICATED_BYTES);
        let region = site.device.allocate_coherent(bytes)?;
        holdings.device_bytes += bytes;
        let ticket = Ticket { address: region.address(), handle: access(site)?.export(&region) };
        holdings.exported.push(region);
        Ok((ticket.address, ticket))
    }

    fn open(
        &self,
        site: &Site,
        peer: usize,
        ticket: &Ticket,
        offset: u64,
        holdings: &mut Holdings,
    ) -> Result<Link> {
        let (own, peer) = (&site.ends[site.seat()], &site.ends[peer]);
        let start = if own.address == peer.address {
            access(site)?.reach(peer.device.ordinal)?;
            ticket.address
        } else {
            let region = access(site)?.import(ticket.handle.as_ref().map_err(Error::clone)?)?;
            let start = region.address();
            holdings.imported.push(region);
            start
        };
        let flush = access(site)?.flush_register(peer.device)?.unwrap_or(0);
        Ok(Link { inbox: 0, outbox: start + offset, flush })
    }
}
