//! How local ranks tell each other that they are done with each other's memory.
//!
//! A rank sets its bit in each peer's page. So a rank that has left needs only its own page, and
//! knows when nobody will touch that again.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

use super::Health;
use super::page::StatusPage;
use crate::os::Liveness;

// A page's release words. Each has a bit for each local rank.
/// Its kernels have ended, and it reads no page any more.
const STOPPED: usize = 0;
/// It maps none of this rank's memory either.
const UNMAPPED: usize = 1;

/// A process is seen to be dead a moment before the driver ends its kernels.
const KERNELS_OUTLIVE_A_DEATH_BY: Duration = Duration::from_secs(5);

/// The ranks with which memory was shared in one communicator.
pub trait MemorySharers: Send + Sync {
    /// Whether none of them will touch it again, so that it can be reused.
    fn have_stopped(&self) -> bool;
    /// Whether none of them maps it, so that it can be freed.
    fn have_unmapped(&self) -> bool;
}

/// Keeps a peer from freeing what this process has imported.
pub type Claim = Arc<dyn Any + Send + Sync>;

/// The peers of a rank that has left, and a claim on the memory of each, by rank.
type RetiredPeers = (Arc<dyn MemorySharers>, Vec<(usize, Claim)>);

impl Health {
    /// Once this rank's kernels have ended for good. It fails while another thread holds `self`.
    pub fn retire(self: Arc<Self>) -> Result<RetiredPeers, Arc<Self>> {
        let Self { own, local, ranks_on_host, rank, .. } = Arc::try_unwrap(self)?;
        let bit = 1 << ranks_on_host.partition_point(|&other| other < rank);
        let (mut mapping, mut claims) = (Vec::new(), Vec::new());
        for peer in local {
            peer.page.release_words()[STOPPED].fetch_or(bit, Release);
            mapping.push((1 << peer.local_rank, peer.liveness));
            claims.push((peer.rank, Arc::new(UnmappedOnDrop(peer.page, bit)) as Claim));
        }
        Ok((Arc::new(Mutex::new(ReleaseWatch { page: Some(own), mapping, death: None })), claims))
    }
}

/// A peer's page, and this rank's bit in it.
struct UnmappedOnDrop(StatusPage, u64);

impl Drop for UnmappedOnDrop {
    fn drop(&mut self) {
        self.0.release_words()[UNMAPPED].fetch_or(self.1, Release);
    }
}

struct ReleaseWatch {
    /// This rank's, until it has no more to tell.
    page: Option<StatusPage>,
    /// The peers that may still map this rank's memory, each with its bit.
    mapping: Vec<(u64, Liveness)>,
    /// When a peer was last found to have died before it stopped.
    death: Option<Instant>,
}

impl ReleaseWatch {
    /// Returns the bits of the peers that have stopped.
    fn update(&mut self) -> u64 {
        let Some(page) = &self.page else { return u64::MAX };
        let [unmapped, stopped] =
            [UNMAPPED, STOPPED].map(|at| page.release_words()[at].load(Acquire));
        self.mapping.retain(|(bit, liveness)| {
            let is_dead = liveness.is_dead();
            if is_dead && stopped & bit == 0 {
                self.death = Some(Instant::now());
            }
            !is_dead && unmapped & bit == 0
        });
        self.page.take_if(|_| self.mapping.is_empty());
        stopped
    }
}

impl MemorySharers for Mutex<ReleaseWatch> {
    fn have_stopped(&self) -> bool {
        let mut watch = self.lock();
        let stopped = watch.update();
        watch.mapping.iter().all(|(bit, _)| stopped & bit != 0)
            && watch.death.is_none_or(|death| death.elapsed() > KERNELS_OUTLIVE_A_DEATH_BY)
    }

    fn have_unmapped(&self) -> bool {
        let mut watch = self.lock();
        watch.update();
        watch.mapping.is_empty()
    }
}
