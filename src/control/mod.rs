//! How ranks find each other, agree on things before their links exist, and pass control messages.
//!
//! Each process has one control server, which listens on a Unix socket and on TCP. A unique id
//! names the server of the process that made it. At that rendezvous each rank learns its parent in
//! a binary [`Tree`], which carries the all-gathers of init. After init, ranks send each other
//! messages through a [`ControlEndpoint`]. docs/bootstrap.md has the protocol and trust model.

#![forbid(unsafe_code)]

mod acceptor;
mod address;
mod child_listener;
mod connection;
mod connection_error;
mod connections;
mod dialer;
mod endpoint;
pub mod fuzz;
mod handshake;
mod id;
mod poller;
mod process;
mod rendezvous;
mod rendezvous_client;
mod rendezvous_server;
mod requests;
mod router;
mod secure_socket;
mod sequence;
mod server;
mod shared_files;
#[cfg(test)]
mod tests;
mod tree;
mod tree_from_addresses;
mod wait_deadline;
mod wire;

pub use address::ServerAddress;
pub use endpoint::ControlEndpoint;
pub use id::BootstrapId;
pub use process::{configure, listens_here};
pub use rendezvous_client::report_refusal;
pub use router::{Handler, Loss, Topic};
pub use server::own_address;
pub use shared_files::{SharedFiles, fetch};
pub use tree::{RankNames, Tree};
pub use wait_deadline::Cancel;
pub use wire::decode;
