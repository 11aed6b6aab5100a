//! From a call to what the kernels do for it. Pure: no I/O, no state and no allocation.
//!
//! [`select()`] compares the costs of the algorithms in `algorithms/`, and the cheapest makes a
//! [`Plan`]. Most algorithms are written with `template.rs` or `schedule.rs`.

#![cfg_attr(not(test), forbid(unsafe_code))]

mod algorithms;
mod call;
mod chunks;
mod context;
mod cost;
mod direct;
mod geometry;
mod hardware;
mod host_links;
mod host_rings;
mod host_tree;
mod level;
mod one_trip;
mod p2p;
mod placement;
mod plan;
mod pooled;
mod reduction;
mod schedule;
mod select;
mod short_direct;
mod shortcut;
mod template;
mod tree_builder;
mod tree_layout;
mod tuned;
mod tuned_table;
#[cfg(test)]
mod verifier;

pub use algorithms::ALGORITHMS;
pub use call::{
    Call, Collective, DataType, Operator, Scalar, describe_signature, signatures_match,
};
pub use chunks::addition;
pub use context::{Choices, PlanContext};
pub use cost::Fabric;
pub use direct::allows_direct;
pub use geometry::{ByClass, Class, channels_for};
pub use hardware::Hardware;
pub use host_links::{HostRings, MAX_HOST_RINGS};
pub use one_trip::is_short_message;
pub use p2p::{
    P2pCall, Reach, distance, local_copy, p2p_blocks, p2p_op, short_p2p_threads, waiting_blocks,
};
pub use placement::Placement;
pub use plan::{Algorithm, OneTrip, Plan, Schedule, ShortDirect};
pub use pooled::{PooledPort, first_chunk, share_pool};
pub use select::{Selection, select};
pub use tuned::{force_choice, tuned_table};
pub use tuned_table::{DirectForm, TunedChoice, TunedRange, TunedRanges};
