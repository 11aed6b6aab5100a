//! What the safe wrappers of the system calls lack.

mod addresses;
mod private;

use std::io;
use std::time::Duration;

use rustix::event::{PollFd, Timespec};

pub use addresses::assigned_addresses;
pub use private::PrivateSocket;

/// Sleeps until a descriptor is ready or a signal comes, for at most `limit`.
pub fn wait(descriptors: &mut [PollFd<'_>], limit: Option<Duration>) {
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    _ = rustix::event::poll(descriptors, limit.as_ref());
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
