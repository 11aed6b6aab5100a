//! Finds the ranks and links that slow a job down. `docs/slow.md` says what counts as one.
//!
//! Each process adds up its devices' time outside calls (`timeline`). Each communicator's rank 0
//! compares its ranks (`rounds`, `late_ranks`, `slow_links`). A process that is named tells the
//! job, unless it only passes on the delay of another (`notices`).

mod late_ranks;
mod notices;
mod rounds;
mod slow_links;
#[cfg(test)]
mod tests;
mod timeline;

use std::collections::HashMap;
use std::sync::Arc;

use self::notices::{NoticeBoard, ProcessKey};
use self::rounds::{Rounds, SlowMsg};
use self::timeline::DeviceSums;
use super::call_log::WaitExpiry;
use super::clock;
use super::counters::unread;
use super::rank::Health;
use super::slowdown::{self, Slowdown};
use crate::kernel_abi::{Traffic, status};
use crate::{control, log};

/// Between two looks at the calls, and where that would let the kernels' log overflow.
const PERIOD_MS: u64 = 50;
const SHORTEST_PERIOD_MS: u64 = 8;

/// A communicator's name, and a rank in it.
type RankKey = (u64, usize);
/// A device's ordinal. If it runs several ranks of one communicator, each has sums of its own.
type DeviceKey = (i32, Option<RankKey>);

fn key(health: &Health) -> RankKey {
    (health.name, health.rank)
}

#[derive(Default)]
struct WatchedRank {
    /// By traffic: the number of the latest call that was read.
    read: [u64; 2],
    rounds: Rounds,
    old_waits: WaitExpiry,
}

/// The watchdog's state for all of the process's ranks.
#[derive(Default)]
pub struct SlowMonitor {
    ranks: HashMap<RankKey, WatchedRank>,
    devices: HashMap<DeviceKey, DeviceSums>,
    board: NoticeBoard,
    looked_at: u64,
    /// When to look, if before the watchdog's next round.
    hurry_at: Option<u64>,
}

impl SlowMonitor {
    /// Returns when to come again, if that is soon.
    pub fn poll(&mut self, all: &[&Arc<Health>], now: u64) -> Option<u64> {
        // The watchdog sleeps once no rank is left, so no later look would free their history.
        if all.is_empty() {
            self.ranks.clear();
        }
        let mut messages = Vec::new();
        for health in all {
            let each = health.slow_inbox.take().into_iter().filter(|_| !health.has_left());
            messages
                .extend(each.filter_map(|(from, it)| Some((health, from, control::decode(&it)?))));
        }
        // Not a whole period, since the watchdog's own rounds do not come exactly on time.
        let is_due = now >= self.hurry_at.unwrap_or(self.looked_at + PERIOD_MS * 3 / 4);
        let live = || all.iter().filter(|health| !health.has_left());
        if is_due || messages.iter().any(|it| matches!(it.2, SlowMsg::Ask { .. })) {
            self.look(all, now);
            for health in live() {
                self.ranks.entry(key(health)).or_default().rounds.poll(health, now);
            }
        } else if messages.is_empty() {
            return self.hurry_at;
        }
        for (health, from, message) in messages {
            match &message {
                SlowMsg::Notice(notice) if self.board.receive(notice, now) => {
                    let source = |to: &Health| (key(to) == key(health)).then_some(from);
                    live().for_each(|to| rounds::pass_on(to, &message, source(to)));
                }
                SlowMsg::Notice(_) => {}
                _ => self.ranks.entry(key(health)).or_default().rounds.handle(health, message, now),
            }
        }
        let any = all.first()?;
        let process = any.who(any.rank).process();
        let watched = || live().filter_map(|health| Some(&self.ranks.get(&key(health))?.rounds));
        let own = own_slowdowns(&process, &Vec::from_iter(watched().map(|it| &it.verdict[..])));
        let judged_at = watched().map(|it| it.judged_at).max().unwrap_or(0);
        for slowdown in self.board.take_lasting(&own, judged_at, any.policy.slow_warning_ms) {
            log::alert!("{slowdown}; `oxccl status` shows whether it goes on");
        }
        if let Some(notice) = self.board.post(process, &own, now).map(SlowMsg::Notice) {
            live().for_each(|health| rounds::pass_on(health, &notice, None));
        }
        *slowdown::KNOWN.get().lock() = self.board.known();
        self.hurry_at
    }

