//! Releases a rank's memory once its kernels, its graphs and its peers have let go.
//!
//! Freeing GPU memory waits for every running kernel, so it happens on a thread of its own and
//! never in destroy or abort. That thread also maps and recalls lent buffers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix_futex_sync::{Condvar, Mutex};

use super::gate;
use super::lending::Borrowed;
use super::order::Events;
use crate::device::{Device, Region};
use crate::health::{Health, State};
use crate::link::Holdings;
use crate::log;
use crate::os::{self, PerProcess};
use crate::wire::Address;

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// What a rank owns. Dropping it calls no runtime and never waits.
pub struct Estate(Remains);

struct Remains {
    device: Arc<dyn Device>,
    health: Arc<Health>,
    events: Option<Arc<Events>>,
    holdings: Holdings,
    borrowed: Arc<Borrowed>,
    /// What only this rank's kernels use.
    kept: Vec<Region>,
    kept_bytes: u64,
}

impl Estate {
    pub fn new(device: Arc<dyn Device>, health: Arc<Health>) -> Self {
        Self(Remains::new(device, health))
    }

    /// Names the events that tell when the rank's kernels have ended.
    pub fn follow(&mut self, events: Option<Arc<Events>>) {
        self.0.events = events;
    }

    pub fn holdings(&mut self) -> &mut Holdings {
        &mut self.0.holdings
    }

    pub fn borrowed(&self) -> Arc<Borrowed> {
        self.0.borrowed.clone()
    }

    /// `bytes` is how much of the device's memory the region takes.
    pub fn keep(&mut self, region: Region, bytes: u64) -> Address {
        let address = region.address();
        self.0.kept.push(region);
        self.0.kept_bytes += bytes;
        address
    }

    pub fn kept_bytes(&self) -> u64 {
        self.0.kept_bytes
    }
}

impl Drop for Estate {
    fn drop(&mut self) {
        let (device, health) = (self.0.device.clone(), self.0.health.clone());
        health.leave(State::Aborted);
        let mut remains = std::mem::replace(&mut self.0, Remains::new(device, health));
        if remains.device.streams().is_some() || !remains.release() {
            do_later(move || remains.release());
        }
    }
}

/// Releases `regions` in order, on the reaper's thread.
pub fn release_later(mut regions: Vec<Region>) {
    if !regions.is_empty() {
        do_later(move || {
            regions.clear();
            true
        });
    }
}

impl Remains {
    fn new(device: Arc<dyn Device>, health: Arc<Health>) -> Self {
        Self {
            borrowed: Borrowed::new(device.clone()),
            device,
            health,
            events: None,
            holdings: Holdings::default(),
            kept: Vec::new(),
            kept_bytes: 0,
        }
    }

    /// Releases what it can, and says whether that was all.
    fn release(&mut self) -> bool {
        if let (Some(events), Some(streams)) = (&self.events, self.device.streams()) {
            // A device that reports errors runs nothing any more.
            if events.have_passed(streams) == Ok(false) {
                return false;
            }
        }
        self.borrowed.release_all();
        self.holdings.imported.clear();
        self.health.release_peers();
        self.holdings.private.clear();
        self.kept.clear();
        self.events = None;
        self.holdings.exported.is_empty() || self.health.is_released()
    }
}

type Release = Box<dyn FnMut() -> bool + Send>;

#[derive(Default)]
struct Reaper {
    queue: Mutex<Queue>,
    has_work: Condvar,
    /// Held while the thread calls the runtime.
    busy: Mutex<()>,
}

#[derive(Default)]
struct Queue {
    started: bool,
    remains: Vec<Release>,
}

static REAPER: PerProcess<Reaper> = PerProcess::new();

/// Runs `attempt` on the reaper's thread, again and again until it returns true.
pub fn do_later(attempt: impl FnMut() -> bool + Send + 'static) {
    let reaper = REAPER.get();
    let mut queue = reaper.queue.lock();
    queue.remains.push(Box::new(attempt));
    if !queue.started {
        match os::spawn("reaper", reap) {
            Ok(_) => {
                queue.started = true;
                os::at_exit(stop);
            }
            Err(error) => log::warning!("GPU memory stays in use for now: {error}"),
        }
    }
    reaper.has_work.notify_one();
}

fn reap() {
    let reaper = REAPER.get();
    let (mut waiting, mut pause) = (Vec::new(), SHORTEST_PAUSE);
    loop {
        let mut queue = reaper.queue.lock();
        if waiting.is_empty() {
            queue = reaper.has_work.wait_while(queue, |queue| queue.remains.is_empty());
        } else if queue.remains.is_empty() {
            (queue, _) = reaper.has_work.wait_timeout(queue, pause);
        }
        pause =
            if queue.remains.is_empty() { LONGEST_PAUSE.min(2 * pause) } else { SHORTEST_PAUSE };
        waiting.append(&mut queue.remains);
        drop(queue);

        let _busy = reaper.busy.lock();
        gate::when_quiet(|| waiting.retain_mut(|release: &mut Release| !release()));
    }
}

/// A runtime that is shutting down must not be called, so the thread is stopped before that.
extern "C" fn stop() {
    let deadline = Instant::now() + Duration::from_secs(1);
    while REAPER.get().busy.try_lock().map(std::mem::forget).is_none() && Instant::now() < deadline
    {
        std::thread::sleep(SHORTEST_PAUSE);
    }
}
