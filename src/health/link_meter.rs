//! Counts what crosses each remote link and each port, and how fast.
//!
//! A port's **burst** lasts from a send while it is idle until all its sends have ended. A late
//! proxy or a late receiver can only make a burst look slower, so the fastest tell of the link.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_net::Recoveries;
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
    /// For a receiver: how often it had no room for more, because its kernel was late.
    pub blockages: u64,
}

/// How long any of several sends has been on its way.
#[derive(Default)]
struct Overlap {
    open: u32,
    since: Option<Instant>,
}

impl Overlap {
    /// Returns whether none was before.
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
    busy: Overlap,
    /// A receiver's connections that have no receive posted.
    full: u32,
    activity: LinkActivity,
    last_burst: Option<Instant>,
}

/// A rank's links, in the order of their making.
#[derive(Default)]
pub struct LinkMeters(Mutex<Vec<(MeteredLink, Arc<Mutex<LinkState>>)>>);

impl LinkMeters {
    /// For one of the link's connections, in the communicator `name`. A link whose receives are
    /// posted only on demand has the class that takes its messages' first chunks in `follows`.
    pub fn open(&self, name: u64, link: MeteredLink, follows: Option<u8>) -> ConnectionMeter {
        let port = PORTS.get().lock().entry(link.port.clone()).or_default().clone();
        let first_chunks = follows.filter(|_| !link.sending);
        let first_chunks =
            first_chunks.map(|class| self.find(MeteredLink { class, ..link.clone() }));
        ConnectionMeter {
            sender: (name, link.class),
            sending: link.sending,
            link: self.find(link),
            port,
            first_chunks,
            sends: 0,
            full_at: None,
            recoveries: Recoveries::default(),
            asked_at: Instant::now(),
        }
    }

    fn find(&self, link: MeteredLink) -> Arc<Mutex<LinkState>> {
        let mut all = self.0.lock();
        let at = all.iter().rposition(|known| known.0 == link).unwrap_or_else(|| {
            all.push((link, Arc::default()));
            all.len() - 1
        });
        all[at].1.clone()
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
            (activity.bytes + activity.blockages > 0).then(|| (link.clone(), activity))
        };
        let mut all = Vec::from_iter(self.0.lock().iter().filter_map(take));
        all.sort_by_key(|(_, activity)| std::cmp::Reverse(activity.bytes + activity.blockages));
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
    first_chunks: Option<Arc<Mutex<LinkState>>>,
    sender: (u64, u8),
    sending: bool,
    /// How many are on their way.
    sends: u32,
    /// While no receive is posted: what had come by `first_chunks` when that began.
    full_at: Option<u64>,
    recoveries: Recoveries,
    asked_at: Instant,
}

impl ConnectionMeter {
    /// The transport has taken a send, which was offered at `offered`.
    pub fn note_send(&mut self, offered: Instant) {
        self.sends += 1;
        self.link.lock().busy.begin(offered);
        let mut port = self.port.lock();
        let is_alone = port.busy.begin(offered) || port.sender == Some(self.sender);
        port.sender = is_alone.then_some(self.sender);
    }

    pub fn is_sending(&self) -> bool {
        self.sending
    }

    pub fn note_receive(&mut self) {
        let Some(full_at) = self.full_at.take() else { return };
        let was_needed = self.first_chunks.is_none() || self.first_chunk_bytes() != full_at;
        let mut link = self.link.lock();
        link.full -= 1;
        link.activity.blockages += u64::from(link.full == 0 && was_needed);
    }

    fn first_chunk_bytes(&self) -> u64 {
        self.first_chunks.as_ref().map_or(0, |link| link.lock().totals.received_bytes)
    }

    /// A message has ended, and `in_flight` are left. `recoveries` gives the connection's so far.
    pub fn note_end(
        &mut self,
        bytes: u64,
        in_flight: usize,
        recoveries: impl FnOnce() -> Recoveries,
    ) {
        if !self.sending {
            let is_full = in_flight == 0 && self.full_at.is_none();
            self.full_at = self.full_at.or(is_full.then(|| self.first_chunk_bytes()));
            self.port.lock().totals.received_bytes += bytes;
            let mut link = self.link.lock();
            link.totals.received_bytes += bytes;
            link.full += u32::from(is_full);
            return;
        }
        let (now, mut added) =
            (Instant::now(), NetTotals { sent_bytes: bytes, ..NetTotals::default() });
        if now - self.asked_at >= RECOVERY_PERIOD {
            let before = std::mem::replace(&mut self.recoveries, recoveries());
            added.retries = self.recoveries.retries.saturating_sub(before.retries);
            added.failovers = self.recoveries.failovers.saturating_sub(before.failovers);
            self.asked_at = now;
        }
        self.sends = self.sends.saturating_sub(1);
        let (mut link, mut port) = (self.link.lock(), self.port.lock());
        let busy_ns = link.busy.end(now);
        link.totals.add(&NetTotals { busy_ns, ..added });
        let busy_ns = port.busy.end(now);
        port.totals.add(&NetTotals { busy_ns, ..added });
        port.burst =
            Burst { bytes: port.burst.bytes + bytes, time_ns: port.burst.time_ns + busy_ns };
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
        for _ in 0..self.sends {
            link.busy.end(now);
            port.busy.end(now);
            (port.burst, port.sender) = (Burst::default(), None);
        }
    }
}