    /// Reads the calls that have begun since the last look.
    fn look(&mut self, all: &[&Arc<Health>], now: u64) {
        let ordinal = |health: &Health| health.own.device().map_or(0, |device| device.ordinal);
        let mut sharers = HashMap::<_, usize>::new();
        all.iter().for_each(|it| *sharers.entry((it.name, ordinal(it))).or_default() += 1);
        let (mut ranks, mut devices) = (HashMap::new(), HashMap::new());
        let (mut calls, mut most) = (Vec::new(), 0);
        for health in all {
            let mut rank = self.ranks.remove(&key(health)).unwrap_or_default();
            rank.old_waits.poll(health.own.calls(), clock::of_host());
            health.update_counters();
            let is_shared = sharers[&(health.name, ordinal(health))] > 1;
            let device = (ordinal(health), is_shared.then(|| key(health)));
            let known = || self.devices.get(&device).copied().unwrap_or_default();
            let sums: &mut DeviceSums = devices.entry(device).or_insert_with(known);
            for (traffic, begun) in health.own.begun().by_traffic() {
                let read = &mut rank.read[traffic as usize];
                health.timed_call(traffic, *read).inspect(|latest| sums.extend(latest));
                most = most.max(begun.saturating_sub(*read));
                let numbers = unread(*read, begun);
                if *numbers.start() > read.saturating_add(1) {
                    sums.note_loss();
                }
                for call in numbers.map_while(|number| health.timed_call(traffic, number)) {
                    *read = call.number;
                    calls.push((call, traffic, key(health), device));
                }
            }
            ranks.insert(key(health), rank);
        }
        calls.sort_by_key(|call| call.0.began_ns);
        for (call, traffic, rank, device) in calls {
            let sums = devices.entry(device).or_default();
            sums.add(&call, traffic == Traffic::P2p);
            if traffic == Traffic::Collectives {
                ranks.entry(rank).or_default().rounds.marks.push(&call, *sums);
            }
        }
        (self.ranks, self.devices) = (ranks, devices);
        // In time to find the log half full. Calls that come faster still are only sampled.
        let elapsed = now - std::mem::replace(&mut self.looked_at, now);
        let period = elapsed.max(1) * (status::RECENT_CALLS as u64 / 2) / most.max(1);
        let helps = (SHORTEST_PERIOD_MS..PERIOD_MS).contains(&period);
        self.hurry_at = helps.then_some(now + period);
    }
}

/// What the `verdicts` of its communicators hold against `process`. It is not to blame for being
/// late in one communicator if it waits about as long for a late rank in another.
fn own_slowdowns(process: &ProcessKey, verdicts: &[&[Slowdown]]) -> Vec<Slowdown> {
    let is_own = |slowdown: &&Slowdown| slowdown.who.process() == *process;
    let late = |verdict: &&[Slowdown]| {
        let ranks = || verdict.iter().filter(|slowdown| slowdown.link.is_none());
        let is_waiting = !ranks().any(|it| is_own(&it));
        ranks().filter(|_| is_waiting).map(|it| it.share).fold(0.0, f64::max)
    };
    let waited = verdicts.iter().map(late).fold(0.0, f64::max);
    let own = verdicts.iter().flat_map(|verdict| verdict.iter()).filter(is_own);
    slowdown::distinct(own.filter(|it| it.link.is_some() || it.share / 2.0 > waited).cloned())
}
