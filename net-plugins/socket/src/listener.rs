//! The receiving end of a connection that is being made. All such ends share one listener, which
//! each of them serves when it is polled, and which closes with the last.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use oxccl_net::{Connection, Error, ErrorKind, Handle, Level, Opening, Result};
use rustix::event::{PollFd, PollFlags};
use rustix_futex_sync::Mutex;

use crate::connection::{Movers, TcpConnection};
use crate::framing::Direction;
use crate::handle::{Inbox, Invitation, MAGIC, REFUSAL, Secret, Token, say, take};
use crate::net::Context;
use crate::sys::{self, PrivateSocket};
use crate::watch::Rounds;

/// How many callers may be silent, beyond those expected. A true peer that is dropped dials again.
const SPARE_CALLERS: usize = 32;
/// Bounds one poll under a flood of connections.
const ACCEPTS_AT_ONCE: usize = 64;

#[derive(Default)]
pub struct Listener {
    rounds: Rounds,
    desk: Mutex<Desk>,
}

#[derive(Default)]
struct Desk {
    doors: Vec<Door>,
    /// Oldest first.
    callers: VecDeque<Caller>,
    expected: HashMap<Token, Expected>,
}

struct Door {
    address: SocketAddr,
    socket: PrivateSocket,
}

struct Caller {
    socket: PrivateSocket,
    inbox: Inbox,
    /// Once it has shown one.
    ticket: Option<Token>,
}

struct Expected {
    secret: Secret,
    streams: Vec<Option<PrivateSocket>>,
}

impl Desk {
    /// Listens on the address if nobody does yet, and fills in the port.
    fn door(&mut self, mut address: SocketAddr) -> io::Result<SocketAddr> {
        if let Some(door) = self.doors.iter().find(|door| door.address.ip() == address.ip()) {
            return Ok(door.address);
        }
        let socket = PrivateSocket::listen_on(address)?;
        address.set_port(socket.local_addr()?.as_socket().map_or(0, |bound| bound.port()));
        self.doors.push(Door { address, socket });
        Ok(address)
    }

    fn serve(&mut self) -> io::Result<()> {
        let callers = self.callers.iter().map(|caller| &caller.socket);
        let sockets = callers.chain(self.doors.iter().map(|door| &door.socket));
        let mut polled: Vec<_> = sockets.map(|it| PollFd::new(it, PollFlags::IN)).collect();
        sys::wait(&mut polled, Some(Duration::ZERO));
        let ready: Vec<_> = polled.iter().map(|it| !it.revents().is_empty()).collect();
        let (callers, doors) = ready.split_at(self.callers.len());
        for (caller, &ready) in std::mem::take(&mut self.callers).into_iter().zip(callers) {
            if ready { self.hear(caller) } else { self.callers.push_back(caller) }
        }
        (0..doors.len()).filter(|&door| doors[door]).try_for_each(|door| self.admit(door))
    }

    fn admit(&mut self, door: usize) -> io::Result<()> {
        for _ in 0..ACCEPTS_AT_ONCE {
            match self.doors[door].socket.accept_private() {
                Ok(socket) => self.hear(Caller { socket, inbox: Inbox::default(), ticket: None }),
                Err(error) if sys::is_transient(&error) => break,
                Err(error) if sys::is_out_of_descriptors(&error) => {
                    // `accept` fails so even when nobody is waiting.
                    let mut polled = [PollFd::new(&self.doors[door].socket, PollFlags::IN)];
                    sys::wait(&mut polled, Some(Duration::ZERO));
                    if polled[0].revents().is_empty() {
                        break;
                    } else if !self.drop_oldest_silent(0) {
                        return Err(error);
                    }
                }
                // The error is that one connection's.
                Err(_) => {}
            }
            let awaited: usize = self.expected.values().map(|it| it.streams.len()).sum();
            self.drop_oldest_silent(awaited + SPARE_CALLERS);
        }
        Ok(())
    }

    fn drop_oldest_silent(&mut self, allowed: usize) -> bool {
        let silent = |caller: &Caller| caller.ticket.is_none();
        let too_many = self.callers.iter().filter(|caller| silent(caller)).count() > allowed;
        let oldest = self.callers.iter().position(silent).filter(|_| too_many);
        oldest.and_then(|oldest| self.callers.remove(oldest)).is_some()
    }

