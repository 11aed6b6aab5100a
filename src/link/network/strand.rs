//! The memory of one direction of a far link: a control block and a FIFO's slots for each lane.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, OnceLock};

use rustix_futex_sync::Mutex;

use super::Network;
use super::gpu_direct::Arena;
use crate::device::Device;
use crate::device::pool::{self, Kind, Piece};
use crate::error::Result;
use crate::net::Buffer;
use crate::os::{Mapping, SharedFile};
use crate::plan::Class;
use crate::wire::{Address, CONTROL_BYTES, FarEnd, FarGeometry, far_control};

/// Keeps all that a rank's kernels may touch of its far links.
#[derive(Default)]
pub struct Store(Mutex<Vec<Arc<Piece>>>);

impl Store {
    pub(super) fn keep(&self, piece: Arc<Piece>) -> Address {
        let address = piece.address();
        self.0.lock().push(piece);
        address
    }

    pub fn take_all(&self) -> Vec<Arc<Piece>> {
        std::mem::take(&mut self.0.lock())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub peer: usize,
    pub class: Class,
    pub sending: bool,
}

pub struct Strand {
    pub key: Key,
    pub geometry: FarGeometry,
    /// The control blocks, and then the slots unless they are on the GPU.
    host: Arc<Mapping>,
    /// The arena, and where the slots begin in it.
    gpu: Option<(Arc<Arena>, u64)>,
    /// Where kernels see `host`.
    attached: OnceLock<Address>,
}

impl Strand {
    pub fn new(key: Key, network: &Network) -> Result<Self> {
        let geometry = network.geometries[key.class as usize];
        let slot_bytes = u64::from(geometry.lanes) * geometry.lane_bytes();
        // A small message would lose more to the flush than it gains.
        let arena = network.arena.clone().filter(|_| key.class != Class::Small);
        let gpu = arena.and_then(|arena| arena.take(slot_bytes).map(|start| (arena, start)));
        let bytes = geometry.control_bytes() + if gpu.is_some() { 0 } else { slot_bytes };
        let spare = pool::spare_host(&*network.device, Kind::FarLink, bytes);
        let (host, attached) = match spare.and_then(|it| Some((it.mapping.clone()?, it))) {
            Some((host, piece)) => (host, OnceLock::from(network.store.keep(piece))),
            None => {
                let file = SharedFile::new("oxccl-far-link", bytes)?;
                (Arc::new(file.map(0, bytes)?), OnceLock::new())
            }
        };
        let strand = Self { key, geometry, host, gpu, attached };
        for lane in 0..geometry.lanes {
            strand.control(lane)[far_control::POSTED].store(network.first_sequence, Relaxed);
            strand.control(lane)[far_control::FREED].store(network.first_sequence, Relaxed);
        }
        Ok(strand)
    }

    /// Lets kernels reach the strand. Only the application's calls do this, never a peer's.
    pub fn end(&self, device: &dyn Device, store: &Store) -> Result<FarEnd> {
        let control = match self.attached.get() {
            Some(&control) => control,
            None => {
                let piece = Piece::attach(device, Kind::FarLink, self.host.clone())?;
                let control = store.keep(Arc::new(piece));
                *self.attached.get_or_init(|| control)
            }
        };
        let on_gpu = self.gpu.as_ref().map(|(arena, start)| arena.address() + start);
        Ok(FarEnd {
            control,
            slots: on_gpu.unwrap_or(control + self.geometry.control_bytes()),
            slot_bytes: self.geometry.slot_bytes,
            rank: self.key.peer as u16,
            sending: self.key.sending.into(),
        })
    }

    pub fn control(&self, lane: u32) -> &[AtomicU64] {
        &self.host.words()[lane as usize * CONTROL_BYTES as usize / 8..]
    }

    /// How far one of the counters has come from `first`, over all lanes.
    pub fn total(&self, word: usize, first: u64) -> u64 {
        let counts = (0..self.geometry.lanes).map(|lane| self.control(lane)[word].load(Relaxed));
        counts.fold(0, |total: u64, count| total.wrapping_add(count.wrapping_sub(first)))
    }

    /// One lane's slots.
    pub fn buffer(&self, lane: u32, device: &dyn Device) -> Result<Buffer> {
        let bytes = self.geometry.lane_bytes();
        let offset = u64::from(lane) * bytes;
        match &self.gpu {
            Some((arena, start)) => arena.buffer(device, start + offset, bytes),
            None => {
                let offset = self.geometry.control_bytes() + offset;
                Ok(Buffer::host(self.host.clone(), offset as usize, bytes as usize))
            }
        }
    }

    /// A kernel that waits on this lane, now or later, gives up.
    pub fn give_up(&self, lane: u32) {
        self.control(lane)[far_control::BROKEN].store(1, Release);
    }
}
