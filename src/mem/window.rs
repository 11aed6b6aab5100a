//! Windows: one buffer on each rank, with all of them mapped on every rank.
//!
//! A window's handle is the address of a struct on the device, in the layout that callers' kernels
//! were compiled against. Those need the buffers at a fixed stride, which only virtual memory can
//! give. Windows on the same allocations share their mappings, if the buffers lie at the same
//! distances from each other.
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
use super::registration::{RegCache, Registration};
use super::sharing::{self, Export, Fetched};
use crate::control::{ServerAddress, Tree};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::log;

/// Kernels get the stride in this unit.
const STRIDE_UNIT: u64 = 1 << 32;

/// `ncclWindow_vidmem`. Its later fields serve multicast and the network, and stay zero.
#[derive(Immutable, IntoBytes)]
#[repr(C)]
struct DeviceWindow {
    host_handle: u64,
    /// NULL where there is no fixed stride.
    rank_0_buffer: Address,
    local_rank: u32,
    rank: u32,
    stride_units: u32,
    rest: [u32; 57],
}

/// Dropping it calls no runtime and never waits.
pub struct Window {
    memory: Weak<RankMemory>,
    device: Arc<dyn Device>,
    pub handle: Address,
    /// This rank's, at the address that the application knows.
    pub buffer: Address,
    /// Where this rank's allocation begins.
    allocation: Address,
    // The rest is by rank.
    parts: Vec<WindowPart>,
    addresses: Arc<[ServerAddress]>,
    /// Where our kernels see each allocation.
    starts: Vec<Address>,
}

impl Window {
    /// If every rank's buffer has so many `bytes` at `offset`: a hash of where they all lie.
    pub fn locate(&self, offset: u64, bytes: u64) -> Option<u64> {
        use std::hash::{DefaultHasher, Hash, Hasher};
        let mut hasher = DefaultHasher::new();
        self.parts.iter().for_each(|it| (it.export.serial, it.offset + offset).hash(&mut hasher));
        self.parts.iter().all(|part| offset + bytes <= part.bytes).then(|| hasher.finish())
    }

    /// Where the application sees byte `offset` of the buffer of `rank`.
    pub fn peer_address(&self, offset: u64, rank: i64) -> Result<Address> {
        let last = self.parts.len() - 1;
        let rank = usize::try_from(rank).ok().filter(|&rank| rank <= last).ok_or_else(|| {
            Error::argument(format!("rank {rank} is out of range; use 0 to {last}"))
        })?;
        let WindowPart { export, offset: buffer_at, bytes, .. } = &self.parts[rank];
        if offset >= *bytes {
            return Err(Error::argument(format!(
                "offset {offset} is beyond rank {rank}'s {bytes} bytes"
            )));
        }
        let start =
            export.map_for_application(&self.addresses[rank], self.allocation, &*self.device)?;
        Ok(start.unwrap_or(self.starts[rank]) + buffer_at + offset)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        self.memory.upgrade().inspect(|memory| memory.end_use(Use::Window(self.handle)));
    }
}

/// One rank's buffer, as it describes it to the others.
#[derive(Clone, Serialize, Deserialize)]
struct WindowPart {
    export: Export,
    offset: u64,
    bytes: u64,
    /// The number of its registration, if direct calls may use it.
    registration: Option<u64>,
}

