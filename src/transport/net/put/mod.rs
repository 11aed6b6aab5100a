//! Puts that a proxy carries: to remote ranks, and to local ones that no kernel of ours can reach.
//!
//! Each direction of a pair has one connection of the ordinary, two-sided kind. The sender
//! announces some chunks, and the target's proxy checks them and posts their receives: into the
//! window itself if the transport can reach it, which over verbs makes each an RDMA write. So a
//! transport needs nothing new, and the target decides on every byte that lands.

mod connection;
mod context;
mod copier;
mod handle;
mod operation;
mod peer;
mod proxy;
mod receiver;
mod record;
mod requests;
mod sender;
mod staging;

pub use handle::{PutPlaces, Puts};
pub use operation::{Put, PutActivity, PutClient, PutData, PutSignal, WindowPlace};
