//! Where a rank receives its children in a tree.

use std::sync::Arc;

use super::handshake::Door;
use super::poller::Bell;
use super::switchboard::Switchboard;
use super::tree::Neighbour;
use crate::error::Result;

/// Lets a rank's children in for as long as it lives.
pub struct OpenDoor {
    pub door: Door,
    pub bell: Arc<Bell>,
    pub switchboard: Arc<Switchboard>,
}

impl OpenDoor {
    pub fn new(door: Door) -> Result<Self> {
        let (bell, switchboard) = (Arc::new(Bell::new()?), Switchboard::get()?);
        switchboard.board.lock().doors.insert(door, bell.clone());
        Ok(Self { door, bell, switchboard })
    }

    pub fn let_in(&self) -> Vec<Neighbour> {
        self.bell.silence();
        let arrivals = &mut self.switchboard.board.lock().arrivals;
        let own = arrivals.extract_if(.., |arrival| arrival.0 == self.door);
        own.map(|(_, rank, channel)| Neighbour::new(rank, channel)).collect()
    }

    /// Gives the children that came last.
    pub fn close(&self) -> Vec<Neighbour> {
        self.switchboard.board.lock().doors.remove(&self.door);
        self.let_in()
    }
}

impl Drop for OpenDoor {
    fn drop(&mut self) {
        self.close();
    }
}
