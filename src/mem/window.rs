//! Windows: one buffer on each rank, with those of its host mapped on every rank.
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
use super::reaper::{self, Deferred};
use super::registration::{RegCache, Registration};
use super::sharing::{self, Export, Fetched};
use super::window_table::{HostWindow, NicView, OpenWindow, WindowId, WindowMemory, WindowTable};
use crate::control::{ServerAddress, Tree};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::log;
use crate::os::SharedFile;

/// Kernels get the stride in this unit.
const STRIDE_UNIT: u64 = 1 << 32;

/// `ncclWindow_vidmem` of NCCL 2.32.7, and the one `ncclSegmentWindow` that it points to. The
/// arrays of buffers and of distances follow.
#[derive(Immutable, IntoBytes)]
#[repr(C)]
struct DeviceWindow {
    host_handle: u64,
    /// That of the LSA team's first rank. NULL where there is no fixed stride.
    first_buffer: Address,
    lsa_rank: u32,
    rank: u32,
    stride_units: u32,
    multicast_offset: u32,
    network_offset: u32,
    flags: u32,
    network_handles: [u64; 4],
    segments: Address,
    segment_count: u32,
    fabric_rank: u32,
    fabric_endpoint: u64,
    /// For each rank, how many stride units its buffer lies from the first, or `i32::MIN`.
    distances: Address,
    /// For the fields of later releases.
    room: [u64; 18],
    /// Ours alone, for windows with no stride: the address of each buffer of the LSA team.
    buffers: Address,
    segment: DeviceSegment,
}

#[derive(Immutable, IntoBytes)]
#[repr(C)]
struct DeviceSegment {
    network_handles: [u64; 4],
    bytes: u64,
    location: u64,
}

/// `NCCL_LE_ID_INVALID`.
const NO_ENDPOINT: u64 = u32::MAX as u64;
/// `CU_MEM_LOCATION_TYPE_DEVICE`.
const ON_DEVICE: u64 = 1;

/// The `NCCL_WIN_` bits.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct WindowFlags(u32);

impl WindowFlags {
    /// It allows what every window gets: direct collectives, and a use as a put's source.
    const SYMMETRIC: u32 = 1;
    const STRICT_ORDERING: u32 = 2;
    const GIN_ONLY: u32 = 4;

    pub fn new(bits: u32) -> Result<Self> {
        match bits & !(Self::SYMMETRIC | Self::STRICT_ORDERING | Self::GIN_ONLY) {
            0 => Ok(Self(bits)),
            others => Err(Error::argument(format!(
                "the window flags {others:#x} are not supported; use NCCL_WIN_COLL_SYMMETRIC, \
                 NCCL_WIN_STRICT_ORDERING or NCCL_WIN_GIN_ONLY"
            ))),
        }
    }
}

/// The consecutive ranks whose buffers a caller's kernels may load from and store to.
#[derive(Clone, Copy, Debug)]
pub struct LsaTeam {
    pub first: usize,
    pub size: usize,
}

/// Dropping it calls no runtime and never waits.
pub struct Window {
    memory: Weak<RankMemory>,
    device: Arc<dyn Device>,
    pub handle: Address,
    pub id: WindowId,
    /// This rank's, at the address that the application knows.
    pub buffer: Address,
    /// Where this rank's allocation begins.
    pub(super) allocation: Address,
    pub team: LsaTeam,
    rank: usize,
    flat: Option<(Address, u32)>,
    /// Those that this rank maps, its own too, in the order of their ranks.
    mapped: Vec<MappedPart>,
    addresses: Arc<[ServerAddress]>,
    open: OpenWindow,
}

struct MappedPart {
    rank: usize,
    part: WindowPart,
    /// Where our kernels see its allocation.
    start: Address,
}

/// Some bytes of a rank's part of a window.
#[derive(Clone)]
pub struct WindowSpan {
    /// Where our kernels see the first.
    pub address: Address,
    /// A peer and its allocation, which several windows may share. This rank's go by address.
    owner: Option<(usize, u64)>,
    range: Range<u64>,
}

