//! One rank's health state, and one way to look at any of its peers, local or remote.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

use super::counters::CallTimes;
use super::diagnosis::Snapshots;
use super::link_meter::LinkMeters;
use super::messages::{HealthInbox, HealthMsg, SlowInbox};
use super::page::StatusPage;
use super::processes::ProcessTable;
use super::remote_ranks::{FlowCounts, Flows, RemoteRanks};
use super::signals::SignalArea;
use super::snapshot::{FirstCause, OpCounts, RankId, RankState, Snapshot};
use crate::control::ControlEndpoint;
use crate::error::Error;
use crate::kernel_abi::{Peer, Traffic};
use crate::os::{Liveness, PerProcess};

/// Abort must return within a second.
pub const LONGEST_FLUSH: Duration = Duration::from_millis(300);

/// The ranks of this process, in all its communicators. Only the watchdog removes any.
pub static RANKS: PerProcess<Mutex<Vec<Weak<Health>>>> = PerProcess::new();

pub fn all() -> Vec<Arc<Health>> {
    let ranks = RANKS.get().lock().clone();
    ranks.iter().filter_map(Weak::upgrade).collect()
}

/// One rank's view of itself and of its peers. It reads host memory only, and never calls the GPU
/// runtime, which may itself be stuck.
pub struct Health {
    pub(super) name: u64,
    pub rank: usize,
    pub(super) processes: Arc<ProcessTable>,
    pub(super) label: OnceLock<String>,
    pub(super) policy: HealthPolicy,
    pub(super) own: StatusPage,
    pub signals: SignalArea,
    /// By rank: the signals that the proxy has had from it, and those that it has begun to send.
    pub(super) signal_flows: Mutex<HashMap<usize, [u64; 2]>>,
    /// Rises as the proxy of puts begins a copy and as it ends it, so it is odd during one.
    pub(super) proxy_copies: AtomicU64,
    /// The ranks that share memory with this one, itself included, in rising order.
    pub(super) ranks_on_host: Vec<usize>,
    /// All of those but this one.
    pub(super) local: Vec<LocalPeer>,
    pub(super) endpoint: ControlEndpoint,
    pub(super) inbox: Arc<HealthInbox>,
    /// Apart from the above, since a peer that is lost here has failed nobody.
    pub(super) slow_endpoint: ControlEndpoint,
    pub(super) slow_inbox: Arc<SlowInbox>,
    pub(super) times: Mutex<CallTimes>,
    /// The latest time seen on the device's clock, when the clock's offset was last improved.
    pub(super) clock_seen: AtomicU64,
    pub(super) links: LinkMeters,
    pub(super) remote: Mutex<RemoteRanks>,
    /// The departures that have failed a host call, for ranks that begin it late.
    pub(super) missing: Mutex<Vec<Snapshot>>,
    pub(super) departures: AtomicU64,
    pub(super) flow_source: OnceLock<Weak<dyn FlowSource>>,
    pub(super) waited_lately: AtomicBool,
    pub(super) fault_noticed: OnceLock<Instant>,
    pub(super) failure: OnceLock<Error>,
    /// Whether a call has returned the failure, or has let the kernels go.
    pub(super) is_acknowledged: AtomicBool,
    /// It has left, and waits for its data to be taken.
    pub(super) is_finishing: AtomicBool,
    /// What its kernels had begun when it finalized or was destroyed.
    pub(super) begun_at_end: OnceLock<OpCounts>,
    /// 0, or one more than the count of collectives at which a launch must be announced.
    pub(super) awaited_launch: AtomicU64,
    pub(super) inherited: Mutex<InheritedCause>,
}

pub struct HealthPolicy {
    pub stall_warning_ms: u64,
    pub slow_warning_ms: u64,
    pub timeout_ms: Option<u64>,
    /// How long a failure may go unread before the process ends.
    pub error_grace_ms: Option<u64>,
    pub record_dir: Option<PathBuf>,
    /// Where `oxccl run` listens.
    pub run_socket: Option<String>,
}

/// The first cause that has reached this rank from another communicator of its process.
#[derive(Default)]
pub struct InheritedCause {
    pub cause: Option<FirstCause>,
    /// For a failure: when it came, and what this rank had begun when last seen.
    pub failed: Option<(Instant, OpCounts)>,
}

/// The network's chunk counts, by which a slow link is told from a deadlock. It must not wait for
/// anything that calls the GPU runtime.
pub trait FlowSource: Send + Sync {
    fn flow(&self, peer: usize, traffic: Traffic) -> FlowCounts;
}

pub struct LocalPeer {
    pub rank: usize,
    /// Its index in `ranks_on_host`.
    pub local_rank: usize,
    pub page: StatusPage,
    pub liveness: Liveness,
}

