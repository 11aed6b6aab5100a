//! The host's shareable memory: each allocation is a file of its own.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::os::fd::AsRawFd;

use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use rustix_futex_sync::Mutex;

use super::Host;
use crate::device::{Region, Shareable, VirtualMemory, new_serial};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::os::{PerProcess, SharedFile};

/// By start.
static SHAREABLE: PerProcess<Mutex<BTreeMap<Address, Shareable>>> = PerProcess::new();

impl VirtualMemory for Host {
    fn is_default(&self) -> bool {
        true
    }

    fn granule(&self) -> Result<u64> {
        Ok(rustix::param::page_size() as u64)
    }

    fn allocate_shareable(&self, bytes: u64) -> Result<Region> {
        // A file would accept any size, and fail only when its pages are touched.
        drop(crate::device::Device::allocate(self, bytes)?);
        let bytes = bytes.next_multiple_of(self.granule()?);
        let file = SharedFile::new("oxccl-buffer", bytes)?;
        // Half of the descriptors stay the application's.
        if getrlimit(Resource::Nofile)
            .current
            .is_some_and(|limit| file.0.as_raw_fd() as u64 > limit / 2)
        {
            return Err(Error::system("keep a shareable buffer", Errno::MFILE));
        }
        let mapping = file.map(0, bytes)?;
        let start = mapping.start() as Address;
        let shareable = Shareable { file, start, bytes, serial: new_serial(), hold: None };
        SHAREABLE.get().lock().insert(start, shareable);
        Ok(Region::new(start, move || {
            SHAREABLE.get().lock().remove(&start);
            drop(mapping);
        }))
    }

    fn share(&self, address: Address) -> Result<Shareable> {
        let all = SHAREABLE.get().lock();
        let before = all.range(..=address).next_back().map(|entry| entry.1);
        let holder = before.filter(|shareable| address < shareable.start + shareable.bytes);
        let holder = holder.ok_or_else(|| Error::argument("it is ordinary memory"))?;
        Ok(Shareable { file: holder.file.clone(), hold: None, ..*holder })
    }

    fn serial(&self, start: Address) -> Option<u64> {
        SHAREABLE.get().lock().get(&start).map(|shareable| shareable.serial)
    }

    fn reserve(&self, bytes: u64) -> Result<Region> {
        let (bytes, flags) = (bytes as usize, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: a new mapping at an address that the kernel picks aliases nothing.
        let start =
            unsafe { mm::mmap_anonymous(std::ptr::null_mut(), bytes, ProtFlags::empty(), flags) };
        let start = start.map_err(|cause| Error::system("reserve addresses", cause))? as Address;
        // SAFETY: the range is the one above, with whatever was mapped into it.
        Ok(Region::new(start, move || _ = unsafe { mm::munmap(start as *mut c_void, bytes) }))
    }

    fn map(&self, at: Address, file: &SharedFile, bytes: u64) -> Result<Region> {
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: the range lies in a reservation of ours; see `crate::device`.
        unsafe { mm::mmap(at as *mut c_void, bytes as usize, access, flags, &file.0, 0) }
            .map_err(|cause| Error::system("map a peer's buffer", cause))?;
        let reserved = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
        // SAFETY: the reservation outlives this, and gets its range back.
        Ok(Region::new(at, move || unsafe {
            _ = mm::mmap_anonymous(at as *mut c_void, bytes as usize, ProtFlags::empty(), reserved)
        }))
    }
}
