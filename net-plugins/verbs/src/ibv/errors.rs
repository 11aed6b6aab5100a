//! Turns the results of libibverbs' calls into messages.

use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::ptr::NonNull;

pub fn failure(call: &str, error: io::Error) -> String {
    let remedy = match error.raw_os_error() {
        Some(libc::ENOMEM) => "; raise the locked memory limit (ulimit -l)",
        Some(libc::EMFILE) => "; raise the descriptor limit (ulimit -n)",
        Some(libc::EACCES | libc::EPERM) => "; check the rights to /dev/infiniband, and ulimit -l",
        Some(libc::ETIMEDOUT | libc::ENETUNREACH) => "; check the route between the two GIDs",
        Some(libc::ENOSYS) => "; libibverbs needs the kernel module ib_uverbs",
        _ => "",
    };
    format!("{call} failed: {error}{remedy}")
}

/// For calls that give an object, or null and `errno`.
pub fn made<T>(call: &str, object: *mut T) -> Result<NonNull<T>, String> {
    NonNull::new(object).ok_or_else(|| failure(call, io::Error::last_os_error()))
}

/// For calls that give an error number.
pub fn done(call: &str, code: c_int) -> Result<(), String> {
    match code {
        0 => Ok(()),
        1.. => Err(failure(call, io::Error::from_raw_os_error(code))),
        _ => Err(failure(call, io::Error::last_os_error())),
    }
}

/// # Safety
/// `text` must be null or a C string.
pub unsafe fn string(text: *const c_char) -> String {
    // SAFETY: as the caller promises.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    text.unwrap_or_default().to_string_lossy().into_owned()
}
