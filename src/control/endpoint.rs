//! Control messages between the ranks of a live communicator.
//!
//! Once two endpoints have exchanged a message, each is told of the other's loss: once, and after
//! all earlier messages. A paused process is not lost, nor is one whose connection was reset. After
//! a loss, nothing more passes between the two.

use std::sync::{Arc, Weak};
use std::time::Duration;

use serde::Serialize;

use super::router::{EndpointId, Handler, MESSAGE_BYTES, Router, Topic};
use super::server::{ControlServer, ServerState};
use super::{ServerAddress, wire};
use crate::error::{Error, Result};
use crate::os::Token;

/// One rank's end. Dropping it never blocks, and what it has sent is still delivered.
pub struct ControlEndpoint(EndpointId);

/// Does nothing in a forked child, whose control server does not have its parent's endpoints.
fn with_router(change: impl FnOnce(&mut Router)) {
    if let Some(server) = ControlServer::running() {
        let connections = &mut server.state.lock().connections;
        change(&mut connections.router);
        connections.dispatch(&server.poller);
        server.poller.waker.wake();
    }
}

impl ControlEndpoint {
    /// Does not communicate. No rank may send until all have opened theirs.
    pub fn open(
        name: Token,
        topic: Topic,
        rank: usize,
        addresses: Arc<[ServerAddress]>,
        handler: Weak<dyn Handler>,
    ) -> Result<Self> {
        let own = EndpointId { name, topic, rank };
        if !ControlServer::get()?.state.lock().connections.router.open(own, addresses, handler) {
            return Err(Error::internal(format!("rank {rank} has two endpoints for {topic:?}")));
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
        with_router(|router| router.send(self.0, to, message));
    }

    /// Waits until the peers' processes have what was sent. A [`Handler`] must not call this.
    pub fn flush(&self, longest: Duration) {
        if let Some(server) = ControlServer::running() {
            let is_pending = |state: &mut ServerState| !state.connections.is_flushed(self.0);
            drop(server.worked.wait_timeout_while(server.state.lock(), longest, is_pending));
        }
    }
}

impl Drop for ControlEndpoint {
    fn drop(&mut self) {
        with_router(|router| router.close(self.0));
    }
}
