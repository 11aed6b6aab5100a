//! The path of a call, from its arguments to a kernel launch.
//!
//! `operations` checks and plans a call, and adds it to a `work_list` in the thread's `group`. At
//! the group's end, `launch` makes one launch for each GPU: `order` puts it after the earlier ones,
//! and `encode` writes the kernel's arguments.

#![forbid(unsafe_code)]

mod connect;
mod copy_call;
mod copy_launch;
mod encode;
pub mod group;
mod launch;
mod log_lines;
mod one_sided;
mod one_sided_call;
mod one_sided_launch;
mod one_trip;
mod operations;
mod order;
mod overlap;
mod pooled;
mod short_remote;
mod work_list;

pub use one_sided::{PutCall, SignalName};
pub use operations::{Extents, Extras};
