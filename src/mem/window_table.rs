//! One rank's windows by their ids, as the proxy of one-sided calls finds them.

use std::any::Any;
use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Weak};

use rustix_futex_sync::RwLock;

use super::owner::{RankMemory, Share};
use super::reaper;
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::os::Mapping;

/// Never 0, never reused in a communicator, and the same on all its ranks.
pub type WindowId = u32;

/// A window as a transport takes it.
pub type NicView = Arc<dyn Any + Send + Sync>;

/// This rank's part of a window. It stays valid even if the application frees its buffer.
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
    pub for_nic: Option<NicView>,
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

#[derive(Default)]
pub struct WindowTable {
    all: RwLock<HashMap<WindowId, Arc<WindowMemory>>>,
    last_id: AtomicU32,
    has_calls: AtomicBool,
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

    /// From now on, a window that goes stays open for the launches that were made before.
    pub fn note_call(&self) {
        self.has_calls.store(true, Relaxed);
    }

    pub(super) fn open(
        self: &Arc<Self>,
        memory: WindowMemory,
        rank: &Arc<RankMemory>,
    ) -> OpenWindow {
        let memory = Arc::new(memory);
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
        let (table, rank, id) = (self.table.clone(), self.rank.clone(), self.memory.id);
        let has_calls = table.upgrade().is_some_and(|table| table.has_calls.load(Relaxed));
        let may_run = |rank: &RankMemory| rank.launches.is_some() && !rank.health.has_left();
        let close = move || drop(table.upgrade().map(|table| table.all.write().remove(&id)));
        if !has_calls || !rank.upgrade().is_some_and(|rank| may_run(&rank)) {
            return close();
        }
        reaper::do_later(move || {
            let is_over = rank.upgrade().is_none_or(|rank| !may_run(&rank) || rank.is_seen_idle());
            is_over.then(&close).is_some()
        });
    }
}

/// Words of host memory that peers' puts can name as signals, and that kernels can read.
pub struct HostWindow {
    pub id: WindowId,
    /// Where kernels see it.
    pub address: Address,
    pub mapping: Arc<Mapping>,
    pub(super) _open: OpenWindow,
}
