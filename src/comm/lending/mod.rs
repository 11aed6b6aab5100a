//! Lends registered buffers to the local ranks, so that collectives need no staging.
//!
//! Registration is local. The lender asks each peer to map its buffer, and the peer answers, from a
//! thread of its own, with the address at which it did. Only then does the lender offer the buffer
//! in its calls, as those addresses. It recalls the buffer once no call of its own can offer it
//! any more: a direct call succeeds only when every peer is done with the buffers. After a failure
//! there is no recall. Peers map whole allocations, so all buffers in one share a loan.

mod borrowed;
mod loan;
mod registry;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use rustix_futex_sync::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

pub use borrowed::PeerMappings;
pub use loan::Registration;
pub use registry::{Lent, forget_all, forget_allocation, lend, withdraw};

use super::{gate, reaper};
use crate::control::{self, ControlEndpoint, Handler, Loss, SharedFiles, Topic};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::log;
use crate::os::{self, Token};

#[derive(Serialize, Deserialize)]
enum Message {
    Lend { loan: u64, offer: Token, bytes: u64 },
    Mapped { loan: u64, start: Result<Address> },
    Recall { loan: u64 },
}

const PATIENCE: Duration = Duration::from_secs(1);

/// Where each rank has a lent allocation, once all have it.
type Starts = Arc<OnceLock<Vec<Address>>>;

/// A loan that some peer has yet to answer.
struct Pending {
    _offer: SharedFiles,
    starts: Vec<Option<Address>>,
    outcome: Starts,
}

#[derive(Default)]
struct Ledger {
    loans_made: u64,
    pending: HashMap<u64, Pending>,
    /// A loan that was not answered in time. While it is pending, no other is waited for.
    overdue: u64,
    /// A peer is gone, so no loan can be answered.
    is_closed: bool,
}

/// One rank's dealings with its peers.
pub struct RegCache {
    own: Weak<Self>,
    rank: usize,
    addresses: Arc<[control::ServerAddress]>,
    post: OnceLock<ControlEndpoint>,
    ledger: Mutex<Ledger>,
    settled: Condvar,
    /// By the allocation's serial number and start.
    loans: Mutex<HashMap<(u64, Address), Weak<Registration>>>,
    borrowed: Arc<PeerMappings>,
}

impl RegCache {
    /// No rank may lend until all have opened theirs.
    pub fn open(
        name: Token,
        rank: usize,
        addresses: Arc<[control::ServerAddress]>,
        borrowed: Arc<PeerMappings>,
    ) -> Result<Arc<Self>> {
        let (post, ledger, settled, loans) = Default::default();
        let reg_cache = Arc::new_cyclic(|own| Self {
            own: own.clone(),
            rank,
            addresses,
            post,
            ledger,
            settled,
            loans,
            borrowed,
        });
        let handler = Arc::downgrade(&reg_cache);
        let post =
            ControlEndpoint::open(name, Topic::Loans, rank, reg_cache.addresses.clone(), handler)?;
        reg_cache.post.get_or_init(|| post);
        Ok(reg_cache)
    }

    /// Asks every peer to map an allocation. Returns the loan's number.
    fn ask(&self, offer: SharedFiles, start: Address, bytes: u64, outcome: Starts) -> Result<u64> {
        let mut ledger = self.ledger.lock();
        if ledger.is_closed {
            return Err(Error::usage("a rank has left the communicator"));
        }
        ledger.loans_made += 1;
        let (loan, token) = (ledger.loans_made, offer.token());
        let starts = (0..self.addresses.len()).map(|rank| (rank == self.rank).then_some(start));
        ledger.pending.insert(loan, Pending { _offer: offer, starts: starts.collect(), outcome });
        drop(ledger);
        self.tell_all(&Message::Lend { loan, offer: token, bytes });
        Ok(loan)
    }

