//! All control connections of this process, and the router that feeds them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::ServerAddress;
use super::connection::{ControlConnection, NextStep};
use super::connection_error::ConnectionError;
use super::poller::{EventKey, Poller};
use super::process::LocalProcess;
use super::router::{EndpointId, Router};
use super::secure_socket::SecureSocket;

/// How many frames one connection may bring before the others have their turn.
const FRAMES_A_TURN: usize = 256;

pub struct ControlConnections {
    pub router: Router,
    local: Arc<LocalProcess>,
    connections: HashMap<u64, ControlConnection>,
    timers: HashMap<u64, Instant>,
    envelopes_sent: u64,
}

impl ControlConnections {
    pub fn new(local: &Arc<LocalProcess>) -> Self {
        let (router, connections, timers, envelopes_sent) = Default::default();
        Self { router, local: local.clone(), connections, timers, envelopes_sent }
    }

    /// When two processes dial each other at once, the one with the lower name wins.
    pub fn can_adopt(&self, peer: &ServerAddress) -> bool {
        let own = self.connections.get(&EventKey::connection_to(peer));
        peer.name() < self.local.address.name() || !own.is_some_and(|it| it.has_sent_request())
    }

    pub fn adopt(&mut self, peer: ServerAddress, socket: SecureSocket, poller: &Poller) {
        let key = EventKey::connection_to(&peer);
        poller.forget(socket.fd());
        if poller.watch(socket.fd(), EventKey::Connection(key)).is_ok() {
            self.connection(key, peer).adopt(socket);
            self.serve(key, poller);
        }
    }

    fn connection(&mut self, key: u64, peer: ServerAddress) -> &mut ControlConnection {
        self.connections.entry(key).or_insert_with(|| ControlConnection::new(peer))
    }

    /// Sends what the router has queued.
    pub fn dispatch(&mut self, poller: &Poller) {
        self.queue_outgoing().into_iter().for_each(|key| self.serve(key, poller));
    }

    /// Moves the router's envelopes to their connections, and returns the keys of those.
    fn queue_outgoing(&mut self) -> HashSet<u64> {
        let mut keys = HashSet::new();
        while let Some((address, envelope)) = self.router.outgoing.pop_front() {
            if address == self.local.address {
                self.router.receive(address, envelope);
            } else {
                self.envelopes_sent += 1;
                let (key, number) = (EventKey::connection_to(&address), self.envelopes_sent);
                self.connection(key, address).send(number, envelope);
                keys.insert(key);
            }
        }
        keys
    }

    pub fn serve(&mut self, key: u64, poller: &Poller) {
        self.timers.remove(&key);
        let mut sleep = Some(Duration::ZERO);
        for _ in 0..FRAMES_A_TURN {
            let Some(connection) = self.connections.get_mut(&key) else { return };
            match connection.step(key, &mut self.router, &self.local, poller) {
                // A step queues envelopes only for its own connection.
                Ok(NextStep::Step) => drop(self.queue_outgoing()),
                Ok(NextStep::Sleep(longest)) => {
                    sleep = longest;
                    break;
                }
                Ok(NextStep::Remove) => drop(self.connections.remove(&key)),
                Err(failure) => self.fail(key, failure),
            }
        }
        self.timers.extend(sleep.map(|sleep| (key, Instant::now() + sleep)));
    }

    fn fail(&mut self, key: u64, failure: ConnectionError) {
        let is_gone = matches!(failure, ConnectionError::Gone);
        self.router.lose_connection(key, &failure.into());
        self.queue_outgoing();
        if is_gone {
            self.connections.remove(&key);
        } else if let Some(connection) = self.connections.get_mut(&key) {
            connection.give_up();
        }
    }

    pub fn due(&self) -> Option<Instant> {
        self.timers.values().min().copied()
    }

    pub fn tick(&mut self, now: Instant, poller: &Poller) {
        let due: Vec<_> = self.timers.iter().filter(|it| *it.1 <= now).map(|it| *it.0).collect();
        due.into_iter().for_each(|key| self.serve(key, poller));
    }

    pub fn is_flushed(&self, own: EndpointId) -> bool {
        let mut used = self.router.connections_of(own).filter_map(|key| self.connections.get(&key));
        used.all(ControlConnection::is_flushed)
    }

    pub fn are_all_flushed(&self) -> bool {
        self.connections.values().all(ControlConnection::is_flushed)
    }
}
