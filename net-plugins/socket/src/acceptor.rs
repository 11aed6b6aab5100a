//! The receiving end of a connection that is being made.

use std::net::SocketAddr;
use std::sync::Arc;

use oxccl_net::{Connection, Error, ErrorKind, Handle, Level, Opening, Result};

use crate::connection::{Pollers, TcpConnection};
use crate::context::Context;
use crate::framing::Direction;
use crate::handle::{ListenHandle, OpeningId, Secret};
use crate::listener::{Expected, Listener};
use crate::sys;

pub struct Accepting {
    context: Arc<Context>,
    pollers: Arc<Pollers>,
    listener: Arc<Listener>,
    id: OpeningId,
    round: u64,
}

impl Accepting {
    pub fn begin(context: Arc<Context>, advertised: &[SocketAddr]) -> Result<(Self, Handle)> {
        let failure = |why| Error::new(ErrorKind::System, format!("cannot listen for TCP: {why}"));
        let secret = Secret::new().map_err(|error| failure(format!("getrandom: {error}")))?;
        let (pollers, listener) = (context.pollers()?, context.listener());
        let mut state = listener.state.lock();
        let (mut addresses, mut lost) = (Vec::new(), Vec::new());
        for &address in advertised {
            match state.listen_on(address) {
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
        let sockets = (0..streams).map(|_| None).collect();
        state.expected.insert(secret.id, Expected { secret, streams: sockets });
        drop(state);
        if !lost.is_empty() {
            context.host.log(Level::Info, &format!("not listening on {}", lost.join("; ")));
        }
        let handle =
            ListenHandle { streams, namespace: context.interfaces.namespace, secret, addresses };
        Ok((Self { context, pollers, listener, id: secret.id, round: 0 }, handle.encode()))
    }
}

impl Opening for Accepting {
    fn poll(&mut self) -> Result<Option<Box<dyn Connection>>> {
        let mut state = self.listener.state.lock();
        let due = self.listener.rounds.is_my_turn(&mut self.round);
        let served = if due { state.serve() } else { Ok(()) };
        let expected = state.expected.get_mut(&self.id);
        if let Some(expected) = expected.filter(|it| it.streams.iter().all(Option::is_some)) {
            let sockets = expected.streams.drain(..).flatten().collect();
            drop(state);
            let pollers = self.pollers.clone();
            let connection =
                TcpConnection::new(&self.context.interfaces, pollers, Direction::In, sockets);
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
        self.listener.state.lock().forget(self.id);
    }
}
