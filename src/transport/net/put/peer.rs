//! The two links of puts between this rank and one other: how they open, move and end.

use std::collections::VecDeque;
use std::mem::{replace, take};
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use oxccl_net::{Handle, Opening};

use super::connection::{Moved, PutConnection, PutFault};
use super::context::{PutContext, PutMessage};
use super::operation::{Put, PutData, PutOrigin, PutSignal, WindowPlace};
use super::receiver::PutReceiver;
use super::record::{PutAction, PutRecord};
use super::sender::{PutSender, PutSource, QueuedPut};
use super::staging::StagingSlots;
use crate::error::{Error, ErrorKind, Result};
use crate::health::PeerStatus;
use crate::transport::net::plugin::Kind;

/// What the proxy has for all its peers.
pub struct PutResources<'a> {
    pub context: &'a PutContext,
    /// For receiving, and for sending.
    pub staging: [StagingSlots; 2],
    pub completions: Vec<(PutOrigin, Result<()>)>,
    /// The messages that this rank has sent to itself.
    pub own_messages: Vec<PutMessage>,
    /// A plugin's failed connections. Closing one may break the others, or wait for a kernel.
    pub retired: Vec<Box<dyn Send>>,
}

#[derive(Default)]
enum PutLink {
    #[default]
    Absent,
    Asked,
    Opening(Box<dyn Opening>),
    Open(Box<PutConnection>),
    Broken(Error),
}

pub struct PutPeer {
    rank: usize,
    /// For receiving, and for sending.
    links: [PutLink; 2],
    sender: PutSender,
    receiver: PutReceiver,
    gets: VecDeque<PutOrigin>,
    /// For how long nothing has moved since the peer left.
    quiet: Duration,
}

impl PutPeer {
    pub fn new(rank: usize, context: &PutContext) -> Self {
        if context.network_to(rank).is_some() {
            context.health.follow(rank);
        }
        let (links, sender, receiver, gets, quiet) = Default::default();
        Self { rank, links, sender, receiver, gets, quiet }
    }

    pub fn is_busy(&self) -> bool {
        self.sender.is_busy() || !self.gets.is_empty()
    }

    pub fn is_connecting(&self) -> bool {
        self.links.iter().any(|link| matches!(link, PutLink::Opening(_)))
    }

    pub fn submit(&mut self, put: Put, origin: PutOrigin, all: &mut PutResources) -> Result<()> {
        let queued = check(put, origin, all.context)?;
        match (put.data, &self.links[0]) {
            (PutData::Get { .. }, PutLink::Broken(why)) => {
                all.completions.push((origin, Err(why.clone())));
                return Ok(());
            }
            (PutData::Get { .. }, _) => self.gets.push_back(origin),
            _ => {}
        }
        if !matches!(put.signal, PutSignal::None) {
            all.context.health.count_signal(self.rank, true);
        }
        self.sender.queue.push_back(queued);
        // The network may take a message for a rank that has left, and never tell.
        if all.context.health.refuses_data(self.rank) && !self.sender.has_begun_any() {
            self.break_link(true, None, all);
        }
        Ok(())
    }

    fn send(&self, message: PutMessage, all: &mut PutResources) {
        match all.context.endpoint.get() {
            Some(endpoint) if self.rank != all.context.health.rank => {
                endpoint.send(self.rank, &message)
            }
            _ => all.own_messages.push(message),
        }
    }

    /// Begins to connect one direction, unless that has been done.
    pub fn open(&mut self, sending: bool, all: &mut PutResources) {
        if !matches!(self.links[usize::from(sending)], PutLink::Absent) {
            return;
        }
        if sending {
            self.links[1] = PutLink::Asked;
            return self.send(PutMessage::Wanted, all);
        }
        let path = all.context.path(self.rank, false);
        match path.and_then(|path| Ok(path.net.listen_for_puts(path.nic)?)) {
            Ok((opening, handle)) => {
                self.links[0] = PutLink::Opening(opening);
                self.send(PutMessage::Listening(handle.into()), all);
            }
            // The peer would wait for a handle.
            Err(why) => all.context.health.fail(self.cannot_link(why)),
        }
    }

