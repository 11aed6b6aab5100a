//! The listener that all openings share. Each serves it when polled, and it closes with the last.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix_futex_sync::Mutex;

use crate::handle::{OpeningId, Secret};
use crate::handshake::{CONFIRMATION_BYTES, ConnectionKey, GREETING_BYTES, Greeting, PartReader};
use crate::sys::{self, PrivateSocket};
use crate::watch::Rounds;

/// How many clients may be silent, beyond those expected. A true peer that is dropped dials again.
const SPARE_CLIENTS: usize = 32;
/// Bounds one poll under a flood of connections.
const ACCEPTS_AT_ONCE: usize = 64;

#[derive(Default)]
pub struct Listener {
    pub rounds: Rounds,
    pub state: Mutex<ListenerState>,
}

#[derive(Default)]
pub struct ListenerState {
    ports: Vec<Port>,
    /// Oldest first.
    clients: VecDeque<Client>,
    pub expected: HashMap<OpeningId, Expected>,
}

struct Port {
    address: SocketAddr,
    socket: PrivateSocket,
}

struct Client {
    socket: PrivateSocket,
    reader: PartReader,
    /// Once it has named an opening, and has had its reply.
    greeted: Option<(OpeningId, ConnectionKey)>,
}

impl Client {
    fn id(&self) -> Option<OpeningId> {
        self.greeted.as_ref().map(|&(id, _)| id)
    }
}

pub struct Expected {
    pub secret: Secret,
    pub streams: Vec<Option<PrivateSocket>>,
}

impl ListenerState {
    /// Listens on the address if nobody does yet, and fills in the port.
    pub fn listen_on(&mut self, mut address: SocketAddr) -> io::Result<SocketAddr> {
        if let Some(port) = self.ports.iter().find(|port| port.address.ip() == address.ip()) {
            return Ok(port.address);
        }
        let socket = PrivateSocket::listen_on(address)?;
        address.set_port(socket.local_addr()?.as_socket().map_or(0, |bound| bound.port()));
        self.ports.push(Port { address, socket });
        Ok(address)
    }

    pub fn serve(&mut self) -> io::Result<()> {
        let clients = self.clients.iter().map(|client| &client.socket);
        let sockets = clients.chain(self.ports.iter().map(|port| &port.socket));
        let mut polled: Vec<_> = sockets.map(|it| PollFd::new(it, PollFlags::IN)).collect();
        sys::wait(&mut polled, Some(Duration::ZERO));
        let ready: Vec<_> = polled.iter().map(|it| !it.revents().is_empty()).collect();
        let (clients, ports) = ready.split_at(self.clients.len());
        for (client, &ready) in std::mem::take(&mut self.clients).into_iter().zip(clients) {
            if ready { self.advance(client) } else { self.clients.push_back(client) }
        }
        (0..ports.len()).filter(|&port| ports[port]).try_for_each(|port| self.admit(port))
    }

    fn admit(&mut self, port: usize) -> io::Result<()> {
        for _ in 0..ACCEPTS_AT_ONCE {
            match self.ports[port].socket.accept_private() {
                Ok(socket) => {
                    self.advance(Client { socket, reader: PartReader::default(), greeted: None })
                }
                Err(error) if sys::is_transient(&error) => break,
                Err(error) if sys::is_out_of_descriptors(&error) => {
                    // `accept` fails so even when nobody is waiting.
                    let mut polled = [PollFd::new(&self.ports[port].socket, PollFlags::IN)];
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
            self.drop_oldest_silent(awaited + SPARE_CLIENTS);
        }
        Ok(())
    }

    fn drop_oldest_silent(&mut self, allowed: usize) -> bool {
        let silent = |client: &Client| client.greeted.is_none();
        let too_many = self.clients.iter().filter(|client| silent(client)).count() > allowed;
        let oldest = self.clients.iter().position(silent).filter(|_| too_many);
        oldest.and_then(|oldest| self.clients.remove(oldest)).is_some()
    }

    /// Drops an opening, with the clients that are in its handshake.
    pub fn forget(&mut self, id: OpeningId) {
        self.expected.remove(&id);
        self.clients.retain(|client| client.id() != Some(id));
    }

    /// Takes the client's handshake one step on. The client is dropped unless that step keeps it.
    fn advance(&mut self, mut client: Client) {
        let length = if client.greeted.is_none() { GREETING_BYTES } else { CONFIRMATION_BYTES };
        match client.reader.read(&client.socket, length) {
            Ok(greeting) if client.greeted.is_none() => _ = self.reply(client, &greeting),
            Ok(confirmation) => _ = self.attach(client, &confirmation),
            Err(error) if sys::is_transient(&error) => self.clients.push_back(client),
            Err(_) => {}
        }
    }

    fn reply(&mut self, mut client: Client, greeting: &[u8]) -> Option<()> {
        let greeting = Greeting::decode(greeting)?;
        let holders = self.clients.iter().filter(|other| other.id() == Some(greeting.id)).count();
        let expected = self.expected.get(&greeting.id);
        let Some(expected) = expected.filter(|it| holders < it.streams.len() + SPARE_CLIENTS)
        else {
            greeting.refuse(&client.socket);
            return None;
        };
        client.greeted =
            Some((greeting.id, greeting.reply(&client.socket, &expected.secret).ok()?));
        self.clients.push_back(client);
        Some(())
    }

    fn attach(&mut self, client: Client, confirmation: &[u8]) -> Option<()> {
        let (id, key) = client.greeted?;
        let stream = usize::from(key.confirmed_stream(confirmation)?);
        self.expected.get_mut(&id)?.streams.get_mut(stream)?.get_or_insert(client.socket);
        Some(())
    }
}
