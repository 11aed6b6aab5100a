//! Waiting for other ranks: cancellation, the periodic warning and `OXCCL_TIMEOUT`.

use std::time::{Duration, Instant};

use super::process;
use crate::error::{Error, Result};
use crate::log;

/// Asked during every wait; an error ends the wait.
pub type Cancel<'a> = &'a dyn Fn() -> Result<()>;

/// How long a wait sleeps before it asks whether it was cancelled: at first, and at most.
pub const TICKS: [Duration; 2] = [Duration::from_millis(20), Duration::from_millis(250)];

/// A longer gap between two checks means that this process was stopped.
const LONGEST_GAP: Duration = Duration::from_secs(2);

/// `None` if that is never.
pub fn after(start: Instant, period: Duration) -> Option<Instant> {
    start.checked_add(period).filter(|_| !period.is_zero())
}

/// `whom` completes "waited for ...".
pub fn stall_message(subject: &str, waited: Duration, whom: &str) -> String {
    format!("{subject} has waited {} s for {whom}", waited.as_secs())
}

pub fn timed_out(stall: &str) -> Error {
    Error::remote(format!("OXCCL_TIMEOUT has run out: {stall}"))
}

/// One wait of one rank.
pub struct WaitDeadline {
    subject: String,
    began: Instant,
    checked: Instant,
    period: Duration,
    slack: Duration,
    warning: Option<Instant>,
    deadline: Option<Instant>,
}

impl WaitDeadline {
    /// `slack` delays both, so that a rank which knows more about the cause reports first.
    pub fn new(subject: String, slack: Duration) -> Self {
        let (settings, began) = (process::settings(), Instant::now());
        let period = settings.stall_warning;
        let warning = after(began + slack, period);
        let deadline = settings.timeout.and_then(|timeout| after(began + slack, timeout));
        Self { subject, began, checked: began, period, slack, warning, deadline }
    }

    /// How long to sleep. It grows, so that thousands of waiting ranks on a machine cost little.
    pub fn tick(&self) -> Duration {
        self.began.elapsed().clamp(TICKS[0], TICKS[1])
    }

    pub fn postpone_warning(&mut self) {
        self.warning = after(Instant::now() + self.slack, self.period);
    }

    pub fn check(&mut self, may_warn: bool, whom: impl Fn() -> String) -> Result<()> {
        let now = Instant::now();
        // The time for which this process was stopped is no stall of the others'.
        let stopped = (now - std::mem::replace(&mut self.checked, now)).saturating_sub(LONGEST_GAP);
        self.began += stopped;
        for moment in [&mut self.warning, &mut self.deadline] {
            *moment = moment.and_then(|moment| moment.checked_add(stopped));
        }
        let stall = || stall_message(&self.subject, now - self.began, &whom());
        if self.deadline.is_some_and(|deadline| now >= deadline) {
            return Err(timed_out(&stall()));
        }
        if may_warn && self.warning.is_some_and(|warning| now >= warning) {
            log::alert!("{}", stall());
            self.warning = after(now, self.period);
        }
        Ok(())
    }
}