    /// Takes the caller's handshake one step on. A caller that is not put somewhere is dropped.
    fn hear(&mut self, mut caller: Caller) {
        let length = size_of::<Token>() + if caller.ticket.is_none() { MAGIC.len() } else { 1 };
        match (caller.inbox.read(&caller.socket, length), caller.ticket) {
            (Ok(greeting), None) => _ = self.answer(caller, &greeting),
            (Ok(closing), Some(ticket)) => _ = self.seat(caller.socket, ticket, &closing),
            (Err(error), _) if sys::is_transient(&error) => self.callers.push_back(caller),
            (Err(_), _) => {}
        }
    }

    fn answer(&mut self, mut caller: Caller, greeting: &[u8]) -> Option<()> {
        let ticket = take(&mut greeting.strip_prefix(&MAGIC)?)?;
        let holders = self.callers.iter().filter(|other| other.ticket == Some(ticket)).count();
        let expected = self.expected.get(&ticket);
        let expected = expected.filter(|it| holders < it.streams.len() + SPARE_CALLERS);
        say(&caller.socket, &[expected.map_or(&REFUSAL, |it| &it.secret.answer)]).ok()?;
        caller.ticket = Some(expected?.secret.ticket);
        self.callers.push_back(caller);
        Some(())
    }

    fn seat(&mut self, socket: PrivateSocket, ticket: Token, closing: &[u8]) -> Option<()> {
        let expected = self.expected.get_mut(&ticket)?;
        let (seal, &stream) = (take(&mut &*closing)?, closing.last()?);
        if u64::from_ne_bytes(seal) == u64::from_ne_bytes(expected.secret.seal) {
            expected.streams.get_mut(usize::from(stream))?.get_or_insert(socket);
        }
        Some(())
    }
}

pub struct Accepting {
    context: Arc<Context>,
    movers: Arc<Movers>,
    listener: Arc<Listener>,
    ticket: Token,
    round: u64,
}

impl Accepting {
    pub fn begin(context: Arc<Context>, offer: &[SocketAddr]) -> Result<(Self, Handle)> {
        let failure = |why| Error::new(ErrorKind::System, format!("cannot listen for TCP: {why}"));
        let secret = Secret::new().map_err(|error| failure(format!("getrandom: {error}")))?;
        let (movers, listener) = (context.movers()?, context.listener());
        let mut desk = listener.desk.lock();
        let (mut addresses, mut lost) = (Vec::new(), Vec::new());
        for &address in offer {
            match desk.door(address) {
                Ok(address) => addresses.push(address),
                Err(error) if sys::is_out_of_descriptors(&error) => {
                    return Err(failure(sys::explain(&error)));
                }
                Err(error) => lost.push(format!("{}: {error}", address.ip())),
            }
        }
        if addresses.is_empty() {
            return Err(failure(lost.join("; ")));
        }
        let streams = context.settings.streams;
        let seats = (0..streams).map(|_| None).collect();
        desk.expected.insert(secret.ticket, Expected { secret, streams: seats });
        drop(desk);
        if !lost.is_empty() {
            context.host.log(Level::Info, &format!("not listening on {}", lost.join("; ")));
        }
        let handle = Invitation { streams, place: context.interfaces.place, secret, addresses };
        Ok((Self { context, movers, listener, ticket: secret.ticket, round: 0 }, handle.encode()))
    }
}

impl Opening for Accepting {
    fn poll(&mut self) -> Result<Option<Box<dyn Connection>>> {
        let mut desk = self.listener.desk.lock();
        let due = self.listener.rounds.is_my_turn(&mut self.round);
        let served = if due { desk.serve() } else { Ok(()) };
        let expected = desk.expected.get_mut(&self.ticket);
        if let Some(expected) = expected.filter(|it| it.streams.iter().all(Option::is_some)) {
            let sockets = expected.streams.drain(..).flatten().collect();
            drop(desk);
            let movers = self.movers.clone();
            let connection = TcpConnection::new(&self.context, movers, Direction::In, sockets);
            return Ok(Some(Box::new(connection)));
        }
        served.map(|()| None).map_err(|error| {
            let message = format!("cannot accept a TCP connection: {}", sys::explain(&error));
            Error::new(ErrorKind::System, message)
        })
    }
}

impl Drop for Accepting {
    fn drop(&mut self) {
        let mut desk = self.listener.desk.lock();
        desk.expected.remove(&self.ticket);
        desk.callers.retain(|caller| caller.ticket != Some(self.ticket));
    }
}
