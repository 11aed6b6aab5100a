//! What one-sided calls and their proxy ask of a rank's health, and tell it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;

use super::Health;
use super::rank::LocalPeer;
use super::remote_ranks::PeerStatus;
use super::snapshot::RankState;
use crate::kernel_abi::{Traffic, WRITING};
use crate::os::Mapping;

impl Health {
    /// Records a call, just before its launch.
    pub fn note_one_sided(&self, peer: usize, sending: bool, signature: u64, captured: bool) {
        self.own.recorder().note_one_sided(peer, sending, signature, captured);
    }

    /// A signal has set out for `peer`, or has arrived from it.
    pub fn count_signal(&self, peer: usize, sending: bool) {
        self.signal_flows.lock().entry(peer).or_default()[usize::from(sending)] += 1;
        if let Some(local_rank) = self.local_rank_of(peer).filter(|_| sending) {
            self.signals.word(self.signals.proxied(local_rank)).fetch_add(1, Relaxed);
        }
    }

    pub(super) fn signal_flow(&self, peer: usize) -> [u64; 2] {
        self.signal_flows.lock().get(&peer).copied().unwrap_or_default()
    }

    /// Whether the proxy of a local `peer` has begun to send a signal that has yet to arrive.
    pub(super) fn has_signal_in_flight(&self, peer: usize) -> Option<bool> {
        let at = self.signals.proxied(self.local_rank_of(self.rank)?);
        let sent = self.local_peer(peer)?.page.mapping.words()[at].load(Relaxed);
        Some(sent != self.signal_flow(peer)[0])
    }

    /// Whether the remote rank `peer` has finished, but stays for signals that have yet to arrive.
    pub fn is_delivering_signals(&self, peer: usize) -> bool {
        let remote = self.remote.lock();
        let stays = remote.departure(peer).is_some_and(|gone| !gone.closed);
        let theirs = remote.final_flows(peer).filter(|_| stays);
        drop(remote);
        theirs.is_some_and(|it| it[Traffic::P2p as usize].signals[1] > self.signal_flow(peer)[0])
    }

    /// Tells local peers that the window takes no more puts.
    pub fn note_closed(&self, window: u32) {
        self.signals.word(self.signals.closed(window)).store(window.into(), Relaxed);
    }

    /// Whether a local `peer` is known to have closed the window.
    pub fn has_closed(&self, peer: usize, window: u32) -> bool {
        let word =
            |peer: &LocalPeer| peer.page.mapping.words()[self.signals.closed(window)].load(Relaxed);
        self.local_peer(peer).map(word) == Some(window.into())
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

    /// For a rank that has left: whether any local peer's kernel has ever put here.
    pub fn has_writers(&self) -> bool {
        fence(SeqCst);
        self.local.iter().any(|peer| self.mark_of(peer.local_rank) != 0)
    }

    /// A local peer that is writing into this rank's windows, and whether its process lives.
    pub fn writer(&self) -> Option<(usize, bool)> {
        let writing = self.local.iter().filter(|peer| self.mark_of(peer.local_rank) == WRITING);
        writing.map(|peer| (peer.rank, !peer.liveness.is_dead())).max_by_key(|&(_, lives)| lives)
    }

    fn mark_of(&self, local_rank: usize) -> u64 {
        self.signals.word(self.signals.writer(local_rank)).load(Acquire)
    }
}
