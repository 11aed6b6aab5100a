//! One end of a connection: it passes each event to its rails, and to its sender or receiver.

mod control;

use std::time::Duration;

use oxccl_net::{Error, ErrorKind, Recoveries, Result};

use super::io::{Event, RailIo, Span};
use super::messages::{Arrivals, ControlMessage, Signal};
use super::rails::{Phase, RailPlan, Rails};
use super::receiver::Receiver;
use super::sender::Sender;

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
    /// The most times that one message is written.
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
    pub io: W,
    rails: Rails,
    half: Half,
    limits: Limits,
    opened: bool,
    failovers: u64,
    first_tick: Option<Duration>,
    cut_off_since: Option<Duration>,
    side_channel_lost: Option<String>,
    /// When the peer left, and the error that follows.
    disconnect: Option<(Duration, Error)>,
    error: Option<Error>,
}

impl<W: RailIo> End<W> {
    /// `plans` are the rails', best first.
    pub fn new(io: W, role: Role, plans: Vec<RailPlan>, limits: Limits) -> Self {
        Self {
            io,
            rails: Rails::new(plans),
            half: match role {
                Role::Sender => Half::Sender(Sender::new(limits.first_sequence)),
                Role::Receiver => Half::Receiver(Receiver::new(limits.first_sequence)),
            },
            limits,
            opened: false,
            failovers: 0,
            first_tick: None,
            cut_off_since: None,
            side_channel_lost: None,
            disconnect: None,
            error: None,
        }
    }

    fn check(&self) -> Result<()> {
        self.error.clone().map_or(Ok(()), Err)
    }

    pub fn is_open(&self) -> Result<bool> {
        if self.opened { Ok(true) } else { self.check().map(|()| false) }
    }

    /// Whether a rail is failing over or the peer is leaving, so [`Self::tick`] should run often.
    pub fn is_recovering(&self) -> bool {
        let draining = self.rails.0.iter().any(|rail| rail.phase == Phase::Draining);
        self.error.is_none()
            && (draining || self.disconnect.is_some() || self.rails.best().is_none())
    }

    pub fn recoveries(&self) -> Recoveries {
        let retries = if let Half::Sender(sender) = &self.half { sender.retries } else { 0 };
        Recoveries { retries, failovers: self.failovers }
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
                && let Some(event) = self.io.poll(rail)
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
        let (io, rails, attempts) = (&mut self.io, &self.rails, self.limits.attempts);
        let sent = match &mut self.half {
            // What has been received can be flushed even though the peer has left.
            Half::Receiver(receiver) => receiver.dispatch(io, rails, attempts),
            Half::Sender(_) if self.error.is_some() => Ok(()),
            Half::Sender(sender) => sender.dispatch(io, rails, attempts),
        };
        sent.unwrap_or_else(|error| self.give_up(error));
    }

    fn handle(&mut self, rail: usize, event: Event) {
        if self.rails.0[rail].phase == Phase::Trial
            && matches!(event, Event::Signalled | Event::Received(_))
        {
            self.rails.mark_up(&mut self.io, rail);
        }
        match (event, &mut self.half) {
            (Event::Received(signal), _) => self.on_signal(signal),
            (Event::Failed(cause), _) => self.close(rail, cause),
            (Event::Written { tag }, Half::Sender(sender)) => sender.written(tag),
            (Event::Arrived { tag, bytes }, Half::Receiver(receiver)) => {
                receiver.arrived(rail, tag, bytes).unwrap_or_else(|e| self.give_up(e));
            }
            (Event::ReadBack { flush }, Half::Receiver(receiver)) => {
                receiver.read_back(rail, flush);
            }
            (Event::Drained, half) => {
                self.rails.0[rail].phase = Phase::Down;
                if let Half::Receiver(receiver) = half {
                    let fenced = Signal::Fenced(self.rails.rail_id(rail), receiver.arrivals());
                    self.rails.announce(&mut self.io, rail, fenced);
                }
            }
            _ => {}
        }
    }

    fn on_signal(&mut self, signal: Signal) {
        match (signal, &mut self.half) {
            (Signal::Grant(grant), Half::Sender(sender)) => sender.granted(grant),
            (Signal::Fenced(rail_id, seen), Half::Sender(sender))
                if sender.has_lost_one(seen, rail_id) =>
            {
                let links = self.rails.describe();
                let text = format!(
                    "the peer's adapter failed after it had acknowledged a message, on the link \
                     {links}; check that adapter"
                );
                self.give_up(Error::new(ErrorKind::Remote, text));
            }
            (Signal::Fenced(rail_id, seen), Half::Sender(sender)) => {
                sender.settle(seen, Some(rail_id))
            }
            _ => {}
        }
        if let Signal::Closed(rail_id) | Signal::Fenced(rail_id, _) = signal
            && self.rails.is_current(rail_id)
        {
            self.close(rail_id.rail, CLOSED_BY_PEER.into());
        }
    }

    /// Stops using a rail until it is reopened.
    pub fn close(&mut self, rail: usize, cause: String) {
        self.failovers += u64::from(self.rails.0[rail].phase == Phase::Up);
        if !self.rails.halt(&mut self.io, rail, cause) {
            return;
        }
        match &mut self.half {
            Half::Receiver(receiver) => receiver.forget(rail),
            Half::Sender(_) => {
                let closed = Signal::Closed(self.rails.rail_id(rail));
                self.rails.announce(&mut self.io, rail, closed);
            }
        }
        self.dispatch();
    }

    /// The rail's port reports a fault. The last rail is only probed: its retries may outlast that.
    pub fn suspect(&mut self, rail: usize, cause: String) {
        if self.rails.up().eq([rail]) {
            self.io.signal(rail, Signal::Probe);
        } else {
            self.close(rail, cause);
        }
    }

    fn give_up(&mut self, error: Error) {
        if self.error.is_none() {
            self.send_disconnect(Some(error.message.clone()));
            self.error = Some(error);
        }
    }

    pub fn send_disconnect(&mut self, cause: Option<String>) {
        let arrivals = match &self.half {
            Half::Sender(_) => Arrivals::default(),
            Half::Receiver(receiver) => receiver.arrivals(),
        };
        if self.error.is_none() {
            self.io.send_control(ControlMessage::Disconnect(arrivals, cause));
        }
    }
}
