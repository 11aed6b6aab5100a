//! Notices that a rank has failed, left or stalled, and says which and why.
//!
//! Local ranks read each other's status pages, and remote ones exchange messages. Either way the
//! result is a [`Snapshot`], and all reasoning is done on those: see `cause`, `deadlock` and
//! `diagnosis`.

#![forbid(unsafe_code)]

mod call_log;
mod cause;
mod clock;
mod copy_gates;
pub mod counters;
mod deadlock;
mod delivery;
mod diagnosis;
mod failure;
mod first_cause;
mod held_proxy;
mod host_calls;
pub mod link_meter;
mod messages;
mod monitor;
mod names;
mod one_sided;
mod page;
mod processes;
mod rank;
pub mod record;
mod recorder;
mod relay;
mod release;
mod remote_ranks;
mod replays;
mod report;
mod signals;
mod slow;
pub mod slowdown;
pub mod snapshot;
mod stall;
pub mod status_endpoint;
#[cfg(test)]
mod tests;
mod timing;
mod waits;
mod watchdog;

use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};

use rustix_futex_sync::Mutex;

pub use call_log::{CallHistory, TimedCall};
pub use cause::departure;
pub use delivery::Unreceived;
pub use diagnosis::{Snapshots, diagnose, name_group};
pub use host_calls::PeerNeed;
pub use names::name_communicator;
pub use processes::note_joining;
pub use rank::{FlowSource, Health};
pub use recorder::IssuedOp;
pub use release::{Claim, MemorySharers};
pub use remote_ranks::{FlowCounts, PeerStatus};
pub use replays::CallMark;
pub use report::{last_error, remember, report};
pub use signals::{SignalArea, SignalShape};
pub use snapshot::{Caller, RankState};

use self::messages::{HealthInbox, SlowInbox};
use self::page::StatusPage;
use self::processes::{ProcessInfo, ProcessTable};
use self::rank::{HealthPolicy, LocalPeer};
use self::snapshot::Snapshot;
use crate::control::{self, ControlEndpoint, ServerAddress, SharedFiles, Topic, Tree};
use crate::error::{Error, Result};
use crate::kernel_abi::Traffic;
use crate::os::{Liveness, Mapping, SharedFile, Token};
use crate::settings::Settings;

/// The ranks of a communicator.
pub struct Membership {
    pub name: Token,
    /// By rank.
    pub addresses: Arc<[ServerAddress]>,
    /// In rising order, the ranks that share memory with this one, itself included.
    pub local: Vec<usize>,
    /// Where the kernels' counts start.
    pub first_sequence: u64,
    /// [`SignalShape::page_bytes`] of zeroed memory for this rank's status page.
    pub page: (Arc<Mapping>, SharedFile),
    pub signals: SignalShape,
}

/// What a network proxy needs to decide when it may sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Activity {
    /// Changes when kernels begin work.
    pub begun: u64,
    /// Eager work is issued and not begun, or a kernel waited lately.
    pub expecting: bool,
    /// Some launch was captured, so work may begin at any time.
    pub replayable: bool,
}

impl Health {
    /// All ranks of the tree call this together.
    pub fn connect(
        tree: &mut Tree,
        membership: Membership,
        settings: &Settings,
    ) -> Result<Arc<Self>> {
        let Membership { name, addresses, local: ranks_on_host, first_sequence, page, signals } =
            membership;
        let (rank, inbox) = (tree.rank, Arc::<HealthInbox>::default());
        let handler = Arc::downgrade(&inbox);
        let endpoint =
            ControlEndpoint::open(name, Topic::Health, rank, addresses.clone(), handler)?;
        let slow_inbox = Arc::<SlowInbox>::default();
        let handler = Arc::downgrade(&slow_inbox);
        let slow_endpoint =
            ControlEndpoint::open(name, Topic::Slowdowns, rank, addresses.clone(), handler)?;
        let area = SignalArea::new(page.0.clone(), signals, addresses.len());
        let own = StatusPage::create(page.0, first_sequence);
        let files = SharedFiles::new(vec![page.1, watchdog::liveness()?])?;
        let entries = tree.all_gather(((files.token(), ProcessInfo::own(settings)), signals))?;
        let (entries, shapes): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
        SignalShape::check_equal(&shapes)?;
        let (tokens, processes): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
        let processes = Arc::new(ProcessTable::new(processes));
        let known = processes.clone();
        tree.set_names(Rc::new(move |rank| known.who(rank).to_string()));
        let others = ranks_on_host.iter().enumerate().filter(|(_, other)| **other != rank);
        let local = others.map(|(local_rank, &rank)| {
            let [page, liveness] =
                control::fetch(&tree.names()(rank), &addresses[rank], tokens[rank], tree.cancel)?;
            let page =
                StatusPage::open(&page, signals.page_bytes(addresses.len()), first_sequence)?;
            let liveness = Liveness::watch(&liveness)?;
            Ok(LocalPeer { rank, local_rank, page, liveness })
        });
        let local = local.collect::<Result<_>>()?;
        tree.barrier()?;
        let health = Arc::new(Self {
            name: name.short(),
            rank,
            processes,
            label: OnceLock::new(),
            policy: HealthPolicy {
                stall_warning_ms: clock::millis(settings.stall_warning),
                slow_warning_ms: clock::millis(settings.slow_warning),
                timeout_ms: settings.timeout.map(clock::millis),
                error_grace_ms: settings.error_grace.map(clock::millis),
                record_dir: settings.record_dir.clone(),
                run_socket: settings.run_socket.clone(),
            },
            own,
            signals: area,
            signal_flows: Mutex::default(),
            proxy_copies: AtomicU64::new(0),
            ranks_on_host,
            local,
            endpoint,
            inbox,
            slow_endpoint,
            slow_inbox,
            times: Mutex::default(),
            clock_seen: AtomicU64::new(0),
            links: Default::default(),
            remote: Mutex::default(),
            missing: Mutex::default(),
            departures: AtomicU64::new(0),
            flow_source: OnceLock::new(),
            waited_lately: AtomicBool::new(false),
            fault_noticed: OnceLock::new(),
            failure: OnceLock::new(),
            is_acknowledged: AtomicBool::new(false),
            is_finishing: AtomicBool::new(false),
            begun_at_end: OnceLock::new(),
            awaited_launch: AtomicU64::new(0),
            inherited: Mutex::default(),
        });
        Self::forget_failures();
        rank::RANKS.get().lock().push(Arc::downgrade(&health));
        messages::wake_watchdog();
        Ok(health)
    }

