//! The library's memory, and when it goes.
//!
//! [`RankMemory`] owns all that one rank's kernels can reach through the library: inboxes, remote
//! links, staging areas, windows and the mappings of peers' buffers.
//!
//! **The rule: memory goes once no kernel can touch it, and the reaper frees it.** Freeing GPU
//! memory waits for every running kernel, and one of those may be waiting for the calling thread.
//! So letting go, as in destroy, abort, deregister or a graph's destructor, only hands memory on:
//!
//! 1. `owner` keeps it until its use has ended, or the rank's kernels and graphs have.
//! 2. `pool` keeps what a later communicator can reuse, until the peers are done with it too.
//! 3. `reaper` frees it, at a moment when `gate` finds that a free can hold up no launch.
//!
//! A caller frees for itself only where it asked for that (`ncclMemFree`, suspend), or where no
//! rank has a GPU.

#![forbid(unsafe_code)]

pub mod allocator;
mod foreign;
mod free_ban;
pub mod gate;
mod gin_handle;
mod graph_hold;
pub mod launches;
mod owner;
mod peer_mapper;
mod peer_pages;
pub mod pool;
pub mod reaper;
mod registration;
pub mod registry;
pub mod sharing;
mod staging;
mod stale_graphs;
mod window;
mod window_table;

pub use free_ban::FreeBan;
pub use gin_handle::GinTag;
pub use graph_hold::GraphHold;
pub use owner::{RankMemory, Role, Share};
pub use registration::{RegCache, Registration};
pub use staging::{StagingArea, StagingCache};
pub use stale_graphs::watch_graph;
pub use window::{LsaTeam, Window, WindowFlags, WindowMapper, WindowRequest, WindowSpan};
pub use window_table::{HostWindow, NicView, WindowId, WindowMemory, WindowTable};
