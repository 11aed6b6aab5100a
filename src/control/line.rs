//! All control messages between two processes, over one connection at a time.
//!
//! Either end may call; if both do, the one with the lower name wins. A letter is kept until it is
//! acknowledged. When a connection breaks, both ends call again and repeat what they have kept, and
//! only that call can show a death.
//!
//! An end that no longer needs the line says `Bye` once its letters are acknowledged, and the other
//! answers alike. Whoever still has a use for it then calls again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::call::{Dialer, LONGEST_PAUSE, Previous};
use super::exchange::{Envelope, Router};
use super::failure::ConnectionError;
use super::handshake::Request;
use super::local::{self, Local};
use super::poller::{Key, Poller};
use super::post::MESSAGE_BYTES;
use super::secure_socket::{Broken, SecureSocket};
use super::sequence::Sequence;
use super::{ServerAddress, wire};
use crate::log;

/// How often a line with unacknowledged bytes asks whether the other host has gone silent.
const SILENCE_CHECK: Duration = Duration::from_millis(250);
/// A connection that lasted this long worked, even if it carried nothing.
const LASTING: Duration = Duration::from_secs(1);
const FRAME_BYTES: usize = MESSAGE_BYTES + 256;

#[derive(Debug, Serialize, Deserialize)]
pub enum Frame {
    Envelope(u64, Envelope),
    /// The letters up to this number have arrived. Each end begins a connection with it.
    Ack(u64),
    Bye,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    SaidBye,
    HeardBye,
    /// Both have said it, and ours may still be on its way out.
    Parted,
}

enum State {
    Down,
    /// The peer could not be reached. It may live, and then has yet to hear that it was given up.
    GivenUp,
    Calling(Box<Dialer>),
    Up(Box<SecureSocket>, Phase),
}

/// What a line needs after a step.
pub enum Next {
    Step,
    /// Until its socket stirs, or for this long.
    Sleep(Option<Duration>),
    Remove,
}

pub struct ControlConnection {
    peer: ServerAddress,
    state: State,
    /// A call from the peer, which it may have given up. Its first frame makes it the connection.
    answered: Option<Box<SecureSocket>>,
    sequence: Sequence,
    previous: Option<Previous>,
    connected: Instant,
    /// The pauses between connections since the last one that worked.
    paused: Duration,
}

impl ControlConnection {
    pub fn new(peer: ServerAddress) -> Self {
        let (answered, sequence, previous, paused) = Default::default();
        let (state, connected) = (State::Down, Instant::now());
        Self { peer, state, answered, sequence, previous, connected, paused }
    }

    pub fn send(&mut self, number: u64, letter: Envelope) {
        self.sequence
            .add(number, wire::encode(&Frame::Envelope(number, letter)).unwrap_or_default());
        if matches!(self.state, State::GivenUp) {
            self.state = State::Down;
        }
    }

    /// Whether the peer may be about to take this end's call.
    pub fn has_called(&self) -> bool {
        matches!(&self.state, State::Calling(call) if call.is_introduced())
    }

    /// A connection that is up stays so for now: only the peer may know that it is broken.
    pub fn answer(&mut self, secure_socket: SecureSocket) {
        self.answered = Some(Box::new(secure_socket));
        if !matches!(self.state, State::Up(..)) {
            self.state = State::Down;
        }
    }

    pub fn give_up(&mut self) {
        (self.state, self.answered) = (State::GivenUp, None);
        (self.previous, self.paused) = (None, Duration::ZERO);
    }

    pub fn is_flushed(&self) -> bool {
        self.sequence.is_delivered() || matches!(self.state, State::GivenUp)
    }

    pub fn step(
        &mut self,
        key: u64,
        exchange: &mut Router,
        local: &Arc<Local>,
        poller: &Poller,
    ) -> Result<Next, ConnectionError> {
        if let Some(mut secure_socket) = self.answered.take() {
            let is_down = matches!(self.state, State::Down);
            match secure_socket
                .receive::<Frame>()
                .and_then(|frame| Ok((frame, secure_socket.is_owed()?)))
            {
                Ok((Some(Frame::Ack(number)), _)) => {
                    self.sequence.acknowledge(number);
                    self.connect(secure_socket);
                }
                Ok((None, is_owed)) => {
                    self.answered = Some(secure_socket);
                    if is_down {
                        return Ok(Next::Sleep(is_owed.then_some(SILENCE_CHECK)));
                    }
                }
                Err(Broken::Silent) if is_down => return Err(ConnectionError::Silent),
                _ => {}
            }
        }
        match &mut self.state {
            State::GivenUp => return Ok(Next::Sleep(None)),
            State::Down if !exchange.needs(key) && self.sequence.is_settled() => {
                return Ok(Next::Remove);
            }
            State::Down => self.call(local)?,
            State::Calling(call) => {
                let Some(secure_socket) = call.poll()? else {
                    call.descriptors()
                        .iter()
                        .try_for_each(|it| poller.watch(it, Key::ControlConnection(key)))?;
                    return Ok(Next::Sleep(Some(call.longest_sleep())));
                };
                poller.watch(secure_socket.fd(), Key::ControlConnection(key))?;
                self.connect(Box::new(secure_socket));
            }
            State::Up(..) => {
                return self.converse(key, exchange).or_else(|it| self.disconnect(it));
            }
        }
        Ok(Next::Step)
    }