    /// Records the operations of one launch, just before it is made.
    pub fn note_launch(&self, operations: impl Iterator<Item = IssuedOp>, captured: bool) {
        let begun = || self.own.begun();
        self.own.recorder().note_launch(operations, captured, &self.ranks_on_host, begun);
        self.announce_awaited_launch();
    }

    /// Every launch so far has ended well.
    pub fn note_finished(&self) {
        self.own.recorder().note_finished();
    }

    pub fn note_caller(&self, caller: Caller) {
        self.own.recorder().set_caller(caller);
    }

    /// This rank now exchanges data with the remote rank `peer`.
    pub fn follow(&self, peer: usize) {
        if self.remote.lock().follow(peer) {
            self.inbox.wake();
        }
    }

    pub fn peer_status(&self, peer: usize) -> PeerStatus {
        self.remote.lock().peer_status(peer)
    }

    /// Whether the remote rank `peer` has left, even if its departure has yet to take effect.
    pub fn refuses_data(&self, peer: usize) -> bool {
        self.remote.lock().last_known(peer).is_some_and(Snapshot::has_left)
    }

    /// Whether the remote rank `peer` has finished, and all that it sent is in this rank's slots.
    pub fn has_all_from(&self, peer: usize, traffic: Traffic) -> bool {
        let theirs = self.remote.lock().final_flows(peer);
        let both = theirs.and_then(|theirs| Some((theirs, self.flows(peer)?)));
        both.is_some_and(|(theirs, ours)| {
            theirs[traffic as usize].sent == ours[traffic as usize].arrived
        })
    }

    /// Whether the remote rank `peer` has finished, but stays for data that has yet to arrive here.
    pub fn is_delivering(&self, peer: usize, traffic: Traffic) -> bool {
        let remote = self.remote.lock();
        let stays = remote.departure(peer).is_some_and(|gone| !gone.closed);
        let has_counts = remote.final_flows(peer).is_some();
        drop(remote);
        stays && has_counts && !self.has_all_from(peer, traffic)
    }

    /// Rises whenever some remote rank is learnt to have left.
    pub fn departures(&self) -> u64 {
        self.departures.load(Acquire)
    }

    /// Keeps the transport's error, in case a kernel then gives up on `peer`.
    pub fn link_failed(&self, peer: usize, cause: Error) {
        self.remote.lock().note_link_failure(peer, cause);
    }

    pub fn set_flow_source(&self, flow_source: Weak<dyn FlowSource>) {
        self.flow_source.get_or_init(|| flow_source);
    }

    pub fn activity(&self) -> Activity {
        let (begun, recorder) = (self.own.begun(), self.own.recorder());
        let waits = self.own.has_waits() || self.waited_lately.load(Relaxed);
        Activity {
            begun: begun.collectives.wrapping_add(begun.p2p),
            expecting: !self.has_left() && (waits || recorder.issued(begun) != begun),
            replayable: recorder.is_replayable(),
        }
    }

    /// How many collectives have run with no staging.
    pub fn direct_calls(&self) -> u64 {
        self.own.direct_calls()
    }

    /// How many collectives have been launched, unless graphs may add to them unseen.
    pub fn collectives_issued(&self) -> Option<u64> {
        let recorder = self.own.recorder();
        (!recorder.is_replayable()).then(|| recorder.issued(self.own.begun()).collectives)
    }

    pub fn collectives_begun(&self) -> u64 {
        self.own.begun().collectives
    }

    pub fn p2p_begun(&self) -> u64 {
        self.own.begun().p2p
    }

    /// This rank and those on its host, in the form of a flight record.
    pub fn state_json(&self) -> String {
        let known = self.host_snapshots_with_history(0);
        serde_json::to_string(&record::FlightRecord::new(self, None, known)).unwrap_or_default()
    }

    /// Whether a kernel has given up.
    pub fn has_fault(&self) -> bool {
        self.own.fault().is_some()
    }

    /// Tells the peers that this rank will send no more, and ends its kernels' waits.
    pub fn leave(&self, state: RankState) {
        self.is_acknowledged.store(true, Relaxed);
        self.own.stop_kernels();
        self.announce(state, matches!(state, RankState::Destroyed | RankState::Aborted));
    }
}
