//! A rank's counters and the times of its calls, as others ask for them.

use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use super::call_log::{CallHistory, TimedCall};
use super::counters::RankCounters;
use super::diagnosis::Snapshots;
use super::link_meter::{ConnectionMeter, MeteredLink};
use super::page::{RankDevice, StatusPage};
use super::rank::Health;
use super::recorder;
use super::snapshot::Snapshot;
use crate::kernel_abi::{Traffic, status};

/// Two clocks drift apart by less than the time that passes, divided by this.
const DRIFT_DIVISOR: u64 = 10_000;

impl Health {
    /// Which device runs the kernels, and the rate of its clock.
    pub fn set_device(&self, ordinal: i32, clock_khz: u64) {
        self.own.set_device(RankDevice { ordinal, clock_khz });
    }

    /// A collective, or a launch of sends and receives, if it is among the latest that began.
    pub fn timed_call(&self, traffic: Traffic, number: u64) -> Option<TimedCall> {
        self.call_on(&self.own, traffic, number)
    }

    fn call_on(&self, page: &StatusPage, traffic: Traffic, number: u64) -> Option<TimedCall> {
        page.calls().call(traffic, number, page.device()?.clock_khz, |peer| self.rank_of(peer))
    }

    /// For one connection of a remote link; see `LinkMeters::open`.
    pub fn meter(&self, link: MeteredLink, follows: Option<u8>) -> ConnectionMeter {
        self.links.open(self.name, link, follows)
    }

    pub(super) fn update_counters(&self) {
        let begun = self.own.begun();
        self.times.lock().update(begun, |traffic, number| self.timed_call(traffic, number));
        let latest = begun.by_traffic().map(|(traffic, number)| self.timed_call(traffic, number));
        let Some(seen) = latest.iter().flatten().map(TimedCall::last_seen_ns).max() else { return };
        let before = self.clock_seen.swap(seen, Relaxed);
        if let (true, Ok(now)) = (seen != before, SystemTime::UNIX_EPOCH.elapsed()) {
            // That time has passed, so the least difference is the nearest to the truth.
            let offset = (now.as_nanos() as i64).wrapping_sub(seen as i64);
            let drift = (seen.saturating_sub(before) / DRIFT_DIVISOR) as i64;
            let known = self.own.clock_offset().map(|known| known.saturating_add(drift));
            self.own.set_clock_offset(known.map_or(offset, |known| known.min(offset)));
        }
    }

    pub(super) fn counters(&self) -> RankCounters {
        self.update_counters();
        let times = self.times.lock();
        RankCounters {
            calls: times.calls(self.own.calls()),
            waits: times.waits(),
            links: self.links.counters(),
        }
    }

    /// The latest calls of this rank or a local one: at most `most` of each kind.
    pub(super) fn history(&self, rank: usize, most: usize) -> Option<CallHistory> {
        let page = if rank == self.rank { &self.own } else { &self.local_peer(rank)?.page };
        let most = most.clamp(16, status::RECENT_CALLS) as u64;
        let [collectives, transfers] = page.begun().by_traffic().map(|(traffic, begun)| {
            let numbers = begun.saturating_sub(most)..begun;
            numbers.filter_map(|before| self.call_on(page, traffic, before + 1)).collect()
        });
        let (device, unix_offset_ns) = (page.device()?.ordinal, page.clock_offset());
        Some(CallHistory { device, unix_offset_ns, collectives, transfers })
    }

    /// This rank and the local ones with their latest calls, and this one's flight recorder.
    pub(super) fn host_snapshots_with_history(&self, calls_in_all: usize) -> Snapshots {
        self.update_counters();
        let (mut known, most) = (self.host_snapshots(), calls_in_all / self.ranks_on_host.len());
        known.values_mut().for_each(|snapshot| *snapshot = std::mem::take(snapshot).brief());
        known.insert(self.rank, self.deep_snapshot(recorder::ENTRIES));
        for (&rank, Snapshot { history, .. }) in &mut known {
            *history = self.history(rank, most);
        }
        known
    }
}
