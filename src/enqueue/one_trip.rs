//! The messages of a collective that takes one trip to remote ranks.

use crate::algo::{OneTrip, Schedule};
use crate::kernel_abi::{P2pOp, RemoteEnd};

/// The sends come first. Keeps its buffers between groups.
#[derive(Default)]
pub struct OneTripMessages {
    pub own: Option<P2pOp>,
    pub messages: Vec<P2pOp>,
    pub ends: Vec<RemoteEnd>,
}

impl OneTripMessages {
    pub fn set(
        &mut self,
        trip: OneTrip,
        schedule: &Schedule,
        ends: &[[RemoteEnd; 2]],
        rank: usize,
    ) {
        self.own = trip.own(rank);
        for sending in [true, false] {
            let links = schedule.remote.iter().zip(ends).filter(|it| it.0.1[usize::from(sending)]);
            for (&(peer, _), ends) in links {
                self.messages.push(trip.message(peer.into(), sending));
                self.ends.push(ends[usize::from(sending)]);
            }
        }
    }

    pub fn clear(&mut self) {
        self.messages.clear();
        self.ends.clear();
    }
}
