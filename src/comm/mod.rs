//! Communicators: their life cycle, their operations, and the groups that launch them.

#![forbid(unsafe_code)]

mod agree;
mod communicator;
mod derive;
mod encode;
mod engine;
mod gate;
pub mod group;
mod init;
mod jobs;
mod launch;
mod lending;
mod lists;
pub mod memory;
mod operations;
mod order;
mod overlap;
mod reaper;
mod resources;
mod scalars;
mod staging;
mod suspend;
mod transfer_fifos;
pub mod window;

pub use communicator::Communicator;
pub use derive::Publish;
pub use init::{Config, Init};
pub use jobs::Progress;
pub use operations::{Extents, Extras};
pub use reaper::release_later;
