//! Shows calls to other people's tools: profiler plugins, NVTX, roctx and rocprofiler.
//!
//! For a plugin, `group` raises the events of the calling thread, and `kernels` those that follow
//! from what the device reports.

mod abi;
mod communicator;
mod group;
mod kernels;
mod nvtx;
mod operation;
mod plugin;
mod poller;
pub mod ranges;
pub mod rocprofiler;
mod roctx;

pub use communicator::CommProfiler;
pub use group::GroupEvents;
pub use operation::{CollectiveInfo, P2pInfo, function_name};
pub use plugin::CommIdentity;
pub use poller::attach;
pub use ranges::{CallRange, Payload};
