//! A GPU's access to the plain memory of other GPUs and processes.

use std::os::fd::OwnedFd;

use rustix_futex_sync::Mutex;

use super::api::{self, IpcHandle, call, get};
use super::device::Gpu;
use super::driver::Api;
use crate::device::{Device, DeviceInfo, PeerMemory, Region};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::os::PerProcess;

#[derive(Clone, Copy, PartialEq)]
struct Import {
    handle: [u8; api::IPC_HANDLE_BYTES],
    serial: u64,
    ordinal: i32,
}

/// Until each is closed.
static IMPORTS: PerProcess<Mutex<Vec<Import>>> = PerProcess::new();

impl Import {
    /// A new allocation at a freed one's address may get the same handle, for which HIP would give
    /// the old mapping again.
    fn begin(self) -> Result<()> {
        let mut imports = IMPORTS.get().lock();
        if imports.iter().any(|it| it.handle == self.handle && it.serial != self.serial) {
            return Err(Error::device("a freed buffer with the same IPC handle is still mapped"));
        }
        imports.push(self);
        Ok(())
    }

    fn end(self) {
        let mut imports = IMPORTS.get().lock();
        imports.iter().position(|it| *it == self).map(|index| imports.swap_remove(index));
    }
}

impl PeerMemory for Gpu {
    fn export(&self, start: Address) -> Result<Vec<u8>> {
        let mut handle = IpcHandle([0; _]);
        // SAFETY: the pointer is to a local, and the runtime checks the address.
        self.binding.with_relaxed(|api| unsafe { call!(api.ipc_export(&mut handle, start)) })?;
        Ok(handle.0.to_vec())
    }

    fn import(&self, handle: &[u8], serial: u64) -> Result<Region> {
        let handle = handle.try_into().map_err(|_| Error::internal("a bad IPC handle"))?;
        let import = Import { handle, serial, ordinal: self.info().ordinal };
        import.begin()?;
        // SAFETY: the runtime checks the handle, and the region closes the mapping once.
        unsafe {
            let open = |api: &Api| get!(api.ipc_open(IpcHandle(handle), api::IPC_LAZY_PEER_ACCESS));
            let address = self.binding.with_relaxed(open).inspect_err(|_| import.end())?;
            Ok(self.region(address, move |api| {
                let closed = call!(api.ipc_close(address));
                import.end();
                closed
            }))
        }
    }

    /// HIP closes an import on the NULL stream, behind every blocking stream and ahead of their
    /// later work. A free only waits, and unlike a synchronisation spoils no capture.
    fn prepare_to_unmap(&self) {
        let has_imports =
            || IMPORTS.get().lock().iter().any(|it| it.ordinal == self.info().ordinal);
        if self.binding.driver.hip.is_some() && has_imports() {
            drop(self.allocate(1));
        }
    }

    fn reach(&self, ordinal: i32) -> Result<()> {
        if ordinal == self.info().ordinal {
            return Ok(());
        }
        self.binding.with_relaxed(|api| {
            let (name, code) = api.vendor.enable_peer(api.vendor.context(ordinal)?);
            let result = api.check(name, code);
            if code == api::PEER_ACCESS_ALREADY_ENABLED { Ok(()) } else { result }
        })
    }

    fn flush_register(&self, peer: &DeviceInfo) -> Result<Option<Address>> {
        if peer.identity == self.info().identity {
            return Ok(None);
        }
        let (driver, own) = (self.binding.driver, self.info().ordinal);
        self.binding.with_relaxed(|api| api.vendor.flush_register(driver, own, peer))
    }

    fn dma_buf(&self, region: &Region, bytes: u64) -> Result<(OwnedFd, u64)> {
        self.binding.with_relaxed(|api| api.vendor.dma_buf(region.address, bytes as usize))
    }
}
