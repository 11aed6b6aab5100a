//! Windows: one buffer on each rank, with all of them mapped on every rank at a fixed stride.
//!
//! A window's handle is the address of a struct on the device, in the layout that callers' kernels
//! were compiled against. Windows on the same allocations share their mappings, if the buffers
//! lie at the same distances from each other.
//!
//! Direct calls use these mappings too. So a rank keeps its mapping of a peer's allocation until
//! its own window is gone and that peer's registration is too.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};
use zerocopy::{Immutable, IntoBytes};

use super::owner::{RankMemory, Share, Use};
use super::reaper::Deferred;
use super::registration::{self, RegCache, Registration};
use crate::control::{self, ServerAddress, SharedFiles, Tree};
use crate::device::Shareable;
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::os::Token;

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

/// Dropping it calls no runtime and never waits.
pub struct Window {
    memory: Weak<RankMemory>,
    pub handle: Address,
    /// This rank's, at the address that the application knows.
    pub buffer: Address,
    rank_0_buffer: Address,
    stride: u64,
    /// By rank.
    sizes: Vec<u64>,
}

impl Window {
    /// Where this rank sees byte `offset` of the buffer of `rank`.
    pub fn peer_address(&self, offset: u64, rank: i64) -> Result<Address> {
        match usize::try_from(rank).ok().and_then(|rank| self.sizes.get(rank)) {
            Some(&bytes) if offset < bytes => {
                Ok(self.rank_0_buffer + rank as u64 * self.stride + offset)
            }
            Some(bytes) => Err(Error::argument(format!(
                "offset {offset} is beyond rank {rank}'s {bytes} bytes"
            ))),
            None => Err(Error::argument(format!(
                "rank {rank} is out of range; use 0 to {}",
                self.sizes.len() - 1
            ))),
        }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        self.memory.upgrade().inspect(|memory| memory.end_use(Use::Window(self.handle)));
    }
}

/// One rank's buffer, as it describes it to the others.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct WindowPart {
    /// Fetches the allocation's file.
    file: Token,
    serial: u64,
    allocation_bytes: u64,
    offset: u64,
    bytes: u64,
    /// The number of its registration, if direct calls may use it.
    registration: Option<u64>,
}

/// Every rank's allocation, side by side.
struct WindowMappings {
    base: Address,
    stride: u64,
    by_rank: Vec<Share>,
    /// Keeps this rank's serial number valid, by which later windows find these mappings.
    _hold: Arc<Deferred>,
}

/// The first window to need them makes them.
type LazyMappings = OnceLock<Result<WindowMappings>>;

/// Makes one rank's windows.
pub struct WindowMapper {
    memory: Arc<RankMemory>,
    addresses: Arc<[ServerAddress]>,
    /// By each rank's serial number, size of allocation and shift.
    known: Mutex<HashMap<Vec<[u64; 3]>, Weak<LazyMappings>>>,
}

impl WindowMapper {
    pub fn new(memory: Arc<RankMemory>, addresses: Arc<[ServerAddress]>) -> Self {
        Self { memory, addresses, known: Mutex::default() }
    }

    /// Collective. With a `reg_cache`, the buffer is registered for direct calls as well. The inner
    /// error is why there can be no window, and is the same on every rank.
    pub fn open(
        &self,
        tree: &mut Tree,
        buffer: &Range<Address>,
        reg_cache: Option<&RegCache>,
        name_rank: impl Fn(Error) -> Error,
    ) -> Result<Result<(Window, Option<Arc<Registration>>)>> {
        let (mut shared_file, mut hold, mut registration) = (None, Deferred::new(None), None);
        let own = registration::share(&self.memory, buffer).and_then(|shareable| {
            let Shareable { file, start, bytes: allocation_bytes, serial, .. } = shareable;
            hold = Deferred::new(shareable.hold);
            let file = shared_file.insert(SharedFiles::new(vec![file])?).token();
            registration = reg_cache.map(|cache| cache.create(start, hold.clone()));
            let (offset, bytes) = (buffer.start - start, buffer.end - buffer.start);
            let registration = registration.as_ref().map(|it| it.number);
            Ok(WindowPart { file, serial, allocation_bytes, offset, bytes, registration })
        });
        let own = own.map_err(|error| name_rank(error.within("the buffer cannot be shared")));
        let parts: Result<Vec<_>> = tree.all_gather(own.clone())?.into_iter().collect();
        let window =
            parts.and_then(|parts| self.make(tree, buffer.start, &parts, hold).map_err(name_rank));
        let rank_0_buffer = window.as_ref().map(|it| it.rank_0_buffer).map_err(Error::clone);
        let everywhere: Result<Vec<_>> = tree.all_gather(rank_0_buffer)?.into_iter().collect();
        Ok(everywhere.and_then(|mut starts| {
            let (window, own) = (window?, own?);
            if let Some((cache, registration)) = reg_cache.zip(registration.as_ref()) {
                let shift = tree.rank as u64 * window.stride;
                starts.iter_mut().for_each(|start| *start = *start + shift - own.offset);
                starts[tree.rank] = registration.allocation;
                registration.starts.get_or_init(|| starts);
                cache.remember(own.serial, registration);
            }
            Ok((window, registration))
        }))
    }

