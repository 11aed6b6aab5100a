//! Host memory that ends at a guard page, so that a library that oversteps a struct faults.

use std::ffi::c_void;
use std::{io, ptr, slice};

use anyhow::{Result, ensure};

/// A multiple of every page size.
const HALF_BYTES: usize = 64 << 10;

pub struct Fenced {
    mapping: *mut c_void,
    len: usize,
}

impl Fenced {
    /// A versioned struct: its head, and then `filler` up to `size`.
    pub fn versioned(size: usize, magic: u32, version: u32, filler: u8) -> Result<Self> {
        ensure!(size <= HALF_BYTES, "{size} bytes are too many for a struct");
        let (null, flags) = (ptr::null_mut(), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let mapping = unsafe { libc::mmap(null, 2 * HALF_BYTES, libc::PROT_NONE, flags, -1, 0) };
        ensure!(mapping != libc::MAP_FAILED, io::Error::last_os_error());
        let mut fenced = Self { mapping, len: size };
        // SAFETY: the range is the first half of the new mapping.
        let status =
            unsafe { libc::mprotect(mapping, HALF_BYTES, libc::PROT_READ | libc::PROT_WRITE) };
        ensure!(status == 0, io::Error::last_os_error());
        fenced.bytes().fill(filler);
        fenced.put(0, &size.to_ne_bytes());
        fenced.put(8, &magic.to_ne_bytes());
        fenced.put(12, &version.to_ne_bytes());
        Ok(fenced)
    }

    pub fn pointer<T>(&self) -> *mut T {
        self.mapping.wrapping_byte_add(HALF_BYTES - self.len).cast()
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the range lies in the accessible half, and `self` is borrowed.
        unsafe { slice::from_raw_parts_mut(self.pointer(), self.len) }
    }

    pub fn put(&mut self, offset: usize, value: &[u8]) {
        self.bytes()[offset..][..value.len()].copy_from_slice(value);
    }
}

impl Drop for Fenced {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made above, unmapped once.
        unsafe { libc::munmap(self.mapping, 2 * HALF_BYTES) };
    }
}
