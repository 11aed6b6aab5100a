//! Warns of a graph whose buffer has been replaced by other memory at the same address. Its peers
//! would go on reading the old memory.
//!
//! No runtime tells of a free, or of which graph is replayed. So this only looks now and then, and
//! cannot fail a call: such a graph may just never have been destroyed.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

use super::graph_hold::GraphHold;
use super::launches::Launches;
use super::reaper;
use super::sharing::Allocation;
use crate::device::Device;
use crate::kernel_abi::Address;
use crate::log;
use crate::os::PerProcess;

const PERIOD: Duration = Duration::from_secs(1);

struct WatchedHold {
    hold: Weak<GraphHold>,
    rank: Weak<Launches>,
    /// How many calls the rank had run with no staging when this was last looked at.
    direct_calls: u64,
    replaced: Option<Address>,
}

/// What the reaper's task has yet to take over, while there is such a task.
static NEW_HOLDS: PerProcess<Mutex<Option<Vec<WatchedHold>>>> = PerProcess::new();

/// For as long as a graph has `hold`.
pub fn watch_graph_memory(hold: &Arc<GraphHold>, rank: &Arc<Launches>) {
    let (hold, direct_calls) = (Arc::downgrade(hold), rank.health.direct_calls());
    let fresh = WatchedHold { hold, rank: Arc::downgrade(rank), direct_calls, replaced: None };
    let mut new_holds = NEW_HOLDS.get().lock();
    if let Some(holds) = &mut *new_holds {
        return holds.push(fresh);
    }
    *new_holds = Some(vec![fresh]);
    let (mut watched, mut looked_at) = (Vec::new(), Instant::now());
    reaper::do_later(move || {
        if looked_at.elapsed() < PERIOD {
            return false;
        }
        let mut seen = HashSet::new();
        watched.extend(NEW_HOLDS.get().lock().iter_mut().flat_map(std::mem::take));
        watched.retain_mut(|it| it.look(&mut seen).is_some());
        looked_at = Instant::now();
        let mut new_holds = NEW_HOLDS.get().lock();
        new_holds.take_if(|holds| holds.is_empty() && watched.is_empty()).is_some()
    });
}

impl WatchedHold {
    /// Gives nothing once there is no more to watch. `seen` has the registrations of this round.
    fn look(&mut self, seen: &mut HashSet<usize>) -> Option<()> {
        let (hold, rank) = (self.hold.upgrade()?, self.rank.upgrade()?);
        let direct_calls = rank.health.direct_calls();
        let has_run = std::mem::replace(&mut self.direct_calls, direct_calls) != direct_calls;
        if !has_run || !seen.insert(Arc::as_ptr(&hold.0).addr()) {
            return Some(());
        }
        let Some(address) = self.replaced else {
            let replaced = hold.0.allocations.iter().find(|it| is_replaced(it, &*rank.device));
            self.replaced = replaced.map(|it| it.range.start);
            return Some(());
        };
        if log::first_time("a graph's memory was replaced") {
            log::alert!(
                "the memory at {address:#x} was freed and allocated anew while a graph that uses it \
                 lives. A replay of that graph gives wrong results, since the peers read the old \
                 memory; capture it again, or set NCCL_GRAPH_REGISTER=0"
            );
        }
        None
    }
}

fn is_replaced(allocation: &Allocation, device: &dyn Device) -> bool {
    let successor = || device.peer_memory()?.identity(allocation.range.start).ok()?;
    !allocation.is_live(device) && successor().is_some()
}