impl WindowSpan {
    /// Memory of this rank's, in a window or not.
    pub fn own(range: Range<Address>) -> Self {
        Self { address: range.start, owner: None, range }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let (own, others) = (&self.range, &other.range);
        self.owner == other.owner && own.start.max(others.start) < own.end.min(others.end)
    }

    pub fn coincides(&self, other: &Self) -> bool {
        (self.owner, &self.range) == (other.owner, &other.range)
    }
}

impl Window {
    /// If every rank's buffer has so many `bytes` at `offset`: a hash of where they all lie.
    pub fn locate(&self, offset: u64, bytes: u64) -> Option<u64> {
        use std::hash::{DefaultHasher, Hash, Hasher};
        let mut hasher = DefaultHasher::new();
        let mut parts = self.mapped.iter().map(|it| &it.part);
        parts.clone().for_each(|it| (it.export.serial, it.offset + offset).hash(&mut hasher));
        parts.all(|part| offset + bytes <= part.bytes).then(|| hasher.finish())
    }

    pub fn bytes_of(&self, rank: usize) -> u64 {
        self.open.memory.bytes_of(rank)
    }

    pub fn is_strict(&self) -> bool {
        self.open.memory.is_strict
    }

    /// Of this rank's buffer.
    pub fn end(&self) -> Address {
        self.buffer + self.bytes_of(self.rank)
    }

    /// Where kernels find the team's first buffer, and the stride in units of 4 GiB.
    pub fn flat(&self) -> Option<(Address, u32)> {
        self.flat
    }

    fn mapped(&self, rank: usize) -> Option<&MappedPart> {
        self.mapped.binary_search_by_key(&rank, |it| it.rank).ok().map(|at| &self.mapped[at])
    }

    /// Fails unless the bytes lie in the part of `rank`. `None` if this rank does not map that.
    pub fn span(&self, rank: usize, offset: u64, bytes: u64) -> Result<Option<WindowSpan>> {
        self.open.memory.check(rank, offset, bytes)?;
        if rank == self.rank {
            return Ok(Some(WindowSpan::own(self.buffer + offset..self.buffer + offset + bytes)));
        }
        Ok(self.mapped(rank).map(|MappedPart { part, start, .. }| {
            let first = part.offset + offset;
            let owner = Some((rank, part.export.serial));
            WindowSpan { address: start + first, owner, range: first..first + bytes }
        }))
    }

    fn in_team(&self, rank: usize) -> Option<&MappedPart> {
        let LsaTeam { first, size } = self.team;
        self.mapped(rank).filter(|_| (first..first + size).contains(&rank))
    }

    /// Where the application sees byte `offset` of the buffer of `rank`, or 0 if it does not.
    pub fn peer_address(&self, offset: u64, rank: i64) -> Result<Address> {
        let last = self.addresses.len() - 1;
        let rank = usize::try_from(rank).ok().filter(|&rank| rank <= last).ok_or_else(|| {
            Error::argument(format!("rank {rank} is out of range; use 0 to {last}"))
        })?;
        let bytes = self.bytes_of(rank);
        if offset >= bytes {
            return Err(Error::argument(format!(
                "offset {offset} is beyond rank {rank}'s {bytes} bytes"
            )));
        }
        let Some(MappedPart { part, start, .. }) = self.in_team(rank) else { return Ok(0) };
        let (owner, device) = (&self.addresses[rank], &*self.device);
        let own = part.export.map_for_application(owner, self.allocation, device)?;
        Ok(own.unwrap_or(*start) + part.offset + offset)
    }

