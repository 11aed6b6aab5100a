//! Time in milliseconds.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// The same in all processes of a host, and cheap enough for every launch.
pub fn of_host() -> u64 {
    let time = clock_gettime(ClockId::MonotonicCoarse);
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}

pub fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// The time for which the process has run. It stands still through a pause, so that a job which is
/// stopped and continued does not take that for a stall.
pub struct AwakeClock {
    read_at: Instant,
    total: Duration,
}

impl AwakeClock {
    const LONGEST_STEP: Duration = Duration::from_millis(400);

    pub fn new() -> Self {
        Self { read_at: Instant::now(), total: Duration::ZERO }
    }

    pub fn now(&mut self) -> u64 {
        let before = std::mem::replace(&mut self.read_at, Instant::now());
        self.total += (self.read_at - before).min(Self::LONGEST_STEP);
        millis(self.total)
    }
}
