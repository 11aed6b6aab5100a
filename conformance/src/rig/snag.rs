//! Host memory whose first use stalls the thread that touches it.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::time::Duration;
use std::{io, ptr, thread};

use anyhow::{Result, ensure};

const STALL: Duration = Duration::from_millis(500);

static START: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
static BYTES: AtomicUsize = AtomicUsize::new(0);

extern "C" fn stall(_: c_int) {
    thread::sleep(STALL);
    // SAFETY: the range is the one that `snag` protected, and any later fault is a real one.
    unsafe {
        libc::mprotect(START.load(SeqCst), BYTES.load(SeqCst), libc::PROT_READ | libc::PROT_WRITE);
        libc::signal(libc::SIGSEGV, libc::SIG_DFL);
    }
}

/// For an isolated test, since it takes over SIGSEGV.
///
/// # Safety
/// The range must be whole pages that stay mapped until they have been touched.
pub unsafe fn snag(start: *mut c_void, bytes: usize) -> Result<()> {
    START.store(start, SeqCst);
    BYTES.store(bytes, SeqCst);
    // SAFETY: the caller's promise; the handler only sleeps and makes system calls.
    let status = unsafe {
        libc::signal(libc::SIGSEGV, stall as extern "C" fn(c_int) as libc::sighandler_t);
        libc::mprotect(start, bytes, libc::PROT_NONE)
    };
    ensure!(status == 0, io::Error::last_os_error());
    Ok(())
}
