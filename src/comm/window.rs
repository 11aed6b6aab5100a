//! Windows: one buffer on each rank, with all of them mapped on every rank at a fixed stride.
//!
//! A window's handle is the address of a struct on the device, in the layout that callers' kernels
//! were compiled against. Windows on the same allocations share their mappings, if the buffers
//! lie at the same distances from each other.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};

use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};
use zerocopy::{Immutable, IntoBytes};

use super::engine::Engine;
use super::jobs::{HostCall, Progress};
use super::{Communicator, group, lending, reaper};
use crate::control::{self, SharedFiles, Tree};
use crate::device::Region;
use crate::error::{Error, Result};
use crate::health::Need;
use crate::kernel_abi::Address;
use crate::log;
use crate::os::{PerProcess, Token};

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
    /// The struct on the device.
    memory: Option<Region>,
    _mappings: Arc<LazyMappings>,
}

impl Drop for Window {
    /// Before the mappings: this free waits for the kernels that may still use them.
    fn drop(&mut self) {
        reaper::release_later(Vec::from_iter(self.memory.take()));
    }
}

/// Every rank's allocation, side by side.
struct Mappings {
    base: Address,
    stride: u64,
    /// In the order of release.
    regions: Vec<Region>,
}

impl Drop for Mappings {
    fn drop(&mut self) {
        reaper::release_later(std::mem::take(&mut self.regions));
    }
}

/// The first window to need them makes them.
type LazyMappings = OnceLock<Result<Mappings>>;

/// A rank of a communicator, and for each rank its allocation's serial number, size and shift.
type Layout = (Token, usize, Vec<[u64; 3]>);

static MAPPINGS: PerProcess<Mutex<HashMap<Layout, Weak<LazyMappings>>>> = PerProcess::new();

/// By handle.
static WINDOWS: PerProcess<Mutex<HashMap<Address, Window>>> = PerProcess::new();

/// Where a rank's buffer lies in the allocation that it offers.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Piece {
    offer: Token,
    serial: u64,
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
        group::defer(HostCall::new(self, false, move |comm, go| {
            match comm.gather_all((go?, "a window's registration"), Need::Working, |tree| {
                map_everywhere(comm, tree, buffer, bytes)
            })? {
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
        drop(window);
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
    WINDOWS.get().lock().retain(|_, window| window.owner != comm.identity());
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
    let mut hold = None;
    let offered = offer(engine, buffer, bytes, &mut hold)
        .map_err(|error| named(error.within("the buffer cannot be shared")));
    let piece = offered.as_ref().map(|offered| offered.1).map_err(Error::clone);
    let pieces: Result<Vec<_>> = tree.all_gather(piece)?.into_iter().collect();

    let opened = pieces.and_then(|pieces| open(comm, tree, buffer, &pieces, hold).map_err(named));
    let verdicts = tree.all_gather(opened.as_ref().map(drop).map_err(Error::clone))?;
    Ok(verdicts.into_iter().collect::<Result<()>>().and(opened))
}

fn offer(
    engine: &Engine,
    buffer: Address,
    bytes: u64,
    hold: &mut Option<Region>,
) -> Result<(SharedFiles, Piece)> {
    let shareable = engine.device.virtual_memory().share(buffer)?;
    let (offset, serial, allocation_bytes) =
        (buffer - shareable.start, shareable.serial, shareable.bytes);
    if offset + bytes > allocation_bytes {
        return Err(Error::argument("it spans more than one allocation"));
    }
    *hold = shareable.hold;
    let offer = SharedFiles::new(vec![shareable.file])?;
    let piece = Piece { offer: offer.token(), serial, allocation_bytes, offset, bytes };
    Ok((offer, piece))
}

/// Allocations are mapped whole, each shifted so that its buffer begins at `lead`.
fn map(
    engine: &Engine,
    tree: &Tree,
    pieces: &[Piece],
    lead: u64,
    hold: Option<Region>,
) -> Result<Mappings> {
    let memory = engine.device.virtual_memory();
    let span = pieces.iter().map(|piece| lead - piece.offset + piece.allocation_bytes).max();
    let stride = span.unwrap_or(1).next_multiple_of(STRIDE_UNIT);
    let reservation = memory.reserve(stride * pieces.len() as u64)?;
    let base = reservation.address();
    let mut mappings =
        Mappings { base, stride, regions: hold.into_iter().chain([reservation]).collect() };
    for (rank, piece) in pieces.iter().enumerate() {
        let [file] = control::fetch(
            &tree.names()(rank),
            &engine.profiles[rank].address,
            piece.offer,
            tree.cancel,
        )?;
        let at = base + rank as u64 * stride + lead - piece.offset;
        mappings.regions.insert(0, memory.map(at, &file, piece.allocation_bytes)?);
    }
    Ok(mappings)
}

fn mappings_for(layout: Layout) -> Arc<LazyMappings> {
    let mut all = MAPPINGS.get().lock();
    let known = all.get(&layout).and_then(Weak::upgrade);
    known.unwrap_or_else(|| {
        let fresh = Arc::default();
        all.retain(|_, mappings| mappings.strong_count() > 0);
        all.insert(layout, Arc::downgrade(&fresh));
        fresh
    })
}

fn open(
    comm: &Communicator,
    tree: &Tree,
    buffer: Address,
    pieces: &[Piece],
    hold: Option<Region>,
) -> Result<(Address, Window)> {
    let engine = comm.engine()?;
    let granule = engine.device.virtual_memory().granule()?;
    let lead = pieces.iter().map(|piece| piece.offset).max().unwrap_or(0);
    if pieces.iter().any(|piece| piece.offset % granule != lead % granule) {
        return Err(Error::argument(format!(
            "the buffers' offsets in their allocations differ modulo {granule}"
        )));
    }
    let places = pieces.iter().map(|it| [it.serial, it.allocation_bytes, lead - it.offset]);
    let mappings = mappings_for((engine.agreement.name, tree.rank, places.collect()));
    let mapped = mappings.get_or_init(|| map(engine, tree, pieces, lead, hold));
    let &Mappings { base, stride, .. } = mapped.as_ref().map_err(Error::clone)?;

    let memory = engine.device.allocate(size_of::<DeviceWindow>() as u64)?;
    let handle = memory.address();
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
    let window = Window {
        owner: comm.identity(),
        buffer,
        rank_0_buffer,
        stride,
        sizes: pieces.iter().map(|piece| piece.bytes).collect(),
        memory: Some(memory),
        _mappings: mappings,
    };
    engine.device.upload(handle, layout.as_bytes())?;
    Ok((handle, window))
}
