//! The links that must connect before a rank's next launch.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

use super::net_fifo::NetFifo;
use crate::health::{Health, PeerStatus};
use crate::log;
use crate::settings::Settings;

pub struct AwaitedLinks {
    /// Each with when to name its peer, unless that has been done.
    fifos: Mutex<Vec<(Arc<NetFifo>, Option<Instant>)>>,
    /// Spares a launch the lock.
    has_any: AtomicBool,
    patience: Duration,
}

impl AwaitedLinks {
    pub fn new(settings: &Settings) -> Self {
        let patience = settings.stall_warning.min(settings.timeout.unwrap_or(Duration::MAX) / 2);
        Self { fifos: Mutex::default(), has_any: false.into(), patience }
    }

    pub fn add(&self, fifo: &Arc<NetFifo>) {
        if fifo.is_connecting() {
            self.fifos.lock().push((fifo.clone(), Instant::now().checked_add(self.patience)));
            self.has_any.store(true, Relaxed);
        }
    }

    /// A link that has failed does not count, nor one whose peer is lost: the kernel reports those.
    pub fn is_any_connecting(&self, rank: usize, health: &Health) -> bool {
        if !self.has_any.load(Relaxed) {
            return false;
        }
        let is_lost =
            |peer| matches!(health.peer_status(peer), PeerStatus::Died | PeerStatus::Lost);
        let mut fifos = self.fifos.lock();
        fifos.retain(|(fifo, _)| fifo.is_connecting() && !is_lost(fifo.key.peer));
        if let Some((fifo, Some(due))) = fifos.first()
            && Instant::now() >= *due
        {
            log::alert!(
                "rank {rank} waits for the net plugin to connect it with {}; check that this \
                 process runs, and that no kernel of either rank waits for the call",
                health.who(fifo.key.peer)
            );
            fifos.iter_mut().for_each(|(_, due)| *due = None);
        }
        self.has_any.store(!fifos.is_empty(), Relaxed);
        !fifos.is_empty()
    }
}
