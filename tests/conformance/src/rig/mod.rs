//! What a test works with: its ranks, their communicators, and buffers that are checked.

mod batch;
mod calls;
mod comm;
mod context;
mod derive;
mod fenced;
mod progress;
mod refusals;
mod snag;
mod team;

pub use batch::{Batch, Claim, compare};
pub use calls::exported;
pub use comm::{Comm, abort_all, destroy_all, expect_code, group};
pub use context::{Context, Meeting, Peers, Seat, Station};
pub use derive::{NO_COLOR, Slot, init_with, non_blocking, with_ctas};
pub use fenced::Fenced;
pub use progress::Progress;
pub use refusals::{code_of, refuses, refuses_each};
pub use snag::snag;
pub use team::{Team, together};
