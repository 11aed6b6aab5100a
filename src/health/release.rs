//! How near ranks tell each other that they are done with each other's memory.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::Health;

/// Among a page's release words.
const UNMAPPED: usize = 0;

impl Health {
    /// Tells the peers that this rank no longer maps their memory.
    pub fn release_peers(&self) {
        self.own.release_words()[UNMAPPED].store(1, Release);
    }

    /// Whether no peer can touch this rank's memory any more.
    pub fn is_released(&self) -> bool {
        self.near.iter().all(|peer| {
            peer.page.release_words()[UNMAPPED].load(Acquire) != 0 || peer.lifeline.is_cut()
        })
    }
}
