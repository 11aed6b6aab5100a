//! Waits for what a peer sent before it left, since the news that it left may arrive first.

use std::time::{Duration, Instant};

use super::links::RemoteLinks;
use super::net_fifo::FifoKey;
use super::plugin::Kind;
use crate::algo::Class;
use crate::health::PeerStatus;
use crate::kernel_abi::Traffic;

#[derive(Default)]
pub struct DrainTimer {
    quiet_since: Option<Instant>,
}

impl DrainTimer {
    /// `is_open` says whether a connection exists that would report its own end.
    pub fn is_over(&mut self, links: &RemoteLinks, key: FifoKey, is_open: bool) -> bool {
        let FifoKey { peer, class, sending } = key;
        // TCP may still hold data that a send has finished with, and tells when no more will come.
        let is_tcp = links.transport.kind == Kind::Tcp;
        let timeout = Duration::from_millis(match links.health.peer_status(peer) {
            PeerStatus::Live => return false,
            // The connection ends with its process, after the last of the data.
            PeerStatus::Destroyed | PeerStatus::Died if is_tcp && is_open => 30_000,
            PeerStatus::Destroyed => 500,
            PeerStatus::Lost if is_tcp && is_open => 200,
            PeerStatus::Died | PeerStatus::Lost => 20,
        });
        let traffic = if class == Class::P2p { Traffic::P2p } else { Traffic::Collectives };
        self.quiet_since.get_or_insert_with(Instant::now).elapsed() > timeout
            || (!sending && links.health.has_all_from(peer, traffic))
    }

    pub fn has_begun(&self) -> bool {
        self.quiet_since.is_some()
    }

    pub fn restart(&mut self) {
        self.quiet_since = self.quiet_since.map(|_| Instant::now());
    }
}
