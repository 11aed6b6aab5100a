//! Whether, and how, a NIC can reach this rank's GPU memory.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::transport::NetTransport;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::mem::pool::{self, Piece};
use crate::settings::Settings;
use crate::topo::Distance;
use crate::transport::net::plugin::{self, NetBuffer};

/// A multiple of every page size in use.
const PAGE_BYTES: u64 = 64 << 10;
/// Past a host bridge, peer traffic on PCIe is slower than staging on most machines.
const USUAL_LEVEL: u8 = Distance::Pxb as u8;

/// GPU memory that a NIC can reach. It is made at init, since zeroing it waits for the GPU, which
/// may later be running a kernel that waits for this very link.
pub struct Arena {
    /// If not, the NIC's driver takes the GPU's addresses as they are.
    by_dma_buf: bool,
    bytes: u64,
    memory: Arc<Piece>,
    taken: AtomicU64,
}

impl Arena {
    /// Ends in a trial registration. The error says why GPUDirect cannot be used. Even then,
    /// `allocated` gets any memory that was taken, since this thread must not free it.
    pub fn probe(
        transport: &NetTransport,
        nic: usize,
        device: &dyn Device,
        (allocated, bytes): (&mut Option<Arc<Piece>>, u64),
        distance: Distance,
        settings: &Settings,
    ) -> Result<Self, String> {
        let support = &transport.net.devices()[nic].gpu_direct;
        if device.peer_memory().is_none() {
            return Err("the rank has no GPU".into());
        }
        if !support.dma_buf && !support.peer_memory {
            return Err(support.reason.clone());
        }
        if distance as u8 > settings.gdr_level.unwrap_or(USUAL_LEVEL) {
            return Err(format!("the NIC is at {distance}, beyond NCCL_NET_GDR_LEVEL"));
        }
        let bytes = bytes.next_multiple_of(PAGE_BYTES).max(PAGE_BYTES);
        let memory = pool::coherent(device, bytes).map_err(|error| error.to_string())?;
        *allocated = Some(memory.clone());
        // The first page is the scratch memory of every link's flushes.
        let taken = AtomicU64::new(PAGE_BYTES);
        let mut arena = Self { by_dma_buf: false, bytes, memory, taken };
        let mut refusals = Vec::new();
        let ways = [(support.peer_memory, false), (support.dma_buf, true)];
        for (_, by_dma_buf) in ways.into_iter().filter(|(is_supported, _)| *is_supported) {
            arena.by_dma_buf = by_dma_buf;
            let buffer = arena.buffer(device, 0, PAGE_BYTES);
            match buffer.and_then(|buffer| plugin::try_registration(&*transport.net, nic, buffer)) {
                Ok(()) => return Ok(arena),
                Err(error) => refusals.push(format!("{} was refused ({error})", arena.way())),
            }
        }
        Err(refusals.join("; "))
    }

    pub fn way(&self) -> &'static str {
        if self.by_dma_buf { "dma-buf" } else { "peer memory" }
    }

    pub fn address(&self) -> u64 {
        self.memory.address()
    }

    /// Where `bytes` begin, unless the arena is full.
    pub fn take(&self, bytes: u64) -> Option<u64> {
        let after = |taken: u64| Some(taken + bytes.next_multiple_of(PAGE_BYTES));
        let fitting = |taken| after(taken).filter(|&end| end <= self.bytes);
        self.taken.fetch_update(Relaxed, Relaxed, fitting).ok()
    }

    /// A range, ready to be registered.
    pub fn buffer(&self, device: &dyn Device, offset: u64, bytes: u64) -> Result<NetBuffer> {
        let mut dma_buf = None;
        if self.by_dma_buf {
            let access = device
                .peer_memory()
                .ok_or_else(|| Error::internal("this back end has no dma-buf"))?;
            let whole = (offset + bytes).next_multiple_of(PAGE_BYTES);
            let (file, start) = access.dma_buf(&self.memory.region, whole)?;
            dma_buf = Some((Arc::new(file), start + offset));
        }
        let address = self.address() + offset;
        let buffer = NetBuffer::gpu(self.memory.clone(), address, bytes as usize, dma_buf);
        Ok(buffer.with_scratch_before(offset))
    }
}

/// What a rank on `device` would find, in words.
pub fn try_gpu_direct(
    net: Arc<dyn oxccl_net::Net>,
    nic: usize,
    device: &dyn Device,
    distance: Distance,
    settings: &Settings,
) -> Result<String, String> {
    let transport = NetTransport::new(net);
    let arena = Arena::probe(&transport, nic, device, (&mut None, 0), distance, settings)?;
    Ok(format!("a trial registration by {} worked", arena.way()))
}
