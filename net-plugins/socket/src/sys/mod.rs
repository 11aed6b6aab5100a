//! What the safe wrappers of the system calls lack.

mod addresses;
mod private;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{PollFd, Timespec};

pub use addresses::assigned_addresses;
pub use private::PrivateSocket;

/// Sleeps until a descriptor is ready or a signal comes, for at most `limit`.
pub fn wait(descriptors: &mut [PollFd<'_>], limit: Option<Duration>) {
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    _ = rustix::event::poll(descriptors, limit.as_ref());
}

/// How many segments the kernel has sent again.
pub fn retransmissions(socket: BorrowedFd) -> u64 {
    let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: `tcp_info` is plain integers, and the call writes no more than it is given.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let place = (&raw mut info).cast();
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_TCP, libc::TCP_INFO, place, &mut length);
        info.tcpi_total_retrans.into()
    }
}

/// Whether the call should simply be made again later.
pub fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

pub fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// The error in words, with its remedy if it has one.
pub fn explain(error: &io::Error) -> String {
    if is_out_of_descriptors(error) {
        format!("out of file descriptors ({error}); raise the limit with `ulimit -n`")
    } else {
        error.to_string()
    }
}
