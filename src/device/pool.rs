//! What the memory pool must know of the peers that shared a piece of memory.

use std::any::Any;
use std::sync::Arc;

/// The ranks with which a piece was shared in one communicator.
pub trait Peers: Send + Sync {
    /// Whether none of them will touch it again, so that it can be reused.
    fn have_stopped(&self) -> bool;
    /// Whether none of them maps it, so that it can be freed.
    fn have_unmapped(&self) -> bool;
}

/// Keeps a peer from freeing what this process has imported.
pub type Claim = Arc<dyn Any + Send + Sync>;
