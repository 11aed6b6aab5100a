//! The TCP transport, and the parts of it that any code which dials a peer needs.

use std::sync::Arc;

use oxccl_net::{Host, Net, Result};

mod acceptor;
mod connection;
mod connector;
mod context;
pub mod dial;
mod framing;
mod handle;
mod handshake;
pub mod interfaces;
mod listener;
pub mod names;
mod net;
mod settings;
mod stream;
mod sys;
mod watch;
mod workers;

pub use sys::PrivateSocket;

/// Reads the settings and finds the interfaces. It holds no descriptor or thread until it is used.
pub fn open(host: Arc<dyn Host>) -> Result<Arc<dyn Net>> {
    Ok(Arc::new(net::SocketNet::open(host)?))
}
