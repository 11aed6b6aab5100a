//! What HIP leaves to the HSA runtime under it: exporting memory for a NIC.

use std::ffi::{c_char, c_int, c_void};
use std::os::fd::{FromRawFd, OwnedFd};

use super::api::{self, Code, table};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::os::{Library, loaded_path};

const PREFIX: &str = "libhsa-runtime64";

table!(Hsa {
    export = "hsa_amd_portable_export_dmabuf" (*const c_void, usize, *mut c_int, *mut u64);
    status_string = "hsa_status_string" (Code, *mut *const c_char);
});

pub fn dma_buf(address: Address, bytes: usize) -> Result<(OwnedFd, u64)> {
    // Another copy would know none of HIP's allocations.
    let path = loaded_path(PREFIX).ok_or_else(|| {
        Error::device(format!("HIP has not loaded {PREFIX}, which makes dma-bufs"))
    })?;
    let hsa = Hsa::load(Library::open(&[&path])?, 0)?;
    let (mut descriptor, mut offset, mut text) = (-1, 0, std::ptr::null());
    // SAFETY: the runtime checks the range, and leaves NULL or a static string. The descriptor is
    // ours, and HSA's own way to release it is `close`.
    unsafe {
        let code = (hsa.export.call)(address as *const c_void, bytes, &mut descriptor, &mut offset);
        if code == api::SUCCESS {
            return Ok((OwnedFd::from_raw_fd(descriptor), offset));
        }
        (hsa.status_string.call)(code, &mut text);
        Err(Error::device(format!(
            "{} failed: {} (error {code:#x}); a newer amdgpu driver may help",
            hsa.export.name,
            api::string(text)
        )))
    }
}
