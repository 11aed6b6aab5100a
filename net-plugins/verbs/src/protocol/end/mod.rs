//! One end of a connection: it routes events to its rails and its messages.

mod upkeep;

use std::time::Duration;

use oxccl_net::{Error, ErrorKind, Result};

use super::messages::Signal;
use super::rails::{Phase, Rails};
use super::receiver::Receiver;
use super::sender::Sender;
use super::{Event, Span, Wire};

const CLOSED_BY_PEER: &str = "the peer found it down";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Sender,
    Receiver,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub first_sequence: u64,
    /// How long work waits with no rail.
    pub patience: Duration,
    /// How often one message is written.
    pub attempts: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Ticket {
    Message(u64),
    Flush(u32),
}

enum Half {
    Sender(Sender),
    Receiver(Receiver),
}

pub struct End<W> {
    pub wire: W,
    rails: Rails,
    half: Half,
    limits: Limits,
    opened: bool,
    stranded_since: Option<Duration>,
    side_channel_lost: Option<String>,
    /// When the peer left, and the error that follows.
    farewell: Option<(Duration, Error)>,
    error: Option<Error>,
}

impl<W: Wire> End<W> {
    /// `names` are the rails', best first.
    pub fn new(wire: W, role: Role, names: Vec<String>, limits: Limits) -> Self {
        Self {
            wire,
            rails: Rails::new(names),
            half: match role {
                Role::Sender => Half::Sender(Sender::new(limits.first_sequence)),
                Role::Receiver => Half::Receiver(Receiver::new(limits.first_sequence)),
            },
            limits,
            opened: false,
            stranded_since: None,
            side_channel_lost: None,
            farewell: None,
            error: None,
        }
    }

    fn check(&self) -> Result<()> {
        self.error.clone().map_or(Ok(()), Err)
    }

    pub fn is_open(&self) -> Result<bool> {
        if self.opened { Ok(true) } else { self.check().map(|()| false) }
    }

    /// Whether it is in the middle of something that [`Self::tick`] should follow closely.
    pub fn is_restless(&self) -> bool {
        let draining = self.rails.0.iter().any(|rail| rail.phase == Phase::Draining);
        self.error.is_none() && (draining || self.farewell.is_some() || self.rails.best().is_none())
    }

    pub fn post(&mut self, span: Span) -> Result<Option<Ticket>> {
        self.check()?;
        let sequence = match &mut self.half {
            Half::Sender(sender) => sender.post(span),
            Half::Receiver(receiver) => receiver.post(span),
        };
        self.advance();
        self.dispatch();
        Ok(sequence.map(Ticket::Message))
    }

    pub fn flush(&mut self, span: Span) -> Result<Ticket> {
        let misuse = |text| Error::new(ErrorKind::InvalidUsage, text);
        let Half::Receiver(receiver) = &mut self.half else {
            return Err(misuse("the sending end of a connection has nothing to flush"));
        };
        let id = receiver.flush(span).ok_or_else(|| misuse("too many flushes are in flight"))?;
        self.dispatch();
        Ok(Ticket::Flush(id))
    }

    /// What ended before an error is still reported as a success.
    pub fn test(&mut self, ticket: Ticket) -> Result<Option<u32>> {
        self.advance();
        let bytes = match (&mut self.half, ticket) {
            (Half::Sender(sender), Ticket::Message(sequence)) => sender.take(sequence),
            (Half::Receiver(receiver), Ticket::Message(sequence)) => receiver.take(sequence),
            // A flush needs no peer, only a port.
            (Half::Receiver(receiver), Ticket::Flush(id))
                if receiver.has_flush(id) && self.rails.best().is_some() =>
            {
                return Ok(receiver.take_flush(id));
            }
            (Half::Receiver(receiver), Ticket::Flush(id)) => receiver.take_flush(id),
            (Half::Sender(_), Ticket::Flush(_)) => None,
        };
        if bytes.is_some() { Ok(bytes) } else { self.check().map(|()| None) }
    }

