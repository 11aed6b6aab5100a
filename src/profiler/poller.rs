//! The thread that reads kernels' times for all of the process's profiled communicators.

use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

use super::communicator::CommProfiler;
use super::kernels::KernelEvents;
use super::plugin::{CommIdentity, ProfilerContext};
use crate::device::Device;
use crate::health::Health;
use crate::log;
use crate::os::{self, PerProcess};
use crate::settings::Backend;

const BUSY_PAUSE: Duration = Duration::from_micros(100);
/// How long after a call the next is expected.
const BUSY_FOR: Duration = Duration::from_millis(100);
/// A replay comes unannounced, and its shortest calls take longer than this to fill the kernels' log.
const GRAPH_PAUSE: Duration = Duration::from_micros(500);

#[derive(Default)]
struct ProfilerPoller {
    thread: Option<Thread>,
    communicators: Vec<Weak<CommProfiler>>,
}

static POLLER: PerProcess<Mutex<ProfilerPoller>> = PerProcess::new();

/// Starts the plugin that `setting` names, if there is one, for a new communicator.
pub fn attach(
    setting: Option<&str>,
    comm: &CommIdentity,
    device: &dyn Device,
    health: &Arc<Health>,
) -> Option<Arc<CommProfiler>> {
    let mut context = None;
    // Plugins ask the runtime which GPU this is.
    device.bind_thread(&mut || context = ProfilerContext::new(setting, comm));
    let nanoseconds_a_tick = if device.info().backend == Backend::Hip { 10 } else { 1 };
    let profiler = Arc::new(CommProfiler::new(KernelEvents::new(
        context?,
        health.clone(),
        nanoseconds_a_tick,
    )));
    let mut poller = POLLER.get().lock();
    poller.communicators.push(Arc::downgrade(&profiler));
    if poller.thread.is_none() {
        match os::spawn("profiler", run) {
            Ok(handle) => poller.thread = Some(handle.thread().clone()),
            Err(error) => log::warning!("the profiler's kernel events will come late: {error}"),
        }
    }
    Some(profiler)
}

/// After a launch.
pub(super) fn wake() {
    POLLER.get().lock().thread.iter().for_each(Thread::unpark);
}

fn run() {
    let (mut last_busy, mut open) = (Instant::now(), Vec::new());
    loop {
        let mut poller = POLLER.get().lock();
        poller
            .communicators
            .retain(|profiler| profiler.upgrade().map(|it| open.push(it)).is_some());
        drop(poller);
        let mut has_graphs = false;
        for profiler in open.drain(..) {
            let polled = profiler.while_open(|events| (events.poll(), events.has_graphs));
            let (is_busy, own_graphs) = polled.unwrap_or_default();
            last_busy = if is_busy { Instant::now() } else { last_busy };
            has_graphs |= own_graphs;
        }
        match last_busy.elapsed() < BUSY_FOR {
            true => thread::sleep(BUSY_PAUSE),
            false if has_graphs => thread::sleep(GRAPH_PAUSE),
            false => thread::park(),
        }
    }
}
