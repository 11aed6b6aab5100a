//! Counts what crosses each remote link and each port, and how fast.
//!
//! A port's **burst** lasts from a send while it is idle until all its sends have ended. A late
//! proxy or a late receiver can only make a burst look slower, so the fastest tell of the link.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};

use crate::os::PerProcess;

/// A shorter burst says more of latency than of rate.
const SHORTEST_BURST: u64 = 128 << 10;
/// A port that is never idle still ends a burst after this many bytes.
const LONGEST_BURST: u64 = 64 << 20;
const RECOVERY_PERIOD: Duration = Duration::from_millis(100);
/// How many links of each direction a rank reports for a verdict.
const MOST_REPORTED: usize = 8;

/// By name. All of a process's communicators share them.
static PORTS: PerProcess<Mutex<BTreeMap<String, Arc<Mutex<PortState>>>>> = PerProcess::new();

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NetTotals {
    pub sent_bytes: u64,
    pub received_bytes: u64,
    /// While some send was on its way.
    pub busy_ns: u64,
    pub retries: u64,
    pub failovers: u64,
}

impl NetTotals {
    pub fn add(&mut self, other: &Self) {
        self.sent_bytes += other.sent_bytes;
        self.received_bytes += other.received_bytes;
        self.busy_ns += other.busy_ns;
        self.retries += other.retries;
        self.failovers += other.failovers;
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LinkCounter {
    pub peer: usize,
    pub port: String,
    #[serde(flatten)]
    pub totals: NetTotals,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PortCounter {
    pub port: String,
    #[serde(flatten)]
    pub totals: NetTotals,
}

/// One direction of a remote link, for one class of calls.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MeteredLink {
    pub peer: usize,
    pub class: u8,
    pub sending: bool,
    pub port: String,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Burst {
    pub bytes: u64,
    pub time_ns: u64,
}

impl Burst {
    /// In bytes a second.
    pub fn rate(self) -> f64 {
        self.bytes as f64 * 1e9 / self.time_ns.max(1) as f64
    }
}

/// What a link has done since its last report.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct LinkActivity {
    /// For a sender: the bursts that it ended, and the time over which they came.
    pub bursts: u64,
    pub bytes: u64,
    pub elapsed_ns: u64,
    pub fastest: Burst,
    /// For a receiver: how long it had no room for more, because its kernel was late.
    pub blocked_ns: u64,
}

/// How long some of several things have been going on.
#[derive(Default)]
struct Overlap {
    open: u32,
    since: Option<Instant>,
}

impl Overlap {
    /// Returns whether nothing was going on.
    fn begin(&mut self, now: Instant) -> bool {
        self.open += 1;
        self.since.get_or_insert(now);
        self.open == 1
    }

    /// Returns the nanoseconds that have not been counted yet.
    fn end(&mut self, now: Instant) -> u64 {
        self.open = self.open.saturating_sub(1);
        let since = std::mem::replace(&mut self.since, (self.open > 0).then_some(now));
        since.map_or(0, |since| nanoseconds(since, now))
    }
}

fn nanoseconds(from: Instant, to: Instant) -> u64 {
    to.saturating_duration_since(from).as_nanos() as u64
}

#[derive(Default)]
struct PortState {
    totals: NetTotals,
    busy: Overlap,
    burst: Burst,
    /// Whose sends the burst holds, unless several communicators or classes share it.
    sender: Option<(u64, u8)>,
}

#[derive(Default)]
struct LinkState {
    totals: NetTotals,
    /// A sender's sends, or a receiver's connections that have no room.
    overlap: Overlap,
    activity: LinkActivity,
    last_burst: Option<Instant>,
}

/// A rank's links, in the order of their making.
#[derive(Default)]
pub struct LinkMeters(Mutex<Vec<(MeteredLink, Arc<Mutex<LinkState>>)>>);

impl LinkMeters {
    /// For one of the link's connections, in the communicator `name`.
    pub fn open(&self, name: u64, link: MeteredLink) -> ConnectionMeter {
        let port = PORTS.get().lock().entry(link.port.clone()).or_default().clone();
        let (sender, sending) = ((name, link.class), link.sending);
        let mut all = self.0.lock();
        let at = all.iter().rposition(|known| known.0 == link).unwrap_or_else(|| {
            all.push((link, Arc::default()));
            all.len() - 1
        });
        let (link, asked_at) = (all[at].1.clone(), Instant::now());
        ConnectionMeter { link, port, sender, sending, open: 0, recoveries: [0; 2], asked_at }
    }

    pub fn counters(&self) -> Vec<LinkCounter> {
        let (mut counters, mut places) = (Vec::<LinkCounter>::new(), BTreeMap::new());
        let all = self.0.lock().clone();
        for (MeteredLink { peer, port, .. }, state) in all {
            let at = *places.entry((peer, port.clone())).or_insert_with(|| {
                counters.push(LinkCounter { peer, port, totals: NetTotals::default() });
                counters.len() - 1
            });
            counters[at].totals.add(&state.lock().totals);
        }
        counters
    }

    /// The senders that were busiest since the last call, and the receivers that were blocked most.
    pub fn take_activity(&self) -> Vec<(MeteredLink, LinkActivity)> {
        let take = |(link, state): &(MeteredLink, Arc<Mutex<LinkState>>)| {
            let activity = std::mem::take(&mut state.lock().activity);
            (activity.bytes + activity.blocked_ns > 0).then(|| (link.clone(), activity))
        };
        let mut all = Vec::from_iter(self.0.lock().iter().filter_map(take));
        all.sort_by_key(|(_, activity)| std::cmp::Reverse(activity.bytes + activity.blocked_ns));
        let mut kept = [0; 2];
        all.retain(|(link, _)| {
            kept[usize::from(link.sending)] += 1;
            kept[usize::from(link.sending)] <= MOST_REPORTED
        });
        all
    }

    /// The port on which the rank last began to receive.
    pub fn receiving_port(&self) -> Option<String> {
        self.0.lock().iter().rfind(|link| !link.0.sending).map(|link| link.0.port.clone())
    }
}

pub fn port_counters() -> Vec<PortCounter> {
    let ports = PORTS.get().lock().clone();
    ports
        .into_iter()
        .map(|(port, state)| PortCounter { port, totals: state.lock().totals })
        .collect()
}

/// Is told of each message of one connection.
pub struct ConnectionMeter {
    link: Arc<Mutex<LinkState>>,
    port: Arc<Mutex<PortState>>,
    sender: (u64, u8),
    sending: bool,
    /// What it has begun in the link's [`Overlap`].
    open: u32,
    recoveries: [u64; 2],
    asked_at: Instant,
}

impl ConnectionMeter {
    /// The transport has taken a send or a receive, which was offered at `offered`.
    pub fn note_post(&mut self, offered: Instant) {
        if self.sending {
            self.open += 1;
            self.link.lock().overlap.begin(offered);
            let mut port = self.port.lock();
            let is_alone = port.busy.begin(offered) || port.sender == Some(self.sender);
            port.sender = is_alone.then_some(self.sender);
        } else if std::mem::take(&mut self.open) > 0 {
            let mut link = self.link.lock();
            link.activity.blocked_ns += link.overlap.end(offered);
        }
    }

    /// A message has ended, and `in_flight` are left. `recoveries` gives the connection's retries
    /// and fail-overs so far.
    pub fn note_end(
        &mut self,
        bytes: u64,
        in_flight: usize,
        recoveries: impl FnOnce() -> [u64; 2],
    ) {
        let (now, mut added) = (Instant::now(), NetTotals::default());
        if now - self.asked_at >= RECOVERY_PERIOD {
            let before = std::mem::replace(&mut self.recoveries, recoveries());
            [added.retries, added.failovers] =
                [0, 1].map(|at| self.recoveries[at].saturating_sub(before[at]));
            self.asked_at = now;
        }
        *(if self.sending { &mut added.sent_bytes } else { &mut added.received_bytes }) = bytes;
        let (mut link, mut port) = (self.link.lock(), self.port.lock());
        link.totals.add(&added);
        port.totals.add(&added);
        if !self.sending {
            if in_flight == 0 && std::mem::replace(&mut self.open, 1) == 0 {
                link.overlap.begin(now);
            }
            return;
        }
        self.open = self.open.saturating_sub(1);
        link.totals.busy_ns += link.overlap.end(now);
        let time_ns = port.busy.end(now);
        port.totals.busy_ns += time_ns;
        port.burst =
            Burst { bytes: port.burst.bytes + bytes, time_ns: port.burst.time_ns + time_ns };
        if port.busy.open == 0 || port.burst.bytes >= LONGEST_BURST {
            let burst = std::mem::take(&mut port.burst);
            if burst.bytes >= SHORTEST_BURST && port.sender.is_some() {
                link.add_burst(burst, now);
            }
        }
    }
}

impl LinkState {
    fn add_burst(&mut self, burst: Burst, now: Instant) {
        let (activity, before) = (&mut self.activity, self.last_burst.replace(now));
        activity.bursts += 1;
        activity.bytes += burst.bytes;
        activity.elapsed_ns += before.map_or(burst.time_ns, |before| nanoseconds(before, now));
        if burst.rate() > activity.fastest.rate() {
            activity.fastest = burst;
        }
    }
}

impl Drop for ConnectionMeter {
    /// Sends that never end must not leave the port busy.
    fn drop(&mut self) {
        let (mut link, mut port, now) = (self.link.lock(), self.port.lock(), Instant::now());
        for _ in 0..self.open {
            link.overlap.end(now);
            if self.sending {
                port.busy.end(now);
                (port.burst, port.sender) = (Burst::default(), None);
            }
        }
    }
}
