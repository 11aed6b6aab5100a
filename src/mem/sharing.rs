//! How a buffer of the application's reaches a peer: virtual memory as a file, and plain memory by
//! an IPC handle or, within one process, as it is.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};

use super::foreign::{ForeignExport, ImportPath};
use super::owner::Share;
use super::pool::DEDICATED_BYTES;
use super::reaper::Deferred;
use crate::control::{self, Cancel, ServerAddress, SharedFiles};
use crate::device::{self, Device, IpcUser, PeerMemory, Region, Shareable};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::os::{PerProcess, SharedFile, Token};

/// Each takes a descriptor in every rank while it is being mapped.
const MOST_ALLOCATIONS: usize = 128;

/// What a peer needs in order to map an allocation, or several that lie side by side.
#[derive(Clone, Serialize, Deserialize)]
pub struct Export {
    source: ExportSource,
    /// Of the first. See [`Allocation::serial`].
    pub serial: u64,
    pub bytes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
enum ExportSource {
    /// Each allocation's size, and what fetches its file.
    Files(Vec<(u64, Token)>),
    Plain(PlainExport),
    Foreign(ForeignExport),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PlainExport {
    kernels_handle: Vec<u8>,
    applications_handle: Vec<u8>,
    start: Address,
    ordinal: i32,
}

/// One of this process's, as it was when it was exported.
#[derive(Clone)]
pub struct Allocation {
    pub range: Range<Address>,
    /// Tells it from a later one of its kind at the same address.
    pub serial: u64,
    pub kind: AllocationKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AllocationKind {
    Plain,
    Virtual,
    ForeignPlain,
    ForeignVirtual,
}

impl Allocation {
    /// Whether its addresses still lead to it. That is quick to tell.
    pub fn is_live(&self, device: &dyn Device) -> bool {
        use AllocationKind::*;
        let start = self.range.start;
        let serial = match self.kind {
            Plain => find_plain(device, start).ok().flatten().map(|(_, export)| export.serial),
            Virtual | ForeignVirtual => device.virtual_memory().serial(start),
            ForeignPlain => device.peer_memory().and_then(|peers| peers.identity(start).ok()?),
        };
        serial == Some(self.serial)
    }
}

/// Memory of this rank's that peers may map.
pub struct Exported {
    pub export: Export,
    pub start: Address,
    /// In the order of their addresses.
    pub allocations: Vec<Allocation>,
    /// Peers can fetch the files while these live.
    pub files: Vec<SharedFiles>,
    /// See [`Shareable::hold`].
    pub hold: Arc<Deferred>,
}

/// A peer's allocation, ready to be mapped.
pub enum Fetched {
    Files(Vec<(u64, SharedFile)>),
    OtherProcess(PlainExport),
    ThisProcess(PlainExport),
    Foreign(ServerAddress, ForeignExport),
}

#[derive(Clone)]
struct PlainAllocation {
    export: Export,
    memory: Weak<Deferred>,
    device: Arc<dyn Device>,
    identity: u64,
}

impl PlainAllocation {
    /// As under RCCL, the application may have freed it with `hipFree`.
    fn is_live(&self, start: Address) -> Result<bool> {
        Ok(peer_memory(&*self.device)?.identity(start)? == Some(self.identity))
    }
}

/// The plain allocations that may be shared, by start.
static PLAIN: PerProcess<Mutex<BTreeMap<Address, PlainAllocation>>> = PerProcess::new();

/// A mapping of a peer's plain allocation, whose addresses the application has been given.
struct ApplicationMapping {
    /// The start of this process's allocation in the same window, with whose free it ends.
    partner: Address,
    handle: Vec<u8>,
    serial: u64,
    region: Region,
}

static APPLICATION_MAPPINGS: PerProcess<Mutex<Vec<ApplicationMapping>>> = PerProcess::new();

fn peer_memory(device: &dyn Device) -> Result<&dyn PeerMemory> {
    device.peer_memory().ok_or_else(|| Error::internal("this back end has no peer memory"))
}

/// Plain memory that peers can map until [`forget`]. The error says why they cannot after all.
pub fn allocate_plain(
    device: &Arc<dyn Device>,
    bytes: u64,
) -> Result<(Address, Arc<Deferred>, Result<()>)> {
    let bytes = bytes.checked_next_multiple_of(DEDICATED_BYTES);
    let bytes = bytes.ok_or_else(|| Error::argument("the size overflows; pass a real one"))?;
    let peers = peer_memory(&**device)?;
    let (region, identity) = peers.allocate_for_application(bytes)?;
    let (start, memory) = (region.address(), Deferred::new([region]));
    let handle = |user| peers.export(start, bytes, user);
    let shared = handle(IpcUser::OurKernels).and_then(|kernels_handle| {
        let (applications_handle, ordinal) = (handle(IpcUser::Application)?, device.info().ordinal);
        let plain = PlainExport { kernels_handle, applications_handle, start, ordinal };
        let export =
            Export { source: ExportSource::Plain(plain), serial: device::new_serial(), bytes };
        let (memory, device) = (Arc::downgrade(&memory), device.clone());
        PLAIN.get().lock().insert(start, PlainAllocation { export, memory, device, identity });
        Ok(())
    });
    Ok((start, memory, shared))
}

/// As the application frees the memory at `start`. Returns whether an allocation of ours that began
/// there had been freed already, so that this is another.
pub fn forget(start: Address) -> bool {
    // That may hold up the application's streams, so it is done on this thread and not by the
    // reaper.
    let ended: Vec<_> =
        APPLICATION_MAPPINGS.get().lock().extract_if(.., |it| it.partner == start).collect();
    drop(ended);
    let plain = PLAIN.get().lock().remove(&start);
    plain.is_some_and(|plain| plain.is_live(start) == Ok(false))
}

/// The same for memory that the application never had. This calls no runtime.
pub fn forget_own(start: Address) {
    PLAIN.get().lock().remove(&start);
}

/// The one allocation that holds `buffer`, which must be from `ncclMemAlloc` or virtual.
pub fn export(device: &dyn Device, buffer: &Range<Address>) -> Result<Exported> {
    match find_plain(device, buffer.start)? {
        Some((start, export)) => whole(buffer, start, export, AllocationKind::Plain),
        None => export_virtual(device, buffer, 1),
    }
}

/// What holds `buffer`, whoever allocated it.
pub fn export_any(device: &dyn Device, buffer: &Range<Address>) -> Result<Exported> {
    if let Some((start, export)) = find_plain(device, buffer.start)? {
        return whole(buffer, start, export, AllocationKind::Plain);
    }
    export_virtual(device, buffer, MOST_ALLOCATIONS).or_else(|first| {
        let Some(peers) = device.peer_memory() else { return Err(first) };
        let foreign = ForeignExport::new(peers, buffer.start)
            .map_err(|error| error.within(format_args!("{first}, and it has no IPC handle")))?;
        let (Range { start, end }, serial) = (foreign.range.clone(), foreign.identity);
        let export = Export { source: ExportSource::Foreign(foreign), serial, bytes: end - start };
        whole(buffer, start, export, AllocationKind::ForeignPlain)
    })
}

/// Plain memory, of which one allocation must hold all of `buffer`.
fn whole(
    buffer: &Range<Address>,
    start: Address,
    export: Export,
    kind: AllocationKind,
) -> Result<Exported> {
    if buffer.end - start > export.bytes {
        return Err(Error::argument("it spans more than one allocation"));
    }
    let allocations =
        vec![Allocation { range: start..start + export.bytes, serial: export.serial, kind }];
    Ok(Exported { export, start, allocations, files: Vec::new(), hold: Deferred::new(None) })
}

/// The virtual allocations under `buffer`, unless there are more than `most`.
fn export_virtual(device: &dyn Device, buffer: &Range<Address>, most: usize) -> Result<Exported> {
    let (mut allocations, mut files, mut holds) = (Vec::new(), Vec::new(), Vec::new());
    let mut end = buffer.start;
    while end < buffer.end {
        if allocations.len() == most {
            return Err(Error::argument(match most {
                1 => "it spans more than one allocation".into(),
                _ => format!("it spans more than {most} allocations"),
            }));
        }
        let Shareable { file, start, bytes, serial, hold } = device.virtual_memory().share(end)?;
        let is_next = if allocations.is_empty() { start <= end } else { start == end };
        if !is_next || start + bytes <= end {
            return Err(Error::argument("the runtime does not tell where its allocations lie"));
        }
        end = start + bytes;
        let kind =
            hold.as_ref().map_or(AllocationKind::Virtual, |_| AllocationKind::ForeignVirtual);
        allocations.push(Allocation { range: start..end, serial, kind });
        files.push(SharedFiles::new(vec![file])?);
        holds.extend(hold);
    }
    let first = allocations.first().ok_or_else(|| Error::argument("it is empty"))?;
    let (start, serial) = (first.range.start, first.serial);
    let sizes = allocations.iter().map(|it| it.range.end - it.range.start);
    let source = ExportSource::Files(sizes.zip(files.iter().map(SharedFiles::token)).collect());
    let export = Export { source, serial, bytes: end - start };
    Ok(Exported { export, start, allocations, files, hold: Deferred::new(holds) })
}

/// Maps them side by side into a reservation, from `at`.
pub fn map_files(
    device: &dyn Device,
    mut at: Address,
    files: &[(u64, SharedFile)],
) -> Result<Vec<Region>> {
    let map = |(bytes, file): &(u64, SharedFile)| {
        at += bytes;
        device.virtual_memory().map(at - bytes, file, *bytes)
    };
    files.iter().map(map).collect()
}

fn import_path(owner: &ServerAddress, device: &dyn Device) -> ImportPath {
    (*owner, device.info().ordinal)
}

impl Fetched {
    /// See [`ForeignExport::is_blocked`].
    pub fn is_blocked(&self, device: &dyn Device) -> bool {
        matches!(self, Self::Foreign(owner, it) if it.is_blocked(import_path(owner, device)))
    }
}

/// Passes over those that were freed in another way, which [`forget`] must still recognise.
fn find_plain(device: &dyn Device, address: Address) -> Result<Option<(Address, Export)>> {
    let before =
        |end| PLAIN.get().lock().range(..end).next_back().map(|(&at, it)| (at, it.clone()));
    let mut end = address + 1;
    while let Some((start, plain)) = before(end) {
        if plain.is_live(start)? {
            let is_here = plain.device.info().ordinal == device.info().ordinal;
            let holds = is_here && address - start < plain.export.bytes;
            return Ok(holds.then_some((start, plain.export)));
        }
        end = start;
    }
    Ok(None)
}

impl Export {
    /// Whether it is plain memory of the application's.
    pub fn is_foreign(&self) -> bool {
        matches!(self.source, ExportSource::Foreign(_))
    }

