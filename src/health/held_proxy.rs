//! Says when the proxy of puts is held up by the GPU or its runtime. A kernel that waits for it
//! then is often the application's own, which no stall report covers.

use std::sync::atomic::Ordering::Relaxed;

use super::Health;
use super::snapshot::name_time;
use crate::log;

const PATIENCE_MS: u64 = 5000;

impl Health {
    /// Only the proxy of puts calls this, for work that needs the GPU's runtime.
    pub fn while_copying<T>(&self, copy: impl FnOnce() -> T) -> T {
        self.proxy_copies.fetch_add(1, Relaxed);
        let outcome = copy();
        self.proxy_copies.fetch_add(1, Relaxed);
        outcome
    }
}

#[derive(Default)]
pub struct ProxyWatch {
    copies: u64,
    since: u64,
    has_warned: bool,
}

impl ProxyWatch {
    pub fn poll(&mut self, health: &Health, now: u64) {
        let copies = health.proxy_copies.load(Relaxed);
        if copies != self.copies {
            (self.copies, self.since) = (copies, now);
        }
        let is_late = now - self.since >= PATIENCE_MS.min(health.policy.stall_warning_ms);
        if copies % 2 == 1 && is_late && !self.has_warned {
            self.has_warned = true;
            let text = format!(
                "rank {}: the copy of a put has waited {} for the GPU. Either other work fills it, or \
                 the program is in a free, a copy on the NULL stream or a kernel's first launch. \
                 Those deadlock with a kernel that waits for the put; synchronize the device first",
                health.rank,
                name_time(now - self.since)
            );
            log::alert!("{}", health.with_names(&text, &[]));
        }
    }
}
