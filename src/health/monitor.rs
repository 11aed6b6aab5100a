//! What the watchdog does for one rank: it handles messages, and checks status pages at intervals.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::Health;
use super::cause::{self, consequence};
use super::deadlock::{self, Findings, Probe, Probed, Prober};
use super::failure::FailedOp;
use super::held_proxy::ProxyWatch;
use super::messages::{HealthMsg, InboxItem};
use super::relay::TreeRelay;
use super::snapshot::{Cause, FRESH, SUSPECT, Snapshot, Waiting, is_one_sided};
use super::stall::{self, StallDetector};
use super::waits::{WaitSample, WaitTracker};
use crate::kernel_abi::BY_PROXY;
use crate::log;

const PERIOD: u64 = 50;
/// For a rank that has done and received nothing for a while.
pub const RESTING_PERIOD: u64 = 200;
const REST_AFTER: u64 = 1000;
/// While a wait is young, so that enough of a kernel's many waits are seen twice in time.
const SAMPLING_PERIOD: u64 = 10;
const YOUNG: u64 = 3000;
/// For a while after a departure, since a chain of waits fails one link at a time.
const HURRIED_PERIOD: u64 = 2;
const HURRY: u64 = 300;
/// Between two reviews of a rank that is waiting, and of one that is not.
const REVIEW_PERIOD: u64 = 100;
const IDLE_REVIEW_PERIOD: u64 = 400;
const COMPARISON_PERIOD: u64 = 400;

/// Another communicator in which the process is stuck.
pub struct StuckComm {
    pub name: u64,
    pub cause: Option<Arc<str>>,
}

/// The watchdog's own state for one rank.
#[derive(Default)]
pub struct RankMonitor {
    pub relay: TreeRelay,
    waits: WaitTracker,
    listed: Vec<Waiting>,
    stall: StallDetector,
    prober: Prober,
    proxy: ProxyWatch,
    damage: Findings,
    /// What holds this rank up, for the process's other communicators, and when that was found.
    first_cause: Option<(Arc<str>, u64)>,
    failed_at: Option<u64>,
    saw_late_replay: bool,
    due: u64,
    reviewed_at: u64,
    compared_at: u64,
    active_at: u64,
    hurry_until: u64,
}

impl RankMonitor {
    pub fn is_stuck(&self) -> bool {
        self.listed.iter().any(|wait| wait.lasted_ms >= SUSPECT)
    }

    pub fn first_cause(&self) -> Option<Arc<str>> {
        self.first_cause.as_ref().map(|found| found.0.clone())
    }

    /// Returns when to come again.
    pub fn poll(&mut self, health: &Health, elsewhere: Option<&StuckComm>, now: u64) -> u64 {
        let messages = health.inbox.take();
        let was_woken = messages.is_some();
        for (from, incoming) in messages.into_iter().flatten() {
            self.handle(health, from, incoming, now);
        }
        if was_woken {
            self.active_at = now;
        }
        if was_woken || now >= self.due {
            health.enforce_grace(&mut self.failed_at, now);
            health.review_first_cause(elsewhere.and_then(|other| other.cause.as_deref()));
            let elsewhere = elsewhere.map(|other| other.name);
            let has_news = self.check_status(health, elsewhere, now);
            let period = if self.listed.is_empty() { IDLE_REVIEW_PERIOD } else { REVIEW_PERIOD };
            let is_review = has_news || now - self.reviewed_at >= period;
            if is_review && !health.has_left() {
                self.reviewed_at = now;
                self.review(health, now);
            }
            self.ask(health, now);
            self.stall.poll(health, &self.listed, elsewhere, &mut self.relay, now);
            self.proxy.poll(health, now);
            self.relay.resend(health, now);
            // On a common grid, so that one waking serves all communicators.
            let period = self.period(now);
            self.due = (now / period + 1) * period;
        }
        self.due
    }

    fn period(&self, now: u64) -> u64 {
        if now < self.hurry_until {
            HURRIED_PERIOD
        } else if self.listed.first().is_some_and(|wait| wait.is_fresh() && wait.lasted_ms < YOUNG)
        {
            SAMPLING_PERIOD
        } else if now - self.active_at < REST_AFTER {
            PERIOD
        } else {
            RESTING_PERIOD
        }
    }

