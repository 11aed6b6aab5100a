//! Keeps the reaper from deadlocking ranks that share a process.
//!
//! A free waits for running kernels, and a runtime may hold up other threads' launches meanwhile.
//! If one rank's kernel is waiting for its sibling's launch, nothing moves again. So the reaper
//! works only while all the process's ranks are idle, and they do not launch until it is done.
//! A process that has never held two ranks of one communicator is spared all this.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use rustix_futex_sync::{Mutex, RwLock, RwLockReadGuard};

use super::engine::Engine;
use crate::os::PerProcess;

#[derive(Default)]
struct Gate {
    launches: RwLock<()>,
    engines: Mutex<Vec<Weak<Engine>>>,
    /// Stays set, since siblings may go on in communicators that each holds only one of them.
    crowded: AtomicBool,
}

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
    gate.crowded.load(Relaxed).then(|| gate.launches.read())
}

/// Runs `release`, unless that could hold up a launch for which a kernel is waiting.
pub fn when_quiet(release: impl FnOnce()) {
    let gate = GATE.get();
    if !gate.crowded.load(Relaxed) {
        return release();
    }
    let Some(_closed) = gate.launches.try_write() else { return };
    let engines: Vec<_> = gate.engines.lock().iter().filter_map(Weak::upgrade).collect();
    if engines.iter().all(|engine| engine.is_idle() != Ok(false)) {
        release();
    }
}
