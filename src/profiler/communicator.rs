//! A communicator's profiler, which its callers, the poller and an abort may all use at once.

use rustix_futex_sync::Mutex;

use super::kernels::KernelEvents;

/// It is empty once the communicator has closed, so the plugin hears nothing after its finalize.
pub struct CommProfiler(Mutex<Option<KernelEvents>>);

impl CommProfiler {
    pub(super) fn new(events: KernelEvents) -> Self {
        Self(Mutex::new(Some(events)))
    }

    pub(super) fn while_open<T>(&self, work: impl FnOnce(&mut KernelEvents) -> T) -> Option<T> {
        self.0.lock().as_mut().map(work)
    }

    /// Reports the calls that have ended, and finalizes the plugin's context.
    pub fn close(&self) {
        let events = self.0.lock().take();
        events.into_iter().for_each(|mut events| _ = events.poll());
    }
}
