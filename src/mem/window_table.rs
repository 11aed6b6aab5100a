//! One rank's windows by their ids, as the proxy of one-sided calls finds them.

use std::any::Any;
use std::collections::HashMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};

use rustix_futex_sync::{Mutex, RwLock};

use super::gin_handle::GinTag;
use super::owner::{RankMemory, Share};
use super::reaper;
use crate::error::{Error, Result};
use crate::health::SignalArea;
use crate::kernel_abi::Address;
use crate::os::{Mapping, PerProcess};

/// Never 0, never reused in a communicator, and the same on all its ranks.
pub type WindowId = u32;

/// A window as a transport takes it.
pub type NicView = Arc<dyn Any + Send + Sync>;

/// This rank's part of a window. `start` stays valid even if the application frees its buffer.
pub struct WindowMemory {
    pub id: WindowId,
    /// Where the runtime's copies see the first byte.
    pub start: Address,
    /// Where the application sees it. Windows on the same memory agree in this.
    pub origin: Address,
    /// By rank.
    pub(super) sizes: Vec<u64>,
    /// Whether each put must be visible before the next begins to land.
    pub is_strict: bool,
    /// Present in a window that holds only signals.
    pub on_host: Option<Arc<Mapping>>,
    /// Absent if the network's data is staged.
    pub for_nic: Mutex<Option<NicView>>,
    pub(super) _share: Share,
}

impl WindowMemory {
    pub fn bytes_of(&self, rank: usize) -> u64 {
        self.sizes.get(rank).copied().unwrap_or(0)
    }

    /// Checks that the range lies in the part of `rank`.
    pub fn check(&self, rank: usize, offset: u64, bytes: u64) -> Result<()> {
        let size = self.bytes_of(rank);
        if offset.checked_add(bytes).is_none_or(|end| end > size) {
            return Err(Error::argument(format!(
                "{bytes} bytes at offset {offset} lie outside rank {rank}'s window of {size} bytes; \
                 check the offset and the count"
            )));
        }
        Ok(())
    }
}

/// The windows that a transport may use, each after the start of its allocation.
type ExposedWindows = Vec<(Address, Weak<WindowMemory>)>;

static EXPOSED: PerProcess<Mutex<ExposedWindows>> = PerProcess::new();

/// Before an allocation is freed. A NIC knows a window by the application's addresses, which the
/// next allocation may take.
pub(super) fn forget_allocation(start: Address) {
    let freed: Vec<_> = EXPOSED.get().lock().extract_if(.., |it| it.0 == start).collect();
    freed.iter().filter_map(|it| it.1.upgrade()).for_each(|it| *it.for_nic.lock() = None);
}

#[derive(Default)]
pub struct WindowTable {
    pub gin_tag: GinTag,
    all: RwLock<HashMap<WindowId, Arc<WindowMemory>>>,
    last_id: AtomicU32,
    /// Of the launches that involve the proxy: how many were eager, and whether any was captured.
    launches: AtomicU64,
    has_graphs: AtomicBool,
    /// How many signals of local peers' kernels waits have asked for, by their word in the status
    /// page. That says nothing once a wait has been captured.
    awaited: Mutex<HashMap<usize, u64>>,
    has_captured_waits: AtomicBool,
}

impl WindowTable {
    /// Ranks may open windows in different orders, so they all take rank 0's proposal.
    pub(super) fn propose_id(&self) -> WindowId {
        self.last_id.fetch_add(1, Relaxed).wrapping_add(1)
    }

    pub fn find(&self, id: WindowId) -> Result<Arc<WindowMemory>> {
        self.all.read().get(&id).cloned().ok_or_else(|| {
            Error::argument(format!(
                "window {id} is not registered; deregister a window only after its puts have arrived"
            ))
        })
    }

    /// A window that goes stays open for the launches before. Returns `OneSidedArguments::number`.
    pub fn note_launch(&self, is_captured: bool) -> u64 {
        self.has_graphs.fetch_or(is_captured, Relaxed);
        if is_captured { 0 } else { self.launches.fetch_add(1, Relaxed) + 1 }
    }

    /// A local peer may put into a window that goes until the waits before have their signals.
    pub fn note_direct_wait(&self, word: usize, signals: u64) {
        *self.awaited.lock().entry(word).or_default() += signals;
    }

    pub fn note_captured_wait(&self) {
        self.has_captured_waits.store(true, Relaxed);
    }

    pub(super) fn open(
        self: &Arc<Self>,
        memory: WindowMemory,
        allocation: Address,
        rank: &Arc<RankMemory>,
    ) -> OpenWindow {
        let memory = Arc::new(memory);
        if memory.for_nic.lock().is_some() {
            let mut exposed = EXPOSED.get().lock();
            exposed.retain(|it| it.1.strong_count() > 0);
            exposed.push((allocation, Arc::downgrade(&memory)));
        }
        self.all.write().insert(memory.id, memory.clone());
        OpenWindow { memory, table: Arc::downgrade(self), rank: Arc::downgrade(rank) }
    }
}

/// Peers may put into the window while this lives. Dropping it calls no runtime and never waits.
pub(super) struct OpenWindow {
    pub memory: Arc<WindowMemory>,
    table: Weak<WindowTable>,
    rank: Weak<RankMemory>,
}

impl Drop for OpenWindow {
    fn drop(&mut self) {
        let Some(table) = self.table.upgrade() else { return };
        let (launches, has_graphs) = (table.launches.load(Relaxed), table.has_graphs.load(Relaxed));
        let awaited = table.awaited.lock().clone();
        let (table, rank, id) = (self.table.clone(), self.rank.clone(), self.memory.id);
        // Only the runtime can tell whether a replay has ended, and only the reaper may ask it.
        let try_close = move |may_ask: bool| {
            let Some(table) = table.upgrade() else { return true };
            let rank = rank.upgrade().filter(|rank| !rank.health.has_left());
            let reaches = |rank: &RankMemory, word: usize, count: u64| {
                rank.health.signals.word(word).load(Acquire) >= count
            };
            let is_used = |rank: &Arc<RankMemory>| {
                !reaches(rank, SignalArea::ENDED, launches)
                    || (has_graphs && !(may_ask && rank.is_seen_idle()))
            };
            if table.all.read().contains_key(&id) && rank.as_ref().is_some_and(is_used) {
                return false;
            }
            table.all.write().remove(&id);
            // Local peers' kernels write through their own mappings, so only their hosts can refuse.
            rank.filter(|_| !table.has_captured_waits.load(Relaxed)).is_none_or(|rank| {
                let is_over = awaited.iter().all(|(&word, &count)| reaches(&rank, word, count));
                is_over.then(|| rank.health.note_closed(id)).is_some()
            })
        };
        if !try_close(false) {
            reaper::do_later(move || try_close(true));
        }
    }
}

/// Words of host memory that peers' puts can name as signals, and that kernels can read.
pub struct HostWindow {
    pub id: WindowId,
    /// Where kernels see it.
    pub address: Address,
    pub(super) _open: OpenWindow,
}
