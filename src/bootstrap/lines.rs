//! All the lines of this process, and the posts that use them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Address;
use super::channel::Channel;
use super::exchange::{Delivery, Exchange, Mailbox};
use super::failure::Failure;
use super::line::{Line, Next};
use super::local::Local;
use super::poller::{Key, Poller};

/// How many frames one line may bring before the others have their turn.
const FRAMES_A_TURN: usize = 256;

pub struct Lines {
    pub exchange: Exchange,
    local: Arc<Local>,
    lines: HashMap<u64, Line>,
    timers: HashMap<u64, Instant>,
    letters_sent: u64,
}

impl Lines {
    pub fn new(local: &Arc<Local>) -> Self {
        let (exchange, lines, timers, letters_sent) = Default::default();
        Self { exchange, local: local.clone(), lines, timers, letters_sent }
    }

    pub fn can_adopt(&self, peer: &Address) -> bool {
        peer.name() < self.local.address.name()
            || !self.lines.get(&Key::line_of(peer)).is_some_and(Line::has_called)
    }

    pub fn adopt(&mut self, peer: Address, channel: Channel, poller: &Poller) {
        let key = Key::line_of(&peer);
        poller.forget(channel.fd());
        if poller.watch(channel.fd(), Key::Line(key)).is_ok() {
            self.line(key, peer).answer(channel);
            self.serve(key, poller);
        }
    }

    fn line(&mut self, key: u64, peer: Address) -> &mut Line {
        self.lines.entry(key).or_insert_with(|| Line::new(peer))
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

    fn fail(&mut self, key: u64, failure: Failure) {
        let is_gone = matches!(failure, Failure::Gone);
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

    pub fn is_flushed(&self, own: Mailbox) -> bool {
        self.exchange.lines_of(own).all(|key| self.lines.get(&key).is_none_or(Line::is_flushed))
    }

    pub fn are_all_flushed(&self) -> bool {
        self.lines.values().all(Line::is_flushed)
    }

    pub fn take_deliveries(&mut self) -> Vec<Delivery> {
        std::mem::take(&mut self.exchange.deliveries)
    }
}
