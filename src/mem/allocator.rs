//! `ncclMemAlloc` and `ncclMemFree`: buffers that peers can map.

use std::collections::HashMap;
use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::registry;
use crate::device::{self, Device, Region};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::log;
use crate::os::PerProcess;
use crate::settings::Settings;

static ALLOCATED: PerProcess<Mutex<HashMap<Address, Region>>> = PerProcess::new();

/// Allocates on the calling thread's device. An empty buffer is NULL.
pub fn allocate(bytes: u64) -> Result<Address> {
    if bytes == 0 {
        return Ok(0);
    }
    crate::os::allow_descriptors();
    let device = current_device()?;
    let region = device.virtual_memory().allocate_shareable(bytes).or_else(|reason| {
        log::info!(Alloc, "a buffer of {bytes} bytes cannot become a window: {reason}");
        device.allocate(bytes)
    })?;
    let address = region.address();
    ALLOCATED.get().lock().insert(address, region);
    Ok(address)
}

pub fn free(address: Address) -> Result<()> {
    registry::forget_allocation(address);
    // The free may wait for the GPU, so it happens after the lock is released.
    let region = ALLOCATED.get().lock().remove(&address);
    if region.is_some() || address == 0 {
        return Ok(());
    }
    // RCCL takes any allocation here, and programs rely on that.
    current_device().and_then(|device| device.free_foreign(address)).map_err(|_| {
        Error::argument(format!("{address:#x} is not a live buffer from ncclMemAlloc"))
    })
}

fn current_device() -> Result<Arc<dyn Device>> {
    let runtime = device::runtime(&Settings::read()?)?;
    runtime.open(runtime.current()?)
}
