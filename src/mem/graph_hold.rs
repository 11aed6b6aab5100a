//! How long a graph keeps a registration.
//!
//! An executable graph can be updated from another, which is then destroyed. HIP does not pass that
//! one's user objects on, and its calls would read memory that the peers have unmapped. But the
//! executable still keeps what its first graph did. So a registration outlasts its own graphs until
//! the rank has none at all, or the memory has been freed.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::reaper;
use super::registration::Registration;

/// Dropping it calls no runtime and never waits.
pub struct GraphHold(pub Arc<Registration>);

impl Drop for GraphHold {
    fn drop(&mut self) {
        let registration = self.0.clone();
        // One task watches it, however many graphs have ended.
        if registration.is_watched.swap(true, SeqCst) {
            return;
        }
        reaper::do_later(move || {
            registration.is_watched.store(false, SeqCst);
            !registration.may_be_replayed() || registration.is_watched.swap(true, SeqCst)
        });
    }
}
