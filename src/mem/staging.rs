//! Device memory for the length of a launch.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

use super::owner::{RankMemory, Role};
use super::pool::{self, Piece};
use super::reaper;
use crate::error::{Error, Result};
use crate::kernel_abi::Address;

/// Spares a loop of calls an allocation and a free for each.
const KEPT_FOR: Duration = Duration::from_secs(1);

/// Memory for work that is enqueued between one rank's `before_launch` and `after_launch`. Drop it
/// once that work is enqueued, or give it to the work's graph. The rank's later launches can then
/// have it at once, and other ranks when those have ended.
///
/// Dropping it calls no runtime and never waits.
pub struct StagingArea {
    piece: Arc<Piece>,
    cache: Arc<StagingCache>,
}

/// Reuses one rank's staging areas.
pub struct StagingCache {
    memory: Arc<RankMemory>,
    /// Launches run one after another, so an area that a graph holds serves the others too.
    latest: Mutex<Weak<StagingArea>>,
    /// When an area was last dropped, until the reaper has moved the unused ones to the pool.
    dropped_at: Mutex<Option<Instant>>,
}

impl StagingCache {
    pub fn new(memory: Arc<RankMemory>) -> Arc<Self> {
        Arc::new(Self { memory, latest: Mutex::default(), dropped_at: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>, bytes: u64) -> Result<Arc<StagingArea>> {
        let latest = self.latest.lock().upgrade();
        if let Some(area) = latest.filter(|area| area.piece.bytes >= bytes) {
            return Ok(area);
        }
        // Four sizes to a doubling, so that few pieces serve all calls.
        let step = 1 << (bytes.max(16 << 10).ilog2() - 2);
        let bytes = bytes.max(1).checked_next_multiple_of(step);
        let bytes = bytes.ok_or_else(|| Error::argument("the size overflows; pass a real one"))?;
        let unused = self.memory.take(|role, piece| role == Role::Staging && piece.bytes >= bytes);
        let piece = unused.map_or_else(|| pool::plain(&*self.memory.device, bytes), Ok)?;
        let area = Arc::new(StagingArea { piece, cache: self.clone() });
        *self.latest.lock() = Arc::downgrade(&area);
        Ok(area)
    }

    /// Moves the unused areas to the pool if it is time, and returns whether it did.
    fn trim(&self) -> bool {
        let seen = *self.dropped_at.lock();
        if seen.is_some_and(|at| at.elapsed() < KEPT_FOR) || !self.memory.is_seen_idle() {
            return false;
        }
        let mut dropped_at = self.dropped_at.lock();
        // A newer drop means a newer launch, which that check may have missed.
        if *dropped_at != seen {
            return false;
        }
        *dropped_at = None;
        while let Some(piece) = self.memory.take(|role, _| role == Role::Staging) {
            pool::put(&self.memory.device, piece, None);
        }
        true
    }
}

impl StagingArea {
    pub fn address(&self) -> Address {
        self.piece.address()
    }
}

impl Drop for StagingArea {
    fn drop(&mut self) {
        // On the host the launch has ended, and a free waits for nothing.
        if self.cache.memory.launches.is_none() {
            return;
        }
        let mut dropped_at = self.cache.dropped_at.lock();
        self.cache.memory.keep(Role::Staging, self.piece.clone());
        if dropped_at.replace(Instant::now()).is_none() {
            let cache = Arc::downgrade(&self.cache);
            reaper::do_later(move || cache.upgrade().is_none_or(|cache| cache.trim()));
        }
    }
}
