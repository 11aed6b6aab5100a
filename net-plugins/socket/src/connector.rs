//! The sending end of a connection that is being made.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_net::{Connection, Error, ErrorKind, Handle, Level, Opening, Result};

use crate::connection::{Movers, TcpConnection};
use crate::dial::{Dial, Patience};
use crate::framing::Direction;
use crate::handle::{Inbox, Invitation, MAGIC, REFUSAL, Secret, Token, say};
use crate::net::Context;
use crate::sys::PrivateSocket;

const WORRYING_SILENCE: Duration = Duration::from_secs(120);

#[derive(Default)]
struct Greeting {
    sent: bool,
    inbox: Inbox,
}

impl Greeting {
    fn advance(&mut self, socket: &PrivateSocket, secret: &Secret, stream: u8) -> io::Result<bool> {
        if !self.sent {
            say(socket, &[&MAGIC, &secret.ticket])?;
            self.sent = true;
        }
        match self.inbox.read(socket, size_of::<Token>())? {
            reply if reply == secret.answer => say(socket, &[&secret.seal, &[stream]]),
            reply if reply == REFUSAL => Err(io::Error::other("it expects no such connection")),
            _ => Err(io::Error::other("another program answered")),
        }
        .map(|()| true)
    }
}

/// A listener drops silent callers when it is crowded, so a hang-up is worth another try.
fn redial_if_hung_up(error: io::Error) -> io::Error {
    use io::ErrorKind::*;
    match error.kind() {
        UnexpectedEof | ConnectionReset | BrokenPipe => {
            io::Error::new(ConnectionAborted, "hung up")
        }
        _ => error,
    }
}

/// A peer's place, and the address that it likes best.
pub type Destination = (u64, IpAddr);

pub struct Connecting {
    context: Arc<Context>,
    movers: Arc<Movers>,
    invitation: Invitation,
    destination: Destination,
    /// By stream. The first finds the address, and the others then follow it.
    dials: Vec<(u8, Dial<Greeting>)>,
    streams: Vec<Option<PrivateSocket>>,
    began: Instant,
}

impl Connecting {
    pub fn begin(context: Arc<Context>, handle: &Handle) -> Result<Self> {
        let invitation = Invitation::decode(handle).ok_or_else(|| {
            let message = "the peer's handle is not from this version of the Socket transport; \
                           give every rank the same library and NCCL_NET";
            Error::new(ErrorKind::InvalidArgument, message)
        })?;
        let (interfaces, place) = (&context.interfaces, invitation.place);
        let mut offered = invitation.addresses.clone();
        if place != 0 && interfaces.place != 0 {
            offered.retain(|address| address.ip().is_loopback() == interfaces.is_here(place));
        }
        let mut order = interfaces.dialling_order(&offered);
        let Some(first) = order.first() else {
            let message = format!(
                "the peer listens only on {:?}, which cannot be reached from here; \
                 set NCCL_SOCKET_IFNAME to an interface that joins the hosts",
                invitation.addresses
            );
            return Err(Error::new(ErrorKind::InvalidUsage, message));
        };
        let destination = (place, first.ip());
        if let Some(known) = context.routes.lock().get(&destination) {
            order.sort_by_key(|&address| without_port(address) != *known);
        }
        let (movers, began) = (context.movers()?, Instant::now());
        let streams = (0..invitation.streams).map(|_| None).collect();
        let dials = vec![(0, dial(&context, &order))];
        Ok(Self { context, movers, invitation, destination, dials, streams, began })
    }

    fn warn_if_stuck(&self) {
        let Some((_, dial)) = self.dials.first() else { return };
        if self.began.elapsed() > WORRYING_SILENCE && self.context.stuck.set(()).is_ok() {
            let (seconds, tried) = (WORRYING_SILENCE.as_secs(), dial.tried());
            let message = format!("still waiting after {seconds} s for a peer to accept: {tried}");
            self.context.host.log(Level::Warning, &message);
        }
    }
}

fn dial(context: &Context, addresses: &[SocketAddr]) -> Dial<Greeting> {
    Dial::new(addresses, Patience { unreachable: context.settings.patience, retry_refused: false })
}

fn without_port(mut address: SocketAddr) -> SocketAddr {
    address.set_port(0);
    address
}

impl Opening for Connecting {
    fn poll(&mut self) -> Result<Option<Box<dyn Connection>>> {
        let secret = self.invitation.secret;
        for (stream, mut pending) in std::mem::take(&mut self.dials) {
            let dialled = pending.poll(|socket, greeting| {
                greeting.advance(socket, &secret, stream).map_err(redial_if_hung_up)
            })?;
            let Some(dialled) = dialled else {
                self.dials.push((stream, pending));
                continue;
            };
            self.streams[usize::from(stream)] = Some(dialled.socket);
            if stream == 0 {
                self.context.routes.lock().insert(self.destination, without_port(dialled.address));
                let follow = |stream| (stream, dial(&self.context, &[dialled.address]));
                self.dials.extend((1..self.invitation.streams).map(follow));
            }
        }
        if !self.streams.iter().all(Option::is_some) {
            self.warn_if_stuck();
            return Ok(None);
        }
        let (movers, sockets) = (self.movers.clone(), self.streams.drain(..).flatten().collect());
        Ok(Some(Box::new(TcpConnection::new(&self.context, movers, Direction::Out, sockets))))
    }
}
