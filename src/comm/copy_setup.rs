//! What a rank keeps for its calls on the copy engines.

use std::collections::HashSet;

use rustix_futex_sync::Mutex;

use crate::health::Health;
use crate::kernel_abi::{Address, MAX_LINKS};

pub struct CopySetup {
    /// By rank: where this one's device sees each `CopyState`.
    pub states: [Address; MAX_LINKS],
    missed: Mutex<HashSet<u64>>,
}

impl CopySetup {
    pub(super) fn new(states: [Address; MAX_LINKS]) -> Self {
        Self { states, missed: Mutex::default() }
    }

    /// Whether some peer has not shared a claim of `place`. Trying again would only cost time.
    pub fn has_missed(&self, health: &Health, place: u64) -> bool {
        let (mut missed, latest) = (self.missed.lock(), health.missed_place());
        if latest != 0 {
            missed.insert(latest);
        }
        missed.contains(&place)
    }
}
