//! Waits for what a peer sent before it left, since the news that it left may arrive first.

use std::time::{Duration, Instant};

use super::links::RemoteLinks;
use super::net_fifo::FifoKey;
use super::plugin::Kind;
use crate::health::PeerStatus;

/// A thread that was starved or paused has not looked, so a timeout takes at least this many polls.
const FEWEST_POLLS: u32 = 8;

#[derive(Default)]
pub struct DrainTimer {
    last_poll: Option<Instant>,
    quiet: Duration,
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
        let traffic = class.traffic();
        let now = Instant::now();
        let last_poll = self.last_poll.replace(now).unwrap_or(now);
        self.quiet += (now - last_poll).min(timeout / FEWEST_POLLS);
        if !sending && links.health.is_delivering(peer, traffic) {
            self.restart();
        }
        self.quiet > timeout || (!sending && links.health.has_all_from(peer, traffic))
    }

    pub fn has_begun(&self) -> bool {
        self.last_poll.is_some()
    }

    pub fn restart(&mut self) {
        self.quiet = Duration::ZERO;
    }
}
