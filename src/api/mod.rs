//! The safe Rust API: a thin layer over `comm` and `enqueue`, which take addresses on trust.
//!
//! So every address here comes from a borrowed buffer whose length and device were checked. A call
//! on a [`Buffer`] waits for its kernels; for `cudarc`'s slices, that crate's events do.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod buffer;
mod call;
mod collectives;
mod communicator;
#[cfg(feature = "cudarc")]
mod cudarc_streams;
mod element;
mod id;
mod owned;

pub use buffer::Buffer;
pub use communicator::{AbortHandle, Communicator};
pub use element::{Element, Op};
pub use id::UniqueId;
