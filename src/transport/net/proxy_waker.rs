//! How a call tells the proxy which idle communicator needs it.

use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::thread::Thread;

use rustix_futex_sync::Mutex;

/// One proxy's clients that calls have woken, by their wakers' ids.
#[derive(Default)]
pub struct WokenClients {
    ids: Mutex<Vec<usize>>,
    /// Spares a pass the lock.
    has_any: AtomicBool,
}

impl WokenClients {
    pub fn take(&self) -> Vec<usize> {
        let has_any = self.has_any.load(Relaxed) && self.has_any.swap(false, Acquire);
        if has_any { take(&mut self.ids.lock()) } else { Vec::new() }
    }
}

/// One client's.
pub struct ProxyWaker {
    thread: Thread,
    woken: Arc<WokenClients>,
    is_armed: AtomicBool,
}

impl ProxyWaker {
    pub fn new(thread: Thread, woken: Arc<WokenClients>) -> Self {
        Self { thread, woken, is_armed: false.into() }
    }

    pub fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// A call either wakes the proxy after this, or is on the status page by now.
    pub fn arm(&self) {
        self.is_armed.swap(true, AcqRel);
    }

    pub fn wake(&self) {
        if self.is_armed.swap(false, AcqRel) {
            self.woken.ids.lock().push(self.id());
            self.woken.has_any.store(true, Release);
            self.thread.unpark();
        }
    }
}
