//! This rank's allocations that its peers have mapped, so that collectives need no staging.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;

use super::owner::RankMemory;
use super::peer_mapper::{PeerMapper, Starts};
use super::reaper::{self, Deferred};
use super::sharing;
use crate::control::ServerAddress;
use crate::error::Result;
use crate::kernel_abi::Address;
use crate::os::Token;

/// One allocation. Every registered buffer in it holds this, and so do the groups and graphs that
/// use one. Dropping it calls no runtime and never waits; the peers unmap it later.
pub struct Registration {
    mapper: Weak<PeerMapper>,
    pub(super) number: u64,
    /// Where the allocation begins on this rank.
    pub(super) allocation: Address,
    /// Empty until every peer has mapped it.
    pub(super) starts: Starts,
    /// See [`sharing::Exported::hold`].
    _hold: Arc<Deferred>,
}

impl Registration {
    /// Where `rank` sees an address in the allocation.
    pub(super) fn seen_by(&self, rank: usize, address: Address) -> Address {
        self.starts.get().map_or(0, |starts| starts[rank] + (address - self.allocation))
    }
}

/// A direct call succeeds only once every peer is done with this rank's buffers. So the peers can
/// unmap as soon as the calls that this rank has issued so far have ended.
impl Drop for Registration {
    fn drop(&mut self) {
        let (mapper, number, mut issued) = (self.mapper.clone(), self.number, None);
        reaper::do_later(move || {
            let Some(mapper) = mapper.upgrade() else { return true };
            let health = &mapper.memory.health;
            // A busy rank may never be seen idle, but the start of a later call proves as much.
            issued = health.collectives_issued().map(|now| issued.unwrap_or(now));
            let has_ended = issued.is_some_and(|issued| health.collectives_begun() > issued)
                || mapper.memory.is_seen_idle();
            // After a failure a peer may still be in the call. It unmaps when it leaves.
            let has_failed = health.has_left() || health.has_fault();
            if has_ended && !has_failed {
                mapper.ask_to_unmap(number);
            }
            has_ended || has_failed
        });
    }
}

/// One rank's registrations. Peers map whole allocations, so all buffers in one share it.
pub struct RegCache {
    mapper: Arc<PeerMapper>,
    /// By the allocation's serial number and start.
    known: Mutex<HashMap<(u64, Address), Weak<Registration>>>,
}

impl RegCache {
    /// No rank may register until all have opened theirs.
    pub fn open(
        name: Token,
        rank: usize,
        addresses: Arc<[ServerAddress]>,
        memory: Arc<RankMemory>,
    ) -> Result<Self> {
        let mapper = PeerMapper::open(name, rank, addresses, memory)?;
        Ok(Self { mapper, known: Mutex::default() })
    }

    /// Has the peers map the allocation that holds `buffer`, unless they have done so.
    pub fn register(&self, buffer: &Range<Address>) -> Result<Arc<Registration>> {
        let exported = sharing::export(&*self.mapper.memory.device, buffer)?;
        let (serial, start) = (exported.export.serial, exported.start);
        let mut known = self.known.lock();
        let registration = match known.get(&(serial, start)).and_then(Weak::upgrade) {
            Some(registration) => registration,
            None => {
                let fresh = self.create(start, exported.hold.clone());
                self.mapper.ask_to_map(fresh.number, exported, fresh.starts.clone())?;
                known.retain(|_, registration| registration.strong_count() > 0);
                known.insert((serial, start), Arc::downgrade(&fresh));
                fresh
            }
        };
        drop(known);
        self.mapper.await_answers(registration.number);
        Ok(registration)
    }

    /// A registration for which no peer has been asked to map anything.
    pub(super) fn create(&self, allocation: Address, _hold: Arc<Deferred>) -> Arc<Registration> {
        let (mapper, number) = (Arc::downgrade(&self.mapper), self.mapper.next_number());
        Arc::new(Registration { mapper, number, allocation, starts: Starts::default(), _hold })
    }

    /// Lets later buffers in the allocation use a window's mappings too.
    pub(super) fn remember(&self, serial: u64, registration: &Arc<Registration>) {
        let mut known = self.known.lock();
        known.retain(|_, registration| registration.strong_count() > 0);
        known.entry((serial, registration.allocation)).or_insert(Arc::downgrade(registration));
    }
}
