//! Finds the remote links of a communicator that are never as fast as the others. No I/O.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::late_ranks::{HYSTERESIS, LEAST_SHARE};
use crate::health::link_meter::{Burst, LinkActivity, MeteredLink};

/// A link is judged by about so many of its latest bursts, and by no fewer than the second.
const JUDGED_BURSTS: u64 = 64;
const LEAST_BURSTS: u64 = 24;
/// A slow link reaches less than this much of the usual rate. Latency keeps one of half the speed
/// above a half.
const SLOW_RATIO: f64 = 0.72;
/// Longer bursts are faster, so a link is compared only with those up to this much longer.
const LONGER_BURST: f64 = 1.25;
const MOST_COMPARED: usize = 64;
const FORGET_AFTER_MS: u64 = 120_000;

#[derive(Clone, Debug)]
pub struct LaggingLink {
    pub sender: usize,
    pub receiver: usize,
    pub port: String,
    pub rate: f64,
    pub usual_rate: f64,
    pub share: f64,
    pub observed_ms: u64,
}

#[derive(Default)]
struct LinkHistory {
    port: String,
    heard_at: u64,
    /// The latest first. Each has the blockages of all the sender's receivers.
    reports: VecDeque<LinkActivity>,
}

impl LinkHistory {
    fn sum(&self, field: impl Fn(&LinkActivity) -> u64) -> u64 {
        self.reports.iter().map(field).fold(0, u64::saturating_add)
    }

    fn fastest(&self, longest: f64) -> Option<Burst> {
        let bursts = self.reports.iter().map(|report| report.fastest);
        bursts.filter(|it| it.bytes as f64 <= longest).max_by(|a, b| a.rate().total_cmp(&b.rate()))
    }
}

#[derive(Default)]
pub struct SlowLinkJudge {
    /// By sender, class and receiver.
    links: BTreeMap<(usize, u8, usize), LinkHistory>,
    /// By sender and class, since its last report.
    blockages: HashMap<(usize, u8), u64>,
    /// The senders and receivers of the last verdict.
    named: Vec<(usize, usize)>,
}

impl SlowLinkJudge {
    /// `all` has each rank's reports.
    pub fn add(&mut self, all: &[&[(MeteredLink, LinkActivity)]], now: u64) {
        let each = || (0..).zip(all).flat_map(|(rank, it)| it.iter().map(move |it| (rank, it)));
        for (_, (link, activity)) in each().filter(|(_, (link, _))| !link.sending) {
            let blocked = self.blockages.entry((link.peer, link.class)).or_default();
            *blocked = blocked.saturating_add(activity.blockages);
        }
        let senders = || each().filter(|(_, (link, _))| link.sending);
        for (rank, (link, activity)) in senders() {
            let blockages = self.blockages.get(&(rank, link.class)).copied().unwrap_or(0);
            let history = self.links.entry((rank, link.class, link.peer)).or_default();
            (history.port, history.heard_at) = (link.port.clone(), now);
            history.reports.push_front(LinkActivity { blockages, ..*activity });
            let mut newer = 0;
            history.reports.retain(|report| {
                let is_needed = newer < JUDGED_BURSTS;
                newer = newer.saturating_add(report.bursts.max(1));
                is_needed
            });
        }
        senders().for_each(|(rank, (link, _))| _ = self.blockages.remove(&(rank, link.class)));
        self.links.retain(|_, history| now - history.heard_at < FORGET_AFTER_MS);
    }

    pub fn verdict(&mut self) -> Vec<LaggingLink> {
        let stride = self.links.len().div_ceil(MOST_COMPARED).max(1);
        let compared = Vec::from_iter(self.links.iter().step_by(stride));
        let judge = |(&(sender, _, receiver), history): (&(usize, u8, usize), &LinkHistory)| {
            let own = history.fastest(f64::MAX)?;
            if history.sum(|it| it.bursts) < LEAST_BURSTS {
                return None;
            }
            let others = compared.iter().filter(|(link, _)| link.0 != sender);
            let alike = others.filter_map(|(_, it)| it.fastest(LONGER_BURST * own.bytes as f64));
            let mut rates = Vec::from_iter(alike.map(Burst::rate));
            rates.sort_by(f64::total_cmp);
            let (rate, usual_rate) = (own.rate(), *rates.get(rates.len() / 2)?);
            let lost_ns = history.sum(|it| it.bytes) as f64 * 1e9 * (1.0 / rate - 1.0 / usual_rate);
            let elapsed_ns = history.sum(|it| it.elapsed_ns);
            let share = (lost_ns / elapsed_ns.max(1) as f64).min(1.0);
            // A send also waits while its receiver has no room, and that is a late rank's doing.
            // Unless that happens in most bursts, the fastest was free of it.
            let is_held_up = history.sum(|it| it.blockages) >= history.sum(|it| it.bursts) / 4 * 3;
            let scale = if self.named.contains(&(sender, receiver)) { HYSTERESIS } else { 1.0 };
            let is_slow = 1.0 - rate / usual_rate > scale * (1.0 - SLOW_RATIO);
            (is_slow && share >= scale * LEAST_SHARE && !is_held_up).then(|| {
                let (port, observed_ms) = (history.port.clone(), elapsed_ns / 1_000_000);
                LaggingLink { sender, receiver, port, rate, usual_rate, share, observed_ms }
            })
        };
        let slow = Vec::from_iter(self.links.iter().filter_map(judge));
        self.named = slow.iter().map(|it| (it.sender, it.receiver)).collect();
        slow
    }
}