    fn upload(&self, flags: WindowFlags, gin_handle: u64) -> Result<()> {
        let (handle, network_handles) = (self.handle, [gin_handle; 4]);
        let (first_buffer, stride_units) = self.flat.unwrap_or_default();
        let (lsa_rank, bytes) = ((self.rank - self.team.first) as u32, self.bytes_of(self.rank));
        let buffer = |rank| self.mapped(rank).map_or(0, |it| it.start + it.part.offset);
        let buffers = Vec::from_iter((self.team.first..).take(self.team.size).map(buffer));
        let arrays = handle + size_of::<DeviceWindow>() as u64;
        let contents = DeviceWindow {
            host_handle: handle,
            first_buffer,
            lsa_rank,
            rank: self.rank as u32,
            stride_units,
            multicast_offset: 0,
            network_offset: 0,
            flags: flags.0,
            network_handles,
            segments: handle + std::mem::offset_of!(DeviceWindow, segment) as u64,
            segment_count: 1,
            fabric_rank: lsa_rank,
            fabric_endpoint: NO_ENDPOINT,
            distances: arrays + size_of_val(&buffers[..]) as u64,
            room: [0; _],
            buffers: arrays,
            segment: DeviceSegment { network_handles, bytes, location: ON_DEVICE },
        };
        let distance = |rank| match self.flat.and(self.in_team(rank)) {
            Some(_) => ((rank - self.team.first) as u32 * stride_units) as i32,
            None => i32::MIN,
        };
        let distances = Vec::from_iter((0..self.addresses.len()).map(distance));
        self.device.upload(
            handle,
            &[contents.as_bytes(), buffers.as_bytes(), distances.as_bytes()].concat(),
        )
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
    flags: WindowFlags,
    proposed_id: WindowId,
}

struct WindowMappings {
    /// Where the reservation begins, and the stride in it. Windows that share it differ in their lead.
    flat: Option<(Address, u64)>,
    /// Where each allocation begins.
    starts: Vec<(Address, Share)>,
    /// Keeps this rank's serial number valid, by which later windows find these mappings.
    _hold: Arc<Deferred>,
}

/// The first window to need them makes them.
type LazyMappings = OnceLock<Result<WindowMappings>>;

/// A part to map, after its local rank and its rank.
type WantedPart<'a> = (usize, usize, &'a WindowPart);

/// Offers a window to the network. It gets the application's range, and the start of a mapping that
/// lasts as long as the share.
type ExposeWindow<'a> = Box<dyn Fn(&Range<Address>, Address, Share) -> Option<NicView> + 'a>;

pub struct WindowRequest<'a> {
    pub buffer: Range<Address>,
    pub flags: WindowFlags,
    /// The ranks of this host, in rising order.
    pub local: &'a [u16],
    pub team: LsaTeam,
    /// With one, the buffer is registered for direct calls as well.
    pub reg_cache: Option<&'a RegCache>,
    /// Whether the window is of no use unless the local peers' buffers can be mapped.
    pub needs_peers: bool,
    pub expose: ExposeWindow<'a>,
    /// The memory, if it is to go with the window.
    pub owned: Option<Share>,
}

/// Makes one rank's windows.
pub struct WindowMapper {
    memory: Arc<RankMemory>,
    addresses: Arc<[ServerAddress]>,
    pub table: Arc<WindowTable>,
    /// By each rank's serial number, size of allocation and shift.
    known: Mutex<HashMap<Vec<[u64; 3]>, Weak<LazyMappings>>>,
}

impl WindowMapper {
    pub fn new(memory: Arc<RankMemory>, addresses: Arc<[ServerAddress]>) -> Self {
        Self { memory, addresses, table: Arc::default(), known: Mutex::default() }
    }

