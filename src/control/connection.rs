//! All control messages between two processes, over one socket at a time.
//!
//! Either end may dial; if both do, the one with the lower name wins. A message is kept until it is
//! acknowledged. When the socket breaks, both ends dial again and resend what they have kept. Only
//! the failure of that new dial counts as a death.
//!
//! An end that no longer needs the connection sends `Bye` once its messages are acknowledged, and
//! the other answers with its own. An end that still needs it then dials again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use self::ClosePhase::{BothSaidBye, HeardBye, Open, SaidBye};
use self::ConnectionState::{Dialing, Down, GivenUp, Up};
use super::ServerAddress;
use super::connection_error::ConnectionError;
use super::dialer::{Dialer, LONGEST_PAUSE, LostSocket};
use super::poller::{EventKey, Poller};
use super::process::{self, LocalProcess};
use super::requests::ServerRequest;
use super::router::{Envelope, MESSAGE_BYTES, Router};
use super::secure_socket::SecureSocket;
use super::sequence::FrameSequence;
use super::wire::{self, Broken};
use crate::log;

/// How often to check whether the other host has gone silent, while bytes are unacknowledged.
const SILENCE_CHECK: Duration = Duration::from_millis(250);
/// A connection that lasted this long worked, even if it carried nothing.
const LASTING: Duration = Duration::from_secs(1);
const FRAME_BYTES: usize = MESSAGE_BYTES + 256;

#[derive(Debug, Serialize, Deserialize)]
pub enum Frame {
    Envelope(u64, Envelope),
    /// The envelopes up to this number have arrived. It is each end's first frame on a new socket.
    Ack(u64),
    Bye,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ClosePhase {
    Open,
    SaidBye,
    HeardBye,
    /// Ours may still be in the send buffer.
    BothSaidBye,
}

enum ConnectionState {
    Down,
    /// The peer could not be reached. If it lives, it must still be told so when it connects.
    GivenUp,
    Dialing(Box<Dialer>),
    Up(Box<SecureSocket>, ClosePhase),
}

pub enum NextStep {
    Step,
    /// Until its socket is ready, or for this long.
    Sleep(Option<Duration>),
    Remove,
}

pub struct ControlConnection {
    peer: ServerAddress,
    state: ConnectionState,
    /// A socket that the peer dialled, and may have abandoned. Its first frame puts it in use.
    inbound: Option<Box<SecureSocket>>,
    sequence: FrameSequence,
    previous: Option<LostSocket>,
    connected: Instant,
    /// The pauses between connections since the last one that worked.
    paused: Duration,
}

impl ControlConnection {
    pub fn new(peer: ServerAddress) -> Self {
        let (inbound, sequence, previous, paused) = Default::default();
        let (state, connected) = (Down, Instant::now());
        Self { peer, state, inbound, sequence, previous, connected, paused }
    }

    pub fn send(&mut self, number: u64, envelope: Envelope) {
        let frame = wire::encode(&Frame::Envelope(number, envelope));
        self.sequence.add(number, frame.unwrap_or_default());
        if matches!(self.state, GivenUp) {
            self.state = Down;
        }
    }

    /// Whether the peer may be about to accept this end's dial.
    pub fn has_sent_request(&self) -> bool {
        matches!(&self.state, Dialing(dialer) if dialer.is_introduced())
    }

    /// Takes the peer's dial. A socket that is up stays in use: only the peer may know it broken.
    pub fn adopt(&mut self, socket: SecureSocket) {
        self.inbound = Some(Box::new(socket));
        if !matches!(self.state, Up(..)) {
            self.state = Down;
        }
    }

    pub fn give_up(&mut self) {
        (self.state, self.inbound) = (GivenUp, None);
        (self.previous, self.paused) = (None, Duration::ZERO);
    }

    pub fn is_flushed(&self) -> bool {
        self.sequence.is_delivered() || matches!(self.state, GivenUp)
    }