    /// Waits a moment, so that a graph which is captured next already uses the loan.
    fn await_answers(&self, loan: u64) {
        let is_worthwhile = |ledger: &mut Ledger| {
            ledger.pending.contains_key(&loan) && !ledger.pending.contains_key(&ledger.overdue)
        };
        let (mut ledger, outcome) =
            self.settled.wait_timeout_while(self.ledger.lock(), PATIENCE, is_worthwhile);
        if outcome.timed_out() {
            ledger.overdue = loan;
        }
    }

    fn recall(&self, loan: u64) {
        let unanswered = self.ledger.lock().pending.remove(&loan);
        drop(unanswered);
        self.tell_all(&Message::Recall { loan });
    }

    fn tell(&self, peer: usize, message: &Message) {
        self.post.get().inspect(|post| post.send(peer, message));
    }

    fn tell_all(&self, message: &Message) {
        let peers = (0..self.addresses.len()).filter(|&peer| peer != self.rank);
        peers.for_each(|peer| self.tell(peer, message));
    }

    /// The lender may be slow to hand its memory over, so a new thread waits for that. Only the
    /// reaper's may then call the runtime behind the application's back.
    fn borrow(&self, lender: usize, loan: u64, offer: Token, bytes: u64) {
        let Some(&address) = self.addresses.get(lender) else { return };
        self.borrowed.expect(lender, loan);
        let reg_cache = self.own.clone();
        let fetch = move || {
            let is_open = || match reg_cache.strong_count() {
                0 => Err(Error::usage("the communicator was destroyed")),
                _ => Ok(()),
            };
            let fetched = control::fetch(&format!("rank {lender}"), &address, offer, &is_open);
            reaper::do_later(move || {
                let wanted = reg_cache
                    .upgrade()
                    .filter(|reg_cache| reg_cache.borrowed.is_expected(lender, loan));
                let Some(reg_cache) = wanted else { return true };
                // A mapping keeps its memory alive until it is freed. Meanwhile calls are staged.
                !reaper::is_backlogged()
                    && gate::map_if_safe(|| {
                        let map =
                            |[file]: [_; 1]| reg_cache.borrowed.map(lender, loan, &file, bytes);
                        let start = fetched.clone().and_then(map);
                        reg_cache.tell(lender, &Message::Mapped { loan, start });
                    })
            });
        };
        if let Err(error) = os::spawn("borrower", fetch) {
            self.tell(lender, &Message::Mapped { loan, start: Err(error) });
        }
    }

    fn note_answer(&self, peer: usize, loan: u64, start: Result<Address>) {
        let mut ledger = self.ledger.lock();
        let Some(pending) = ledger.pending.get_mut(&loan) else { return };
        match (start, pending.starts.get_mut(peer)) {
            (Ok(start), Some(entry)) => {
                *entry = Some(start);
                let Some(starts) = pending.starts.iter().copied().collect() else { return };
                pending.outcome.get_or_init(|| starts);
            }
            (Ok(_), None) => return,
            (Err(cause), _) => log::warning!(
                "rank {peer} cannot map a buffer that rank {} registered, so calls on it are \
                 staged: {cause}",
                self.rank
            ),
        }
        let answered = ledger.pending.remove(&loan);
        drop(ledger);
        self.settled.notify_all();
        drop(answered);
    }
}

impl Handler for RegCache {
    fn hear(&self, from: usize, message: &[u8]) {
        match control::decode(message) {
            Some(Message::Lend { loan, offer, bytes }) => self.borrow(from, loan, offer, bytes),
            Some(Message::Mapped { loan, start }) => self.note_answer(from, loan, start),
            Some(Message::Recall { loan }) => self.borrowed.give_back(from, loan),
            None => {}
        }
    }

    fn lost(&self, _: usize, _: Loss) {
        let closed = Ledger { is_closed: true, ..Ledger::default() };
        let unanswered = std::mem::replace(&mut *self.ledger.lock(), closed);
        self.settled.notify_all();
        drop(unanswered);
    }
}
