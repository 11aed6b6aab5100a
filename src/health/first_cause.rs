//! Carries the first cause of a failure or a stall from one communicator to the process's others,
//! so that their ranks do not blame a process that only suffers from it.

use std::time::{Duration, Instant};

use super::snapshot::{Counts, FirstCause};
use super::{Health, watchdog};

/// A process that still begins work this long after a failure has got over it.
const RECOVERY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Inherited {
    cause: Option<FirstCause>,
    /// For a failure: when it came, and what this rank had begun when last seen.
    failed: Option<(Instant, Counts)>,
}

impl Health {
    /// `text` must hold in any communicator.
    pub(super) fn spread_failure(&self, text: &str) {
        for other in watchdog::ranks().iter().filter(|other| other.name != self.name) {
            let mut inherited = other.inherited.lock();
            if inherited.failed.is_none() && !other.has_left() {
                inherited.failed = Some((Instant::now(), other.own.begun()));
                other.publish(
                    &mut inherited,
                    Some(FirstCause { has_failed: true, text: text.into() }),
                );
                drop(inherited);
                // Now, since the process may end with no goodbye.
                other.tell_news();
            }
        }
    }

    /// A process that makes a new communicator goes on, whatever failed before.
    pub(super) fn forget_failures() {
        for health in watchdog::ranks() {
            let mut inherited = health.inherited.lock();
            if inherited.failed.take().is_some() {
                health.publish(&mut inherited, None);
            }
        }
    }

    /// `stall` is what holds the process up in another communicator, if anything does.
    pub(super) fn review_first_cause(&self, stall: Option<&str>) {
        let (mut inherited, begun) = (self.inherited.lock(), self.own.begun());
        if let Some((since, seen)) = &mut inherited.failed {
            if std::mem::replace(seen, begun) == begun || since.elapsed() < RECOVERY {
                return;
            }
            inherited.failed = None;
        }
        let cause = stall.map(|text| FirstCause { has_failed: false, text: text.into() });
        self.publish(&mut inherited, cause);
    }

    fn publish(&self, inherited: &mut Inherited, cause: Option<FirstCause>) {
        if inherited.cause != cause {
            self.own.set_first_cause(cause.clone());
            inherited.cause = cause;
        }
    }
}
