//! Carries the first cause of a failure or a stall from one communicator to the process's others,
//! so that their ranks do not blame a process that is only its victim.

use std::time::{Duration, Instant};

use super::rank::{self, Health, InheritedCause};
use super::snapshot::FirstCause;

/// A process that still begins work this long after a failure has recovered.
const RECOVERY: Duration = Duration::from_secs(10);

impl Health {
    /// `text` must hold in any communicator.
    pub(super) fn share_failure(&self, text: &str) {
        for other in rank::all().iter().filter(|other| other.name != self.name) {
            let mut inherited = other.inherited.lock();
            if inherited.failed.is_none() && !other.has_left() {
                inherited.failed = Some((Instant::now(), other.own.begun()));
                let cause = FirstCause { has_failed: true, text: text.into() };
                other.publish(&mut inherited, Some(cause));
                drop(inherited);
                // At once, since the process may end with no last update.
                other.send_update();
            }
        }
    }

    /// A process that makes a new communicator goes on, whatever failed before.
    pub(super) fn forget_failures() {
        for health in rank::all() {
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

    fn publish(&self, inherited: &mut InheritedCause, cause: Option<FirstCause>) {
        if inherited.cause != cause {
            self.own.set_first_cause(cause.clone());
            inherited.cause = cause;
        }
    }
}
