//! A rank's memory, and its way back to the pool.

use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::lending::PeerMappings;
use super::order::Events;
use super::reaper;
use super::staging::IdleStaging;
use crate::device::Device;
use crate::device::pool::{self, Piece};
use crate::health::{Health, State};
use crate::kernel_abi::Address;
use crate::transport::Holdings;

/// A device that reports errors for this long runs nothing any more.
const LASTING_ERROR: Duration = Duration::from_secs(5);

/// What a rank owns. Dropping it calls no runtime and never waits.
pub struct CommResources {
    device: Arc<dyn Device>,
    /// Present until the drop.
    health: Option<Arc<Health>>,
    /// Without any in the communicator, everything can be freed at once.
    has_gpus: bool,
    /// They tell when the rank's kernels have ended.
    pub events: Option<Arc<Events>>,
    pub status_page: Option<Arc<Piece>>,
    pub holdings: Holdings,
    pub borrowed: Arc<PeerMappings>,
    pub staging: Arc<IdleStaging>,
    /// Device memory that only this rank's kernels use.
    kept: Vec<Arc<Piece>>,
}

impl CommResources {
    pub fn new(device: Arc<dyn Device>, health: Arc<Health>, has_gpus: bool) -> Self {
        let (borrowed, health) = (PeerMappings::new(device.clone()), Some(health));
        let (events, status_page, holdings, staging, kept) = Default::default();
        Self { device, health, has_gpus, events, status_page, holdings, borrowed, staging, kept }
    }

    pub fn keep(&mut self, piece: Arc<Piece>) -> Address {
        let address = piece.address();
        self.kept.push(piece);
        address
    }

    pub fn kept_bytes(&self) -> u64 {
        self.kept.iter().map(|piece| piece.bytes).sum()
    }
}

impl Drop for CommResources {
    fn drop(&mut self) {
        self.health.iter().for_each(|health| health.leave(State::Aborted));
        if !self.has_gpus {
            return drop(self.borrowed.take_all());
        }
        let mut remains = Remains {
            device: self.device.clone(),
            health: self.health.take(),
            events: self.events.take(),
            first_error: None,
            status_page: self.status_page.take(),
            holdings: take(&mut self.holdings),
            borrowed: self.borrowed.clone(),
            kept: [take(&mut self.kept), self.staging.take_all()].concat(),
        };
        reaper::retire_later(move || remains.retire());
    }
}

/// An estate whose kernels may still be running.
struct Remains {
    device: Arc<dyn Device>,
    health: Option<Arc<Health>>,
    events: Option<Arc<Events>>,
    first_error: Option<Instant>,
    status_page: Option<Arc<Piece>>,
    holdings: Holdings,
    borrowed: Arc<PeerMappings>,
    kept: Vec<Arc<Piece>>,
}

impl Remains {
    fn have_kernels_ended(&mut self) -> bool {
        let (Some(events), Some(streams)) = (&self.events, self.device.streams()) else {
            return true;
        };
        events.have_passed(streams).unwrap_or_else(|_| {
            self.first_error.get_or_insert_with(Instant::now).elapsed() > LASTING_ERROR
        })
    }

    /// Moves everything to the pool if the kernels have ended, and says so. It never waits.
    fn retire(&mut self) -> bool {
        if !self.have_kernels_ended() {
            return false;
        }
        self.events = None;
        let (peers, claims) = match self.health.take().map(Health::retire) {
            Some(Ok(retired)) => retired,
            // The proxy or the watchdog has yet to let go.
            Some(Err(health)) => {
                self.health = Some(health);
                return false;
            }
            None => return true,
        };
        let Holdings { imported, inboxes, network, .. } = take(&mut self.holdings);
        for piece in inboxes.into_iter().chain(self.status_page.take()) {
            piece.note_peers(peers.clone());
            pool::put(&self.device, piece, None);
        }
        for (rank, piece) in imported {
            let claim = claims.iter().find(|claim| claim.0 == rank);
            pool::put(&self.device, piece, claim.map(|claim| claim.1.clone()));
        }
        let remote = network.take_all();
        self.kept.drain(..).chain(remote).for_each(|piece| pool::put(&self.device, piece, None));
        reaper::release_later(self.borrowed.take_all());
        true
    }
}
