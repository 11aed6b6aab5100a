//! Where a rank receives its children in a tree.

use std::sync::Arc;

use super::control_server::ControlServer;
use super::handshake::ChildSlot;
use super::poller::Waker;
use super::tree::Neighbour;
use crate::error::Result;

/// Lets a rank's children in for as long as it lives.
pub struct OpenChildSlot {
    pub door: ChildSlot,
    pub bell: Arc<Waker>,
    pub control_server: Arc<ControlServer>,
}

impl OpenChildSlot {
    pub fn new(door: ChildSlot) -> Result<Self> {
        let (bell, control_server) = (Arc::new(Waker::new()?), ControlServer::get()?);
        control_server.board.lock().doors.insert(door, bell.clone());
        Ok(Self { door, bell, control_server })
    }

    pub fn let_in(&self) -> Vec<Neighbour> {
        self.bell.silence();
        let arrivals = &mut self.control_server.board.lock().arrivals;
        let own = arrivals.extract_if(.., |arrival| arrival.0 == self.door);
        own.map(|(_, rank, secure_socket)| Neighbour::new(rank, secure_socket)).collect()
    }

    /// Gives the children that came last.
    pub fn close(&self) -> Vec<Neighbour> {
        self.control_server.board.lock().doors.remove(&self.door);
        self.let_in()
    }
}

impl Drop for OpenChildSlot {
    fn drop(&mut self) {
        self.close();
    }
}