impl LocalPeer {
    pub fn is_gone(&self) -> bool {
        self.page.state() != RankState::Live || self.liveness.is_dead()
    }
}

impl Health {
    pub fn who(&self, rank: usize) -> RankId {
        self.processes.who(rank)
    }

    pub(super) fn ranks(&self) -> usize {
        self.processes.len()
    }

    pub(super) fn is_all_local(&self) -> bool {
        self.ranks_on_host.len() == self.ranks()
    }

    pub(super) fn is_remote(&self, rank: usize) -> bool {
        rank < self.ranks() && self.ranks_on_host.binary_search(&rank).is_err()
    }

    pub(super) fn rank_of(&self, peer: Peer) -> Option<usize> {
        match peer {
            Peer::Local(local_rank) => self.ranks_on_host.get(local_rank).copied(),
            Peer::Remote(rank) => self.is_remote(rank).then_some(rank),
        }
    }

    pub(super) fn local_peer(&self, rank: usize) -> Option<&LocalPeer> {
        self.local.iter().find(|peer| peer.rank == rank)
    }

    /// The page on which ranks claim a stall, so that only one reports it.
    pub(super) fn stall_page(&self) -> &StatusPage {
        self.local_peer(0).filter(|_| self.is_all_local()).map_or(&self.own, |first| &first.page)
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        self.deep_snapshot(1)
    }

    pub(super) fn deep_snapshot(&self, entries: usize) -> Snapshot {
        let snapshot = self.own.snapshot(&self.ranks_on_host, false, entries);
        Snapshot { who: self.who(self.rank), silent: false, ..snapshot }
    }

    pub(super) fn local_snapshot(&self, rank: usize, entries: usize) -> Option<Snapshot> {
        let peer = self.local_peer(rank)?;
        let snapshot = peer.page.snapshot(&self.ranks_on_host, peer.liveness.is_dead(), entries);
        Some(Snapshot { who: self.who(rank), ..snapshot })
    }

    pub(super) fn local_departures(&self) -> impl Iterator<Item = Snapshot> {
        let gone = self.local.iter().filter(|peer| peer.is_gone());
        gone.filter_map(|peer| self.local_snapshot(peer.rank, 1))
    }

    /// How another rank is now, if that is known.
    pub(super) fn peer(&self, rank: usize, now: u64) -> Option<Snapshot> {
        self.local_snapshot(rank, 1).or_else(|| self.remote.lock().current(self.who(rank), now))
    }

    /// This rank and the local ones.
    pub(super) fn host_snapshots(&self) -> Snapshots {
        let local = self.local.iter().filter_map(|peer| self.local_snapshot(peer.rank, 1));
        local.chain([self.snapshot()]).map(|snapshot| (snapshot.rank(), snapshot)).collect()
    }

    /// Whether the rank is known to have no communicator any more.
    pub(super) fn is_absent(&self, rank: usize) -> bool {
        let remote = || self.remote.lock().departure(rank).is_some_and(|gone| gone.closed);
        self.local_peer(rank).map_or_else(remote, |it| it.page.is_closed() || it.liveness.is_dead())
    }

    pub(super) fn flows(&self, peer: usize) -> Flows {
        let flow_source = self.flow_source.get()?.upgrade()?;
        let refuses_puts = self.signals.word(self.signals.broken(peer, false)).load(Acquire) != 0;
        let (signals, p2p) = (self.signal_flow(peer), flow_source.flow(peer, Traffic::P2p));
        let p2p = FlowCounts { signals, refuses_puts, ..p2p };
        Some([flow_source.flow(peer, Traffic::Collectives), p2p])
    }

    pub fn has_left(&self) -> bool {
        self.own.state() != RankState::Live
    }

    /// Whether it has left, and needs its connections no more.
    pub fn has_ended(&self) -> bool {
        self.has_left() && !self.is_finishing.load(Acquire)
    }

    pub(super) fn announce(&self, state: RankState, closes: bool) {
        if self.own.leave(state) | (closes && self.own.close()) {
            self.send_update();
        }
    }

    pub(super) fn send_update(&self) {
        if !self.is_all_local() {
            let own = self.snapshot();
            self.tell_listeners(|rank| HealthMsg::Update(own.clone(), self.flows(rank)));
        }
    }

    pub(super) fn tell_listeners(&self, message_for: impl Fn(usize) -> HealthMsg) {
        let listeners = self.remote.lock().listeners();
        listeners.into_iter().for_each(|rank| self.endpoint.send(rank, &message_for(rank)));
    }

    /// Lets the last update get out, so that a process which exits next is not taken for dead.
    pub fn flush_updates(&self) {
        if !self.is_all_local() {
            self.endpoint.flush(LONGEST_FLUSH);
        }
    }
}
