//! Memory that processes share through a descriptor, so it needs no /dev/shm and leaves no file.

use std::ffi::c_void;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use memmap2::{Advice, MmapOptions, MmapRaw};
use oxccl_net::open_descriptor;
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::param::page_size;

use super::limits;
use crate::error::{Error, Result};

/// Zeroed memory of a fixed size.
#[derive(Clone, Debug)]
pub struct SharedFile(pub Arc<OwnedFd>);

impl SharedFile {
    pub fn new(name: &str, bytes: u64) -> Result<Self> {
        let create = || {
            limits::check_file_size(bytes)?;
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let file = open_descriptor(|| fs::memfd_create(name, flags))?;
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
        let status = fs::fstat(&self.0).map_err(std::io::Error::from).map_err(failed)?;
        if (status.st_size as u64) < offset + bytes || !offset.is_multiple_of(page_size() as u64) {
            return Err(Error::internal("a peer's shared memory has no such pages"));
        }
        let mapping = MmapOptions::new().offset(offset).len(bytes as usize).map_raw(&self.0);
        let mapping = mapping.map_err(failed)?;
        let _ = mapping.advise(Advice::DontDump);
        Ok(Mapping(mapping))
    }
}

/// Safe code sees its memory only as atomics.
#[derive(Debug)]
pub struct Mapping(MmapRaw);

impl Mapping {
    pub fn start(&self) -> *mut c_void {
        self.0.as_mut_ptr().cast()
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, lives as long as `self`, and any bits are a word.
        unsafe { std::slice::from_raw_parts(self.start().cast(), self.bytes() / 8) }
    }
}
