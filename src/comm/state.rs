//! The states of a communicator, and the moves between them.

use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommState {
    /// Init is under way, or has failed.
    Unconnected,
    /// The only state that takes operations.
    Active,
    Suspended,
    Finalized,
    /// A shrink has stopped its operations. The caller may still finalize it.
    Stopped,
    /// Both finalized and stopped.
    Revoked,
    /// Destroyed or aborted.
    Closed,
}

#[derive(Clone, Copy)]
pub enum Transition {
    Connect,
    Suspend,
    Resume,
    Finalize,
    Stop,
    Close,
}

use CommState::*;

impl CommState {
    /// By number.
    const ALL: [Self; 7] = [Unconnected, Active, Suspended, Finalized, Stopped, Revoked, Closed];

    fn after(self, transition: Transition) -> Option<Self> {
        use Transition::*;
        Some(match (self, transition) {
            (Unconnected, Connect) | (Suspended, Resume) => Active,
            (Active, Suspend) => Suspended,
            (Active | Suspended, Finalize) => Finalized,
            (Active | Suspended, Stop) => Stopped,
            (Stopped, Finalize) | (Finalized, Stop) => Revoked,
            (_, Close) => Closed,
            _ => return None,
        })
    }
}

/// Any thread may abort or revoke, and every call reads the state, so it takes no lock.
#[derive(Default)]
pub struct AtomicState(AtomicU8);

impl AtomicState {
    pub fn get(&self) -> CommState {
        CommState::ALL[usize::from(self.0.load(SeqCst))]
    }

    /// Returns false, and changes nothing, if the present state has no such move.
    pub fn apply(&self, transition: Transition) -> bool {
        let next = |now| CommState::ALL[usize::from(now)].after(transition).map(|it| it as u8);
        self.0.fetch_update(SeqCst, SeqCst, next).is_ok()
    }
}
