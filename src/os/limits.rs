//! The process's resource limits.

use std::io;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Raises the soft limit on descriptors to the hard one, as NCCL does where an id is made. The
/// application may lower it at any time, so every path that opens some calls this.
pub fn allow_descriptors() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    if current != maximum {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    }
}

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
