//! How ranks find each other, agree on things before their links exist, and pass control messages.
//!
//! Each process has one switchboard, which listens on a Unix socket and on TCP. A unique id names
//! the switchboard of the process that made it, where the ranks meet and learn their parent in a
//! binary tree. That [`Tree`] is dropped once the communicator is ready, and a [`Post`] serves it
//! from then on. docs/bootstrap.md has the protocol and the trust model.

#![forbid(unsafe_code)]

mod address;
mod among;
mod call;
mod channel;
mod door;
mod exchange;
mod failure;
pub mod fuzz;
mod handshake;
mod id;
mod line;
mod lines;
mod lobby;
mod local;
mod meet;
mod offer;
mod poller;
pub mod post;
mod refusal;
mod rendezvous;
mod sequence;
mod switchboard;
#[cfg(test)]
mod tests;
mod tree;
mod venue;
mod vigil;
mod wire;

pub use address::Address;
pub use id::UniqueId;
pub use local::configure;
pub use offer::{Offer, fetch};
pub use post::{Ear, Loss, Post, Topic, decode};
pub use refusal::report_refusal;
pub use switchboard::own_address;
pub use tree::{Names, Tree};
pub use vigil::Cancel;
