//! Keeps the reaper's frees from deadlocking with launches.
//!
//! A free waits for running kernels, and a runtime may hold up other threads' launches meanwhile.
//! If one of those kernels is waiting for such a launch, nothing moves again. So the reaper frees
//! only while all the process's ranks are idle, and their launches wait for it.
//!
//! Where ranks of one communicator share a process, every kernel waits for a launch of that
//! process. There the rules are stricter: a graph's replay cannot be made to wait, so nothing is
//! freed or mapped while a graph holds any of our launches, and buffers are mapped only while idle.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix_futex_sync::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::launches::Launches;
use crate::os::PerProcess;

/// How long a launch waits, unless ranks share the process. A free waits only for kernels that
/// were running when it began, so one that lasts this long is waiting for the application's.
const LONGEST_WAIT: Duration = Duration::from_millis(200);
/// No free begins later than this after the gate was closed.
const LONGEST_TURN: Duration = Duration::from_millis(10);
/// A process that is never idle has its launches held back this long and this often, to make it so.
const LONGEST_DRAIN: Duration = Duration::from_millis(100);
const DRAIN_PERIOD: Duration = Duration::from_secs(2);
const POLL_PERIOD: Duration = Duration::from_micros(100);

#[derive(Default)]
struct Gate {
    launches: RwLock<()>,
    closed_at: Mutex<Option<Instant>>,
    ranks: Mutex<Vec<Weak<Launches>>>,
    /// Ranks of one communicator have shared this process. It stays set, since their threads may go
    /// on waiting for each other through other communicators.
    shares_process: AtomicBool,
    /// While frees are overdue: when the busy ranks were last looked at, and what was seen.
    progress: Mutex<Option<(Instant, Vec<RankProgress>)>>,
}

/// A rank's identity, and its kernels' count of what they have begun.
type RankProgress = (usize, u64);

static GATE: PerProcess<Gate> = PerProcess::new();

/// `shares_process` says whether another rank of the communicator is in this process.
pub fn watch(launches: &Arc<Launches>, shares_process: bool) {
    let gate = GATE.get();
    gate.shares_process.fetch_or(shares_process, Relaxed);
    let mut ranks = gate.ranks.lock();
    ranks.retain(|rank| rank.strong_count() > 0);
    ranks.push(Arc::downgrade(launches));
}

pub fn ranks_share_process() -> bool {
    GATE.get().shares_process.load(Relaxed)
}

/// To be held over a launch.
pub fn pass() -> Option<RwLockReadGuard<'static, ()>> {
    let gate = GATE.get();
    if gate.shares_process.load(Relaxed) {
        return Some(gate.launches.read());
    }
    loop {
        let passing = gate.launches.try_read();
        if passing.is_some() || gate.closed_for() > LONGEST_WAIT {
            return passing;
        }
        sleep(POLL_PERIOD);
    }
}

/// Runs `map` and returns true, unless that could hold up a launch for which a kernel is waiting.
pub fn map_if_safe(map: impl FnOnce()) -> bool {
    let gate = GATE.get();
    if !gate.shares_process.load(Relaxed) {
        map();
        return true;
    }
    let closed = (!gate.may_replay()).then(|| gate.close_when_idle(Duration::ZERO)).flatten();
    closed.filter(|_| !gate.may_replay()).map(|_closed| map()).is_some()
}

/// Calls `free_one` until it returns false or launches are due their turn. False if it was unsafe.
pub fn free_while_safe(mut free_one: impl FnMut() -> bool) -> bool {
    let gate = GATE.get();
    // Each condition is tried with the gate open first, so that a refusal delays no launch.
    if gate.may_replay() {
        return false;
    }
    let patience = match gate.is_idle() {
        true => Duration::ZERO,
        false if gate.is_time_to_drain() => LONGEST_DRAIN,
        false => return false,
    };
    let Some(_closed) = gate.close_when_idle(patience).filter(|_| !gate.may_replay()) else {
        return false;
    };
    *gate.progress.lock() = None;
    while free_one() && gate.closed_for() < LONGEST_TURN {}
    true
}

impl Gate {
    fn ranks(&self) -> Vec<Arc<Launches>> {
        self.ranks.lock().iter().filter_map(Weak::upgrade).collect()
    }

    fn is_idle(&self) -> bool {
        !self.ranks().iter().any(is_busy)
    }

    fn may_replay(&self) -> bool {
        self.shares_process.load(Relaxed) && self.ranks().iter().any(|rank| rank.are_in_graphs())
    }

    fn closed_for(&self) -> Duration {
        self.closed_at.lock().map_or(Duration::MAX, |at| at.elapsed())
    }

    fn close_when_idle(&self, patience: Duration) -> Option<RwLockWriteGuard<'_, ()>> {
        let start = Instant::now();
        *self.closed_at.lock() = Some(start);
        let closed = self.launches.try_write()?;
        while !self.is_idle() {
            if start.elapsed() >= patience {
                return None;
            }
            sleep(POLL_PERIOD);
        }
        // After that long, launches have stopped waiting.
        let mut closed_at = self.closed_at.lock();
        let has_held = self.shares_process.load(Relaxed) || start.elapsed() < LONGEST_WAIT;
        *closed_at = Some(Instant::now());
        has_held.then_some(closed)
    }

    /// True now and then, if every busy rank is making progress. Holding launches back would not
    /// end a kernel that is waiting for a peer.
    fn is_time_to_drain(&self) -> bool {
        let mut progress = self.progress.lock();
        let is_early = progress.as_ref().is_some_and(|(at, _)| at.elapsed() < DRAIN_PERIOD);
        if is_early || self.shares_process.load(Relaxed) {
            return false;
        }
        let busy = self.ranks().into_iter().filter(is_busy);
        let now: Vec<_> =
            busy.map(|it| (Arc::as_ptr(&it).addr(), it.health.activity().begun)).collect();
        let before = progress.replace((Instant::now(), now.clone()));
        before.is_some_and(|(_, before)| !now.iter().any(|rank| before.contains(rank)))
    }
}

/// A device that reports errors runs nothing any more.
fn is_busy(rank: &Arc<Launches>) -> bool {
    rank.are_seen_to_have_ended() == Ok(false)
}