    /// Collective. The inner error is why there can be no window, and is the same on every rank.
    pub fn open(
        &self,
        tree: &mut Tree,
        request: WindowRequest,
        name_rank: impl Fn(Error) -> Error,
    ) -> Result<Result<(Window, Option<Arc<Registration>>)>> {
        let WindowRequest { buffer, flags, reg_cache, .. } = &request;
        let exported = sharing::export(&*self.memory.device, buffer)
            .map_err(|error| name_rank(error.within("the buffer cannot be shared")));
        let exported = exported.as_ref().map_err(Error::clone);
        let reg_cache = reg_cache.filter(|_| flags.0 & WindowFlags::GIN_ONLY == 0);
        let registration = reg_cache.zip(exported.clone().ok());
        let registration = registration.map(|(cache, it)| cache.create(it));
        let own = exported.clone().map(|exported| WindowPart {
            export: exported.export.clone(),
            offset: buffer.start - exported.start,
            bytes: buffer.end - buffer.start,
            registration: registration.as_ref().map(|it| it.number),
            flags: *flags,
            proposed_id: self.table.propose_id(),
        });
        let parts: Result<Vec<_>> = tree.all_gather(own)?.into_iter().collect();
        // Every rank is within this call now, and stays until the next gather.
        reaper::free_backlog(true);
        let differs = |it: &WindowPart| (it.flags.0 ^ flags.0) & WindowFlags::GIN_ONLY != 0;
        if let Some(other) = parts.iter().flatten().position(differs) {
            return Err(Error::usage(format!(
                "of this rank and rank {other}, only one passed NCCL_WIN_GIN_ONLY; pass the same \
                 flags on every rank"
            )));
        }
        let window = parts.and_then(|parts| {
            let hold = &exported.clone()?.hold;
            let make = |maps_peers| self.make(tree, &request, &parts, maps_peers, hold.clone());
            let maps_peers = flags.0 & WindowFlags::GIN_ONLY == 0;
            match make(maps_peers).map_err(&name_rank) {
                Err(why) if maps_peers && !request.needs_peers => {
                    log::warning!("a window takes puts, but has no peers' pointers: {why}");
                    make(false).map_err(name_rank)
                }
                made => made,
            }
        });
        // After this, every rank's window is open for puts.
        let starts = |it: &Window| Vec::from_iter(it.mapped.iter().map(|it| it.start));
        let seen = window.as_ref().map(starts).map_err(Error::clone);
        let seen: Result<Vec<_>> = tree.all_gather(seen)?.into_iter().collect();
        Ok(seen.and_then(|seen| {
            let (window, exported) = (window?, exported?);
            // Only a communicator on one host has a cache.
            if let Some((cache, registration)) = reg_cache.zip(registration.as_ref()) {
                let mut starts: Vec<_> = seen.iter().map(|it| it[tree.rank]).collect();
                starts[tree.rank] = exported.start;
                registration.starts.get_or_init(|| starts);
                cache.remember(registration);
            }
            Ok((window, registration))
        }))
    }

    /// Collective.
    pub fn open_on_host(&self, tree: &mut Tree, bytes: u64) -> Result<HostWindow> {
        let length = bytes.max(1).next_multiple_of(rustix::param::page_size() as u64);
        let mapping = Arc::new(SharedFile::new("oxccl-signals", length)?.map(0, length)?);
        let region = self.memory.device.attach(mapping.clone())?;
        let (address, _share) = (region.address(), Deferred::new([region]));
        let all = tree.all_gather((self.table.propose_id(), bytes))?;
        let (id, sizes) = (all[0].0, all.iter().map(|it| it.1).collect());
        let (start, on_host) = (address, Some(mapping));
        let memory = WindowMemory {
            id,
            start,
            origin: start,
            sizes,
            is_strict: false,
            on_host,
            for_nic: Mutex::default(),
            _share,
        };
        let _open = self.table.open(memory, address, &self.memory);
        tree.barrier().map(|()| HostWindow { id, address, _open })
    }

