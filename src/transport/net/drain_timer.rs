//! The wait for what a departed peer sent before it left. The news may overtake the data.

use std::time::{Duration, Instant};

use super::Network;
use super::net_fifo::Key;
use crate::algo::Class;
use crate::health::Standing;
use crate::kernel_abi::Traffic;

#[derive(Default)]
pub struct DrainTimer {
    quiet_since: Option<Instant>,
}

impl DrainTimer {
    /// `is_open` says whether a connection exists that would report its own end.
    pub fn is_over(&mut self, network: &Network, key: Key, is_open: bool) -> bool {
        let Key { peer, class, sending } = key;
        let is_tcp = network.transport.is_tcp();
        let patience = Duration::from_millis(match network.health.standing(peer) {
            Standing::Live => return false,
            // The connection ends with its process, after the last of the data.
            Standing::Destroyed | Standing::Died if is_tcp && is_open => 30_000,
            Standing::Destroyed => 500,
            Standing::Lost if is_tcp && is_open => 200,
            Standing::Died | Standing::Lost => 20,
        });
        let traffic = if class == Class::P2p { Traffic::P2p } else { Traffic::Collectives };
        self.quiet_since.get_or_insert_with(Instant::now).elapsed() > patience
            || (!sending && network.health.has_all_from(peer, traffic))
    }

    pub fn has_begun(&self) -> bool {
        self.quiet_since.is_some()
    }

    pub fn restart(&mut self) {
        self.quiet_since = self.quiet_since.map(|_| Instant::now());
    }
}
