//! How ranks find each other, agree on things before their links exist, and pass control messages.
//!
//! Each process has one control server, which listens on a Unix socket and on TCP. A unique id
//! names the control server of the process that made it, where the ranks meet and learn their
//! parent in a binary tree. That [`Tree`] is dropped once the communicator is ready, and a
//! [`ControlEndpoint`] serves it from then on. docs/bootstrap.md has the protocol and the trust
//! model.

#![forbid(unsafe_code)]

mod acceptor;
mod address;
mod among;
mod call;
mod control_server;
mod door;
mod exchange;
mod failure;
pub mod fuzz;
mod handshake;
mod id;
mod line;
mod lines;
mod local;
mod meet;
mod offer;
mod poller;
pub mod post;
mod refusal;
mod rendezvous;
mod rendezvous_server;
mod secure_socket;
mod sequence;
#[cfg(test)]
mod tests;
mod tree;
mod wait_deadline;
mod wire;

pub use address::ServerAddress;
pub use control_server::own_address;
pub use id::UniqueId;
pub use local::configure;
pub use offer::{SharedFiles, fetch};
pub use post::{ControlEndpoint, Handler, Loss, Topic, decode};
pub use refusal::report_refusal;
pub use tree::{Names, Tree};
pub use wait_deadline::Cancel;
