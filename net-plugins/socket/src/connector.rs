//! The sending end of a connection that is being made.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_net::{Connection, Error, ErrorKind, Handle, Level, Opening, Result};

use crate::connection::{Pollers, TcpConnection};
use crate::context::{Context, Destination};
use crate::dial::{Dial, RetryPolicy};
use crate::framing::Direction;
use crate::handle::ListenHandle;
use crate::handshake::SenderHandshake;
use crate::sys::PrivateSocket;

const WARN_AFTER: Duration = Duration::from_secs(120);

/// A listener drops silent clients when it is full, so a closed connection is worth another try.
fn redial_if_hung_up(error: io::Error) -> io::Error {
    use io::ErrorKind::*;
    match error.kind() {
        UnexpectedEof | ConnectionReset | BrokenPipe => {
            io::Error::new(ConnectionAborted, "hung up")
        }
        _ => error,
    }
}

pub struct Connecting {
    context: Arc<Context>,
    pollers: Arc<Pollers>,
    handle: ListenHandle,
    destination: Destination,
    /// By stream. The first finds the address, and the others then follow it.
    dials: Vec<(u8, Dial<SenderHandshake>)>,
    streams: Vec<Option<PrivateSocket>>,
    began: Instant,
}

impl Connecting {
    pub fn begin(context: Arc<Context>, handle: &Handle) -> Result<Self> {
        let handle = ListenHandle::decode(handle).ok_or_else(|| {
            let message = "the peer's handle is not from this version of the Socket transport; \
                           give every rank the same library and NCCL_NET";
            Error::new(ErrorKind::InvalidArgument, message)
        })?;
        let (interfaces, namespace) = (&context.interfaces, handle.namespace);
        let mut advertised = handle.addresses.clone();
        if namespace != 0 && interfaces.namespace != 0 {
            // Machines restored from one snapshot look like one, but have addresses of their own.
            let is_here = interfaces.is_here(namespace);
            advertised.retain(|address| match address.ip() {
                ip if ip.is_loopback() => is_here,
                ip => !(is_here && interfaces.owns(ip)),
            });
        }
        let mut order = interfaces.dialling_order(&advertised);
        let Some(first) = order.first() else {
            let message = format!(
                "the peer listens only on {:?}, which cannot be reached from here; \
                 set NCCL_SOCKET_IFNAME to an interface that joins the hosts",
                handle.addresses
            );
            return Err(Error::new(ErrorKind::InvalidUsage, message));
        };
        let destination = (namespace, first.ip());
        if let Some(known) = context.known_addresses.lock().get(&destination) {
            order.sort_by_key(|&address| without_port(address) != *known);
        }
        let (pollers, began) = (context.pollers()?, Instant::now());
        let streams = (0..handle.streams).map(|_| None).collect();
        let dials = vec![(0, dial(&context, &order))];
        Ok(Self { context, pollers, handle, destination, dials, streams, began })
    }

    fn warn_if_stuck(&self) {
        let Some((_, dial)) = self.dials.first() else { return };
        if self.began.elapsed() > WARN_AFTER && self.context.stuck.set(()).is_ok() {
            let (seconds, tried) = (WARN_AFTER.as_secs(), dial.tried());
            let message = format!("still waiting after {seconds} s for a peer to accept: {tried}");
            self.context.host.log(Level::Warning, &message);
        }
    }
}

fn dial(context: &Context, addresses: &[SocketAddr]) -> Dial<SenderHandshake> {
    Dial::new(
        addresses,
        RetryPolicy { unreachable: context.settings.patience, retry_refused: false },
    )
}

fn without_port(mut address: SocketAddr) -> SocketAddr {
    address.set_port(0);
    address
}

impl Opening for Connecting {
    fn poll(&mut self) -> Result<Option<Box<dyn Connection>>> {
        let secret = self.handle.secret;
        for (stream, mut pending) in std::mem::take(&mut self.dials) {
            let dialled = pending.poll(|socket, handshake| {
                handshake.advance(socket, &secret, stream).map(|()| true).map_err(redial_if_hung_up)
            })?;
            let Some(dialled) = dialled else {
                self.dials.push((stream, pending));
                continue;
            };
            self.streams[usize::from(stream)] = Some(dialled.socket);
            if stream == 0 {
                self.context
                    .known_addresses
                    .lock()
                    .insert(self.destination, without_port(dialled.address));
                let follow = |stream| (stream, dial(&self.context, &[dialled.address]));
                self.dials.extend((1..self.handle.streams).map(follow));
            }
        }
        if !self.streams.iter().all(Option::is_some) {
            self.warn_if_stuck();
            return Ok(None);
        }
        let (pollers, sockets) = (self.pollers.clone(), self.streams.drain(..).flatten().collect());
        Ok(Some(Box::new(TcpConnection::new(
            &self.context.interfaces,
            pollers,
            Direction::Out,
            sockets,
        ))))
    }
}
