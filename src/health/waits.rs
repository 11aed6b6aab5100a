//! Turns samples of the kernels' wait words into waits with a duration.
//!
//! Threads overwrite each other's word, so a sample shows one wait of perhaps hundreds. Only a word
//! that comes again proves that its wait has lasted.

use std::collections::HashMap;

use super::snapshot::{OpCounts, Waiting};
use crate::kernel_abi::Wait;

/// How long a wait stays on the list while others hide it, or its thread is starved.
const MEMORY: u64 = 2000;
const MOST_WORDS: usize = 1024;
const MOST_LISTED: usize = 8;

/// What the kernels have begun, and a hash of the words that they raise during long calls.
type KernelProgress = (OpCounts, u64);

#[derive(Clone, Copy, Debug)]
pub struct WaitSample {
    pub wait: Wait,
    pub peer: usize,
    pub in_collective: bool,
    pub signature: u64,
}

struct SeenWait {
    sample: WaitSample,
    first: u64,
    last: u64,
}

#[derive(Default)]
pub struct WaitTracker {
    progress: KernelProgress,
    seen: HashMap<(Wait, bool), SeenWait>,
}

impl WaitTracker {
    /// Returns whether the kernels have made progress, which ends all their waits.
    pub fn note(&mut self, now: u64, reached: KernelProgress, seen: &[Option<WaitSample>]) -> bool {
        if std::mem::replace(&mut self.progress, reached) != reached {
            // The samples may be older than the counts, so they go too.
            self.seen.clear();
            return true;
        }
        for &sample in seen.iter().flatten() {
            if self.seen.len() >= MOST_WORDS {
                self.make_room(now);
            }
            let fresh = SeenWait { sample, first: now, last: now };
            self.seen.entry((sample.wait, sample.in_collective)).or_insert(fresh).last = now;
        }
        false
    }

    /// Keeps the half that came again or came lately.
    fn make_room(&mut self, now: u64) {
        let worth = |seen: &SeenWait| (now - seen.last > MEMORY, seen.first == seen.last);
        let mut all: Vec<_> = self.seen.drain().collect();
        all.sort_by_key(|(_, seen)| (worth(seen), now - seen.last));
        self.seen.extend(all.into_iter().take(MOST_WORDS / 2));
    }

    /// At most one for each peer, direction and kind of traffic; the longest first.
    pub fn list(&self, now: u64) -> Vec<Waiting> {
        let remembered = self.seen.values().filter(|seen| now - seen.last <= MEMORY);
        let mut waits: Vec<_> = remembered
            .map(|SeenWait { sample, first, last }| Waiting {
                peer: sample.peer,
                in_collective: sample.in_collective,
                sending: sample.wait.is_sending(),
                signature: sample.signature,
                lasted_ms: last - first,
                seen_ms_ago: now - last,
                in_flight: None,
                is_pooled: sample.wait.is_pooled(),
            })
            .collect();
        let edge = |wait: &Waiting| (wait.peer, wait.in_collective, wait.sending);
        let rank = |wait: &Waiting| (!wait.is_fresh(), u64::MAX - wait.lasted_ms);
        waits.sort_by_key(|wait| (edge(wait), !wait.is_fresh(), wait.is_pooled, rank(wait)));
        waits.dedup_by_key(|wait| edge(wait));
        waits.sort_by_key(rank);
        waits.truncate(MOST_LISTED);
        waits
    }
}
