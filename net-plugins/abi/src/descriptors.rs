//! The soft limit on file descriptors, which the application may lower at any time.

use std::io;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// More than two, since the application may lower the limit again in between.
const TRIES: usize = 8;

/// Raises the soft limit to the hard one, as NCCL does where an id is made. Call it before code
/// that opens descriptors and cannot simply be run again.
pub fn allow_descriptors() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    if current != maximum {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    }
}

/// Runs `open`, and again with a raised limit if it finds no descriptor free.
pub fn open_descriptor<T, E: Into<io::Error>>(
    mut open: impl FnMut() -> Result<T, E>,
) -> io::Result<T> {
    for _ in 1..TRIES {
        match open().map_err(E::into) {
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => allow_descriptors(),
            outcome => return outcome,
        }
    }
    open().map_err(E::into)
}