    pub fn receive(&mut self, message: PutMessage, all: &mut PutResources) {
        let PutMessage::Listening(handle) = message else { return self.open(false, all) };
        if !matches!(self.links[1], PutLink::Absent | PutLink::Asked) {
            return;
        }
        let connect = || {
            let handle = Handle::try_from(handle).map_err(|_| Error::internal("a bad handle"))?;
            let path = all.context.path(self.rank, true)?;
            Ok(path.net.connect(path.nic, &handle)?)
        };
        match connect() {
            Ok(opening) => self.links[1] = PutLink::Opening(opening),
            Err(why) => self.on_fault(true, self.fault_in_opening(why), all),
        }
    }

    fn cannot_link(&self, why: Error) -> Error {
        why.within(format_args!("cannot link rank {} for puts", self.rank))
    }

    /// The peer must not be blamed for a fault on this rank.
    fn fault_in_opening(&self, why: Error) -> PutFault {
        match why.kind() {
            ErrorKind::System => PutFault::Fatal(self.cannot_link(why)),
            _ => PutFault::Link(why.within("cannot connect")),
        }
    }

    /// Returns whether anything moved.
    pub fn advance(&mut self, all: &mut PutResources) -> bool {
        let mut moved = false;
        for sending in [false, true] {
            match self.advance_link(sending, all) {
                Ok(has_moved) => moved |= has_moved,
                Err(fault) => self.on_fault(sending, fault, all),
            }
        }
        if moved {
            self.quiet = Duration::ZERO;
        }
        moved
    }

    fn advance_link(&mut self, sending: bool, all: &mut PutResources) -> Moved {
        let (context, staging) = (all.context, &mut all.staging[usize::from(sending)]);
        let (completions, link) = (&mut all.completions, (self.rank, sending));
        match &mut self.links[usize::from(sending)] {
            PutLink::Open(connection) if sending => {
                let complete = |origin| completions.push((origin, Ok(())));
                return self.sender.advance(context, (connection, staging), complete);
            }
            PutLink::Open(connection) => {
                return self.receiver.advance(context, (connection, staging), |action| {
                    if let PutAction::Get { source, target, bytes } = action {
                        let window = context.data_at(context.health.rank, source, bytes)?;
                        let source = PutSource::Window(window, source.offset);
                        let record = PutRecord { target, bytes, then: PutAction::Answered };
                        self.sender.queue.push_back(QueuedPut { source, record, origin: None });
                    } else {
                        completions.extend(self.gets.pop_front().map(|origin| (origin, Ok(()))));
                    }
                    Ok(())
                });
            }
            PutLink::Opening(opening) => {
                let mut open = || {
                    let Some(connection) = opening.poll()? else { return Ok(None) };
                    let is_direct = context.path(link.0, sending)?.is_direct;
                    PutConnection::new(connection, link, staging, is_direct).map(Some)
                };
                let opened = open().map_err(|why| self.fault_in_opening(why))?;
                let Some(connection) = opened else { return Ok(false) };
                self.links[usize::from(sending)] = PutLink::Open(Box::new(connection));
                context.links.lock().insert(link, true);
                return Ok(true);
            }
            PutLink::Absent if sending && self.sender.is_busy() => self.open(true, all),
            PutLink::Broken(_) if sending && self.sender.is_busy() => {
                self.break_link(true, None, all)
            }
            _ => {}
        }
        Ok(false)
    }

    fn on_fault(&mut self, sending: bool, fault: PutFault, all: &mut PutResources) {
        match fault {
            PutFault::Link(why) => {
                all.context.health.link_failed(self.rank, why.clone());
                self.break_link(sending, Some(why), all);
            }
            PutFault::Fatal(why) => {
                // A copy is cut off by the rank's departure, which is no failure.
                if !all.context.health.has_left() {
                    all.context.health.fail(why.clone());
                }
                self.break_link(sending, Some(why), all);
            }
        }
    }

