//! What one-sided calls and their proxy ask of a rank's health, and tell it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::fence;

use super::Health;
use super::remote_ranks::PeerStatus;
use super::snapshot::RankState;
use crate::os::Mapping;

impl Health {
    /// Records a call, just before its launch.
    pub fn note_one_sided(&self, peer: usize, sending: bool, signature: u64, captured: bool) {
        self.own.recorder().note_one_sided(peer, sending, signature, captured);
    }

    /// A signal has set out for `peer`, or has arrived from it.
    pub fn count_signal(&self, peer: usize, sending: bool) {
        self.signal_flows.lock().entry(peer).or_default()[usize::from(sending)] += 1;
    }

    /// Of any rank of this host, this one too.
    pub fn local_rank_of(&self, rank: usize) -> Option<usize> {
        self.ranks_on_host.binary_search(&rank).ok()
    }

    pub fn page_of(&self, peer: usize) -> Option<Arc<Mapping>> {
        self.local_peer(peer).map(|peer| peer.page.mapping.clone())
    }

    /// As [`Self::peer_status`], for local ranks too.
    pub fn status_of(&self, rank: usize) -> PeerStatus {
        let Some(peer) = self.local_peer(rank) else { return self.peer_status(rank) };
        match peer.page.state() {
            RankState::Live if peer.liveness.is_dead() => PeerStatus::Died,
            RankState::Live => PeerStatus::Live,
            RankState::Finalized | RankState::Destroyed => PeerStatus::Destroyed,
            _ => PeerStatus::Lost,
        }
    }

    /// For a rank that has left: a local peer that may still write into its windows, and whether
    /// that one's process lives. Any other will see that it has left before it writes.
    pub fn writer(&self) -> Option<(usize, bool)> {
        fence(SeqCst);
        let signals = &self.signals;
        let marked = self.local.iter();
        let marked =
            marked.filter(|it| signals.word(signals.writer(it.local_rank)).load(Acquire) != 0);
        marked.map(|peer| (peer.rank, !peer.liveness.is_dead())).max_by_key(|&(_, lives)| lives)
    }
}
