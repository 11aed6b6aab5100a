//! The messages by which local ranks map and unmap each other's registered allocations.
//!
//! Registering is not collective. A rank asks each peer to map its allocation, and the peer
//! answers, from a thread of its own, with the address at which it did. Once all have answered, the
//! rank's calls can send each peer its own address for the buffer.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use rustix_futex_sync::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::owner::{RankMemory, Use};
use super::sharing::{Export, Exported, Fetched};
use super::{gate, reaper};
use crate::control::{self, ControlEndpoint, Handler, Loss, ServerAddress, SharedFiles, Topic};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::log;
use crate::os::{self, Token};
use crate::settings::Backend;

/// `number` names a registration among those of the rank that made it.
#[derive(Serialize, Deserialize)]
enum MapMessage {
    Map { number: u64, export: Export },
    Mapped { number: u64, start: Result<Address> },
    Unmap { number: u64 },
}

const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a freed buffer's mapping gets to go, before the next at its address is refused.
const LONGEST_BLOCKED: Duration = Duration::from_millis(500);

/// Where each rank has mapped an allocation, once all have.
pub type Starts = Arc<OnceLock<Vec<Address>>>;

/// A request that some peer has yet to answer.
struct MapRequest {
    _files: Vec<SharedFiles>,
    starts: Vec<Option<Address>>,
    outcome: Starts,
}

#[derive(Default)]
struct MapRequests {
    pending: HashMap<u64, MapRequest>,
    /// One that was not answered in time. While it is pending, no other is waited for.
    overdue: u64,
    /// A peer is gone, so none can be answered.
    is_closed: bool,
}

pub struct PeerMapper {
    this: Weak<Self>,
    rank: usize,
    addresses: Arc<[ServerAddress]>,
    endpoint: OnceLock<ControlEndpoint>,
    last_number: AtomicU64,
    requests: Mutex<MapRequests>,
    answered: Condvar,
    pub memory: Arc<RankMemory>,
}

impl PeerMapper {
    pub fn open(
        name: Token,
        rank: usize,
        addresses: Arc<[ServerAddress]>,
        memory: Arc<RankMemory>,
    ) -> Result<Arc<Self>> {
        let (endpoint, last_number, requests, answered) = Default::default();
        let mapper = Arc::new_cyclic(|this| {
            let (this, addresses) = (this.clone(), addresses.clone());
            Self { this, rank, addresses, endpoint, last_number, requests, answered, memory }
        });
        let handler = mapper.this.clone();
        let endpoint = ControlEndpoint::open(name, Topic::Registrations, rank, addresses, handler)?;
        mapper.endpoint.get_or_init(|| endpoint);
        Ok(mapper)
    }

    pub fn next_number(&self) -> u64 {
        self.last_number.fetch_add(1, Relaxed) + 1
    }

    pub fn ask_to_map(&self, number: u64, exported: Exported, outcome: Starts) -> Result<()> {
        let Exported { export, start, files, .. } = exported;
        let mut requests = self.requests.lock();
        if requests.is_closed {
            return Err(Error::usage("a rank has left the communicator"));
        }
        // Nobody would wait for the answers, so the memory could be freed before they come.
        if export.is_foreign() && requests.pending.contains_key(&requests.overdue) {
            return Err(Error::usage("a peer has yet to answer about another buffer"));
        }
        let starts = (0..self.addresses.len()).map(|rank| (rank == self.rank).then_some(start));
        let request = MapRequest { _files: files, starts: starts.collect(), outcome };
        requests.pending.insert(number, request);
        drop(requests);
        self.send_to_all(&MapMessage::Map { number, export });
        Ok(())
    }

    /// Waits a moment, so that a graph which is captured next already uses the registration.
    pub fn await_answers(&self, number: u64) {
        let is_worthwhile = |MapRequests { pending, overdue, .. }: &mut MapRequests| {
            pending.contains_key(&number) && !pending.contains_key(overdue)
        };
        let (mut requests, outcome) =
            self.answered.wait_timeout_while(self.requests.lock(), ANSWER_TIMEOUT, is_worthwhile);
        if outcome.timed_out() {
            requests.overdue = number;
        }
    }

    pub fn ask_to_unmap(&self, number: u64) {
        let unanswered = self.requests.lock().pending.remove(&number);
        drop(unanswered);
        self.send_to_all(&MapMessage::Unmap { number });
    }

    fn send(&self, peer: usize, message: &MapMessage) {
        self.endpoint.get().inspect(|endpoint| endpoint.send(peer, message));
    }