    pub fn step(
        &mut self,
        key: u64,
        router: &mut Router,
        local: &Arc<LocalProcess>,
        poller: &Poller,
    ) -> Result<NextStep, ConnectionError> {
        if let Some(mut socket) = self.inbound.take() {
            let is_down = matches!(self.state, Down);
            match socket.receive().and_then(|frame| Ok((frame, socket.has_unacked()?))) {
                Ok((Some(Frame::Ack(number)), _)) => {
                    self.sequence.acknowledge(number);
                    self.connect(socket);
                }
                Ok((None, has_unacked)) => {
                    self.inbound = Some(socket);
                    if is_down {
                        return Ok(NextStep::Sleep(has_unacked.then_some(SILENCE_CHECK)));
                    }
                }
                Err(Broken::Silent) if is_down => return Err(ConnectionError::Silent),
                _ => {}
            }
        }
        match &mut self.state {
            GivenUp => return Ok(NextStep::Sleep(None)),
            Down if !router.needs(key) && self.sequence.is_settled() => {
                return Ok(NextStep::Remove);
            }
            Down => self.dial(local)?,
            Dialing(dialer) => {
                let Some(socket) = dialer.poll()? else {
                    let watch = |socket| poller.watch(socket, EventKey::Connection(key));
                    dialer.descriptors().into_iter().try_for_each(watch)?;
                    return Ok(NextStep::Sleep(Some(dialer.longest_sleep())));
                };
                poller.watch(socket.fd(), EventKey::Connection(key))?;
                self.connect(Box::new(socket));
            }
            Up(..) => {
                return self.exchange_frames(key, router).or_else(|it| self.disconnect(it));
            }
        }
        Ok(NextStep::Step)
    }

    fn dial(&mut self, local: &Arc<LocalProcess>) -> Result<(), ConnectionError> {
        let mut dialer = Dialer::new(local, self.peer, &ServerRequest::Connect(local.address));
        if let Some(previous) = self.previous {
            if self.paused > process::settings().host_timeout {
                return Err(ConnectionError::Unreachable(
                    "every connection to it is reset; check the firewalls between the hosts".into(),
                ));
            }
            let pause = self.paused.min(LONGEST_PAUSE);
            self.paused += pause.max(Duration::from_millis(1));
            dialer = dialer.following(previous, pause);
        }
        self.state = Dialing(Box::new(dialer));
        Ok(())
    }

    fn connect(&mut self, mut socket: Box<SecureSocket>) {
        if self.previous.take().is_some() {
            log::info!(
                Init,
                "the control connection to process {:016x} is restored",
                self.peer.name()
            );
        }
        socket.send(&Frame::Ack(self.sequence.restart()));
        (self.state, self.connected) = (Up(socket, Open), Instant::now());
    }

    fn disconnect(&mut self, broken: Broken) -> Result<NextStep, ConnectionError> {
        if broken == Broken::Silent && self.inbound.is_none() {
            return Err(ConnectionError::Silent);
        }
        if let Up(socket, _) = std::mem::replace(&mut self.state, Down) {
            let was_closed = broken == Broken::Closed;
            self.previous = Some(LostSocket { address: socket.peer_address, was_closed });
        }
        if self.connected.elapsed() >= LASTING {
            self.paused = Duration::ZERO;
        }
        Ok(NextStep::Step)
    }

    /// One step of a connection that is up.
    fn exchange_frames(&mut self, key: u64, router: &mut Router) -> Result<NextStep, Broken> {
        let Up(socket, phase) = &mut self.state else { return Ok(NextStep::Step) };
        let sequence = &mut self.sequence;
        match *phase {
            Open => sequence.take_unwritten().for_each(|frame| socket.push(frame)),
            HeardBye if !sequence.has_frames_in_flight() => {
                socket.send(&Frame::Bye);
                *phase = BothSaidBye;
                return Ok(NextStep::Step);
            }
            SaidBye | HeardBye => {}
            BothSaidBye => {
                socket.flush();
                if !socket.is_flushed() {
                    socket.has_unacked()?;
                    return Ok(NextStep::Sleep(Some(SILENCE_CHECK)));
                }
                self.state = Down;
                return Ok(NextStep::Step);
            }
        }
        let Some(bytes) = socket.receive_bytes(FRAME_BYTES)? else {
            if let Some(number) = sequence.take_acknowledgement() {
                socket.send(&Frame::Ack(number));
            }
            if *phase == Open && !router.needs(key) && sequence.is_delivered() {
                socket.send(&Frame::Bye);
                *phase = SaidBye;
            }
            return Ok(NextStep::Sleep(socket.has_unacked()?.then_some(SILENCE_CHECK)));
        };
        let is_progress = match wire::decode(&bytes).ok_or(Broken::Garbled)? {
            Frame::Envelope(number, envelope) => {
                sequence.receive(number).then(|| router.receive(self.peer, envelope)).is_some()
            }
            Frame::Ack(number) => sequence.acknowledge(number),
            Frame::Bye => {
                sequence.forget_received();
                *phase = if *phase == SaidBye { BothSaidBye } else { HeardBye };
                true
            }
        };
        if is_progress {
            self.paused = Duration::ZERO;
        }
        Ok(NextStep::Step)
    }
}
