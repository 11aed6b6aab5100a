//! How a buffer of the application's reaches a peer: virtual memory as a file, and plain memory by
//! an IPC handle or, within one process, as it is.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};

use super::owner::Share;
use super::pool::DEDICATED_BYTES;
use super::reaper::Deferred;
use crate::control::{self, Cancel, ServerAddress, SharedFiles};
use crate::device::{self, Device, IpcUser, PeerMemory, Region, Shareable};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::os::{PerProcess, SharedFile, Token};

/// What a peer needs in order to map an allocation.
#[derive(Clone, Serialize, Deserialize)]
pub struct Export {
    source: ExportSource,
    /// See [`Shareable::serial`].
    pub serial: u64,
    pub bytes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
enum ExportSource {
    /// Fetches the file.
    File(Token),
    Plain(PlainExport),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PlainExport {
    kernels_handle: Vec<u8>,
    applications_handle: Vec<u8>,
    start: Address,
    ordinal: i32,
}

/// An allocation of this rank's that peers may map.
pub struct Exported {
    pub export: Export,
    pub start: Address,
    /// Peers can fetch the file while this lives.
    pub file: Option<SharedFiles>,
    /// See [`Shareable::hold`].
    pub hold: Arc<Deferred>,
}

/// A peer's allocation, ready to be mapped.
pub enum Fetched {
    File(SharedFile),
    OtherProcess(PlainExport),
    ThisProcess(PlainExport),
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

/// The allocation that holds `buffer`.
pub fn export(device: &dyn Device, buffer: &Range<Address>) -> Result<Exported> {
    let exported = match find_plain(device, buffer.start)? {
        Some((start, export)) => Exported { export, start, file: None, hold: Deferred::new(None) },
        None => {
            let Shareable { file, start, bytes, serial, hold } =
                device.virtual_memory().share(buffer.start)?;
            let hold = Deferred::new(hold);
            let file = SharedFiles::new(vec![file])?;
            let export = Export { source: ExportSource::File(file.token()), serial, bytes };
            Exported { export, start, file: Some(file), hold }
        }
    };
    if buffer.end - exported.start > exported.export.bytes {
        return Err(Error::argument("it spans more than one allocation"));
    }
    Ok(exported)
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
    /// Whether a peer can choose where to map it.
    pub fn is_virtual(&self) -> bool {
        matches!(self.source, ExportSource::File(_))
    }

    /// May wait for the process at `address`, which is that of `owner`.
    pub fn fetch(&self, owner: &str, address: &ServerAddress, cancel: Cancel) -> Result<Fetched> {
        match &self.source {
            ExportSource::File(token) => {
                control::fetch(owner, address, *token, cancel).map(|[file]| Fetched::File(file))
            }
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
            Fetched::File(file) => {
                let reservation = device.virtual_memory().reserve(self.bytes)?;
                let start = reservation.address();
                let mapping = device.virtual_memory().map(start, file, self.bytes)?;
                Ok((start, Deferred::new([mapping, reservation])))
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