    fn make(
        &self,
        tree: &Tree,
        buffer: Address,
        parts: &[WindowPart],
        hold: Arc<Deferred>,
    ) -> Result<Window> {
        let device = &self.memory.device;
        let granule = device.virtual_memory().granule()?;
        let lead = parts.iter().map(|part| part.offset).max().unwrap_or(0);
        if parts.iter().any(|part| part.offset % granule != lead % granule) {
            return Err(Error::argument(format!(
                "the buffers' offsets in their allocations differ modulo {granule}"
            )));
        }
        let layout = parts.iter().map(|it| [it.serial, it.allocation_bytes, lead - it.offset]);
        let mappings = self.mappings_for(layout.collect());
        let mapped = mappings.get_or_init(|| self.map(tree, parts, lead, hold));
        let &WindowMappings { base, stride, ref by_rank, .. } =
            mapped.as_ref().map_err(Error::clone)?;

        let on_device = device.allocate(size_of::<DeviceWindow>() as u64)?;
        let (handle, rank_0_buffer, rank) = (on_device.address(), base + lead, tree.rank as u32);
        // In this order: the struct's free waits for the kernels that may still use the mappings.
        let shares: Vec<Share> = vec![Deferred::new([on_device]), mappings.clone()];
        self.memory.begin_use(Use::Window(handle), shares);
        let (memory, sizes) = (Arc::downgrade(&self.memory), parts.iter().map(|part| part.bytes));
        let window =
            Window { memory, handle, buffer, rank_0_buffer, stride, sizes: sizes.collect() };
        let contents = DeviceWindow {
            host_handle: handle,
            rank_0_buffer,
            local_rank: rank,
            rank,
            stride_units: (stride / STRIDE_UNIT) as u32,
            rest: [0; 57],
        };
        device.upload(handle, contents.as_bytes())?;
        for (peer, part) in parts.iter().enumerate().filter(|(peer, _)| *peer != tree.rank) {
            if let Some(number) = part.registration {
                let shares = vec![by_rank[peer].clone()];
                self.memory.begin_use(Use::Registration { peer, number }, shares);
            }
        }
        Ok(window)
    }

    fn mappings_for(&self, layout: Vec<[u64; 3]>) -> Arc<LazyMappings> {
        let mut known = self.known.lock();
        known.get(&layout).and_then(Weak::upgrade).unwrap_or_else(|| {
            let fresh = Arc::default();
            known.retain(|_, mappings| mappings.strong_count() > 0);
            known.insert(layout, Arc::downgrade(&fresh));
            fresh
        })
    }

    /// Allocations are mapped whole, each shifted so that its buffer begins at `lead`.
    fn map(
        &self,
        tree: &Tree,
        parts: &[WindowPart],
        lead: u64,
        _hold: Arc<Deferred>,
    ) -> Result<WindowMappings> {
        let virtual_memory = self.memory.device.virtual_memory();
        let span = parts.iter().map(|part| lead - part.offset + part.allocation_bytes).max();
        let stride = span.unwrap_or(1).next_multiple_of(STRIDE_UNIT);
        let reservation = virtual_memory.reserve(stride * parts.len() as u64)?;
        let (base, reservation) = (reservation.address(), Deferred::new([reservation]));
        let by_rank = parts.iter().enumerate().map(|(rank, part)| {
            let [file] =
                control::fetch(&tree.names()(rank), &self.addresses[rank], part.file, tree.cancel)?;
            let at = base + rank as u64 * stride + lead - part.offset;
            let mapping = Deferred::new([virtual_memory.map(at, &file, part.allocation_bytes)?]);
            // The reservation goes after the last of the mappings in it.
            Ok(Arc::new((mapping, reservation.clone())) as Share)
        });
        Ok(WindowMappings { base, stride, by_rank: by_rank.collect::<Result<_>>()?, _hold })
    }
}