    fn advance(&mut self) {
        let mut changed = false;
        for rail in 0..self.rails.0.len() {
            while self.rails.0[rail].phase != Phase::Down
                && let Some(event) = self.wire.poll(rail)
            {
                self.handle(rail, event);
                changed = true;
            }
        }
        if changed {
            self.opened |= self.rails.are_settled();
            self.dispatch();
        }
    }

    fn dispatch(&mut self) {
        let (wire, rails, attempts) = (&mut self.wire, &self.rails, self.limits.attempts);
        let sent = match &mut self.half {
            // What has been received can be flushed even though the peer has left.
            Half::Receiver(receiver) => receiver.dispatch(wire, rails, attempts),
            Half::Sender(_) if self.error.is_some() => Ok(()),
            Half::Sender(sender) => sender.dispatch(wire, rails, attempts),
        };
        sent.unwrap_or_else(|error| self.give_up(error));
    }

    fn handle(&mut self, rail: usize, event: Event) {
        if self.rails.0[rail].phase == Phase::Trial
            && matches!(event, Event::Signalled | Event::Heard(_))
        {
            self.rails.raise(&mut self.wire, rail);
        }
        match (event, &mut self.half) {
            (Event::Heard(signal), _) => self.hear(signal),
            (Event::Failed(cause), _) => self.close(rail, cause),
            (Event::Written { immediate }, Half::Sender(sender)) => sender.written(immediate),
            (Event::Arrived { immediate, bytes }, Half::Receiver(receiver)) => {
                receiver.arrived(rail, immediate, bytes).unwrap_or_else(|e| self.give_up(e));
            }
            (Event::ReadBack { flush }, Half::Receiver(receiver)) => {
                receiver.read_back(rail, flush);
            }
            (Event::Drained, half) => {
                self.rails.0[rail].phase = Phase::Down;
                if let Half::Receiver(receiver) = half {
                    let fenced = Signal::Fenced(self.rails.route(rail), receiver.arrivals());
                    self.rails.announce(&mut self.wire, rail, fenced);
                }
            }
            _ => {}
        }
    }

    fn hear(&mut self, signal: Signal) {
        match (signal, &mut self.half) {
            (Signal::Grant(grant), Half::Sender(sender)) => sender.granted(grant),
            (Signal::Fenced(route, seen), Half::Sender(sender))
                if sender.has_lost_one(seen, route) =>
            {
                let links = self.rails.describe();
                let text = format!(
                    "the peer's adapter failed after it had acknowledged a message, on the link \
                     {links}; check that adapter"
                );
                self.give_up(Error::new(ErrorKind::Remote, text));
            }
            (Signal::Fenced(route, seen), Half::Sender(sender)) => sender.settle(seen, Some(route)),
            _ => {}
        }
        if let Signal::Closed(route) | Signal::Fenced(route, _) = signal
            && self.rails.is_current(route)
        {
            self.close(route.rail, CLOSED_BY_PEER.into());
        }
    }

    /// Stops using a rail until it has been made anew.
    pub fn close(&mut self, rail: usize, cause: String) {
        if !self.rails.halt(&mut self.wire, rail, cause) {
            return;
        }
        match &mut self.half {
            Half::Receiver(receiver) => receiver.forget(rail),
            Half::Sender(_) => {
                let closed = Signal::Closed(self.rails.route(rail));
                self.rails.announce(&mut self.wire, rail, closed);
            }
        }
        self.dispatch();
    }

    /// The rail's port reports a fault. The last rail is left to its retries, which may outlast it.
    pub fn suspect(&mut self, rail: usize, cause: String) {
        if self.rails.up().eq([rail]) {
            self.wire.signal(rail, Signal::Probe);
        } else {
            self.close(rail, cause);
        }
    }
}
