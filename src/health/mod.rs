//! Notices that a rank has failed, left or stalled, and says which and why.
//!
//! Local ranks read each other's status pages, and remote ones exchange messages. Either way the
//! result is a [`Snapshot`], and all reasoning is done on those: see `cause`, `deadlock` and
//! `diagnosis`.

#![forbid(unsafe_code)]

mod cause;
mod clock;
mod contacts;
mod deadlock;
mod delivery;
mod diagnosis;
mod errands;
mod failure;
mod first_cause;
mod journal;
mod mail;
mod names;
mod page;
mod patrol;
mod peers;
pub mod record;
mod release;
mod report;
pub mod snapshot;
mod stall;
pub mod status_endpoint;
#[cfg(test)]
mod tests;
mod waits;
mod watchdog;

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

pub use cause::departure;
pub use contacts::{Flow, Standing};
pub use delivery::Leftover;
pub use diagnosis::{Known, diagnose, name_group};
pub use journal::Issued;
pub use names::{name_communicator, note_joining};
pub use page::BYTES as PAGE_BYTES;
pub use peers::Need;
pub use report::{last_error, remember, report};
pub use snapshot::{Caller, State};

use self::contacts::Contacts;
use self::first_cause::Inherited;
use self::mail::{Inbox, Message};
use self::names::{Process, Processes};
use self::page::Page;
use self::peers::Local;
use self::snapshot::{Counts, Snapshot};
use crate::control::{self, ControlEndpoint, ServerAddress, SharedFiles, Topic, Tree};
use crate::error::{Error, Result};
use crate::kernel_abi::Traffic;
use crate::os::{Lifeline, Mapping, SharedFile, Token};
use crate::settings::Settings;

/// Abort must return within a second.
const LONGEST_GOODBYE: Duration = Duration::from_millis(300);

/// One rank's view of itself and of its peers. It reads host memory only, and never calls the GPU
/// runtime, which may itself be stuck.
pub struct Health {
    name: u64,
    rank: usize,
    processes: Arc<Processes>,
    label: OnceLock<String>,
    policy: Policy,
    own: Page,
    /// As in [`Membership`].
    ranks_on_host: Vec<usize>,
    /// All of those but this one.
    local: Vec<Local>,
    post: ControlEndpoint,
    inbox: Arc<Inbox>,
    contacts: Mutex<Contacts>,
    /// The departures that have failed a call on the host, for ranks that come to it late.
    absentees: Mutex<Vec<Snapshot>>,
    departures: AtomicU64,
    gauge: OnceLock<Weak<dyn Gauge>>,
    waited_lately: AtomicBool,
    fault_noticed: OnceLock<Instant>,
    failure: OnceLock<Error>,
    /// Whether a call has returned the failure, or has let the kernels go.
    is_acknowledged: AtomicBool,
    /// It has left, and waits for its data to be taken.
    is_finishing: AtomicBool,
    /// What its kernels had begun when it finalized or was destroyed.
    begun_at_end: OnceLock<Counts>,
    /// 0, or one more than the count of collectives at which a launch must be announced.
    awaited_launch: AtomicU64,
    inherited: Mutex<Inherited>,
}

/// The ranks of a communicator.
pub struct Membership {
    pub name: Token,
    /// By rank.
    pub addresses: Arc<[ServerAddress]>,
    /// In rising order, the ranks that share memory with this one, itself included.
    pub local: Vec<usize>,
    /// Where the kernels' counts start.
    pub first_sequence: u64,
    /// [`PAGE_BYTES`] of zeroed memory for this rank's status page.
    pub page: (Arc<Mapping>, SharedFile),
}

struct Policy {
    stall_warning_ms: u64,
    timeout_ms: Option<u64>,
    /// How long a failure may go unread before the process ends.
    error_grace_ms: Option<u64>,
    record_dir: Option<PathBuf>,
}

/// What tells a network proxy when it may sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Activity {
    /// Changes when kernels begin work.
    pub pulse: u64,
    /// Eager work is issued and not begun, or a kernel waited lately.
    pub expecting: bool,
    /// Some launch was captured, so work may begin at any time.
    pub replayable: bool,
}

/// Tells a slow network from a deadlock. It must not wait for anything that calls the GPU runtime.
pub trait Gauge: Send + Sync {
    fn flow(&self, peer: usize, traffic: Traffic) -> Flow;
}

