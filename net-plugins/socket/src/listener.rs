//! The listener that all openings share. Each serves it when polled, and it closes with the last.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix_futex_sync::Mutex;

use crate::handle::{MAGIC, PartReader, REFUSAL, Secret, Token, send_all, take};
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
    pub expected: HashMap<Token, Expected>,
}

struct Port {
    address: SocketAddr,
    socket: PrivateSocket,
}

struct Client {
    socket: PrivateSocket,
    reader: PartReader,
    /// Once it has sent one.
    id: Option<Token>,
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
                    self.advance(Client { socket, reader: PartReader::default(), id: None })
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
        let silent = |client: &Client| client.id.is_none();
        let too_many = self.clients.iter().filter(|client| silent(client)).count() > allowed;
        let oldest = self.clients.iter().position(silent).filter(|_| too_many);
        oldest.and_then(|oldest| self.clients.remove(oldest)).is_some()
    }

    /// Drops an opening, with the clients that are in its handshake.
    pub fn forget(&mut self, id: Token) {
        self.expected.remove(&id);
        self.clients.retain(|client| client.id != Some(id));
    }

    /// Takes the client's handshake one step on. The client is dropped unless that step keeps it.
    fn advance(&mut self, mut client: Client) {
        let length = size_of::<Token>() + if client.id.is_none() { MAGIC.len() } else { 1 };
        match (client.reader.read(&client.socket, length), client.id) {
            (Ok(greeting), None) => _ = self.reply(client, &greeting),
            (Ok(last), Some(id)) => _ = self.attach(client.socket, id, &last),
            (Err(error), _) if sys::is_transient(&error) => self.clients.push_back(client),
            (Err(_), _) => {}
        }
    }

    fn reply(&mut self, mut client: Client, greeting: &[u8]) -> Option<()> {
        let id = take(&mut greeting.strip_prefix(&MAGIC)?)?;
        let holders = self.clients.iter().filter(|other| other.id == Some(id)).count();
        let expected = self.expected.get(&id);
        let expected = expected.filter(|it| holders < it.streams.len() + SPARE_CLIENTS);
        send_all(&client.socket, &[expected.map_or(&REFUSAL, |it| &it.secret.reply)]).ok()?;
        client.id = Some(expected?.secret.id);
        self.clients.push_back(client);
        Some(())
    }

    fn attach(&mut self, socket: PrivateSocket, id: Token, last: &[u8]) -> Option<()> {
        let expected = self.expected.get_mut(&id)?;
        let (confirmation, &stream) = (take(&mut &*last)?, last.last()?);
        if u64::from_ne_bytes(confirmation) == u64::from_ne_bytes(expected.secret.confirmation) {
            expected.streams.get_mut(usize::from(stream))?.get_or_insert(socket);
        }
        Some(())
    }
}
