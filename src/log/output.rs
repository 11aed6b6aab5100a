//! Where lines go: a standard stream or the debug file.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::FileType;
use rustix::io::{Errno, FdFlags, fcntl_getfd};
use rustix::process::{Resource, getrlimit};

#[derive(Clone)]
pub(super) enum LogOutput {
    Stdout,
    Stderr,
    File(Arc<File>),
}

impl LogOutput {
    /// Opens for appending, so that processes that share a file do not overwrite each other.
    pub fn open(path: &Path, truncate: bool) -> io::Result<Self> {
        // Opening these by name would truncate whatever they are redirected to.
        match path.as_os_str().as_bytes() {
            b"/dev/stdout" | b"/dev/fd/1" | b"/proc/self/fd/1" => return Ok(Self::Stdout),
            b"/dev/stderr" | b"/dev/fd/2" | b"/proc/self/fd/2" => return Ok(Self::Stderr),
            _ => {}
        }
        let flags = libc::O_NOCTTY | if truncate { libc::O_TRUNC } else { 0 };
        let file = File::options().create(true).append(true).custom_flags(flags).open(path)?;
        Ok(Self::File(Arc::new(file)))
    }

    /// Writes `line` in one call where the system allows it. A line that cannot go is dropped.
    pub fn write(&self, line: &str) -> io::Result<()> {
        if !self.has_size_limit() {
            return self.write_here(line);
        }
        // A write at the limit sends SIGXFSZ to its thread, and ours block it. Checking the size
        // first would not do, since other processes may append too.
        let (output, line) = (self.clone(), line.to_owned());
        oxccl_net::spawn("log", move || output.write_here(&line))?.join().unwrap_or(Ok(()))
    }

    fn has_size_limit(&self) -> bool {
        let is_file = |fd| {
            rustix::fs::fstat(fd).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_file())
        };
        getrlimit(Resource::Fsize).current.is_some() && self.descriptor().is_some_and(is_file)
    }

    fn write_here(&self, line: &str) -> io::Result<()> {
        let Some(fd) = self.descriptor() else { return Ok(()) };
        let mut rest = line.as_bytes();
        while !rest.is_empty() && has_reader(fd) {
            match rustix::io::write(fd, rest) {
                Ok(written @ 1..) => rest = &rest[written..],
                Err(Errno::INTR) => {}
                Ok(0) => break,
                Err(cause) => return Err(cause.into()),
            }
        }
        Ok(())
    }

    pub fn is_same_file_as(&self, other: &Self) -> bool {
        self.identity().is_some_and(|identity| Some(identity) == other.identity())
    }

    fn identity(&self) -> Option<(u64, u64)> {
        let status = rustix::fs::fstat(self.descriptor()?).ok()?;
        Some((status.st_dev, status.st_ino))
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        let stream = match self {
            Self::Stdout => rustix::stdio::stdout(),
            Self::Stderr => rustix::stdio::stderr(),
            Self::File(file) => return Some(file.as_fd()),
        };
        // The number of a closed stream may since have gone to one of our sockets or shared
        // buffers, which a line would corrupt. Those are close-on-exec; standard streams are not.
        fcntl_getfd(stream).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC)).then_some(stream)
    }
}

/// False for a pipe that nobody reads any more, where a write would raise SIGPIPE. Also gives a
/// full non-blocking pipe a moment to drain.
fn has_reader(fd: BorrowedFd) -> bool {
    let mut polled = [PollFd::from_borrowed_fd(fd, PollFlags::OUT)];
    let _ = poll(&mut polled, Some(&Timespec { tv_sec: 1, tv_nsec: 0 }));
    !polled[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
}

/// Replaces `%h`, `%p` and `%%` in a file name, and keeps any other `%`.
pub(super) fn expand(pattern: &Path, host: &str, pid: u32) -> PathBuf {
    let pid = pid.to_string();
    let mut path = Vec::new();
    let mut rest = pattern.as_os_str().as_bytes();
    loop {
        let (text, after) = match rest {
            [] => return OsString::from_vec(path).into(),
            [b'%', b'h', after @ ..] => (host.as_bytes(), after),
            [b'%', b'p', after @ ..] => (pid.as_bytes(), after),
            [b'%', b'%', after @ ..] | [_, after @ ..] => (&rest[..1], after),
        };
        path.extend_from_slice(text);
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn file_names_expand() {
        for (pattern, path) in
            [("/logs/%h.%p.txt", "/logs/node7.41.txt"), ("%%p%%%p", "%p%41"), ("%j-é-%", "%j-é-%")]
        {
            assert_eq!(expand(Path::new(pattern), "node7", 41), Path::new(path));
        }
    }
}