impl Health {
    /// Collective.
    pub fn connect(
        tree: &mut Tree,
        membership: Membership,
        settings: &Settings,
    ) -> Result<Arc<Self>> {
        let Membership {
            name,
            addresses,
            local: ranks_on_host,
            first_sequence,
            page: (page, file),
        } = membership;
        let (rank, inbox) = (tree.rank, Arc::<Inbox>::default());
        let handler = Arc::downgrade(&inbox);
        let post = ControlEndpoint::open(name, Topic::Health, rank, addresses.clone(), handler)?;
        let own = Page::create(page, first_sequence);
        let offer = SharedFiles::new(vec![file, watchdog::lifeline()?])?;
        let cards = tree.all_gather((offer.token(), Process::own(settings)))?;
        let (offers, processes): (Vec<_>, Vec<_>) = cards.into_iter().unzip();
        let processes: Arc<Processes> = Arc::new(processes.into_iter().collect());
        let known = processes.clone();
        tree.offer_names(Rc::new(move |rank| known.who(rank).to_string()));
        let others = ranks_on_host.iter().enumerate().filter(|(_, other)| **other != rank);
        let local = others.map(|(place, &rank)| {
            let [page, lifeline] =
                control::fetch(&tree.names()(rank), &addresses[rank], offers[rank], tree.cancel)?;
            let (page, lifeline) =
                (Page::open(&page, first_sequence)?, Lifeline::watch(&lifeline)?);
            Ok(Local { rank, place, page, lifeline })
        });
        let local = local.collect::<Result<_>>()?;
        tree.barrier()?;
        let health = Arc::new(Self {
            name: name.short(),
            rank,
            processes,
            label: OnceLock::new(),
            policy: Policy {
                stall_warning_ms: clock::millis(settings.stall_warning),
                timeout_ms: settings.timeout.map(clock::millis),
                error_grace_ms: settings.error_grace.map(clock::millis),
                record_dir: settings.record_dir.clone(),
            },
            own,
            ranks_on_host,
            local,
            post,
            inbox,
            contacts: Mutex::default(),
            absentees: Mutex::default(),
            departures: AtomicU64::new(0),
            gauge: OnceLock::new(),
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
        watchdog::watch(&health);
        Ok(health)
    }

    /// Records the operations of one launch, just before it is made.
    pub fn note_launch(&self, operations: impl Iterator<Item = Issued>, captured: bool) {
        self.own
            .journal()
            .note_launch(operations, captured, &self.ranks_on_host, || self.own.begun());
        self.announce_awaited_launch();
    }

    /// Every launch so far has ended well.
    pub fn note_finished(&self) {
        self.own.journal().note_finished();
    }

    pub fn note_caller(&self, caller: Caller) {
        self.own.journal().set_caller(caller);
    }

    /// This rank now exchanges data with the remote rank `peer`.
    pub fn follow(&self, peer: usize) {
        if self.contacts.lock().follow(peer) {
            self.inbox.ring();
        }
    }

    pub fn standing(&self, peer: usize) -> Standing {
        self.contacts.lock().standing(peer)
    }

    /// Whether the remote rank `peer` is known to take no more data. It may not have left its
    /// standing.
    pub fn refuses_data(&self, peer: usize) -> bool {
        self.contacts.lock().last_known(peer).is_some_and(Snapshot::has_left)
    }

    /// Whether the remote rank `peer` has finished, and all that it sent is in this rank's slots.
    pub fn has_all_from(&self, peer: usize, traffic: Traffic) -> bool {
        let theirs = self.contacts.lock().final_flows(peer);
        let both = theirs.and_then(|theirs| Some((theirs, self.flows(peer)?)));
        both.is_some_and(|(theirs, ours)| {
            theirs[traffic as usize].sent == ours[traffic as usize].arrived
        })
    }

    /// Rises whenever there is news of some remote rank's departure.
    pub fn departures(&self) -> u64 {
        self.departures.load(Acquire)
    }

    /// Keeps the transport's error, in case a kernel then gives up on `peer`.
    pub fn link_failed(&self, peer: usize, cause: Error) {
        self.contacts.lock().note_link_failure(peer, cause);
    }

    pub fn set_gauge(&self, gauge: Weak<dyn Gauge>) {
        self.gauge.get_or_init(|| gauge);
    }

    pub fn activity(&self) -> Activity {
        let (begun, journal) = (self.own.begun(), self.own.journal());
        let waits = self.own.has_waits() || self.waited_lately.load(Relaxed);
        Activity {
            pulse: begun.collectives.wrapping_add(begun.transfers),
            expecting: !self.has_left() && (waits || journal.issued(begun) != begun),
            replayable: journal.is_replayable(),
        }
    }

    /// How many collectives have run with no staging.
    pub fn direct_calls(&self) -> u64 {
        self.own.direct_calls()
    }

    /// How many collectives have been launched, unless graphs may add to them unseen.
    pub fn collectives_issued(&self) -> Option<u64> {
        let journal = self.own.journal();
        (!journal.is_replayable()).then(|| journal.issued(self.own.begun()).collectives)
    }

    pub fn collectives_begun(&self) -> u64 {
        self.own.begun().collectives
    }

    /// Whether a kernel has given up.
    pub fn has_fault(&self) -> bool {
        self.own.fault().is_some()
    }

    pub fn has_left(&self) -> bool {
        self.own.state() != State::Live
    }

    /// Whether it has left, and needs its connections no more.
    pub fn has_ended(&self) -> bool {
        self.has_left() && !self.is_finishing.load(Acquire)
    }

    /// Tells the peers that this rank will send no more, and ends its kernels' waits.
    pub fn leave(&self, state: State) {
        self.is_acknowledged.store(true, Relaxed);
        self.own.stop_kernels();
        self.announce(state, matches!(state, State::Destroyed | State::Aborted));
    }

    fn announce(&self, state: State, closes: bool) {
        if self.own.leave(state) | (closes && self.own.close()) {
            self.tell_news();
        }
    }

    fn tell_news(&self) {
        if !self.is_all_local() {
            let own = self.snapshot();
            self.tell_listeners(|rank| Message::News(own.clone(), self.flows(rank)));
        }
    }

    fn tell_listeners(&self, message_for: impl Fn(usize) -> Message) {
        let listeners = self.contacts.lock().listeners();
        listeners.into_iter().for_each(|rank| self.post.send(rank, &message_for(rank)));
    }

    /// Lets a goodbye get out, so that a process which exits next is not taken for dead.
    pub fn flush_news(&self) {
        if !self.is_all_local() {
            self.post.flush(LONGEST_GOODBYE);
        }
    }
}
