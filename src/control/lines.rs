//! All the lines of this process, and the posts that use them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::ServerAddress;
use super::exchange::{Delivery, EndpointId, Router};
use super::failure::ConnectionError;
use super::line::{ControlConnection, Next};
use super::local::Local;
use super::poller::{Key, Poller};
use super::secure_socket::SecureSocket;

/// How many frames one line may bring before the others have their turn.
const FRAMES_A_TURN: usize = 256;

pub struct ControlConnections {
    pub exchange: Router,
    local: Arc<Local>,
    lines: HashMap<u64, ControlConnection>,
    timers: HashMap<u64, Instant>,
    letters_sent: u64,
}

impl ControlConnections {
    pub fn new(local: &Arc<Local>) -> Self {
        let (exchange, lines, timers, letters_sent) = Default::default();
        Self { exchange, local: local.clone(), lines, timers, letters_sent }
    }

    pub fn can_adopt(&self, peer: &ServerAddress) -> bool {
        peer.name() < self.local.address.name()
            || !self.lines.get(&Key::line_of(peer)).is_some_and(ControlConnection::has_called)
    }

    pub fn adopt(&mut self, peer: ServerAddress, secure_socket: SecureSocket, poller: &Poller) {
        let key = Key::line_of(&peer);
        poller.forget(secure_socket.fd());
        if poller.watch(secure_socket.fd(), Key::ControlConnection(key)).is_ok() {
            self.line(key, peer).answer(secure_socket);
            self.serve(key, poller);
        }
    }

    fn line(&mut self, key: u64, peer: ServerAddress) -> &mut ControlConnection {
        self.lines.entry(key).or_insert_with(|| ControlConnection::new(peer))
    }

    /// Sends what the exchange has written.
    pub fn dispatch(&mut self, poller: &Poller) {
        self.sort_letters().into_iter().for_each(|key| self.serve(key, poller));
    }

    /// Gives the lines that have new letters.
    fn sort_letters(&mut self) -> HashSet<u64> {
        let mut keys = HashSet::new();
        while let Some((address, letter)) = self.exchange.outgoing.pop_front() {
            if address == self.local.address {
                self.exchange.receive(address, letter);
            } else {
                self.letters_sent += 1;
                let (key, number) = (Key::line_of(&address), self.letters_sent);
                self.line(key, address).send(number, letter);
                keys.insert(key);
            }
        }
        keys
    }

    pub fn serve(&mut self, key: u64, poller: &Poller) {
        self.timers.remove(&key);
        let mut sleep = Some(Duration::ZERO);
        for _ in 0..FRAMES_A_TURN {
            let Some(line) = self.lines.get_mut(&key) else { return };
            match line.step(key, &mut self.exchange, &self.local, poller) {
                // A step writes letters only for its own line.
                Ok(Next::Step) => drop(self.sort_letters()),
                Ok(Next::Sleep(longest)) => {
                    sleep = longest;
                    break;
                }
                Ok(Next::Remove) => drop(self.lines.remove(&key)),
                Err(failure) => self.fail(key, failure),
            }
        }
        self.timers.extend(sleep.map(|sleep| (key, Instant::now() + sleep)));
    }

    fn fail(&mut self, key: u64, failure: ConnectionError) {
        let is_gone = matches!(failure, ConnectionError::Gone);
        self.exchange.lose_line(key, &failure.into());
        self.sort_letters();
        if is_gone {
            self.lines.remove(&key);
        } else if let Some(line) = self.lines.get_mut(&key) {
            line.give_up();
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
        self.exchange
            .lines_of(own)
            .all(|key| self.lines.get(&key).is_none_or(ControlConnection::is_flushed))
    }

    pub fn are_all_flushed(&self) -> bool {
        self.lines.values().all(ControlConnection::is_flushed)
    }

    pub fn take_deliveries(&mut self) -> Vec<Delivery> {
        std::mem::take(&mut self.exchange.deliveries)
    }
}
