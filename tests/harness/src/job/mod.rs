//! A control plane for rank processes that does not go through the library under test.
//!
//! Each rank holds a [`Job`], a connection to one [`Coordinator`]. The coordinator relays
//! all-gathers, and when a rank fails or its connection closes, it tells the others which one.

mod address;
mod coordinator;
mod rank;
mod spec;
mod wire;

pub use coordinator::{Coordinator, Report};
pub use rank::Job;
pub use spec::JobSpec;