    /// Fails all that needs the link. With no cause, the peer has left.
    pub fn break_link(&mut self, sending: bool, cause: Option<Error>, all: &mut PutResources) {
        let (context, link) = (all.context, &mut self.links[usize::from(sending)]);
        let (area, who) = (&context.health.signals, context.health.who(self.rank));
        let why = match (&*link, cause) {
            (PutLink::Broken(first), _) => first.clone(),
            (_, Some(cause)) => {
                Error::remote(format!("the link for puts with {who} failed: {cause}"))
            }
            (_, None) => Error::remote(format!("{who} has left; see its own log")),
        };
        let is_plugin = context.kind_for(self.rank) == Kind::Plugin;
        match replace(link, PutLink::Broken(why.clone())) {
            // It keeps its slots, which the plugin may still write.
            PutLink::Open(connection) if is_plugin => all.retired.push(connection),
            PutLink::Opening(opening) if is_plugin => all.retired.push(Box::new(opening)),
            PutLink::Open(connection) => connection.close(&mut all.staging[usize::from(sending)]),
            _ => {}
        }
        context.links.lock().insert((self.rank, sending), true);
        area.word(area.broken(self.rank, sending)).store(1, Release);
        let puts = sending.then(|| self.sender.abandon()).into_iter().flatten();
        if !sending {
            self.receiver = PutReceiver::default();
        }
        let failed = puts.chain(take(&mut self.gets));
        all.completions.extend(failed.map(|origin| (origin, Err(why.clone()))));
    }

    /// Runs every `period`. What a peer sent before it left may arrive after that news.
    pub fn review(&mut self, period: Duration, all: &mut PutResources) {
        let status = all.context.health.status_of(self.rank);
        if status != PeerStatus::Live && !all.context.health.is_delivering_signals(self.rank) {
            self.quiet += period;
        }
        for sending in [false, true] {
            let link = &mut self.links[usize::from(sending)];
            let is_open = matches!(link, PutLink::Open(_));
            // TCP tells when no more will come.
            let is_tcp = !sending && is_open && all.context.kind_for(self.rank) == Kind::Tcp;
            let patience = Duration::from_millis(match status {
                _ if sending && !self.sender.has_begun_any() => 0,
                PeerStatus::Destroyed | PeerStatus::Died if is_tcp => 30_000,
                PeerStatus::Destroyed => 500,
                _ if is_tcp => 200,
                _ => 20,
            });
            match link {
                PutLink::Broken(_) => {}
                _ if self.quiet > patience => self.break_link(sending, None, all),
                PutLink::Open(connection) => {
                    if let Err(why) = connection.forget_windows() {
                        self.on_fault(sending, PutFault::Link(why), all);
                    }
                }
                _ => {}
            }
        }
    }
}

fn check(put: Put, origin: PutOrigin, context: &PutContext) -> Result<QueuedPut> {
    let (own, peer, mut origin) = (context.health.rank, put.peer, Some(origin));
    if let PutSignal::Add { place, .. } = put.signal {
        context.signal_at(peer, place)?;
    }
    let mut then = PutAction::Signal(put.signal);
    let (source, target, bytes) = match (put.data, put.signal) {
        (PutData::None, _) => (PutSource::Value(0), WindowPlace::default(), 0),
        (PutData::Window { source, target, bytes }, _) => {
            context.data_at(peer, target, bytes)?;
            (PutSource::Window(context.data_at(own, source, bytes)?, source.offset), target, bytes)
        }
        (PutData::Buffer { source, target, bytes }, _) => {
            context.data_at(peer, target, bytes)?;
            (PutSource::Buffer(source), target, bytes)
        }
        (PutData::Inline { value, target, bytes: bytes @ ..=8 }, _) => {
            context.data_at(peer, target, bytes.into())?;
            (PutSource::Value(value.to_le()), target, bytes.into())
        }
        (PutData::Inline { bytes, .. }, _) => {
            return Err(Error::argument(format!("a value of {bytes} bytes is longer than 8")));
        }
        (PutData::Get { source, target, bytes }, PutSignal::None) => {
            context.data_at(peer, source, bytes)?;
            context.data_at(own, target, bytes)?;
            (then, origin) = (PutAction::Get { source, target, bytes }, None);
            (PutSource::Value(0), WindowPlace::default(), 0)
        }
        (PutData::Get { .. }, _) => return Err(Error::argument("a get takes no signal")),
    };
    Ok(QueuedPut { source, record: PutRecord { target, bytes, then }, origin })
}
