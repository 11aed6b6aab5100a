//! Decides when a wait has become a stall, and has it reported or turned into an error.

use super::diagnosis::{Diagnosis, diagnose};
use super::failure::FailedOp;
use super::messages::{HealthMsg, Relayed};
use super::relay::TreeRelay;
use super::snapshot::{Cause, Snapshot, Waiting, name_time};
use super::{Health, cause, record, report};
use crate::error::Error;

/// How long ranks nearer to the cause get to report, before this one reports what little it knows.
const HEAD_START: u64 = 2000;
const RETRY_PERIOD: u64 = 100;

/// Reset whenever the kernels begin something.
#[derive(Default)]
pub struct StallDetector {
    /// Since when this rank has had work that does not start, and its recorder's length then.
    blocked: Option<(u64, u64)>,
    warning: StallTimer,
    timeout: StallTimer,
}

#[derive(Default)]
struct StallTimer {
    /// How long a rank behind this one has stalled.
    notified_ms: Option<u64>,
    has_notified: bool,
    tried_at: u64,
    has_fired: bool,
}

impl StallDetector {
    pub fn notify(&mut self, lasted_ms: u64, is_fatal: bool) {
        let timer = if is_fatal { &mut self.timeout } else { &mut self.warning };
        timer.notified_ms.get_or_insert(lasted_ms);
    }

    pub fn poll(
        &mut self,
        health: &Health,
        waits: &[Waiting],
        elsewhere: Option<u64>,
        relay: &mut TreeRelay,
        now: u64,
    ) {
        // Work that is queued behind another communicator's wait is that one's to report.
        let may_be_blocked = waits.is_empty() && elsewhere.is_none() && !health.has_left();
        let blocked_ms = self.blocked_ms(health, may_be_blocked, now);
        if waits.is_empty() {
            (self.warning.notified_ms, self.timeout.notified_ms) = (None, None);
        }
        let Some(lasted_ms) = waits.iter().map(|wait| wait.lasted_ms).max().or(blocked_ms) else {
            return;
        };
        let policy = &health.policy;
        if let Some((ms, found)) =
            self.timeout.test(health, lasted_ms, policy.timeout_ms, true, now)
        {
            return time_out(health, ms, found);
        }
        let limit = Some(policy.stall_warning_ms);
        if let Some((lasted_ms, found)) = self.warning.test(health, lasted_ms, limit, false, now) {
            if !health.stall_page().claim_stall(lasted_ms) {
                return;
            }
            let mut text = health.name_stall(lasted_ms, &found.text);
            let path = found.culprit.and_then(|culprit| record::write(health, &text, &[culprit]));
            text += &report::record_note(path.as_deref());
            relay.report_stall(health, Relayed::Stall { lasted_ms, text }, now);
        }
    }

    /// For a rank that waits for no peer, but for its own GPU or runtime.
    fn blocked_ms(&mut self, health: &Health, may_be_blocked: bool, now: u64) -> Option<u64> {
        let (begun, recorder) = (health.own.begun(), health.own.recorder());
        let has_backlog = recorder.issued(begun) != begun;
        if !may_be_blocked || !(has_backlog || recorder.caller().is_before_launch()) {
            self.blocked = None;
            return None;
        }
        let is_same = |(_, length): &(u64, u64)| has_backlog || *length == recorder.length();
        let (since, _) =
            *self.blocked.insert(self.blocked.filter(is_same).unwrap_or((now, recorder.length())));
        Some(now - since)
    }
}

impl StallTimer {
    /// Gives the stall's length and diagnosis, once, when it is time to report.
    fn test(
        &mut self,
        health: &Health,
        lasted_ms: u64,
        limit_ms: Option<u64>,
        is_fatal: bool,
        now: u64,
    ) -> Option<(u64, Diagnosis)> {
        let overdue_ms = limit_ms.and_then(|limit| lasted_ms.checked_sub(limit));
        let is_due = overdue_ms.is_some() || self.notified_ms.is_some();
        if !is_due || self.has_fired || now - self.tried_at < RETRY_PERIOD {
            return None;
        }
        self.tried_at = now;
        let lasted_ms = lasted_ms.max(self.notified_ms.unwrap_or(0));
        let own = health.snapshot();
        // A wait stays listed for a while after it has ended.
        let is_blocked =
            own.waits.is_empty() && (own.has_backlog() || own.caller.is_before_launch());
        if !is_blocked && !own.waits.iter().any(Waiting::is_fresh) {
            return None;
        }
        let awaited = || own.waits.iter().map(|wait| wait.peer);
        let found = examine(health, &own, now);
        let is_last_resort = overdue_ms.is_some_and(|overdue| overdue >= HEAD_START);
        // With no culprit in sight, some rank may be about to count as silent.
        if found.culprit.is_some() || is_last_resort {
            self.has_fired = true;
            return Some((lasted_ms, found));
        }
        if !found.is_complete && !std::mem::replace(&mut self.has_notified, true) {
            let notify = HealthMsg::Stalled { lasted_ms, is_fatal };
            awaited().for_each(|rank| health.endpoint.send(rank, &notify));
        }
        None
    }
}

fn examine(health: &Health, own: &Snapshot, now: u64) -> Diagnosis {
    let mut known = health.host_snapshots();
    known.extend(own.waits.iter().filter_map(|it| Some((it.peer, health.peer(it.peer, now)?))));
    diagnose(own, &known)
}

/// What holds a stuck rank up, in words that hold in any communicator.
pub fn first_cause(health: &Health, own: &Snapshot, now: u64) -> Option<String> {
    let found = examine(health, own, now);
    let own = || health.for_other_communicators(&found.text, &[]);
    found.first.clone().or_else(|| found.culprit.map(|_| own()))
}

fn time_out(health: &Health, lasted_ms: u64, found: Diagnosis) {
    let own = health.snapshot();
    let call = FailedOp::awaited(&own);
    // A peer that timed out a moment earlier has named the root cause.
    let culprit = found.culprit.and_then(|rank| health.local_snapshot(rank, 1));
    if let Some(gone) = culprit.filter(Snapshot::has_left) {
        return health.fail_by(&own, call, cause::departure(&gone));
    }
    let text = format!("timed out after {} (OXCCL_TIMEOUT): {}", name_time(lasted_ms), found.text);
    let cause = Cause {
        collective: call.and_then(|call| call.number(&own)),
        first: found.first,
        ..Cause::remote(found.culprit.unwrap_or(health.rank), text)
    };
    health.fail_as(Error::remote(&cause.text), cause);
}
