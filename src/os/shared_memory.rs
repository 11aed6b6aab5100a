//! Memory that processes share through a descriptor, so it needs no /dev/shm and leaves no file.

use std::ffi::c_void;
use std::os::fd::OwnedFd;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::limits;
use crate::error::{Error, Result};

/// Zeroed memory of a fixed size.
#[derive(Clone, Debug)]
pub struct SharedFile(pub Arc<OwnedFd>);

impl SharedFile {
    pub fn new(name: &str, bytes: u64) -> Result<Self> {
        limits::allow_descriptors();
        let create = || {
            limits::check_file_size(bytes)?;
            let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            fs::ftruncate(&file, bytes)?;
            // A file that shrank would turn accesses to its mappings into SIGBUS.
            fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
            std::io::Result::Ok(Self(Arc::new(file)))
        };
        create()
            .map_err(|cause| Error::system(format!("create {bytes} bytes of shared memory"), cause))
    }

    /// `offset` must be a multiple of the page size.
    pub fn map(&self, offset: u64, bytes: u64) -> Result<Mapping> {
        let failed = |cause| Error::system(format!("map {bytes} bytes of shared memory"), cause);
        if (fs::fstat(&self.0).map_err(failed)?.st_size as u64) < offset + bytes {
            return Err(Error::internal("a peer's shared memory is too short"));
        }
        let (bytes, access) = (bytes as usize, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping at an address that the kernel picks aliases nothing.
        let start =
            unsafe { mm::mmap(null_mut(), bytes, access, MapFlags::SHARED, &self.0, offset) };
        let mapping = Mapping { start: start.map_err(failed)?, bytes };
        // SAFETY: the range is ours, and this advice only keeps it out of core dumps.
        let _ = unsafe { mm::madvise(mapping.start, bytes, Advice::LinuxDontDump) };
        Ok(mapping)
    }
}

#[derive(Debug)]
pub struct Mapping {
    start: *mut c_void,
    bytes: usize,
}

// SAFETY: a mapping belongs to no thread, and safe code sees it only as atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn start(&self) -> *mut c_void {
        self.start
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, lives as long as `self`, and any bits are a word.
        unsafe { std::slice::from_raw_parts(self.start.cast(), self.bytes / 8) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and no borrow of it outlives `self`.
        let _ = unsafe { mm::munmap(self.start, self.bytes) };
    }
}
