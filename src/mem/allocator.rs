//! `ncclMemAlloc` and `ncclMemFree`: buffers that peers can map.

use std::collections::HashMap;
use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::owner::Share;
use super::reaper::{self, Deferred};
use super::{free_ban, gate, registry, sharing, window_table};
use crate::device::{self, Device};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::log;
use crate::os::{self, PerProcess};
use crate::settings::Settings;

struct AllocatedBuffer {
    device: Arc<dyn Device>,
    memory: Arc<Deferred>,
}

static ALLOCATED: PerProcess<Mutex<HashMap<Address, AllocatedBuffer>>> = PerProcess::new();

/// Allocates on the calling thread's device. An empty buffer is NULL.
pub fn allocate(bytes: u64) -> Result<Address> {
    if bytes == 0 {
        return Ok(0);
    }
    let settings = Settings::read()?;
    let device = current_device(&settings)?;
    let attempt = || allocate_on(&device, bytes, settings.virtual_memory);
    let (address, memory) =
        attempt().or_else(|error| if reaper::free_banned() { attempt() } else { Err(error) })?;
    ALLOCATED.get().lock().insert(address, AllocatedBuffer { device, memory });
    Ok(address)
}

/// The same kind of memory, for a window of the library's own. It lasts as long as the share.
pub fn allocate_own(
    device: &Arc<dyn Device>,
    bytes: u64,
    settings: &Settings,
) -> Result<(Address, Share)> {
    struct OwnAllocation {
        start: Address,
        _memory: Arc<Deferred>,
    }

    impl Drop for OwnAllocation {
        fn drop(&mut self) {
            sharing::forget_own(self.start);
        }
    }

    let (start, _memory) = allocate_on(device, bytes, settings.virtual_memory)?;
    let own = Arc::new(OwnAllocation { start, _memory });
    device.zero(start, bytes).map(|()| (start, own as Share))
}

fn allocate_on(
    device: &Arc<dyn Device>,
    bytes: u64,
    asks_for_virtual: bool,
) -> Result<(Address, Arc<Deferred>)> {
    os::allow_descriptors();
    let explain =
        |reason| log::info!(Alloc, "peers cannot map a buffer of {bytes} bytes: {reason}");
    let virtual_memory = device.virtual_memory();
    if virtual_memory.is_default() {
        let region = virtual_memory.allocate_shareable(bytes).or_else(|reason| {
            explain(reason);
            device.allocate(bytes)
        })?;
        return Ok((region.address(), Deferred::new([region])));
    }
    match asks_for_virtual.then(|| virtual_memory.allocate_shareable(bytes)) {
        Some(Ok(region)) => return Ok((region.address(), Deferred::new([region]))),
        Some(Err(reason)) if log::first_time("no virtual memory") => log::alert!(
            "ncclMemAlloc gives plain memory in spite of NCCL_CUMEM_ENABLE=1: {reason}; unset that \
             variable unless your kernels read windows"
        ),
        _ => {}
    }
    let (address, memory, shared) = sharing::allocate_plain(device, bytes)?;
    shared.unwrap_or_else(explain);
    // HIP reuses plain memory, and PyTorch takes a new signal pad for zeros.
    device.zero(address, bytes).map(|()| (address, memory))
}

pub fn free(address: Address) -> Result<()> {
    // The free may wait for the GPU, so it happens after the lock is released.
    let own = ALLOCATED.get().lock().remove(&address);
    let current = || Settings::read().and_then(|settings| current_device(&settings));
    if address != 0 && free_ban::exists() {
        let device = own.as_ref().map_or_else(current, |it| Ok(it.device.clone()));
        device.iter().for_each(free_ban::await_kernels_on);
    }
    registry::forget_allocation(address);
    window_table::forget_allocation(address);
    let is_another = sharing::forget(address);
    let was_own = own.map(|it| it.memory.release_now()).is_some() && !is_another;
    if !gate::ranks_share_process() {
        reaper::free_banned();
    }
    if was_own || address == 0 {
        return Ok(());
    }
    // RCCL takes any allocation here, and programs rely on that.
    current().and_then(|device| device.free_foreign(address)).map_err(|_| {
        Error::argument(format!("{address:#x} is not a live buffer from ncclMemAlloc"))
    })
}

fn current_device(settings: &Settings) -> Result<Arc<dyn Device>> {
    let runtime = device::runtime(settings)?;
    runtime.open(runtime.current()?)
}
