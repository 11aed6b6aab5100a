//! The one connection that carries all control messages between two processes.
//!
//! Either end may call; if both do, the one with the lower name wins. An end that no longer needs
//! the line says `Bye` and writes no more, and the other answers alike. Whoever still has a use for
//! it then calls again. So nothing is lost or overtaken, and a close without `Bye` is a death.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::call::Call;
use super::channel::{Broken, Channel};
use super::exchange::{Delivery, Exchange, Letter, Mailbox};
use super::failure::Failure;
use super::handshake::Knock;
use super::local::Local;
use super::poller::{Key, Poller};
use super::post::MESSAGE_BYTES;
use super::{Address, wire};

/// How often a line with unacknowledged bytes asks whether the other host has gone silent.
const SILENCE_CHECK: Duration = Duration::from_millis(250);
/// How many frames one line may bring before the others have their turn.
const FRAMES_A_TURN: usize = 256;
const FRAME_BYTES: usize = MESSAGE_BYTES + 256;

#[derive(Debug, Serialize, Deserialize)]
pub enum Frame {
    Letter(Letter),
    /// The caller's first frame, if it has no letter.
    Ready,
    Bye,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The caller may have given this connection up, so nothing is entrusted to it yet.
    Answered,
    Open,
    SaidBye,
    /// Both have said it, and ours may still be on its way out.
    Parted,
}

enum State {
    Down,
    Calling(Box<Call>),
    Up(Box<Channel>, Phase),
}

struct Line {
    peer: Address,
    state: State,
    /// Encoded frames that wait for an open line.
    queue: Vec<Vec<u8>>,
}

/// What a line needs after a step.
enum Next {
    Step,
    /// Until its socket stirs, or for this long.
    Sleep(Option<Duration>),
    Remove,
}

impl Line {
    fn step(
        &mut self,
        key: u64,
        exchange: &mut Exchange,
        local: &Arc<Local>,
        poller: &Poller,
    ) -> Result<Next, Failure> {
        let is_needed = exchange.needs(key) || !self.queue.is_empty();
        match &mut self.state {
            State::Down if !is_needed => return Ok(Next::Remove),
            State::Down => {
                let call = Call::new(local, self.peer, &Knock::Line(local.address));
                self.state = State::Calling(Box::new(call));
            }
            State::Calling(call) => {
                let Some(mut channel) = call.poll()? else {
                    call.descriptors()
                        .iter()
                        .try_for_each(|it| poller.watch(it, Key::Line(key)))?;
                    return Ok(Next::Sleep(Some(call.longest_sleep())));
                };
                poller.watch(channel.fd(), Key::Line(key))?;
                if self.queue.is_empty() {
                    channel.send(&Frame::Ready);
                }
                self.state = State::Up(Box::new(channel), Phase::Open);
            }
            State::Up(channel, Phase::Parted) => {
                channel.flush();
                if !channel.is_flushed() {
                    channel.is_owed()?;
                    return Ok(Next::Sleep(Some(SILENCE_CHECK)));
                }
                self.state = State::Down;
            }
            State::Up(channel, phase) => {
                if *phase == Phase::Open {
                    self.queue.drain(..).for_each(|frame| channel.push(&frame));
                }
                let bytes = match channel.receive_bytes(FRAME_BYTES) {
                    Err(Broken::Closed) if *phase == Phase::Answered => {
                        self.state = State::Down;
                        return Ok(Next::Step);
                    }
                    received => received?,
                };
                let Some(bytes) = bytes else {
                    if *phase == Phase::Open && !exchange.needs(key) {
                        channel.send(&Frame::Bye);
                        *phase = Phase::SaidBye;
                    }
                    return Ok(Next::Sleep(channel.is_owed()?.then_some(SILENCE_CHECK)));
                };
                if *phase == Phase::Answered {
                    *phase = Phase::Open;
                }
                match wire::decode(&bytes).ok_or(Broken::Garbled)? {
                    Frame::Letter(letter) => exchange.receive(self.peer, letter),
                    Frame::Ready => {}
                    Frame::Bye => {
                        if *phase == Phase::Open {
                            channel.send(&Frame::Bye);
                        }
                        *phase = Phase::Parted;
                    }
                }
            }
        }
        Ok(Next::Step)
    }

    fn is_flushed(&self) -> bool {
        self.queue.is_empty() && !matches!(&self.state, State::Up(it, _) if !it.is_flushed())
    }
}

/// All the lines of this process, and the posts that use them.
pub struct Lines {
    pub exchange: Exchange,
    local: Arc<Local>,
    lines: HashMap<u64, Line>,
    timers: HashMap<u64, Instant>,
}

impl Lines {
    pub fn new(local: &Arc<Local>) -> Self {
        let (exchange, lines, timers) = Default::default();
        Self { exchange, local: local.clone(), lines, timers }
    }

    pub fn can_adopt(&self, peer: &Address) -> bool {
        match self.lines.get(&Key::line_of(peer)).map(|line| &line.state) {
            None | Some(State::Down) => true,
            Some(State::Calling(call)) => {
                !call.is_introduced() || peer.name() < self.local.address.name()
            }
            Some(State::Up(..)) => false,
        }
    }

    pub fn adopt(&mut self, peer: Address, channel: Channel, poller: &Poller) {
        let key = Key::line_of(&peer);
        poller.forget(channel.fd());
        if poller.watch(channel.fd(), Key::Line(key)).is_ok() {
            self.line(key, peer).state = State::Up(Box::new(channel), Phase::Answered);
            self.serve(key, poller);
        }
    }

    fn line(&mut self, key: u64, peer: Address) -> &mut Line {
        self.lines.entry(key).or_insert(Line { peer, state: State::Down, queue: Vec::new() })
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
            } else if let Ok(frame) = wire::encode(&Frame::Letter(letter)) {
                let key = Key::line_of(&address);
                self.line(key, address).queue.push(frame);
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
                Err(failure) => {
                    self.lines.remove(&key);
                    self.exchange.lose_line(key, &failure.into());
                }
            }
        }
        self.timers.extend(sleep.map(|sleep| (key, Instant::now() + sleep)));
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

    pub fn take_deliveries(&mut self) -> Vec<Delivery> {
        std::mem::take(&mut self.exchange.deliveries)
    }
}
