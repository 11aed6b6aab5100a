//! The memory of one direction of a remote link: for each channel a control block, and a FIFO's
//! slots or the requests on a pool.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::host_block::HostBlock;
use super::registered::NetworkBuffers;
use super::slots::GpuSlots;
use crate::algo::Class;
use crate::device::Device;
use crate::error::Result;
use crate::kernel_abi::{
    ASKED, Address, CONTROL_BYTES, MAX_REQUESTS, RemoteEnd, RemoteGeometry, remote_control,
};
use crate::mem::RankMemory;
use crate::transport::net::plugin::NetBuffer;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FifoKey {
    pub peer: usize,
    pub class: Class,
    pub sending: bool,
}

pub enum SlotMemory {
    /// In host memory, after the control blocks.
    Own,
    Gpu(GpuSlots),
    Pool(Arc<SlotPool>),
}

/// The slots that a rank's pooled links share, of one direction and one kind of memory.
pub struct SlotPool {
    pub memory: PoolMemory,
    pub slots: u32,
    /// If links that can use this memory can use the application's too.
    pub buffers: Option<Arc<NetworkBuffers>>,
}

pub enum PoolMemory {
    Host(HostBlock),
    Gpu(GpuSlots),
}

/// One direction of a pooled link, for kernels.
#[derive(Clone, Copy)]
pub struct PooledEnd {
    pub control: Address,
    /// Its address, and how many slots it has.
    pub pool: (Address, u32),
    pub takes_buffers: bool,
}

pub struct NetFifo {
    pub key: FifoKey,
    pub geometry: RemoteGeometry,
    /// It begins with the control blocks.
    host: HostBlock,
    slots: SlotMemory,
    /// How many channels the connector has yet to connect or give up.
    connecting: AtomicU32,
}

impl NetFifo {
    /// This calls no runtime. `memory` is absent if the rank has gone.
    pub fn new(
        key: FifoKey,
        geometry: RemoteGeometry,
        slots: SlotMemory,
        memory: Option<&RankMemory>,
        first_sequence: u64,
    ) -> Result<Self> {
        let after_control = match slots {
            SlotMemory::Own => geometry.link_bytes(),
            SlotMemory::Gpu(_) => 0,
            SlotMemory::Pool(_) => geometry.control_bytes(),
        };
        let host = HostBlock::new(geometry.control_bytes() + after_control, memory)?;
        let fifo = Self { key, geometry, host, slots, connecting: geometry.channels.into() };
        for channel in 0..geometry.channels {
            fifo.control(channel)[remote_control::POSTED].store(first_sequence, Relaxed);
            fifo.control(channel)[remote_control::FREED].store(first_sequence, Relaxed);
        }
        Ok(fifo)
    }

    /// Lets kernels reach the FIFO. This may call the runtime, so the connector never does it.
    pub fn end(&self, memory: &RankMemory) -> Result<RemoteEnd> {
        let control = self.host.address(memory)?;
        let slots = match (self.gpu_slots(), self.pool().map(|pool| &pool.memory)) {
            (Some(slots), _) => slots.address(),
            (None, Some(PoolMemory::Host(block))) => block.address(memory)?,
            (None, _) => control + self.geometry.control_bytes(),
        };
        let (rank, sending) = (self.key.peer as u16, self.key.sending.into());
        Ok(RemoteEnd { control, slots, slot_bytes: self.geometry.slot_bytes, rank, sending })
    }

    pub fn pooled_end(&self, memory: &RankMemory) -> Result<PooledEnd> {
        let (RemoteEnd { control, slots, .. }, pool) = (self.end(memory)?, self.pool());
        let pool = (slots, pool.map_or(0, |pool| pool.slots));
        Ok(PooledEnd { control, pool, takes_buffers: self.buffers().is_some() })
    }

    fn pool(&self) -> Option<&SlotPool> {
        if let SlotMemory::Pool(pool) = &self.slots { Some(pool) } else { None }
    }

    pub fn gpu_slots(&self) -> Option<&GpuSlots> {
        match (&self.slots, self.pool().map(|pool| &pool.memory)) {
            (SlotMemory::Gpu(slots), _) | (_, Some(PoolMemory::Gpu(slots))) => Some(slots),
            _ => None,
        }
    }

    pub fn buffers(&self) -> Option<&NetworkBuffers> {
        self.pool()?.buffers.as_deref()
    }

    pub fn control(&self, channel: u32) -> &[AtomicU64] {
        &self.host.mapping.words()[channel as usize * CONTROL_BYTES as usize / 8..]
    }

    /// A request on a pooled link: its state, and its place.
    pub fn request(&self, channel: u32, number: usize) -> &[AtomicU64] {
        &self.control(self.geometry.channels + channel)[2 * number..]
    }

    pub fn has_requests(&self) -> bool {
        let is_open = |channel, number| self.request(channel, number)[0].load(Relaxed) & ASKED != 0;
        self.key.class == Class::Pooled
            && (0..self.geometry.channels).any(|it| (0..MAX_REQUESTS).any(|at| is_open(it, at)))
    }

    /// How far one of the counters has come from `first`, over all channels.
    pub fn total(&self, word: usize, first: u64) -> u64 {
        let counts =
            (0..self.geometry.channels).map(|channel| self.control(channel)[word].load(Relaxed));
        counts.fold(0, |total: u64, count| total.wrapping_add(count.wrapping_sub(first)))
    }

    /// One channel's slots, or its whole pool.
    pub fn buffer(&self, channel: u32, device: &dyn Device) -> Result<NetBuffer> {
        let own_bytes = self.geometry.channel_bytes();
        let (offset, bytes) = match self.pool() {
            Some(pool) => (0, u64::from(pool.slots * self.geometry.slot_bytes)),
            None => (u64::from(channel) * own_bytes, own_bytes),
        };
        let (block, offset) = match (self.gpu_slots(), self.pool().map(|pool| &pool.memory)) {
            (Some(slots), _) => return slots.buffer(device, offset, bytes),
            (None, Some(PoolMemory::Host(block))) => (block, offset),
            (None, _) => (&self.host, self.geometry.control_bytes() + offset),
        };
        Ok(NetBuffer::host(block.mapping.clone(), offset as usize, bytes as usize))
    }

    /// Makes what kernels have written to the slots visible to the NIC.
    pub fn flush_for_nic(&self) {
        if let Some(register) = self.gpu_slots().and_then(|slots| slots.access.hdp) {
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