    fn send_to_all(&self, message: &MapMessage) {
        let peers = (0..self.addresses.len()).filter(|&peer| peer != self.rank);
        peers.for_each(|peer| self.send(peer, message));
    }

    /// Has the reaper run `step` until it returns true, or `purpose` has ended. A peer's file or
    /// mapping keeps its memory alive, so none is taken on while many wait to be freed. Meanwhile
    /// calls are staged.
    fn later(this: Weak<Self>, purpose: Use, step: impl Fn(&Self) -> bool + Send + 'static) {
        reaper::do_later(move || {
            let wanted = this.upgrade().filter(|this| this.memory.is_in_use(purpose));
            wanted.is_none_or(|this| !reaper::is_backlogged() && step(&this))
        });
    }

    /// The peer may be slow to hand its file over, so a new thread waits for that. The reaper then
    /// maps it, since no other background thread may call the runtime.
    fn fetch_and_map(&self, peer: usize, number: u64, export: Export) {
        let Some(&address) = self.addresses.get(peer) else { return };
        let (this, purpose) = (self.this.clone(), Use::Registration { peer, number });
        let fetch = move || {
            let is_open = || match this.strong_count() {
                0 => Err(Error::usage("the communicator was destroyed")),
                _ => Ok(()),
            };
            let fetched = export.fetch(&format!("rank {peer}"), &address, &is_open);
            let since = Instant::now();
            Self::later(this, purpose, move |this| {
                let device = &*this.memory.device;
                let is_blocked = fetched.as_ref().is_ok_and(|it| it.is_blocked(device));
                if is_blocked && since.elapsed() < LONGEST_BLOCKED {
                    return false;
                }
                let map = || {
                    let fetched = fetched.as_ref().map_err(Error::clone);
                    let start = fetched.and_then(|fetched| this.map(purpose, &export, fetched));
                    this.send(peer, &MapMessage::Mapped { number, start });
                };
                if export.is_virtual() || device.info().backend == Backend::Cuda {
                    return gate::map_if_safe(map);
                }
                // HSA holds up no launch, but it may wait for the peer.
                map();
                true
            });
        };
        if let Err(error) = os::spawn("mapper", fetch) {
            self.send(peer, &MapMessage::Mapped { number, start: Err(error) });
        }
    }

    /// Returns where the peer's allocation now begins.
    fn map(&self, purpose: Use, export: &Export, fetched: &Fetched) -> Result<Address> {
        let (start, mapped) = export.map(fetched, &*self.memory.device)?;
        let is_wanted = self.memory.add_to_use(purpose, mapped);
        is_wanted.then_some(start).ok_or_else(|| Error::usage("it was deregistered meanwhile"))
    }

    fn note_answer(&self, peer: usize, number: u64, start: Result<Address>) {
        let mut requests = self.requests.lock();
        let Some(request) = requests.pending.get_mut(&number) else { return };
        match (start, request.starts.get_mut(peer)) {
            (Ok(start), Some(entry)) => {
                *entry = Some(start);
                let Some(starts) = request.starts.iter().copied().collect() else { return };
                request.outcome.get_or_init(|| starts);
            }
            (Ok(_), None) => return,
            (Err(cause), _) => log::warning!(
                "rank {peer} cannot map a buffer that rank {} registered, so calls on it are \
                 staged: {cause}",
                self.rank
            ),
        }
        let answered = requests.pending.remove(&number);
        drop(requests);
        self.answered.notify_all();
        drop(answered);
    }
}

impl Handler for PeerMapper {
    fn receive(&self, peer: usize, message: &[u8]) {
        match control::decode(message) {
            Some(MapMessage::Map { number, export }) => {
                // The use begins now, so that a request to unmap can overtake the mapping.
                let purpose = Use::Registration { peer, number };
                self.memory.begin_use(purpose, Vec::new());
                Self::later(self.this.clone(), purpose, move |this| {
                    this.fetch_and_map(peer, number, export.clone());
                    true
                });
            }
            Some(MapMessage::Mapped { number, start }) => self.note_answer(peer, number, start),
            Some(MapMessage::Unmap { number }) => {
                self.memory.end_use(Use::Registration { peer, number })
            }
            None => {}
        }
    }

    fn lost(&self, _: usize, _: Loss) {
        let closed = MapRequests { is_closed: true, ..MapRequests::default() };
        let unanswered = std::mem::replace(&mut *self.requests.lock(), closed);
        self.answered.notify_all();
        drop(unanswered);
    }
}
