//! A connection: the protocol's state machine, joined to queue pairs and to TCP.

mod connection;
mod event_thread;
mod io;
mod opening;
mod pieces;
mod qp_setup;
mod queues;
mod region;
mod side_channel;

pub use event_thread::EventThread;
pub use opening::{ConnectionUse, VerbsOpening};
pub use region::Region;
pub use side_channel::SideChannel;
