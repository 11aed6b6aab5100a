//! Passing shared memory to the ranks of one host.

use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;

use super::dialer::Dialer;
use super::requests::ServerRequest;
use super::secure_socket::MAX_FILES;
use super::server::ControlServer;
use super::wait_deadline::WaitDeadline;
use super::{Cancel, ServerAddress};
use crate::error::{Error, Result};
use crate::os::{SharedFile, Token};

/// Files that other ranks can fetch for as long as this lives.
pub struct SharedFiles(Token);

impl SharedFiles {
    pub fn new(files: Vec<SharedFile>) -> Result<Self> {
        if files.len() > MAX_FILES {
            return Err(Error::internal("too many files to share at once"));
        }
        let token = Token::new()?;
        ControlServer::get()?.state.lock().shared_files.insert(token, files);
        Ok(Self(token))
    }

    pub fn token(&self) -> Token {
        self.0
    }
}

impl Drop for SharedFiles {
    fn drop(&mut self) {
        // Closing a file may take long, so it is done after the lock is let go.
        drop(ControlServer::running().and_then(|it| it.state.lock().shared_files.remove(&self.0)));
    }
}

/// Fetches the files that the rank called `who` shares at `address`, which must be local.
pub fn fetch<const COUNT: usize>(
    who: &str,
    address: &ServerAddress,
    token: Token,
    cancel: Cancel,
) -> Result<[SharedFile; COUNT]> {
    let local = &ControlServer::get()?.local;
    if !address.is_local(&local.address) {
        return Err(Error::usage(format!(
            "cannot share memory with {who}, which has another host name, kernel or network \
             namespace; run them in one, or give them different values of NCCL_HOSTID"
        )));
    }
    let dialer = Dialer::new(local, *address, &ServerRequest::Fetch(token));
    let socket = dialer
        .finish(who, &mut WaitDeadline::new("this rank".into(), Duration::ZERO), cancel)
        .map_err(|it| it.explain(who, "died or gave up during init; see its own log"))?;
    let files: Vec<_> = socket.files.into_iter().map(|file| SharedFile(Arc::new(file))).collect();
    // The kernel drops the descriptors for which this process has no room.
    files.try_into().map_err(|_| Error::system(format!("receive {who}'s memory"), Errno::MFILE))
}
