//! Where a rank accepts the connections of its children in a tree.

use std::sync::Arc;

use super::poller::Waker;
use super::requests::ChildSlot;
use super::server::ControlServer;
use super::tree::Neighbour;
use crate::error::Result;

/// Keeps a [`ChildSlot`] open in the control server for as long as it lives.
pub struct ChildListener {
    pub slot: ChildSlot,
    pub waker: Arc<Waker>,
    pub server: Arc<ControlServer>,
}

impl ChildListener {
    pub fn new(slot: ChildSlot) -> Result<Self> {
        let (waker, server) = (Arc::new(Waker::new()?), ControlServer::get()?);
        server.state.lock().open_slots.insert(slot, waker.clone());
        Ok(Self { slot, waker, server })
    }

    pub fn accept(&self) -> Vec<Neighbour> {
        self.waker.reset();
        let children = &mut self.server.state.lock().children;
        let own = children.extract_if(.., |child| child.0 == self.slot);
        own.map(|(_, rank, socket)| Neighbour::new(rank, socket)).collect()
    }

    /// Returns the children that connected since the last `accept`.
    pub fn close(&self) -> Vec<Neighbour> {
        self.server.state.lock().open_slots.remove(&self.slot);
        self.accept()
    }
}

impl Drop for ChildListener {
    fn drop(&mut self) {
        self.close();
    }
}
