//! Windows: one buffer on each rank, with all of them mapped on every rank at a fixed stride.
//!
//! A window's handle is the address of a struct on the device, in the layout that callers' kernels
//! were compiled against.

use std::collections::HashMap;
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};
use zerocopy::{Immutable, IntoBytes};

use super::engine::Engine;
use super::jobs::{Job, Progress};
use super::{Communicator, group, lending, reaper};
use crate::bootstrap::{self, Offer, Tree};
use crate::device::Region;
use crate::error::{Error, Result};
use crate::health::Need;
use crate::log;
use crate::os::{PerProcess, Token};
use crate::wire::Address;

/// Kernels get the stride in this unit.
const STRIDE_UNIT: u64 = 1 << 32;

/// `ncclWindow_vidmem`. Its later fields serve multicast and the network, and stay zero.
#[derive(Immutable, IntoBytes)]
#[repr(C)]
struct DeviceWindow {
    host_handle: u64,
    rank_0_buffer: Address,
    local_rank: u32,
    rank: u32,
    stride_units: u32,
    rest: [u32; 57],
}

struct Window {
    /// Identifies the communicator.
    owner: usize,
    buffer: Address,
    rank_0_buffer: Address,
    stride: u64,
    /// By rank.
    sizes: Vec<u64>,
    /// In the order of release.
    regions: Vec<Region>,
}

/// By handle.
static WINDOWS: PerProcess<Mutex<HashMap<Address, Window>>> = PerProcess::new();

/// Where a rank's buffer lies in the allocation that it offers.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Piece {
    offer: Token,
    allocation_bytes: u64,
    offset: u64,
    bytes: u64,
}

fn unknown(handle: Address) -> Error {
    Error::argument(format!("{handle:#x} is not a live window of this communicator"))
}

impl Communicator {
    /// Collective. If some rank's buffer cannot be shared, every rank says why and gets no window.
    pub fn register_window(
        self: &Arc<Self>,
        buffer: Address,
        bytes: u64,
        publish: impl FnOnce(Address) + Send + 'static,
    ) -> Result<Progress> {
        self.working_engine()?;
        super::memory::check_range(buffer, bytes)?;
        if self.hosts()? > 1 {
            log::warning!("no window: the communicator spans hosts; split it by host first");
            return Ok(Progress::Done);
        }
        group::defer(Job::new(self, false, move |comm, go| {
            match comm
                .gather_all(go?, Need::Working, |tree| map_everywhere(comm, tree, buffer, bytes))?
            {
                Ok((handle, window)) => {
                    WINDOWS.get().lock().insert(handle, window);
                    lending::lend(comm, handle, buffer, bytes);
                    // If the communicator closed meanwhile, it has missed this window.
                    let hand_out = || {
                        publish(handle);
                        Ok(())
                    };
                    comm.while_open(hand_out).inspect_err(|_| forget_all(comm))?;
                }
                Err(reason) => log::warning!(
                    "no window: {reason}; allocate every rank's buffer with ncclMemAlloc"
                ),
            }
            Ok(())
        }))
    }

    /// Local, and waits for nothing: the mappings go once the device is quiet.
    pub fn deregister_window(&self, handle: Address) -> Result<()> {
        self.window_buffer(handle)?;
        let window = WINDOWS.get().lock().remove(&handle).ok_or_else(|| unknown(handle))?;
        lending::withdraw(self, handle);
        reaper::release_later(window.regions);
        Ok(())
    }

    pub fn window_buffer(&self, handle: Address) -> Result<Address> {
        let windows = WINDOWS.get().lock();
        let window = windows.get(&handle).filter(|window| window.owner == self.identity());
        window.map(|window| window.buffer).ok_or_else(|| unknown(handle))
    }
}

/// Where this rank sees byte `offset` of the buffer of `rank`.
pub fn peer_address(handle: Address, offset: u64, rank: i64) -> Result<Address> {
    let windows = WINDOWS.get().lock();
    let window = windows.get(&handle).ok_or_else(|| unknown(handle))?;
    match usize::try_from(rank).ok().and_then(|rank| window.sizes.get(rank)) {
        Some(&bytes) if offset < bytes => {
            Ok(window.rank_0_buffer + rank as u64 * window.stride + offset)
        }
        Some(bytes) => {
            Err(Error::argument(format!("offset {offset} is beyond rank {rank}'s {bytes} bytes")))
        }
        None => Err(Error::argument(format!(
            "rank {rank} is out of range; use 0 to {}",
            window.sizes.len() - 1
        ))),
    }
}

