//! Host memory whose first use stalls the thread that touches it.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;
use std::{io, mem, ptr, thread};

use anyhow::{Result, ensure};

static START: AtomicUsize = AtomicUsize::new(0);
static BYTES: AtomicUsize = AtomicUsize::new(0);
static PIECE_BYTES: AtomicUsize = AtomicUsize::new(0);
static STALL_MS: AtomicU64 = AtomicU64::new(0);

extern "C" fn stall(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let (start, piece) = (START.load(SeqCst), PIECE_BYTES.load(SeqCst));
    // SAFETY: the kernel passes the fault's description, and the piece is one that was protected.
    unsafe {
        let offset = ((*info).si_addr() as usize).wrapping_sub(start);
        if offset >= BYTES.load(SeqCst) {
            // A real fault, which now repeats.
            libc::signal(libc::SIGSEGV, libc::SIG_DFL);
            return;
        }
        thread::sleep(Duration::from_millis(STALL_MS.load(SeqCst)));
        let at = (start + offset / piece * piece) as *mut c_void;
        libc::mprotect(at, piece, libc::PROT_READ | libc::PROT_WRITE);
    }
}

/// Each piece of the range stalls once. For an isolated test, since it takes over SIGSEGV.
///
/// # Safety
/// The range must be whole pieces of whole pages, which stay mapped until they have been touched.
pub unsafe fn snag(start: *mut c_void, bytes: usize, pieces: usize, stall_ms: u64) -> Result<()> {
    START.store(start as usize, SeqCst);
    BYTES.store(bytes, SeqCst);
    PIECE_BYTES.store(bytes / pieces, SeqCst);
    STALL_MS.store(stall_ms, SeqCst);
    // SAFETY: the caller's promise; the handler only sleeps and makes system calls.
    let status = unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = stall as *const () as libc::sighandler_t;
        action.sa_flags = libc::SA_SIGINFO;
        libc::sigaction(libc::SIGSEGV, &action, ptr::null_mut());
        libc::mprotect(start, bytes, libc::PROT_NONE)
    };
    ensure!(status == 0, io::Error::last_os_error());
    Ok(())
}