    /// Returns whether some rank has just left.
    fn check_status(&mut self, health: &Health, elsewhere: Option<u64>, now: u64) -> bool {
        health.own.heartbeat(elsewhere);
        let mut has_news = !health.is_all_local() && health.remote.lock().settle(now);
        if has_news {
            health.departures.fetch_add(1, Release);
        }
        if health.has_left() {
            self.listed.clear();
            self.notice_late_replay(health);
            // A graph may be replayed after finalize.
            if let Some(fault) = health.own.fault().filter(|_| !health.is_acknowledged()) {
                health.explain(fault);
            }
            return false;
        }
        // A peer that has left fails only the operations that then wait for it, so kernels decide.
        let gone = health.local.iter().filter(|peer| peer.is_gone());
        has_news |= health.own.add_gone(gone.fold(0, |mask, peer| mask | 1 << peer.local_rank));
        self.sample(health, now);
        if has_news && health.waited_lately.load(Relaxed) {
            self.hurry_until = now + HURRY;
        }
        if let Some(fault) = health.own.fault() {
            health.explain(fault);
        }
        has_news
    }

    /// No call is left to return this as an error.
    fn notice_late_replay(&mut self, health: &Health) {
        let Some(&at_end) = health.begun_at_end.get() else { return };
        if health.own.is_closed() && health.own.begun() != at_end && !self.saw_late_replay {
            self.saw_late_replay = true;
            let text = "a graph ran after its communicator was destroyed, so its results are not \
                        valid; destroy the communicator after the last replay";
            log::alert!("{}", health.with_names(&format!("rank {}: {text}", health.rank), &[]));
        }
    }

    fn sample(&mut self, health: &Health, now: u64) {
        let samples = [true, false].map(|in_collective| {
            let (wait, signature) = health.own.take_wait(in_collective)?;
            Some(WaitSample { wait, peer: health.rank_of(wait.peer())?, in_collective, signature })
        });
        let is_sampled = samples.iter().any(Option::is_some);
        // A rank that waits for a peer which gets on with their collective is not stalled.
        let peers = health.local.iter().map(|peer| peer.page.progress()[0]);
        let progress =
            peers.chain(health.own.progress()).fold(0, |all, word| deadlock::digest((all, word)));
        let moved = self.waits.note(now, (health.own.begun(), progress), &samples);
        if moved {
            (self.stall, self.first_cause) = (StallDetector::default(), None);
        }
        if moved || is_sampled {
            self.active_at = now;
        }
        let mut waits = self.waits.list(now);
        for wait in &mut waits {
            wait.in_flight = in_flight(health, wait, now);
        }
        let has_waited = is_sampled || waits.first().is_some_and(Waiting::is_fresh);
        health.waited_lately.store(has_waited, Relaxed);
        if waits != self.listed {
            health.own.set_waits(&waits);
            self.listed = waits;
        }
    }

    /// Looks for reasons why this rank's calls can never succeed.
    fn review(&mut self, health: &Health, now: u64) {
        let has_departures = health.departures() > 0 || health.local.iter().any(|p| p.is_gone());
        if !has_departures && !self.is_stuck() {
            return;
        }
        let own = health.snapshot();
        let remote = health.remote.lock().departures().find_map(|gone| consequence(&own, gone));
        let local = || health.local_departures().find_map(|gone| consequence(&own, &gone));
        if let Some(cause) = remote.or_else(local) {
            return fail(health, &own, cause);
        }
        for wait in own.waits.iter().filter(|wait| wait.is_stuck()) {
            let Some(peer) = health.peer(wait.peer, now) else { continue };
            if let Some(mismatch) = cause::divergence(&own, &peer) {
                return fail(health, &own, mismatch);
            }
            if cause::crosses_host_call(&own, wait, &peer) {
                let cause = Cause::crossed_host_call(&own, &own.name_wait(wait), &peer);
                return fail(health, &own, cause);
            }
            let finding = deadlock::digest((own.begun, wait.peer, wait.in_collective));
            if cause::is_overtaken(&own, wait, &peer) && self.damage.confirm(finding, now) {
                let (rank, call) = (own.rank(), own.name_wait(wait));
                let evidence =
                    format!("rank {rank} waits in {call}, which {} has finished", peer.who);
                return health.fail_damaged(wait.peer, &evidence);
            }
        }
        pass(health, Prober::start(&own, now), now);
        let is_stale = self.first_cause.as_ref().is_none_or(|found| now - found.1 >= SUSPECT);
        if self.is_stuck() && is_stale {
            self.first_cause = stall::first_cause(health, &own, now).map(|text| (text.into(), now));
        }
    }

    fn ask(&mut self, health: &Health, now: u64) {
        if health.is_all_local() {
            return;
        }
        let lasting = self.listed.iter().filter(|wait| wait.lasted_ms >= FRESH / 2);
        let faulty = health.own.fault().and_then(|fault| health.rank_of(fault.peer));
        let awaited = lasting.map(|wait| wait.peer).chain(faulty.filter(|_| !health.has_left()));
        let awaited: Vec<_> = awaited.filter(|&rank| health.is_remote(rank)).collect();
        let compares = now - self.compared_at >= COMPARISON_PERIOD && !health.has_left();
        if compares {
            self.compared_at = now;
        }
        let begun = compares.then(|| health.own.begun().collectives);
        let ranks = health.remote.lock().questions(now, &awaited, begun);
        if !ranks.is_empty() {
            let question = HealthMsg::Query(health.snapshot());
            ranks.into_iter().for_each(|rank| health.endpoint.send(rank, &question));
        }
    }

