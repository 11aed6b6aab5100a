//! Buffers that the application asks the library for, or tells it of.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix_futex_sync::Mutex;

use super::{Communicator, lending};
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
    lending::forget_allocation(address);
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

pub(super) fn check_range(buffer: Address, bytes: u64) -> Result<()> {
    if buffer == 0 || bytes == 0 || buffer.checked_add(bytes).is_none() {
        return Err(Error::argument(format!(
            "{bytes} bytes at {buffer:#x} are no buffer; pass a real one"
        )));
    }
    Ok(())
}

/// The handles of a communicator's registered buffers.
#[derive(Default)]
pub(super) struct Registrations(Mutex<HashSet<usize>>);

impl Communicator {
    /// Not collective, though it gives the peers a second to map the buffer. Any buffer gets a
    /// handle, but only a shareable one spares calls their staging.
    pub fn register(&self, buffer: Address, bytes: u64) -> Result<usize> {
        static NEXT: AtomicUsize = AtomicUsize::new(0x0cc2 << 48);
        check_range(buffer, bytes)?;
        let handle = NEXT.fetch_add(1, Ordering::Relaxed);
        self.registrations.0.lock().insert(handle);
        lending::lend(self, handle as Address, buffer, bytes);
        Ok(handle)
    }

    /// Waits for nothing. Calls that were made before it, and their graphs, keep the buffer lent.
    pub fn deregister(&self, handle: usize) -> Result<()> {
        if !self.registrations.0.lock().remove(&handle) {
            return Err(Error::argument(format!(
                "{handle:#x} is not a live registration of this communicator"
            )));
        }
        lending::withdraw(self, handle as Address);
        Ok(())
    }
}
