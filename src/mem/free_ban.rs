//! Keeps the reaper from freeing while the application's own kernels may wait for a copy of ours.
//!
//! A free waits for running kernels, and may hold that copy up meanwhile. Nobody tells us when such
//! kernels run, but a wait for the whole device holds up nothing. So frees come right after one,
//! within a call of the application's. That wait spoils any capture, so only calls that a program
//! would hardly make during one will do.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

use crate::device::Device;
use crate::error::Result;
use crate::os::{self, PerProcess};

/// A kernel that runs longer may be waiting for what the caller does next.
const LONGEST_WAIT: Duration = Duration::from_millis(200);

/// The reaper frees nothing while this lives.
pub struct FreeBan(Arc<dyn Device>);

static BANS: PerProcess<Mutex<Vec<Weak<FreeBan>>>> = PerProcess::new();
static IS_WAITING: PerProcess<AtomicBool> = PerProcess::new();

impl FreeBan {
    pub fn new(device: Arc<dyn Device>) -> Arc<Self> {
        let (ban, mut all) = (Arc::new(Self(device)), BANS.get().lock());
        all.retain(|it| it.strong_count() > 0);
        all.push(Arc::downgrade(&ban));
        ban
    }
}

pub(super) fn exists() -> bool {
    BANS.get().lock().iter().any(|it| it.strong_count() > 0)
}

fn devices() -> Vec<Arc<dyn Device>> {
    let bans = BANS.get().lock();
    let mut all = Vec::from_iter(bans.iter().filter_map(|it| Some(it.upgrade()?.0.clone())));
    all.sort_by_key(|device| device.info().ordinal);
    all.dedup_by_key(|device| device.info().ordinal);
    all
}

fn await_all(device: &Arc<dyn Device>) -> Result<()> {
    device.streams().map_or(Ok(()), |streams| streams.synchronize_all())
}

/// Before a free on `device` that cannot be put off.
pub(super) fn await_kernels_on(device: &Arc<dyn Device>) {
    if devices().iter().any(|it| it.info().identity == device.info().identity) {
        // A GPU that has failed runs nothing.
        let _ = await_all(device);
    }
}

/// Whether the kernels of every device with a ban have ended soon.
pub(super) fn have_kernels_ended() -> bool {
    if IS_WAITING.get().swap(true, Relaxed) {
        return false;
    }
    let ((sender, outcome), deadline) = (mpsc::channel(), Instant::now() + LONGEST_WAIT);
    let wait = move || {
        // Once the caller has gone on, a new wait might spoil its capture.
        let have_ended =
            devices().iter().all(|it| Instant::now() < deadline && await_all(it).is_ok());
        IS_WAITING.get().store(false, Relaxed);
        let _ = sender.send(have_ended);
    };
    if os::spawn("device-wait", wait).is_err() {
        IS_WAITING.get().store(false, Relaxed);
    }
    outcome.recv_timeout(LONGEST_WAIT).unwrap_or(false)
}
