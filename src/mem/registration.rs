//! This rank's allocations that its peers have mapped, so that collectives need no staging.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;

use super::owner::RankMemory;
use super::peer_mapper::{PeerMapper, Starts};
use super::reaper::{self, Deferred};
use super::sharing::{self, Allocation, AllocationKind, Exported};
use crate::control::ServerAddress;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::log;
use crate::os::Token;
use crate::settings::Settings;

/// One allocation, or several side by side. Every registered buffer in it holds this, and so do the
/// groups and graphs that use one. Dropping it calls no runtime and never waits; the peers unmap it
/// later.
pub struct Registration {
    mapper: Weak<PeerMapper>,
    pub(super) number: u64,
    /// On this rank.
    range: Range<Address>,
    pub(super) allocations: Vec<Allocation>,
    /// Empty until every peer has mapped it.
    pub(super) starts: Starts,
    /// Whether the reaper keeps it for graphs that have ended.
    pub(super) is_watched: AtomicBool,
    /// See [`Exported::hold`].
    _hold: Arc<Deferred>,
}

impl Registration {
    /// Where `rank` sees an address in the allocation.
    pub(super) fn seen_by(&self, rank: usize, address: Address) -> Address {
        self.starts.get().map_or(0, |starts| starts[rank] + (address - self.range.start))
    }

    /// Whether `buffer` lies in it, and not in later memory at the same addresses.
    fn holds(&self, buffer: &Range<Address>, device: &dyn Device) -> bool {
        let is_under =
            |it: &&Allocation| it.range.start < buffer.end && buffer.start < it.range.end;
        (self.range.start <= buffer.start && buffer.end <= self.range.end)
            && self.allocations.iter().filter(is_under).all(|it| it.is_live(device))
    }

    /// Whether the rank has any graph, and all of the memory is still there.
    pub(super) fn may_be_replayed(&self) -> bool {
        self.mapper.upgrade().is_some_and(|mapper| {
            mapper.memory.launches.as_ref().is_some_and(|launches| launches.are_in_graphs())
                && self.holds(&self.range, &*mapper.memory.device)
        })
    }

    /// Whether it is plain memory of the application's that has been freed.
    pub(super) fn was_freed(&self, device: &dyn Device) -> bool {
        let is_foreign = |it: &&Allocation| it.kind == AllocationKind::ForeignPlain;
        self.allocations.iter().filter(is_foreign).any(|it| !it.is_live(device))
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
    rank: usize,
    /// By start and number.
    known: Mutex<BTreeMap<(Address, u64), Weak<Registration>>>,
    /// Whether any two ranks are in one process.
    shares_process: bool,
    graph_register: bool,
}

impl RegCache {
    /// No rank may register until all have opened theirs.
    pub fn open(
        name: Token,
        rank: usize,
        addresses: Arc<[ServerAddress]>,
        memory: Arc<RankMemory>,
        settings: &Settings,
    ) -> Result<Self> {
        let shares_process =
            (1..addresses.len()).any(|at| addresses[..at].contains(&addresses[at]));
        let (mapper, known) = (PeerMapper::open(name, rank, addresses, memory)?, Mutex::default());
        Ok(Self { mapper, rank, known, shares_process, graph_register: settings.graph_register })
    }

    /// Whether captured calls register their buffers. Ranks in one process map nothing beside a
    /// graph: see `gate`.
    pub fn serves_graphs(&self) -> bool {
        self.graph_register && !self.shares_process
    }

    /// Has the peers map what holds `buffer`, unless they have done so.
    pub fn register(&self, buffer: &Range<Address>) -> Result<Arc<Registration>> {
        self.ask(buffer, false).inspect(|registration| self.await_answers(registration))
    }

    /// The same with no wait. It costs next to nothing if the peers have been asked before.
    pub(super) fn ask(
        &self,
        buffer: &Range<Address>,
        is_captured: bool,
    ) -> Result<Arc<Registration>> {
        let (device, mut known) = (&*self.mapper.memory.device, self.known.lock());
        let before = known.range(..=(buffer.start, u64::MAX)).rev();
        let mut live = before.filter_map(|(_, registration)| registration.upgrade());
        if let Some(registration) = live.find(|it| it.holds(buffer, device)) {
            // The application's own registration may end before the graph does.
            registration.allocations.iter().try_for_each(|it| self.admit(it, is_captured))?;
            return Ok(registration);
        }
        let exported = sharing::export_any(device, buffer)?;
        exported.allocations.iter().try_for_each(|it| self.admit(it, is_captured))?;
        // It may hold freed memory at these addresses, which the peers must unmap first.
        reaper::wake();
        let fresh = self.create(&exported);
        self.mapper.ask_to_map(fresh.number, exported, fresh.starts.clone())?;
        let (rank, Range { start, end }, count) =
            (self.rank, &fresh.range, fresh.allocations.len());
        log::info!(
            Reg,
            "rank {rank} asks its peers to map {start:#x} to {end:#x} (allocations: {count})"
        );
        insert(&mut known, &fresh);
        Ok(fresh)
    }

    fn admit(&self, allocation: &Allocation, is_captured: bool) -> Result<()> {
        let is_expandable = || {
            let peers = self.mapper.memory.device.peer_memory();
            peers.map_or(Ok(false), |it| it.is_expandable_segment(allocation.range.start))
        };
        match allocation.kind {
            // Such a peer has no mapping to keep the memory alive, should this rank abort and free.
            AllocationKind::ForeignPlain if self.shares_process => {
                Err(Error::usage("ranks share a process, and it is not from ncclMemAlloc"))
            }
            // Others put new memory at the same addresses between replays, to let a model sleep.
            AllocationKind::ForeignVirtual if is_captured && !is_expandable()? => {
                Err(Error::usage("it is virtual memory, and no expandable segment of PyTorch's"))
            }
            _ => Ok(()),
        }
    }

    /// See [`PeerMapper::await_answers`].
    pub(super) fn await_answers(&self, registration: &Registration) {
        self.mapper.await_answers(registration.number);
    }

    /// A registration for which no peer has been asked to map anything.
    pub(super) fn create(&self, exported: &Exported) -> Arc<Registration> {
        Arc::new(Registration {
            mapper: Arc::downgrade(&self.mapper),
            number: self.mapper.next_number(),
            range: exported.start..exported.start + exported.export.bytes,
            allocations: exported.allocations.clone(),
            starts: Starts::default(),
            is_watched: AtomicBool::new(false),
            _hold: exported.hold.clone(),
        })
    }

    /// Lets later buffers in the allocation use a window's mappings too.
    pub(super) fn remember(&self, registration: &Arc<Registration>) {
        insert(&mut self.known.lock(), registration);
    }
}

fn insert(known: &mut BTreeMap<(Address, u64), Weak<Registration>>, fresh: &Arc<Registration>) {
    known.retain(|_, registration| registration.strong_count() > 0);
    known.insert((fresh.range.start, fresh.number), Arc::downgrade(fresh));
}
