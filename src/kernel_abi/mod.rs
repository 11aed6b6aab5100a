//! What the host and the kernels both read. `kernels-hip/abi.h` declares and explains it.

#![forbid(unsafe_code)]

#[allow(dead_code, reason = "only the kernels use some of it")]
mod generated;
mod layout;
pub mod status;

pub use generated::*;
pub use layout::*;
pub use status::{Peer, Wait};
