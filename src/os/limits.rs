//! The process's resource limits.

use std::io;

use rustix::process::{Resource, getrlimit};

/// Fails if a file may not be this long. Trying it would end the process with SIGXFSZ.
pub fn check_file_size(bytes: u64) -> io::Result<()> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if bytes > limit => Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            format!("a file may have only {limit} bytes; raise the file size limit (ulimit -f)"),
        )),
        _ => Ok(()),
    }
}
