//! The owner of one rank's memory, and that memory's way back to the pool.

use std::collections::HashMap;
use std::iter::from_fn;
use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

use super::launches::Launches;
use super::pool::{self, Piece};
use super::reaper;
use crate::device::Device;
use crate::error::Result;
use crate::health::{Health, RankState};
use crate::kernel_abi::Address;

/// A device that reports errors for this long runs nothing any more.
const LASTING_ERROR: Duration = Duration::from_secs(5);

/// What a piece is for. Pieces return to the pool in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// Local peers map it. It stays even if linking fails, since they may still write it.
    Inbox,
    /// Local peers map it.
    StatusPage,
    /// Local peers map it, and send from it over the network. A suspension leaves it.
    Relay,
    /// A mapping of that rank's inboxes.
    Outbox(usize),
    /// A mapping of that rank's relay block.
    PeersRelay(usize),
    /// Device memory that no peer maps.
    Private,
    /// A staging area between two uses.
    Staging,
    /// Host memory of a remote link, or scratch memory that the GPU had no room for.
    RemoteLink,
}

/// Why mappings are kept, which may end before the rank does.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Use {
    /// By its handle.
    Window(Address),
    /// A peer's registration, by the number that the peer gave it.
    Registration { peer: usize, number: u64 },
    /// Of the status pages of local peers, for as long as the rank lives.
    PeerPages,
}

/// Memory that several uses may share. Dropping the last share hands it to the reaper.
pub type Share = Arc<dyn Send + Sync>;

/// Dropping it calls no runtime and never waits.
pub struct RankMemory {
    pub device: Arc<dyn Device>,
    pub health: Arc<Health>,
    /// Absent on the host back end, where a launch has ended when it returns.
    pub launches: Option<Arc<Launches>>,
    /// Whether any rank of the communicator has a GPU. If not, nothing has to wait for a kernel.
    has_gpus: bool,
    pieces: Mutex<Vec<(Role, Arc<Piece>)>>,
    /// Where the device sees local peers' status pages, by their addresses on the host.
    pub(super) peer_pages: Mutex<HashMap<usize, Address>>,
    uses: Mutex<HashMap<Use, Vec<Share>>>,
}

impl RankMemory {
    pub fn new(
        device: Arc<dyn Device>,
        health: Arc<Health>,
        status_page: Arc<Piece>,
        has_gpus: bool,
    ) -> Result<Arc<Self>> {
        let (pieces, uses) = (Mutex::new(vec![(Role::StatusPage, status_page)]), Mutex::default());
        let peer_pages = Mutex::default();
        let mut memory =
            Self { device, health, launches: None, has_gpus, pieces, peer_pages, uses };
        if let Some(streams) = memory.device.streams() {
            let (device, health) = (memory.device.clone(), memory.health.clone());
            memory.launches = Some(Arc::new(Launches::new(device, streams, health)?));
        }
        Ok(Arc::new(memory))
    }

    /// Whether every launch so far has ended.
    pub fn is_idle(&self) -> Result<bool> {
        self.launches.as_ref().map_or(Ok(true), |launches| launches.have_ended())
    }

    /// As [`Self::is_idle`], on the reaper's thread.
    pub(super) fn is_seen_idle(&self) -> bool {
        self.launches.as_ref().is_none_or(|launches| launches.are_seen_to_have_ended() == Ok(true))
    }

    /// Returns the piece's address.
    pub fn keep(&self, role: Role, piece: Arc<Piece>) -> Address {
        let address = piece.address();
        self.pieces.lock().push((role, piece));
        address
    }

    /// Takes out the first piece that is wanted.
    pub(super) fn take(&self, is_wanted: impl Fn(Role, &Piece) -> bool) -> Option<Arc<Piece>> {
        let mut pieces = self.pieces.lock();
        let index = pieces.iter().position(|(role, piece)| is_wanted(*role, piece))?;
        Some(pieces.remove(index).1)
    }

    /// How much of the device's own memory has this role.
    pub fn device_bytes(&self, role: Role) -> u64 {
        let pieces = self.pieces.lock();
        let is_on_device = |piece: &Piece| piece.mapping.is_none() || self.launches.is_none();
        pieces.iter().filter(|it| it.0 == role && is_on_device(&it.1)).map(|it| it.1.bytes).sum()
    }

    /// For a suspension, with no kernel running on any rank.
    pub fn unmap_outboxes(&self) {
        from_fn(|| self.take(|role, _| matches!(role, Role::Outbox(_)))).for_each(drop);
    }

    /// Once every peer has unmapped its outboxes.
    pub fn free_inboxes(&self) {
        let inboxes = from_fn(|| self.take(|role, _| role == Role::Inbox));
        // Those that stay came from the pool, and a rank of an earlier communicator maps them.
        reaper::give_back(&self.device, inboxes.filter(|piece| !piece.is_unmapped()).collect());
    }

    pub(super) fn begin_use(&self, purpose: Use, shares: Vec<Share>) {
        self.uses.lock().entry(purpose).or_default().extend(shares);
    }

    pub(super) fn is_in_use(&self, purpose: Use) -> bool {
        self.uses.lock().contains_key(&purpose)
    }

    /// Returns false, and lets go of `share`, if the use has ended.
    pub(super) fn add_to_use(&self, purpose: Use, share: Share) -> bool {
        self.uses.lock().get_mut(&purpose).map(|shares| shares.push(share)).is_some()
    }

    pub(super) fn end_use(&self, purpose: Use) {
        let shares = self.uses.lock().remove(&purpose);
        drop(shares);
    }
}

impl Drop for RankMemory {
    /// Has the reaper hand everything on once the rank's kernels have ended.
    fn drop(&mut self) {
        self.health.leave(RankState::Aborted);
        if !self.has_gpus {
            return;
        }
        let (device, mut health) = (self.device.clone(), Some(self.health.clone()));
        let (mut pieces, mut uses) = (take(self.pieces.get_mut()), take(self.uses.get_mut()));
        pieces.sort_by_key(|(role, _)| *role);
        // Destroying an event calls the runtime, so no reference may stay on this thread.
        let mut events = self.launches.take().map(|launches| launches.events.clone());
        let mut first_error = None;
        reaper::retire_later(move || {
            let passed = events.as_ref().map_or(Ok(true), |events| events.have_passed(&*device));
            let lasts = |_| first_error.get_or_insert_with(Instant::now).elapsed() > LASTING_ERROR;
            if !passed.unwrap_or_else(lasts) {
                return false;
            }
            events = None;
            let (peers, claims) = match health.take().map(Health::retire) {
                Some(Ok(retired)) => retired,
                // The proxy or the watchdog has yet to let go.
                Some(Err(shared)) => {
                    health = Some(shared);
                    return false;
                }
                None => return true,
            };
            for (role, piece) in pieces.drain(..) {
                if matches!(role, Role::Inbox | Role::StatusPage | Role::Relay) {
                    piece.note_peers(peers.clone());
                }
                let maps = |rank| [Role::Outbox(rank), Role::PeersRelay(rank)].contains(&role);
                let claim = claims.iter().find(|(rank, _)| maps(*rank));
                pool::put(&device, piece, claim.map(|(_, claim)| claim.clone()));
            }
            uses.clear();
            true
        });
    }
}