    fn handle(&mut self, health: &Health, from: usize, incoming: InboxItem, now: u64) {
        let message = match incoming {
            Ok(message) => *message,
            Err(loss) if health.is_remote(from) => {
                health.remote.lock().lose(health.who(from), &loss, now);
                health.departures.fetch_add(1, Release);
                return;
            }
            Err(_) => return,
        };
        match message {
            HealthMsg::Query(theirs) => {
                // Listed first, so that it misses no departure that follows the answer.
                let is_new = health.remote.lock().add_listener(from);
                let own = health.snapshot();
                health.endpoint.send(from, &HealthMsg::Answer(own.clone(), health.flows(from)));
                for gone in if is_new { health.missing.lock().clone() } else { Vec::new() } {
                    health.endpoint.send(from, &HealthMsg::Departure(gone));
                }
                learn(health, &own, theirs, now);
            }
            HealthMsg::Answer(theirs, flows) => {
                health.remote.lock().note_answer(from, now);
                health.remote.lock().note_flows(from, flows, theirs.has_left());
                learn(health, &health.snapshot(), theirs, now);
            }
            HealthMsg::Update(theirs, flows) => {
                health.remote.lock().note_flows(from, flows, theirs.has_left());
                learn(health, &health.snapshot(), theirs, now);
            }
            HealthMsg::Departure(gone) => learn(health, &health.snapshot(), gone, now),
            HealthMsg::Exiting(flows) => {
                health.remote.lock().note_flows(from, flows, true);
                health.remote.lock().note_exit(from);
            }
            HealthMsg::Probe(probe) => {
                let own = health.snapshot();
                match self.prober.receive(&own, probe, now) {
                    Probed::Pass(probes) => pass(health, probes, now),
                    Probed::Deadlock(cause) => health.fail_by(&own, None, cause),
                }
            }
            HealthMsg::Stalled { lasted_ms, is_fatal } => self.stall.notify(lasted_ms, is_fatal),
            HealthMsg::Relayed(number, message) => {
                health.endpoint.send(from, &HealthMsg::RelayAck(number));
                self.relay.run(health, from, message, now);
            }
            HealthMsg::RelayAck(number) => self.relay.note_ack(number),
            HealthMsg::Surveyed { origin, snapshot, others } => {
                self.relay.send_snapshot(health, origin, snapshot, others);
            }
        }
    }
}

fn learn(health: &Health, own: &Snapshot, theirs: Snapshot, now: u64) {
    if !health.is_remote(theirs.rank()) {
        return;
    }
    let mismatch = cause::divergence(own, &theirs).filter(|_| !health.has_ended());
    let has_left = theirs.has_left();
    if theirs.has_finished() && !theirs.closed && theirs.begun.collectives > own.issued.collectives
    {
        health.note_awaited(theirs.begun.collectives);
    }
    health.remote.lock().learn(theirs, own.begun.collectives, now);
    health.departures.fetch_add(has_left.into(), Release);
    if let Some(mismatch) = mismatch {
        fail(health, own, mismatch);
    }
}

fn fail(health: &Health, own: &Snapshot, cause: Cause) {
    health.fail_by(own, FailedOp::awaited(own), cause);
}

fn in_flight(health: &Health, wait: &Waiting, now: u64) -> Option<bool> {
    let is_proxied = is_one_sided(wait.signature) && wait.signature & BY_PROXY != 0;
    if !health.is_remote(wait.peer) {
        return match is_proxied {
            true => Some(wait.sending || health.has_signal_in_flight(wait.peer)?),
            false => Some(false),
        };
    }
    let theirs = health.remote.lock().flows(wait.peer, now).filter(|_| wait.lasted_ms >= FRESH)?;
    let traffic = usize::from(!wait.in_collective);
    let (own, theirs) = (health.flows(wait.peer)?[traffic], theirs[traffic]);
    match wait.is_pooled {
        // A put needs no call of its target.
        _ if is_proxied => Some(wait.sending || theirs.signals[1] != own.signals[0]),
        true => own.is_rest_held_up(theirs, wait.sending),
        false => Some(own.is_held_up(theirs, wait.sending)),
    }
}

/// A rank that is merely late or paused is sent nothing.
fn pass(health: &Health, probes: Vec<(usize, Probe)>, now: u64) {
    for (rank, probe) in probes {
        if health.peer(rank, now).is_some_and(|peer| peer.is_waiting()) {
            health.endpoint.send(rank, &HealthMsg::Probe(probe));
        }
    }
}
