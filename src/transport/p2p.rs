//! Inboxes in the receiver's GPU memory, written directly by the sender's kernels.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{End, Holdings, LinkConfig, Medium};
use crate::device;
use crate::device::pool::{self, Kind, Piece};
use crate::error::{Error, Result};
use crate::kernel_abi::{Address, Link};
use crate::os::Token;
use crate::settings::Backend;

/// Smaller allocations may be pieces of a block, and a runtime exports the whole block.
pub const DEDICATED_BYTES: u64 = 2 << 20;

pub struct PeerMemory;

#[derive(Serialize, Deserialize)]
pub struct Ticket {
    /// For ranks in the same process, which cannot open its handles.
    address: Address,
    handle: Result<Vec<u8>>,
    id: Token,
    bytes: u64,
}

pub fn suits(a: &End, b: &End) -> bool {
    let backend = a.device.backend;
    backend == b.device.backend && backend != Backend::Host && !a.p2p_disable && !b.p2p_disable
}

fn access<'a>(config: &LinkConfig<'a>) -> Result<&'a dyn device::PeerMemory> {
    config.device.peer_memory().ok_or_else(|| Error::internal("this back end has no peer memory"))
}

impl Medium for PeerMemory {
    type Ticket = Ticket;

    fn create(
        &mut self,
        config: &LinkConfig,
        bytes: u64,
        holdings: &mut Holdings,
    ) -> Result<(Address, Ticket)> {
        let bytes = bytes.next_multiple_of(DEDICATED_BYTES);
        let piece = pool::coherent(config.device, bytes)?;
        holdings.device_bytes += bytes;
        holdings.inboxes.push(piece.clone());
        let handle = access(config)?.export(&piece.region);
        let ticket = Ticket { address: piece.address(), handle, id: piece.id, bytes };
        Ok((ticket.address, ticket))
    }

    fn open(
        &self,
        config: &LinkConfig,
        peer: usize,
        ticket: &Ticket,
        offset: u64,
        holdings: &mut Holdings,
    ) -> Result<Link> {
        let (own, peer) = (&config.ends[config.local_rank()], &config.ends[peer]);
        let start = if own.address == peer.address {
            access(config)?.reach(peer.device.ordinal)?;
            ticket.address
        } else {
            let kind = Kind::Import { id: ticket.id, offset: 0 };
            let import = || access(config)?.import(ticket.handle.as_ref().map_err(Error::clone)?);
            let piece = match pool::spare_import(config.device, kind, ticket.bytes) {
                Some(spare) => spare,
                None => Arc::new(Piece::new(kind, ticket.bytes, import)?),
            };
            let start = piece.address();
            holdings.imported.push((peer.rank, piece));
            start
        };
        let flush = access(config)?.flush_register(peer.device)?.unwrap_or(0);
        Ok(Link { inbox: 0, outbox: start + offset, flush })
    }
}
