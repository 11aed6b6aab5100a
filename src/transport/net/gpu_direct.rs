//! Whether, and how, a NIC can reach this rank's GPU memory.

use std::collections::HashMap;
use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::affinity::Affinity;
use super::arena::Arena;
use super::close::close;
use super::plugin::{self, Kind};
use super::slots::{GpuBlock, GpuSlots, NicAccess, PAGE_BYTES};
use super::transport::NetTransport;
use crate::device::Device;
use crate::error::Error;
use crate::log;
use crate::mem::pool::{self, Piece};
use crate::os::PerProcess;
use crate::settings::Settings;
use crate::topo::Distance;

/// Past a host bridge, peer traffic on PCIe is slower than staging on most machines.
const USUAL_LEVEL: u8 = Distance::Pxb as u8;

/// By the plugin's name, its NIC, the rank's ordinal, and whose memory it is if not the rank's.
type Trials = HashMap<(String, usize, i32, Option<String>), NicAccess>;

/// A plugin's trial may wait for the kernels of other communicators, so a success is kept.
static TRIALS: PerProcess<Mutex<Trials>> = PerProcess::new();

/// Ends in a trial registration. The error says why GPUDirect cannot be used. Even then,
/// `allocated` gets any memory that was taken, since this thread must not free it.
pub fn probe(
    (transport, affinity): (&NetTransport, &Affinity),
    nic: usize,
    device: &dyn Device,
    (allocated, bytes): (&mut Option<Arc<Piece>>, u64),
    distance: Distance,
    settings: &Settings,
) -> Result<Arena, String> {
    let support = &transport.net.devices()[nic].gpu_direct;
    let gpu = device.peer_memory().ok_or("the rank has no GPU")?;
    if !support.dma_buf && !support.peer_memory {
        return Err(support.reason.clone());
    }
    if !is_near(distance, settings) {
        return Err(format!("the NIC is at {distance}, beyond NCCL_NET_GDR_LEVEL"));
    }
    let hdp = gpu.hdp_register(device.info()).map_err(|error| {
        if log::first_time("no HDP register") {
            log::alert!(
                "GPUDirect is off, so network data takes the slower way through host memory. The \
                 cause: {error}; set NCCL_NET_GDR_LEVEL=LOC to accept it"
            );
        }
        error.to_string()
    })?;
    let bytes = bytes.next_multiple_of(PAGE_BYTES).max(PAGE_BYTES);
    let block = pool::coherent(device, bytes).map_err(|error| error.to_string())?;
    *allocated = Some(block.clone());
    let ways = [false, true].map(|by_dma_buf| NicAccess { by_dma_buf, hdp });
    let access =
        try_ways((transport, affinity), nic, device, &GpuBlock::Own(block.clone()), &ways)?;
    Ok(Arena::new(access, block))
}

/// The first of `ways` in which `nic` takes the first page of `block`. The error says why not.
pub fn try_ways(
    (transport, affinity): (&NetTransport, &Affinity),
    nic: usize,
    device: &dyn Device,
    block: &GpuBlock,
    ways: &[NicAccess],
) -> Result<NicAccess, String> {
    let support = &transport.net.devices()[nic].gpu_direct;
    let is_supported =
        |way: &&NicAccess| if way.by_dma_buf { support.dma_buf } else { support.peer_memory };
    let trial = || {
        let mut refusals = Vec::new();
        for &access in ways.iter().filter(is_supported) {
            let slots = GpuSlots { access, block: block.clone(), start: 0 };
            let buffer = slots.buffer(device, 0, PAGE_BYTES);
            match buffer.and_then(|buffer| plugin::try_registration(&*transport.net, nic, buffer)) {
                Ok(pipes) => {
                    close(affinity, pipes);
                    return Ok(access);
                }
                Err(error) => refusals.push(format!("{} was refused ({error})", access.way())),
            }
        }
        Err(if refusals.is_empty() { support.reason.clone() } else { refusals.join("; ") })
    };
    let owner = match block {
        GpuBlock::Own(_) => None,
        GpuBlock::Peers(block) => Some(block.trial_key.clone()),
    };
    let key = (transport.net.name().to_owned(), nic, device.info().ordinal, owner);
    let is_wanted = |known: &NicAccess| ways.iter().any(|way| way.by_dma_buf == known.by_dma_buf);
    let known = TRIALS.get().lock().get(&key).copied().filter(is_wanted);
    let access = known.map_or_else(trial, Ok)?;
    if affinity.may_wait_for_kernels() {
        TRIALS.get().lock().insert(key, access);
    }
    Ok(access)
}

pub fn is_near(distance: Distance, settings: &Settings) -> bool {
    distance as u8 <= settings.gdr_level.unwrap_or(USUAL_LEVEL)
}

/// Why a link with a rank of another rail may not be in GPU memory, if so. The transport may put
/// such a link on another NIC, and kernels have its address by then.
pub fn refusal_of_other_rails(
    (transport, nic): (&NetTransport, usize),
    (device, arena): (&dyn Device, &Arena),
    rank: usize,
) -> Option<Error> {
    if transport.kind != Kind::Verbs {
        return None;
    }
    let page = arena.scratch_page().buffer(device, 0, PAGE_BYTES);
    let checked = page.and_then(|page| page.check_other_rails(&*transport.net, nic));
    if let Err(why) = &checked {
        log::info!(Init, "rank {rank}: links with other rails are staged: {why}");
    }
    checked.err()
}

/// What a rank on `device` would find, in words.
pub fn try_gpu_direct(
    net: Arc<dyn oxccl_net::Net>,
    nic: usize,
    device: &dyn Device,
    distance: Distance,
    settings: &Settings,
) -> Result<String, String> {
    let transport = (&NetTransport::new(net), &Affinity::default());
    let arena = probe(transport, nic, device, (&mut None, 0), distance, settings)?;
    Ok(format!("a trial registration by {} worked", arena.access.way()))
}
