//! Memory that is registered on each of a connection's rails, and how it is flushed.
//!
//! A read of GPU memory may pass earlier writes that have relaxed ordering. A strictly ordered
//! write passes none, and no read passes it. So a flush writes a scratch byte that is registered
//! strictly, and reads it back. Memory that came with no scratch is itself registered strictly.

use std::sync::Arc;

use oxccl_net::{Memory, MemoryKind};

use crate::ibv::{Device, Registration, abi};
use crate::protocol::Role;

const WRITABLE: u32 = abi::ACCESS_LOCAL_WRITE | abi::ACCESS_REMOTE_WRITE;

/// The byte that a flush reads.
#[derive(Clone, Copy, Default)]
pub struct FlushTarget {
    pub address: u64,
    pub key: u32,
    /// Whether it is to be written first.
    pub is_scratch: bool,
}

pub struct RailRegistrations {
    pub data: Registration,
    scratch: Option<Registration>,
}

pub struct Region {
    pub memory: Memory,
    pub needs_flush: bool,
    scratch: Option<Memory>,
    access: u32,
    /// By rail.
    pub rails: Vec<Option<RailRegistrations>>,
}

impl Region {
    /// On no rail yet.
    pub fn new(memory: Memory, scratch: Option<Memory>, role: Role, may_relax: bool) -> Self {
        let needs_flush = role == Role::Receiver && memory.kind != MemoryKind::Host;
        let is_usable = |it: &Memory| it.kind != MemoryKind::Host && it.bytes > 0;
        let scratch = scratch.filter(|scratch| needs_flush && may_relax && is_usable(scratch));
        let mut access = if role == Role::Receiver { WRITABLE } else { 0 };
        if needs_flush && scratch.is_none() {
            access |= abi::ACCESS_REMOTE_READ;
        } else if may_relax {
            access |= abi::ACCESS_RELAXED_ORDERING;
        }
        Self { memory, needs_flush, scratch, access, rails: Vec::new() }
    }

    /// # Safety
    /// The memory and the scratch must outlive the registrations.
    pub unsafe fn register_on(&self, device: &Arc<Device>) -> Result<RailRegistrations, String> {
        // SAFETY: as the caller promises.
        let register = |memory, access| unsafe { Registration::new(device, memory, access) };
        let data = register(self.memory, self.access)?;
        let scratch = self.scratch.map(|it| register(it, WRITABLE | abi::ACCESS_REMOTE_READ));
        Ok(RailRegistrations { data, scratch: scratch.transpose()? })
    }

    pub fn on(&self, rail: usize) -> Option<&RailRegistrations> {
        self.rails.get(rail)?.as_ref()
    }

    /// For a message at `address`.
    pub fn flush_target(&self, rail: usize, address: u64) -> Option<FlushTarget> {
        let RailRegistrations { data, scratch } = self.on(rail)?;
        Some(FlushTarget {
            address: self.scratch.map_or(address, |scratch| scratch.address as u64),
            key: scratch.as_ref().unwrap_or(data).remote_key,
            is_scratch: scratch.is_some(),
        })
    }
}
