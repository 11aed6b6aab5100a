//! What the kernel knows of the other end of a TCP connection.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

/// How long the peer's kernel has ignored ours, or `None` if it has acknowledged all that was sent.
///
/// A paused process with a full buffer scores zero, since its kernel answers the window probes.
/// `TCP_USER_TIMEOUT` would cut it off.
pub fn unanswered_for(socket: BorrowedFd) -> Option<Duration> {
    let (socket, mut queued) = (socket.as_raw_fd(), 0 as c_int);
    let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: `tcp_info` is plain integers, and each call writes no more than it is given.
    let info = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        libc::ioctl(socket, libc::TIOCOUTQ, &raw mut queued);
        libc::getsockopt(
            socket,
            libc::SOL_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut length,
        );
        info
    };
    // One probe may be on its way.
    let is_ignored = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
    let quiet = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
    (queued > 0).then(|| Duration::from_millis(if is_ignored { quiet.into() } else { 0 }))
}
