//! Passing shared memory to the ranks of one host.

use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;

use super::call::Call;
use super::channel::MAX_FILES;
use super::handshake::Knock;
use super::switchboard::Switchboard;
use super::vigil::Vigil;
use super::{Address, Cancel};
use crate::error::{Error, Result};
use crate::os::{SharedFile, Token};

/// Files that other ranks can fetch for as long as this lives.
pub struct Offer(Token);

impl Offer {
    pub fn new(files: Vec<SharedFile>) -> Result<Self> {
        if files.len() > MAX_FILES {
            return Err(Error::internal("too many files in an offer"));
        }
        let token = Token::new()?;
        Switchboard::get()?.board.lock().offers.insert(token, files);
        Ok(Self(token))
    }

    pub fn token(&self) -> Token {
        self.0
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        // Closing a file may take long, so it is done after the lock is let go.
        drop(Switchboard::running().and_then(|it| it.board.lock().offers.remove(&self.0)));
    }
}

/// Fetches the files that the rank called `who` offers at `address`, which must be near.
pub fn fetch<const COUNT: usize>(
    who: &str,
    address: &Address,
    offer: Token,
    cancel: Cancel,
) -> Result<[SharedFile; COUNT]> {
    let local = &Switchboard::get()?.local;
    if !address.is_near(&local.address) {
        return Err(Error::usage(format!(
            "cannot share memory with {who}, which has another host name, kernel or network \
             namespace; run them in one, or give them different values of NCCL_HOSTID"
        )));
    }
    let call = Call::new(local, *address, &Knock::Fetch(offer));
    let channel = call
        .finish(who, &mut Vigil::new(None, Duration::ZERO), cancel)
        .map_err(|it| it.explain(who, "died or gave up during init; see its own log"))?;
    let files: Vec<_> = channel.files.into_iter().map(|file| SharedFile(Arc::new(file))).collect();
    // The kernel drops the descriptors for which this process has no room.
    files.try_into().map_err(|_| Error::system(format!("receive {who}'s memory"), Errno::MFILE))
}
