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

use super::engine::Engine;
use super::order::Order;
use crate::os::PerProcess;

/// How long a launch waits unless ranks share the process. By then a free has long taken note of
/// the kernels that it waits for, and those are the application's.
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
    engines: Mutex<Vec<Weak<Engine>>>,
    /// Stays set, since siblings may go on in communicators that each holds only one of them.
    crowded: AtomicBool,
    /// While frees are overdue: when the engines were last looked at, and what each had begun.
    progress: Mutex<Option<(Instant, Vec<Progress>)>>,
}

/// A communicator's name, and its kernels' count of what they have begun.
type Progress = (u64, u64);

static GATE: PerProcess<Gate> = PerProcess::new();

pub fn enrol(engine: &Arc<Engine>) {
    let gate = GATE.get();
    let own = engine.profiles[engine.rank()].address;
    let local_ranks = engine.profiles.iter().filter(|profile| profile.address == own).count();
    if engine.order.is_some() {
        gate.crowded.fetch_or(local_ranks > 1, Relaxed);
        let mut engines = gate.engines.lock();
        engines.retain(|engine| engine.strong_count() > 0);
        engines.push(Arc::downgrade(engine));
    }
}

/// To be held over a launch.
pub fn pass() -> Option<RwLockReadGuard<'static, ()>> {
    let gate = GATE.get();
    if gate.crowded.load(Relaxed) {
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

/// Runs `map` and says so, unless that could hold up a launch for which a kernel is waiting.
pub fn map_if_safe(map: impl FnOnce()) -> bool {
    let gate = GATE.get();
    if !gate.crowded.load(Relaxed) {
        map();
        return true;
    }
    let closed = (!gate.may_replay()).then(|| gate.close_when_idle(Duration::ZERO)).flatten();
    closed.filter(|_| !gate.may_replay()).map(|_closed| map()).is_some()
}

/// Calls `free_one` until that returns false or launches are due their turn. Says whether it did.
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
    fn engines(&self) -> Vec<Arc<Engine>> {
        self.engines.lock().iter().filter_map(Weak::upgrade).collect()
    }

    fn is_idle(&self) -> bool {
        !self.engines().iter().any(|engine| is_busy(engine))
    }

    fn may_replay(&self) -> bool {
        let has_graphs =
            |engine: &Arc<Engine>| engine.order.as_ref().is_some_and(Order::has_graphs);
        self.crowded.load(Relaxed) && self.engines().iter().any(has_graphs)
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
        let has_held = self.crowded.load(Relaxed) || start.elapsed() < LONGEST_WAIT;
        *closed_at = Some(Instant::now());
        has_held.then_some(closed)
    }

    /// True now and then, if every busy engine is moving: a kernel that waits would not end.
    fn is_time_to_drain(&self) -> bool {
        let mut progress = self.progress.lock();
        let is_early = progress.as_ref().is_some_and(|(at, _)| at.elapsed() < DRAIN_PERIOD);
        if is_early || self.crowded.load(Relaxed) {
            return false;
        }
        let busy = self.engines().into_iter().filter(|engine| is_busy(engine));
        let now: Vec<_> =
            busy.map(|it| (it.agreement.name.short(), it.health.activity().pulse)).collect();
        let before = progress.replace((Instant::now(), now.clone()));
        before.is_some_and(|(_, before)| !now.iter().any(|engine| before.contains(engine)))
    }
}

/// A device that reports errors runs nothing any more.
fn is_busy(engine: &Engine) -> bool {
    engine.is_idle() == Ok(false)
}
