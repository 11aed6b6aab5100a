//! The safe Rust API: a thin layer over `comm` and `enqueue`, which take addresses on trust.
//!
//! That trust is earned here. Every address comes from a borrowed [`Buffer`] whose length and
//! device were checked, and every call outlasts its kernels.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod buffer;
mod collectives;
mod communicator;
mod element;
mod id;
mod owned;

pub use buffer::Buffer;
pub use communicator::{AbortHandle, Communicator};
pub use element::{Element, Op};
pub use id::UniqueId;

use crate::error::Error;

fn inherited(what: &str) -> Error {
    Error::usage(format!("the {what} belongs to the parent of this forked process; make a new one"))
}