pub(super) fn forget_all(comm: &Communicator) {
    let mut windows = WINDOWS.get().lock();
    let own = windows.extract_if(|_, window| window.owner == comm.identity());
    own.for_each(|(_, window)| reaper::release_later(window.regions));
}

/// The inner error is why there can be no window, and is the same on every rank.
fn map_everywhere(
    comm: &Communicator,
    tree: &mut Tree,
    buffer: Address,
    bytes: u64,
) -> Result<Result<(Address, Window)>> {
    let engine = comm.engine()?;
    let named = |error: Error| comm.blame(error);
    let offered = offer(engine, buffer, bytes)
        .map_err(|error| named(error.within("the buffer cannot be shared")));
    let piece = offered.as_ref().map(|offered| offered.1).map_err(Error::clone);
    let pieces: Result<Vec<_>> = tree.all_gather(piece)?.into_iter().collect();

    let mut regions = Vec::new();
    let mapped =
        pieces.and_then(|pieces| map(comm, tree, buffer, &pieces, &mut regions).map_err(named));
    let verdicts = tree.all_gather(mapped.as_ref().map(drop).map_err(Error::clone));
    match verdicts.map(|verdicts| verdicts.into_iter().collect::<Result<()>>().and(mapped)) {
        Ok(Ok((handle, window))) => Ok(Ok((handle, Window { regions, ..window }))),
        failed => {
            reaper::release_later(regions);
            failed
        }
    }
}

fn offer(engine: &Engine, buffer: Address, bytes: u64) -> Result<(Offer, Piece)> {
    let shareable = engine.device.virtual_memory().share(buffer)?;
    let offset = buffer - shareable.start;
    if offset + bytes > shareable.bytes {
        return Err(Error::argument("it spans more than one allocation"));
    }
    let offer = Offer::new(vec![shareable.file])?;
    let piece = Piece { offer: offer.token(), allocation_bytes: shareable.bytes, offset, bytes };
    Ok((offer, piece))
}

/// Allocations are mapped whole, each shifted so that the buffers line up.
fn map(
    comm: &Communicator,
    tree: &Tree,
    buffer: Address,
    pieces: &[Piece],
    regions: &mut Vec<Region>,
) -> Result<(Address, Window)> {
    let engine = comm.engine()?;
    let memory = engine.device.virtual_memory();
    let granule = memory.granule()?;
    let lead = pieces.iter().map(|piece| piece.offset).max().unwrap_or(0);
    if pieces.iter().any(|piece| piece.offset % granule != lead % granule) {
        return Err(Error::argument(format!(
            "the buffers' offsets in their allocations differ modulo {granule}"
        )));
    }
    let span = pieces.iter().map(|piece| lead - piece.offset + piece.allocation_bytes).max();
    let stride = span.unwrap_or(1).next_multiple_of(STRIDE_UNIT);
    let mut keep = |region: Region| {
        regions.insert(0, region);
        regions[0].address()
    };
    let base = keep(memory.reserve(stride * pieces.len() as u64)?);
    for (rank, piece) in pieces.iter().enumerate() {
        let [file] =
            bootstrap::fetch(rank, &engine.profiles[rank].address, piece.offer, tree.cancel)?;
        keep(memory.map(
            base + rank as u64 * stride + lead - piece.offset,
            &file,
            piece.allocation_bytes,
        )?);
    }

    // Released first: its free waits for the kernels that may still use the mappings.
    let handle = keep(engine.device.allocate(size_of::<DeviceWindow>() as u64)?);
    let (rank_0_buffer, rank) = (base + lead, tree.rank as u32);
    let stride_units = (stride / STRIDE_UNIT) as u32;
    let layout = DeviceWindow {
        host_handle: handle,
        rank_0_buffer,
        local_rank: rank,
        rank,
        stride_units,
        rest: [0; 57],
    };
    engine.device.upload(handle, layout.as_bytes())?;
    let sizes = pieces.iter().map(|piece| piece.bytes).collect();
    Ok((
        handle,
        Window {
            owner: comm.identity(),
            buffer,
            rank_0_buffer,
            stride,
            sizes,
            regions: Vec::new(),
        },
    ))
}