struct WindowMappings {
    /// Between the ranks' buffers, if it is fixed.
    stride: Option<u64>,
    /// Where each rank's allocation begins.
    by_rank: Vec<(Address, Share)>,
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
        let exported = sharing::export(&*self.memory.device, buffer)
            .map_err(|error| name_rank(error.within("the buffer cannot be shared")));
        let exported = exported.as_ref().map_err(Error::clone);
        let registration = reg_cache.zip(exported.clone().ok());
        let registration = registration.map(|(cache, it)| cache.create(it));
        let own = exported.clone().map(|exported| WindowPart {
            export: exported.export.clone(),
            offset: buffer.start - exported.start,
            bytes: buffer.end - buffer.start,
            registration: registration.as_ref().map(|it| it.number),
        });
        let parts: Result<Vec<_>> = tree.all_gather(own)?.into_iter().collect();
        let window = parts.and_then(|parts| {
            let hold = exported.clone()?.hold.clone();
            self.make(tree, buffer.start, &parts, hold).map_err(name_rank)
        });
        let seen = window.as_ref().map(|it| it.starts.clone()).map_err(Error::clone);
        let seen: Result<Vec<_>> = tree.all_gather(seen)?.into_iter().collect();
        Ok(seen.and_then(|seen| {
            let (window, exported) = (window?, exported?);
            if let Some((cache, registration)) = reg_cache.zip(registration.as_ref()) {
                let mut starts: Vec<_> = seen.iter().map(|it| it[tree.rank]).collect();
                starts[tree.rank] = exported.start;
                registration.starts.get_or_init(|| starts);
                cache.remember(registration);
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
        let is_virtual = parts.iter().all(|part| part.export.is_virtual());
        let lead = parts.iter().map(|part| part.offset).max().filter(|_| is_virtual);
        if let Some(lead) = lead {
            let granule = device.virtual_memory().granule()?;
            if parts.iter().any(|part| part.offset % granule != lead % granule) {
                return Err(Error::argument(format!(
                    "the buffers' offsets in their allocations differ modulo {granule}"
                )));
            }
        }
        let shift = |part: &WindowPart| lead.map_or(0, |lead| lead - part.offset);
        let layout = parts.iter().map(|it| [it.export.serial, it.export.bytes, shift(it)]);
        let mappings = self.mappings_for(layout.collect());
        let mapped = mappings.get_or_init(|| self.map(tree, parts, lead, hold));
        let WindowMappings { stride, by_rank, .. } = mapped.as_ref().map_err(Error::clone)?;
        if stride.is_none() && log::first_time("a window with no stride") {
            log::warning!(
                "kernels cannot find the buffers of a window on plain memory; pass them the results \
                 of ncclGetPeerDevicePointer, or set NCCL_CUMEM_ENABLE=1"
            );
        }

        let on_device = device.allocate(size_of::<DeviceWindow>() as u64)?;
        let (handle, rank) = (on_device.address(), tree.rank as u32);
        // In this order: the struct's free waits for the kernels that may still use the mappings.
        let shares: Vec<Share> = vec![Deferred::new([on_device]), mappings.clone()];
        self.memory.begin_use(Use::Window(handle), shares);
        let window = Window {
            memory: Arc::downgrade(&self.memory),
            device: device.clone(),
            handle,
            buffer,
            allocation: buffer - parts[tree.rank].offset,
            parts: parts.to_vec(),
            addresses: self.addresses.clone(),
            starts: by_rank.iter().map(|(start, _)| *start).collect(),
        };
        let contents = DeviceWindow {
            host_handle: handle,
            rank_0_buffer: stride.map_or(0, |_| window.starts[0] + parts[0].offset),
            local_rank: rank,
            rank,
            stride_units: stride.map_or(0, |stride| (stride / STRIDE_UNIT) as u32),
            rest: [0; 57],
        };
        device.upload(handle, contents.as_bytes())?;
        for (peer, part) in parts.iter().enumerate().filter(|(peer, _)| *peer != tree.rank) {
            if let Some(number) = part.registration {
                let shares = vec![by_rank[peer].1.clone()];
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

    /// Allocations are mapped whole. With a `lead` they lie side by side, each shifted so that its
    /// buffer begins there.
    fn map(
        &self,
        tree: &Tree,
        parts: &[WindowPart],
        lead: Option<u64>,
        _hold: Arc<Deferred>,
    ) -> Result<WindowMappings> {
        let device = &*self.memory.device;
        let reserve = |lead: u64| -> Result<_> {
            let span = parts.iter().map(|part| lead - part.offset + part.export.bytes).max();
            let stride = span.unwrap_or(1).next_multiple_of(STRIDE_UNIT);
            let reservation = device.virtual_memory().reserve(stride * parts.len() as u64)?;
            Ok((stride, reservation.address() + lead, Deferred::new([reservation])))
        };
        let reserved = lead.map(reserve).transpose()?;
        let by_rank = parts.iter().enumerate().map(|(rank, WindowPart { export, offset, .. })| {
            let fetched = export.fetch(&tree.names()(rank), &self.addresses[rank], tree.cancel)?;
            let (Fetched::Files(files), Some((stride, first, reservation))) = (&fetched, &reserved)
            else {
                return export.map(&fetched, device);
            };
            let at = first + rank as u64 * stride - offset;
            let mapping = Deferred::new(sharing::map_files(device, at, files)?);
            // The reservation goes after the last of the mappings in it.
            Ok((at, Arc::new((mapping, reservation.clone())) as Share))
        });
        let by_rank = by_rank.collect::<Result<_>>()?;
        Ok(WindowMappings { stride: reserved.map(|(stride, ..)| stride), by_rank, _hold })
    }
}
