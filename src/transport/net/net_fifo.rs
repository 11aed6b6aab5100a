//! The memory of one direction of a remote link: a control block and a FIFO's slots for each
//! channel.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, OnceLock};

use rustix_futex_sync::Mutex;

use super::Network;
use super::gpu_direct::Arena;
use crate::algo::Class;
use crate::device::Device;
use crate::device::pool::{self, Kind, Piece};
use crate::error::Result;
use crate::kernel_abi::{Address, CONTROL_BYTES, RemoteEnd, RemoteGeometry, remote_control};
use crate::os::{Mapping, SharedFile};
use crate::transport::net::plugin::Buffer;

/// Keeps all that a rank's kernels may touch of its remote links.
#[derive(Default)]
pub struct NetMemory(Mutex<Vec<Arc<Piece>>>);

impl NetMemory {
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

pub struct NetFifo {
    pub key: Key,
    pub geometry: RemoteGeometry,
    /// The control blocks, and then the slots unless they are on the GPU.
    host: Arc<Mapping>,
    /// The arena, and where the slots begin in it.
    gpu: Option<(Arc<Arena>, u64)>,
    /// Where kernels see `host`.
    attached: OnceLock<Address>,
}

impl NetFifo {
    pub fn new(key: Key, network: &Network) -> Result<Self> {
        let geometry = network.geometries[key.class as usize];
        let slot_bytes = u64::from(geometry.channels) * geometry.channel_bytes();
        // A small message would lose more to the flush than it gains.
        let arena = network.arena.clone().filter(|_| key.class != Class::Small);
        let gpu = arena.and_then(|arena| arena.take(slot_bytes).map(|start| (arena, start)));
        let bytes = geometry.control_bytes() + if gpu.is_some() { 0 } else { slot_bytes };
        let spare = pool::spare_host(&*network.device, Kind::RemoteLink, bytes);
        let (host, attached) = match spare.and_then(|it| Some((it.mapping.clone()?, it))) {
            Some((host, piece)) => (host, OnceLock::from(network.store.keep(piece))),
            None => {
                let file = SharedFile::new("oxccl-remote-link", bytes)?;
                (Arc::new(file.map(0, bytes)?), OnceLock::new())
            }
        };
        let net_fifo = Self { key, geometry, host, gpu, attached };
        for channel in 0..geometry.channels {
            net_fifo.control(channel)[remote_control::POSTED]
                .store(network.first_sequence, Relaxed);
            net_fifo.control(channel)[remote_control::FREED].store(network.first_sequence, Relaxed);
        }
        Ok(net_fifo)
    }

    /// Lets kernels reach the network FIFO. Only the application's calls do this, never a peer's.
    pub fn end(&self, device: &dyn Device, store: &NetMemory) -> Result<RemoteEnd> {
        let control = match self.attached.get() {
            Some(&control) => control,
            None => {
                let piece = Piece::attach(device, Kind::RemoteLink, self.host.clone())?;
                let control = store.keep(Arc::new(piece));
                *self.attached.get_or_init(|| control)
            }
        };
        let on_gpu = self.gpu.as_ref().map(|(arena, start)| arena.address() + start);
        Ok(RemoteEnd {
            control,
            slots: on_gpu.unwrap_or(control + self.geometry.control_bytes()),
            slot_bytes: self.geometry.slot_bytes,
            rank: self.key.peer as u16,
            sending: self.key.sending.into(),
        })
    }

    pub fn control(&self, channel: u32) -> &[AtomicU64] {
        &self.host.words()[channel as usize * CONTROL_BYTES as usize / 8..]
    }

    /// How far one of the counters has come from `first`, over all channels.
    pub fn total(&self, word: usize, first: u64) -> u64 {
        let counts =
            (0..self.geometry.channels).map(|channel| self.control(channel)[word].load(Relaxed));
        counts.fold(0, |total: u64, count| total.wrapping_add(count.wrapping_sub(first)))
    }

    /// One channel's slots.
    pub fn buffer(&self, channel: u32, device: &dyn Device) -> Result<Buffer> {
        let bytes = self.geometry.channel_bytes();
        let offset = u64::from(channel) * bytes;
        match &self.gpu {
            Some((arena, start)) => arena.buffer(device, start + offset, bytes),
            None => {
                let offset = self.geometry.control_bytes() + offset;
                Ok(Buffer::host(self.host.clone(), offset as usize, bytes as usize))
            }
        }
    }

    /// A kernel that waits on this channel, now or later, gives up.
    pub fn give_up(&self, channel: u32) {
        self.control(channel)[remote_control::BROKEN].store(1, Release);
    }
}
