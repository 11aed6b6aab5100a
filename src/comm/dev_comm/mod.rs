//! Device communicators: what the application's own kernels need in order to reach other ranks.
//!
//! The kernels' code is in the caller's `nccl_device.h`. The library gives it a window of zeroed
//! buffers for its barriers, and for GIN a proxy that carries its puts.

mod descriptor;
mod gin_memory;
mod gin_queues;
mod live;
mod requirements;
mod window_list;

pub(super) use gin_memory::GinLayout;
pub(super) use gin_queues::{GinClient, GinQueues};
pub(super) use live::DevComm;
pub use live::DevComms;
pub use requirements::{GinFormat, GinRequest, Requirements, Resource};
pub(super) use requirements::{ResourcePlace, ResourcePlan};
pub(super) use window_list::DeviceWindowList;

/// `NCCL_GIN_TYPE_PROXY`.
pub const GIN_PROXY: u8 = 2;
