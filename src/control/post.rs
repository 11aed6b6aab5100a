//! Control messages between the ranks of a live communicator.
//!
//! Once two posts have exchanged a message, each hears of the other's loss: once, and after all the
//! messages that came before. A paused process is not lost, nor is one whose connection was reset.
//! After a loss, nothing more passes between the two.

use std::sync::{Arc, Weak};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ServerAddress;
use super::control_server::ControlServer;
use super::exchange::{EndpointId, Router};
use super::wire;
pub use super::wire::decode;
use crate::error::{Error, Result};
use crate::os::Token;

/// The limit on one encoded message.
pub const MESSAGE_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Topic {
    Health,
    Links,
    Loans,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Loss {
    /// The process is gone: its address refuses calls, or another process answers there.
    Died,
    /// The process lives, but that rank's post is gone.
    Closed,
    /// The host gave no sign for as long as the settings allow.
    Silent,
    Unreachable(String),
}

/// Called on the control server's thread with no lock held. It must not block, and may send.
pub trait Handler: Send + Sync {
    fn hear(&self, from: usize, message: &[u8]);
    fn lost(&self, peer: usize, loss: Loss);
}

/// One rank's end. Dropping it never blocks, and what it has sent is still delivered.
pub struct ControlEndpoint(EndpointId);

/// Does nothing in a forked child, whose control server does not have its parent's posts.
fn in_exchange(change: impl FnOnce(&mut Router)) {
    if let Some(control_server) = ControlServer::running() {
        let lines = &mut control_server.board.lock().lines;
        change(&mut lines.exchange);
        lines.dispatch(&control_server.poller);
        control_server.poller.bell.ring();
    }
}

impl ControlEndpoint {
    /// Local. No rank may send until all have opened theirs.
    pub fn open(
        name: Token,
        topic: Topic,
        rank: usize,
        addresses: Arc<[ServerAddress]>,
        handler: Weak<dyn Handler>,
    ) -> Result<Self> {
        let own = EndpointId { name, topic, rank };
        if !ControlServer::get()?.board.lock().lines.exchange.open(own, addresses, handler) {
            return Err(Error::internal(format!("rank {rank} has two posts for {topic:?}")));
        }
        Ok(Self(own))
    }

    /// Never blocks, and keeps the order for each peer. Failures come through [`Handler::lost`].
    pub fn send(&self, to: usize, message: &impl Serialize) {
        let message = wire::encode(message).and_then(|bytes| match bytes.len() {
            ..=MESSAGE_BYTES => Ok(bytes),
            length => Err(Error::internal(format!("a message of {length} bytes is too long"))),
        });
        let message = message.map_err(|error| error.to_string());
        in_exchange(|exchange| exchange.send(self.0, to, message));
    }

    /// Waits until the peers' processes have what was sent. An [`Handler`] must not call this.
    pub fn flush(&self, longest: Duration) {
        if let Some(control_server) = ControlServer::running() {
            let (board, worked) = (control_server.board.lock(), &control_server.worked);
            drop(worked.wait_timeout_while(board, longest, |it| !it.lines.is_flushed(self.0)));
        }
    }
}

impl Drop for ControlEndpoint {
    fn drop(&mut self) {
        in_exchange(|exchange| exchange.close(self.0));
    }
}
