//! Fails a rank that replays a graph whose buffer was freed. With new memory at the same address
//! nothing would fault, but the peers would go on reading the old.
//!
//! No runtime tells of a free, so the reaper looks now and then. That alone is no error, since the
//! graph may never run again. A replay shows only by its calls' signatures, so where another graph
//! or an eager call has the same ones, there is only a warning.

use std::any::Any;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

use super::launches::Launches;
use super::reaper;
use super::registration::Registration;
use super::sharing::Allocation;
use crate::error::Error;
use crate::health::{CallMark, Health};
use crate::kernel_abi::{Access, Address, CollectiveOp};
use crate::log;
use crate::os::PerProcess;

const PERIOD: Duration = Duration::from_millis(300);

/// One rank's part in a graph.
struct WatchedGraph {
    rank: Weak<Launches>,
    alive: Weak<dyn Any + Send + Sync>,
    /// Each with whether the rank's other graphs lack it. One that has ended counts if it was
    /// captured later, since this one's executable may have been updated from it.
    signatures: HashMap<u64, bool>,
    /// Where the buffers begin that peers may read.
    allocations: Vec<Allocation>,
    /// One that has been freed, and the rank's calls when the reaper last looked.
    freed: Option<(Address, CallMark)>,
}

#[derive(Default)]
struct WatchedGraphs {
    graphs: Vec<WatchedGraph>,
    has_task: bool,
}

static WATCHED: PerProcess<Mutex<WatchedGraphs>> = PerProcess::new();

/// For each captured launch. `alive` lasts as long as its graph does.
pub fn watch_graph(
    rank: &Arc<Launches>,
    alive: &Weak<dyn Any + Send + Sync>,
    ops: &[CollectiveOp],
    registrations: &[Arc<Registration>],
) {
    let WatchedGraphs { graphs, has_task } = &mut *WATCHED.get().lock();
    let known = graphs.iter().rposition(|graph| graph.alive.ptr_eq(alive));
    let mut graph = known.map(|index| graphs.remove(index)).unwrap_or_else(|| {
        graphs.retain(|graph| graph.alive.strong_count() > 0);
        let (rank, alive) = (Arc::downgrade(rank), alive.clone());
        WatchedGraph {
            rank,
            alive,
            signatures: HashMap::new(),
            allocations: Vec::new(),
            freed: None,
        }
    });
    for op in ops {
        graph.signatures.entry(op.signature).or_insert_with(|| {
            let others = graphs.iter_mut().filter(|other| other.rank.ptr_eq(&graph.rank));
            let shared = others.filter_map(|other| other.signatures.get_mut(&op.signature));
            shared.map(|is_own| *is_own = false).count() == 0
        });
        let is_read = |it: &&Allocation| {
            op.access == Access::Registered
                && (it.range.contains(&op.input) || it.range.contains(&op.output))
        };
        for allocation in registrations.iter().flat_map(|it| &it.allocations).filter(is_read) {
            if !graph.allocations.iter().any(|known| known.range == allocation.range) {
                graph.allocations.push(allocation.clone());
            }
        }
    }
    let needs_task = !graph.allocations.is_empty() && !*has_task;
    graphs.push(graph);
    if needs_task {
        *has_task = true;
        let mut looked_at = Instant::now();
        reaper::do_later(move || {
            looked_at.elapsed() >= PERIOD && {
                looked_at = Instant::now();
                !look_at_all()
            }
        });
    }
}

/// Returns whether any graph is left to watch.
fn look_at_all() -> bool {
    let WatchedGraphs { graphs, has_task } = &mut *WATCHED.get().lock();
    graphs.retain(|graph| graph.alive.strong_count() > 0);
    // Many graphs share a few allocations.
    let mut live = HashSet::new();
    for graph in graphs.iter_mut().filter(|graph| !graph.allocations.is_empty()) {
        let Some(rank) = graph.rank.upgrade().filter(|it| !it.health.has_left()) else { continue };
        let is_freed = |it: &&Allocation| {
            let key = (rank.device.info().ordinal, it.range.start, it.serial);
            !(live.contains(&key) || it.is_live(&*rank.device) && live.insert(key))
        };
        let address = match graph.freed {
            Some((address, _)) => Some(address),
            None => graph.allocations.iter().find(is_freed).map(|it| it.range.start),
        };
        let freed = address.map(|address| (address, rank.health.mark_calls()));
        if let Some((address, since)) = std::mem::replace(&mut graph.freed, freed) {
            graph.judge(&rank.health, address, since);
        }
    }
    *has_task = graphs.iter().any(|graph| !graph.allocations.is_empty());
    *has_task
}

impl WatchedGraph {
    fn judge(&self, health: &Health, address: Address, since: CallMark) {
        const REMEDY: &str = "the peers still read the old memory there, so its results are wrong; \
                              capture it again, or set NCCL_GRAPH_REGISTER=0";
        let mut begun = health.signatures_beside_direct_calls(since);
        begun.retain(|signature| self.signatures.contains_key(signature));
        let is_proof = |it: &u64| self.signatures[it] && !health.may_have_issued(*it, since);
        if begun.iter().any(is_proof) {
            health.fail(Error::usage(format!(
                "a graph was replayed after its buffer at {address:#x} was freed: {REMEDY}"
            )));
        } else if !begun.is_empty() && log::first_time("a graph's buffer was freed") {
            log::alert!(
                "a graph whose buffer at {address:#x} was freed still exists, and calls like its own \
                 have run. If they were its replays, {REMEDY}"
            );
        }
    }
}
