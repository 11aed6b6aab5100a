//! A GPU's shareable memory, through the runtimes' virtual memory calls.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Weak};

use super::api::{RawHandle, VirtualApi, call};
use super::device::Gpu;
use super::driver::Vendor;
use super::generated::{
    FILE_DESCRIPTOR, MINIMUM_GRANULE, ON_DEVICE, PINNED, READ_WRITE, hipMemAccessDesc,
    hipMemAllocationProp, hipMemLocation,
};
use crate::device::{Device, Region, Shareable, VirtualMemory, new_serial};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::os::SharedFile;
use crate::settings::Backend;

impl Gpu {
    fn virtual_api(&self) -> Result<&'static VirtualApi> {
        self.binding.driver.virtual_api.as_ref().map_err(Error::clone)
    }

    fn with_virtual<T>(
        &self,
        work: impl FnOnce(&'static VirtualApi, &dyn Vendor) -> Result<T>,
    ) -> Result<T> {
        let api = self.virtual_api()?;
        self.binding.with_relaxed(|_, vendor| work(api, vendor))
    }

    fn properties(&self) -> hipMemAllocationProp {
        hipMemAllocationProp {
            type_: PINNED,
            requestedHandleType: FILE_DESCRIPTOR,
            location: hipMemLocation { type_: ON_DEVICE, id: self.info().ordinal },
            win32HandleMetaData: std::ptr::null_mut(),
            allocFlags: Default::default(),
        }
    }

    /// The result releases `memory`, which lives on while it is mapped.
    fn own_handle(&self, memory: RawHandle) -> Result<Region> {
        let api = self.virtual_api()?;
        // SAFETY: the handle is ours, and this releases it once.
        Ok(self.region(0, move |_, vendor| unsafe { call!(vendor, api.release, memory) }))
    }

    fn export(
        &self,
        memory: RawHandle,
        start: Address,
        bytes: usize,
        serial: u64,
    ) -> Result<Shareable> {
        let mut descriptor = -1;
        // SAFETY: the caller holds the handle, and the exported descriptor is ours to close.
        let file = self.with_virtual(|api, vendor| unsafe {
            call!(vendor, api.export, &mut descriptor, memory, FILE_DESCRIPTOR, 0)?;
            Ok(OwnedFd::from_raw_fd(descriptor))
        })?;
        let file = SharedFile(Arc::new(file));
        Ok(Shareable { file, start, bytes: bytes as u64, serial, hold: None })
    }

    /// Virtual memory that the application made itself.
    fn share_foreign(&self, address: Address) -> Result<Shareable> {
        if self.info().backend != Backend::Cuda {
            return Err(Error::argument("it is not from ncclMemAlloc on this device"));
        }
        let (mut memory, mut start, mut bytes) = (0, 0, 0);
        // SAFETY: the runtime checks the address, and the pointers are to locals.
        self.with_virtual(|api, vendor| unsafe {
            call!(vendor, api.range, &mut start, &mut bytes, address)?;
            call!(vendor, api.retain, &mut memory, address)
        })?;
        let fresh = Arc::new((new_serial(), self.own_handle(memory)?));
        let mut foreign = self.foreign.lock();
        foreign.retain(|_, known| known.strong_count() > 0);
        let known = foreign.get(&memory).and_then(Weak::upgrade).unwrap_or_else(|| fresh.clone());
        foreign.insert(memory, Arc::downgrade(&known));
        drop(foreign);
        let shareable = self.export(memory, start, bytes, known.0)?;
        Ok(Shareable { hold: Some(Region::new(start, move || drop(known))), ..shareable })
    }

    /// Maps `memory` for this device.
    fn map_handle(&self, at: Address, memory: RawHandle, bytes: usize) -> Result<Region> {
        // SAFETY: the range lies in a reservation of ours, and the region unmaps it once.
        let region = self.with_virtual(|api, vendor| unsafe {
            call!(vendor, api.map, at, bytes, 0, memory, 0)?;
            Ok(self.region(at, move |_, vendor| call!(vendor, api.unmap, at, bytes)))
        })?;
        self.allow(self.info().ordinal, at, bytes).map(|()| region)
    }

    fn allow(&self, ordinal: i32, at: Address, bytes: usize) -> Result<()> {
        let location = hipMemLocation { type_: ON_DEVICE, id: ordinal };
        let access = hipMemAccessDesc { location, flags: READ_WRITE };
        // SAFETY: the range is mapped, and the pointer is to one local.
        self.with_virtual(|api, vendor| unsafe {
            call!(vendor, api.set_access, at, bytes, &access, 1)
        })
    }
}