    /// Whether a peer can choose where to map it.
    pub fn is_virtual(&self) -> bool {
        matches!(self.source, ExportSource::Files(_))
    }

    /// May wait for the process at `address`, which is that of `owner`.
    pub fn fetch(&self, owner: &str, address: &ServerAddress, cancel: Cancel) -> Result<Fetched> {
        match &self.source {
            ExportSource::Files(tokens) => {
                let fetch = |&(bytes, token)| {
                    control::fetch(owner, address, token, cancel).map(|[file]| (bytes, file))
                };
                tokens.iter().map(fetch).collect::<Result<_>>().map(Fetched::Files)
            }
            ExportSource::Foreign(foreign) => Ok(Fetched::Foreign(*address, foreign.clone())),
            ExportSource::Plain(plain) if *address == control::own_address()? => {
                Ok(Fetched::ThisProcess(plain.clone()))
            }
            ExportSource::Plain(plain) => Ok(Fetched::OtherProcess(plain.clone())),
        }
    }

    /// Where the application can use another process's plain allocation, until it frees `partner`.
    /// Any other kind it can use where `map` put it.
    pub fn map_for_application(
        &self,
        owner: &ServerAddress,
        partner: Address,
        device: &dyn Device,
    ) -> Result<Option<Address>> {
        let ExportSource::Plain(PlainExport { applications_handle: handle, .. }) = &self.source
        else {
            return Ok(None);
        };
        if *owner == control::own_address()? {
            return Ok(None);
        }
        let mut all = APPLICATION_MAPPINGS.get().lock();
        // HIP would give the old mapping again.
        if all.iter().any(|it| it.handle == *handle && it.serial != self.serial) {
            return Err(Error::usage(
                "a peer's freed buffer with the same IPC handle is still mapped; free this rank's \
                 buffer of the earlier window first",
            ));
        }
        if let Some(known) = all.iter().find(|it| it.handle == *handle && it.partner == partner) {
            return Ok(Some(known.region.address()));
        }
        let region = peer_memory(device)?.import(handle, IpcUser::Application)?;
        let start = region.address();
        all.push(ApplicationMapping {
            partner,
            handle: handle.clone(),
            serial: self.serial,
            region,
        });
        Ok(Some(start))
    }

    /// Returns where the allocation begins for our kernels, for as long as the share lives.
    pub fn map(&self, fetched: &Fetched, device: &dyn Device) -> Result<(Address, Share)> {
        match fetched {
            Fetched::Files(files) => {
                let reservation = device.virtual_memory().reserve(self.bytes)?;
                let start = reservation.address();
                let mappings = map_files(device, start, files)?;
                Ok((start, Deferred::new(mappings.into_iter().chain([reservation]))))
            }
            Fetched::Foreign(owner, foreign) => {
                foreign.open(import_path(owner, device), peer_memory(device)?)
            }
            Fetched::OtherProcess(plain) => {
                let mapping =
                    peer_memory(device)?.import(&plain.kernels_handle, IpcUser::OurKernels)?;
                Ok((mapping.address(), Deferred::new([mapping])))
            }
            Fetched::ThisProcess(plain) => {
                peer_memory(device)?.reach(plain.ordinal)?;
                let all = PLAIN.get().lock();
                let own = all.get(&plain.start).filter(|it| it.export.serial == self.serial);
                let memory = own.and_then(|it| it.memory.upgrade());
                Ok((plain.start, memory.ok_or_else(|| Error::usage("it was freed meanwhile"))?))
            }
        }
    }
}
