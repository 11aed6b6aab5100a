//! A connection: the protocol's state machine, joined to queue pairs and to TCP.

mod connection;
mod keeper;
mod opening;
mod queues;
mod route;
mod side_channel;
mod wire;

pub use keeper::Keeper;
pub use opening::VerbsOpening;
pub use side_channel::SideChannel;