    fn call(&mut self, local: &Arc<Local>) -> Result<(), ConnectionError> {
        let mut call = Dialer::new(local, self.peer, &Request::ControlConnection(local.address));
        if let Some(previous) = self.previous {
            if self.paused > local::settings().host_timeout {
                return Err(ConnectionError::Unreachable(
                    "every connection to it is reset; check the firewalls between the hosts".into(),
                ));
            }
            let pause = self.paused.min(LONGEST_PAUSE);
            self.paused += pause.max(Duration::from_millis(1));
            call = call.following(previous, pause);
        }
        self.state = State::Calling(Box::new(call));
        Ok(())
    }

    fn connect(&mut self, mut secure_socket: Box<SecureSocket>) {
        if self.previous.take().is_some() {
            log::info!(Init, "the control connection to process {:?} is restored", self.peer);
        }
        secure_socket.send(&Frame::Ack(self.sequence.restart()));
        (self.state, self.connected) = (State::Up(secure_socket, Phase::Open), Instant::now());
    }

    fn disconnect(&mut self, broken: Broken) -> Result<Next, ConnectionError> {
        if broken == Broken::Silent && self.answered.is_none() {
            return Err(ConnectionError::Silent);
        }
        if let State::Up(secure_socket, _) = std::mem::replace(&mut self.state, State::Down) {
            let was_closed = broken == Broken::Closed;
            self.previous = Some(Previous { route: secure_socket.route, was_closed });
        }
        if self.connected.elapsed() >= LASTING {
            self.paused = Duration::ZERO;
        }
        Ok(Next::Step)
    }

    /// One step of a line that is up.
    fn converse(&mut self, key: u64, exchange: &mut Router) -> Result<Next, Broken> {
        let State::Up(secure_socket, phase) = &mut self.state else { return Ok(Next::Step) };
        let sequence = &mut self.sequence;
        match *phase {
            Phase::Open => sequence.take_unwritten().for_each(|frame| secure_socket.push(frame)),
            Phase::HeardBye if !sequence.has_frames_in_flight() => {
                secure_socket.send(&Frame::Bye);
                *phase = Phase::Parted;
                return Ok(Next::Step);
            }
            Phase::SaidBye | Phase::HeardBye => {}
            Phase::Parted => {
                secure_socket.flush();
                if !secure_socket.is_flushed() {
                    secure_socket.is_owed()?;
                    return Ok(Next::Sleep(Some(SILENCE_CHECK)));
                }
                self.state = State::Down;
                return Ok(Next::Step);
            }
        }
        let Some(bytes) = secure_socket.receive_bytes(FRAME_BYTES)? else {
            if let Some(number) = sequence.take_acknowledgement() {
                secure_socket.send(&Frame::Ack(number));
            }
            if *phase == Phase::Open && !exchange.needs(key) && sequence.is_delivered() {
                secure_socket.send(&Frame::Bye);
                *phase = Phase::SaidBye;
            }
            return Ok(Next::Sleep(secure_socket.is_owed()?.then_some(SILENCE_CHECK)));
        };
        let is_progress = match wire::decode(&bytes).ok_or(Broken::Garbled)? {
            Frame::Envelope(number, letter) => {
                sequence.receive(number).then(|| exchange.receive(self.peer, letter)).is_some()
            }
            Frame::Ack(number) => sequence.acknowledge(number),
            Frame::Bye => {
                sequence.forget_received();
                *phase = if *phase == Phase::SaidBye { Phase::Parted } else { Phase::HeardBye };
                true
            }
        };
        if is_progress {
            self.paused = Duration::ZERO;
        }
        Ok(Next::Step)
    }
}