    fn make(
        &self,
        tree: &Tree,
        request: &WindowRequest,
        parts: &[WindowPart],
        maps_peers: bool,
        hold: Arc<Deferred>,
    ) -> Result<Window> {
        let (device, rank, team) = (&self.memory.device, tree.rank, request.team);
        let local = request.local.iter().map(|&rank| usize::from(rank)).enumerate();
        let wanted = local.filter(|&(_, other)| maps_peers || other == rank);
        let wanted =
            Vec::from_iter(wanted.map(|(local_rank, rank)| (local_rank, rank, &parts[rank])));
        let is_virtual = wanted.iter().all(|it| it.2.export.is_virtual());
        let lead = wanted.iter().map(|it| it.2.offset).max().filter(|_| is_virtual);
        if let Some(lead) = lead {
            let granule = device.virtual_memory().granule()?;
            if wanted.iter().any(|it| it.2.offset % granule != lead % granule) {
                return Err(Error::argument(format!(
                    "the buffers' offsets in their allocations differ modulo {granule}"
                )));
            }
        }
        let shift = |part: &WindowPart| lead.map_or(0, |lead| lead - part.offset);
        let layout = wanted.iter().map(|(.., it)| [it.export.serial, it.export.bytes, shift(it)]);
        let mappings = self.mappings_for(layout.collect());
        let mapped = mappings.get_or_init(|| self.map(tree, &wanted, lead, hold));
        let WindowMappings { flat, starts, .. } = mapped.as_ref().map_err(Error::clone)?;
        if flat.is_none() && log::first_time("a window with no stride") {
            log::warning!(
                "kernels cannot find the buffers of a window on plain memory; pass them the results \
                 of ncclGetPeerDevicePointer, or set NCCL_CUMEM_ENABLE=1"
            );
        }

        let on_device = device
            .allocate((size_of::<DeviceWindow>() + 8 * team.size + 4 * parts.len()) as u64)?;
        let (handle, id, buffer) = (on_device.address(), parts[0].proposed_id, &request.buffer);
        let _share: Share = Arc::new((mappings.clone(), request.owned.clone()));
        // In this order: the struct's free waits for the kernels that may still use the mappings.
        let shares = vec![Deferred::new([on_device]), _share.clone()];
        self.memory.begin_use(Use::Window(handle), shares);
        let mapped = wanted.iter().zip(starts);
        let mapped = Vec::from_iter(mapped.map(|(&(_, rank, part), &(start, _))| MappedPart {
            rank,
            part: part.clone(),
            start,
        }));
        let start = starts[mapped.partition_point(|it| it.rank < rank)].0 + parts[rank].offset;
        let memory = WindowMemory {
            id,
            start,
            origin: buffer.start,
            sizes: parts.iter().map(|part| part.bytes).collect(),
            is_strict: parts.iter().any(|it| it.flags.0 & WindowFlags::STRICT_ORDERING != 0),
            on_host: None,
            for_nic: Mutex::new((request.expose)(buffer, start, _share.clone())),
            _share,
        };
        let first = request.local.partition_point(|&other| usize::from(other) < team.first) as u64;
        let allocation = buffer.start - parts[rank].offset;
        let window = Window {
            memory: Arc::downgrade(&self.memory),
            device: device.clone(),
            handle,
            id,
            buffer: buffer.start,
            allocation,
            team,
            rank,
            flat: flat.zip(lead).map(|((base, stride), lead)| {
                (base + lead + first * stride, (stride / STRIDE_UNIT) as u32)
            }),
            mapped,
            addresses: self.addresses.clone(),
            open: self.table.open(memory, allocation, &self.memory),
        };
        window.upload(request.flags, self.table.gin_tag.handle(id))?;
        for (&(_, peer, part), (_, share)) in wanted.iter().zip(starts) {
            if let Some(number) = part.registration.filter(|_| peer != rank) {
                self.memory.begin_use(Use::Registration { peer, number }, vec![share.clone()]);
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
        wanted: &[WantedPart],
        lead: Option<u64>,
        _hold: Arc<Deferred>,
    ) -> Result<WindowMappings> {
        let device = &*self.memory.device;
        let reserve = |lead: u64| -> Result<_> {
            let span = wanted.iter().map(|(.., part)| lead - part.offset + part.export.bytes).max();
            let stride = span.unwrap_or(1).next_multiple_of(STRIDE_UNIT);
            let places = wanted.last().map_or(0, |last| last.0 as u64) + 1;
            let reservation = device.virtual_memory().reserve(stride * places)?;
            Ok((reservation.address(), lead, stride, Deferred::new([reservation])))
        };
        let reserved = lead.map(reserve).transpose()?;
        let starts = wanted.iter().map(|&(local_rank, rank, WindowPart { export, offset, .. })| {
            let fetched = export.fetch(&tree.names()(rank), &self.addresses[rank], tree.cancel)?;
            let (Fetched::Files(files), Some((base, lead, stride, reservation))) =
                (&fetched, &reserved)
            else {
                return export.map(&fetched, device);
            };
            let at = base + lead + local_rank as u64 * stride - offset;
            let mapping = Deferred::new(sharing::map_files(device, at, files)?);
            // The reservation goes after the last of the mappings in it.
            Ok((at, Arc::new((mapping, reservation.clone())) as Share))
        });
        let starts = starts.collect::<Result<_>>()?;
        let flat = reserved.map(|(base, _, stride, _)| (base, stride));
        Ok(WindowMappings { flat, starts, _hold })
    }
}