impl VirtualMemory for Gpu {
    fn granule(&self) -> Result<u64> {
        let mut bytes = 0;
        // SAFETY: the pointers are to locals.
        self.with_virtual(|api, vendor| unsafe {
            call!(vendor, api.granule, &mut bytes, &self.properties(), MINIMUM_GRANULE)
        })?;
        Ok(bytes.max(1) as u64)
    }

    fn allocate_shareable(&self, bytes: u64) -> Result<Region> {
        let bytes = bytes
            .checked_next_multiple_of(self.granule()?)
            .ok_or_else(|| Error::argument("the size overflows"))?;
        let (reservation, bytes, mut memory) = (self.reserve(bytes)?, bytes as usize, 0);
        // SAFETY: the pointers are to locals.
        self.with_virtual(|api, vendor| unsafe {
            call!(vendor, api.create, &mut memory, bytes, &self.properties(), 0)
        })?;
        let (at, own) = (reservation.address, self.info().ordinal);
        let handle = self.own_handle(memory)?;
        let mapping = self.map_handle(at, memory, bytes)?;
        // Enabling peer access does not cover such memory, and programs expect it to.
        for peer in (0..self.binding.driver.devices).filter(|&peer| peer != own) {
            let mut reaches = 0;
            // SAFETY: the pointer is to a local.
            self.with_virtual(|api, vendor| unsafe {
                call!(vendor, api.can_reach, &mut reaches, peer, own)
            })?;
            if reaches != 0 {
                self.allow(peer, at, bytes)?;
            }
        }
        let allocations = self.allocations.clone();
        allocations.lock().insert(at, (memory, bytes, new_serial()));
        Ok(Region::new(at, move || {
            allocations.lock().remove(&at);
            drop((mapping, handle, reservation));
        }))
    }

    fn share(&self, address: Address) -> Result<Shareable> {
        let allocations = self.allocations.lock();
        match allocations.range(..=address).next_back() {
            Some((&start, &(memory, bytes, serial))) if address - start < bytes as u64 => {
                self.export(memory, start, bytes, serial)
            }
            _ => self.share_foreign(address),
        }
    }

    fn reserve(&self, bytes: u64) -> Result<Region> {
        let (mut at, bytes, granule) = (0, bytes as usize, self.granule()? as usize);
        // SAFETY: the pointer is to a local, and the region frees the range once.
        self.with_virtual(|api, vendor| unsafe {
            call!(vendor, api.reserve, &mut at, bytes, granule, 0, 0)?;
            Ok(self.region(at, move |_, vendor| call!(vendor, api.unreserve, at, bytes)))
        })
    }

    fn map(&self, at: Address, file: &SharedFile, bytes: u64) -> Result<Region> {
        let (mut memory, descriptor) = (0, file.0.as_raw_fd());
        self.with_virtual(|api, vendor| {
            let argument = match vendor.imports_by_pointer()? {
                true => (&raw const descriptor).cast(),
                false => descriptor as usize as *const c_void,
            };
            // SAFETY: the argument has the form that this runtime takes.
            unsafe { call!(vendor, api.import, &mut memory, argument, FILE_DESCRIPTOR) }
        })?;
        let _handle = self.own_handle(memory)?;
        self.map_handle(at, memory, bytes as usize)
    }
}
