//! A communicator's life cycle: init, split, shrink, grow, suspend, registration and its end.
//!
//! A call that waits for the peers on the host is returned as a [`HostCall`], which the thread's
//! group then runs.

#![forbid(unsafe_code)]

mod agree;
mod communicator;
mod copy_engines;
mod copy_setup;
mod create;
mod create_dev_comm;
pub mod dev_comm;
mod engine;
pub mod host_call;
mod host_links;
mod init;
mod log_lines;
mod register;
mod scalars;
mod state;
mod suspend;
mod tuner;
mod tuning;
mod windows;

pub use communicator::Comm;
pub use create::NewComm;
pub use create_dev_comm::DevCommView;
pub use engine::Engine;
pub use host_call::{HostCall, Progress};
pub use init::{CommConfig, Init};
pub use register::{lsa_address, peer_address};
pub use tuning::{TunedMachine, TuningFile};
