//! A GPU's shareable memory, through the runtimes' virtual memory calls.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Weak};

use super::api::{self, RawHandle, VirtualTable, call, get};
use super::device::Gpu;
use super::driver::Api;
use crate::device::{Device, Region, Shareable, VirtualMemory, new_serial};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::os::SharedFile;
use crate::settings::Backend;

type VirtualApi = &'static Api<VirtualTable>;

impl Gpu {
    fn virtual_api(&self) -> Result<VirtualApi> {
        self.binding.driver.virtual_api.as_ref().map_err(Error::clone)
    }

    fn with_virtual<T>(&self, work: impl FnOnce(VirtualApi) -> Result<T>) -> Result<T> {
        let api = self.virtual_api()?;
        self.binding.with_relaxed(|_| work(api))
    }

    fn properties(&self) -> api::hipMemAllocationProp {
        api::hipMemAllocationProp {
            type_: api::PINNED,
            requestedHandleType: api::FILE_DESCRIPTOR,
            location: api::hipMemLocation { type_: api::ON_DEVICE, id: self.info().ordinal },
            win32HandleMetaData: std::ptr::null_mut(),
            allocFlags: Default::default(),
            // CUDA's struct has reserved bytes here.
            __bindgen_padding_0: [0; 4],
        }
    }

    /// The result releases `memory`, which lives on while it is mapped.
    fn own_handle(&self, memory: RawHandle) -> Result<Region> {
        let api = self.virtual_api()?;
        // SAFETY: the handle is ours, and this releases it once.
        Ok(self.region(0, move |_| unsafe { call!(api.release(memory)) }))
    }

    fn export_handle(&self, memory: RawHandle) -> Result<SharedFile> {
        let mut descriptor = -1;
        // SAFETY: the caller holds the handle, and the exported descriptor is ours to close.
        self.with_virtual(|api| unsafe {
            call!(api.export(&mut descriptor, memory, api::FILE_DESCRIPTOR, 0))?;
            Ok(SharedFile(Arc::new(OwnedFd::from_raw_fd(descriptor))))
        })
    }

    /// Virtual memory that the application made itself: its start, its size and a handle to release.
    fn retain_foreign(&self, address: Address) -> Result<(Address, usize, RawHandle)> {
        if self.info().backend != Backend::Cuda {
            return Err(Error::argument("it is not from ncclMemAlloc on this device"));
        }
        let (common, mut start, mut bytes) = (&self.binding.driver.api, 0, 0);
        // SAFETY: the runtime checks the address, and the pointers are to locals.
        let memory = self.with_virtual(|api| unsafe {
            call!(common.range(&mut start, &mut bytes, address))?;
            get!(api.retain(address))
        })?;
        Ok((start, bytes, memory))
    }

    fn share_foreign(&self, address: Address) -> Result<Shareable> {
        let (start, bytes, memory) = self.retain_foreign(address)?;
        let fresh = Arc::new((new_serial(), self.own_handle(memory)?));
        let mut foreign = self.foreign.lock();
        foreign.retain(|_, known| known.strong_count() > 0);
        let known = foreign.get(&memory).and_then(Weak::upgrade).unwrap_or_else(|| fresh.clone());
        foreign.insert(memory, Arc::downgrade(&known));
        drop(foreign);
        let (file, serial) = (self.export_handle(memory)?, known.0);
        let hold = Some(Region::new(start, move || drop(known)));
        Ok(Shareable { file, start, bytes: bytes as u64, serial, hold })
    }

    /// Maps `memory` for this device.
    fn map_handle(&self, at: Address, memory: RawHandle, bytes: usize) -> Result<Region> {
        // SAFETY: the range lies in a reservation of ours, and the region unmaps it once.
        let region = self.with_virtual(|api| unsafe {
            call!(api.map(at, bytes, 0, memory, 0))?;
            Ok(self.region(at, move |_| call!(api.unmap(at, bytes))))
        })?;
        self.allow(self.info().ordinal, at, bytes).map(|()| region)
    }

    fn allow(&self, ordinal: i32, at: Address, bytes: usize) -> Result<()> {
        let location = api::hipMemLocation { type_: api::ON_DEVICE, id: ordinal };
        let access = api::hipMemAccessDesc { location, flags: api::READ_WRITE };
        // SAFETY: the range is mapped, and the pointer is to one local.
        self.with_virtual(|api| unsafe { call!(api.set_access(at, bytes, &access, 1)) })
    }
}

impl VirtualMemory for Gpu {
    /// As in RCCL and in NCCL.
    fn is_default(&self) -> bool {
        self.info().backend == Backend::Cuda
    }

    fn granule(&self) -> Result<u64> {
        // SAFETY: the properties outlive the call.
        let bytes = self.with_virtual(|api| unsafe {
            get!(api.granule(&self.properties(), api::MINIMUM_GRANULE))
        })?;
        Ok(bytes.max(1) as u64)
    }

    fn allocate_shareable(&self, bytes: u64) -> Result<Region> {
        let bytes = bytes
            .checked_next_multiple_of(self.granule()?)
            .ok_or_else(|| Error::argument("the size overflows"))?;
        let (reservation, bytes) = (self.reserve(bytes)?, bytes as usize);
        // SAFETY: the properties outlive the call.
        let memory =
            self.with_virtual(|api| unsafe { get!(api.create(bytes, &self.properties(), 0)) })?;
        let (at, own) = (reservation.address, self.info().ordinal);
        let handle = self.own_handle(memory)?;
        let mapping = self.map_handle(at, memory, bytes)?;
        // Enabling peer access does not cover such memory, and programs expect it to.
        for peer in (0..self.binding.driver.devices).filter(|&peer| peer != own) {
            // SAFETY: the runtime checks the ordinals.
            if self.with_virtual(|api| unsafe { get!(api.can_reach(peer, own)) })? != 0 {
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
                let file = self.export_handle(memory)?;
                Ok(Shareable { file, start, bytes: bytes as u64, serial, hold: None })
            }
            _ => self.share_foreign(address),
        }
    }

    fn serial(&self, start: Address) -> Option<u64> {
        if let Some(&(_, _, serial)) = self.allocations.lock().get(&start) {
            return Some(serial);
        }
        let (found, _, memory) = self.retain_foreign(start).ok()?;
        let _handle = self.own_handle(memory).ok()?;
        let known = self.foreign.lock().get(&memory).and_then(Weak::upgrade);
        known.filter(|_| found == start).map(|known| known.0)
    }

    fn reserve(&self, bytes: u64) -> Result<Region> {
        let (bytes, granule) = (bytes as usize, self.granule()? as usize);
        // SAFETY: the region frees the range once.
        self.with_virtual(|api| unsafe {
            let at = get!(api.reserve(bytes, granule, 0, 0))?;
            Ok(self.region(at, move |_| call!(api.unreserve(at, bytes))))
        })
    }

    fn map(&self, at: Address, file: &SharedFile, bytes: u64) -> Result<Region> {
        let descriptor = file.0.as_raw_fd() as usize as *const c_void;
        // SAFETY: both runtimes take the descriptor in place of a pointer.
        let import =
            |api: VirtualApi| unsafe { get!(api.import(descriptor, api::FILE_DESCRIPTOR)) };
        let memory = self.with_virtual(import)?;
        let _handle = self.own_handle(memory)?;
        self.map_handle(at, memory, bytes as usize)
    }
}
