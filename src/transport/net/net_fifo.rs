//! The memory of one direction of a remote link: a control block and a FIFO's slots for each
//! channel.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};

use super::slots::GpuSlots;
use crate::algo::Class;
use crate::device::Device;
use crate::error::Result;
use crate::kernel_abi::{Address, CONTROL_BYTES, RemoteEnd, RemoteGeometry, remote_control};
use crate::mem::pool::{self, Piece, PieceKind};
use crate::mem::{RankMemory, Role};
use crate::os::{Mapping, SharedFile};
use crate::transport::net::plugin::NetBuffer;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FifoKey {
    pub peer: usize,
    pub class: Class,
    pub sending: bool,
}

pub struct NetFifo {
    pub key: FifoKey,
    pub geometry: RemoteGeometry,
    /// The control blocks, and then the slots unless they are on the GPU.
    host: Arc<Mapping>,
    gpu: Option<GpuSlots>,
    /// How many channels the connector has yet to connect or give up.
    connecting: AtomicU32,
    /// Where kernels see `host`.
    attached: OnceLock<Address>,
}

impl NetFifo {
    /// This calls no runtime. `memory` is absent if the rank has gone.
    pub fn new(
        key: FifoKey,
        geometry: RemoteGeometry,
        gpu: Option<GpuSlots>,
        memory: Option<&RankMemory>,
        first_sequence: u64,
    ) -> Result<Self> {
        let slot_bytes = u64::from(geometry.channels) * geometry.channel_bytes();
        let bytes = geometry.control_bytes() + if gpu.is_some() { 0 } else { slot_bytes };
        let spare = memory.and_then(|memory| {
            let piece = pool::spare_host(&*memory.device, PieceKind::RemoteLink, bytes)?;
            Some((piece.mapping.clone()?, memory.keep(Role::RemoteLink, piece)))
        });
        let (host, attached) = match spare {
            Some((host, address)) => (host, OnceLock::from(address)),
            None => {
                let file = SharedFile::new("oxccl-remote-link", bytes)?;
                (Arc::new(file.map(0, bytes)?), OnceLock::new())
            }
        };
        let fifo =
            Self { key, geometry, host, gpu, connecting: geometry.channels.into(), attached };
        for channel in 0..geometry.channels {
            fifo.control(channel)[remote_control::POSTED].store(first_sequence, Relaxed);
            fifo.control(channel)[remote_control::FREED].store(first_sequence, Relaxed);
        }
        Ok(fifo)
    }

    /// Lets kernels reach the FIFO. This may call the runtime, so the connector never does it.
    pub fn end(&self, memory: &RankMemory) -> Result<RemoteEnd> {
        let control = match self.attached.get() {
            Some(&control) => control,
            None => {
                let piece =
                    Piece::attach(&*memory.device, PieceKind::RemoteLink, self.host.clone())?;
                let control = memory.keep(Role::RemoteLink, Arc::new(piece));
                *self.attached.get_or_init(|| control)
            }
        };
        let on_gpu = self.gpu.as_ref().map(GpuSlots::address);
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
    pub fn buffer(&self, channel: u32, device: &dyn Device) -> Result<NetBuffer> {
        let bytes = self.geometry.channel_bytes();
        let offset = u64::from(channel) * bytes;
        match &self.gpu {
            Some(slots) => slots.buffer(device, offset, bytes),
            None => {
                let offset = self.geometry.control_bytes() + offset;
                Ok(NetBuffer::host(self.host.clone(), offset as usize, bytes as usize))
            }
        }
    }

    /// Makes what kernels have written to the slots visible to the NIC.
    pub fn flush_for_nic(&self) {
        if let Some(register) = self.gpu.as_ref().and_then(|slots| slots.access.hdp) {
            register.flush();
        }
    }

    pub fn is_connecting(&self) -> bool {
        self.connecting.load(Acquire) > 0
    }

    pub fn set_connecting(&self, channels: usize) {
        self.connecting.store(channels as u32, Release);
    }

    /// A kernel that waits on this channel, now or later, gives up.
    pub fn give_up(&self, channel: u32) {
        self.control(channel)[remote_control::BROKEN].store(1, Release);
    }
}
