//! Routes control messages between this process's endpoints and their peers. It remembers which
//! ranks each endpoint has exchanged messages with, so that the endpoint is told when one of them
//! is lost, and they are told when it closes. It does no I/O.

use std::collections::{HashMap, HashSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};

use serde::{Deserialize, Serialize};

use super::ServerAddress;
use super::poller::EventKey;
use crate::os::Token;

/// The limit on one encoded message.
pub const MESSAGE_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Topic {
    Health,
    Links,
    Registrations,
    Slowdowns,
    Puts,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Loss {
    /// The process is gone: its address refuses connections, or another process answers there.
    Died,
    /// The process lives, but that rank has dropped its endpoint.
    Closed,
    /// The host gave no sign for as long as the settings allow.
    Silent,
    Unreachable(String),
}

/// Called on the control server's thread with no lock held. It must not block, and may send.
pub trait Handler: Send + Sync {
    fn receive(&self, from: usize, message: &[u8]);
    fn lost(&self, peer: usize, loss: Loss);
}

/// Names one endpoint: `name` is its communicator's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct EndpointId {
    pub name: Token,
    pub topic: Topic,
    pub rank: usize,
}

/// A message, or the reason why no more will come from the sender.
type Body = Result<Vec<u8>, Loss>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope {
    to: EndpointId,
    from: usize,
    body: Body,
}

/// A message or a loss, to be passed to a handler once the server's lock is released.
pub struct HandlerCall {
    handler: Weak<dyn Handler>,
    peer: usize,
    event: Body,
}

impl HandlerCall {
    pub fn run(self) {
        // A panic must not end this thread, which serves every communicator of the process.
        let _ = catch_unwind(AssertUnwindSafe(|| match (self.handler.upgrade(), self.event) {
            (Some(handler), Ok(message)) => handler.receive(self.peer, &message),
            (Some(handler), Err(loss)) => handler.lost(self.peer, loss),
            (None, _) => {}
        }));
    }
}

struct EndpointState {
    addresses: Arc<[ServerAddress]>,
    handler: Weak<dyn Handler>,
    /// The ranks that it has exchanged messages with, each with the key of its connection.
    peers: HashMap<usize, u64>,
    lost: HashSet<usize>,
}

#[derive(Default)]
pub struct Router {
    endpoints: HashMap<EndpointId, EndpointState>,
    /// For each connection, the endpoints that use it and the peer ranks that they reach by it.
    users: HashMap<u64, HashSet<(EndpointId, usize)>>,
    pub outgoing: VecDeque<(ServerAddress, Envelope)>,
    pub deliveries: Vec<HandlerCall>,
}

impl Router {
    /// Returns false if the id is taken.
    pub fn open(
        &mut self,
        own: EndpointId,
        addresses: Arc<[ServerAddress]>,
        handler: Weak<dyn Handler>,
    ) -> bool {
        let is_free = !self.endpoints.contains_key(&own);
        let (peers, lost) = Default::default();
        self.endpoints.entry(own).or_insert(EndpointState { addresses, handler, peers, lost });
        is_free
    }

    pub fn close(&mut self, own: EndpointId) {
        let Some(endpoint) = self.endpoints.remove(&own) else { return };
        for (peer, connection) in endpoint.peers {
            self.release(connection, own, peer);
            self.enqueue(own, peer, endpoint.addresses[peer], Err(Loss::Closed));
        }
    }

    /// A message that could not be encoded loses the peer, since later ones would be out of order.
    pub fn send(&mut self, own: EndpointId, peer: usize, message: Result<Vec<u8>, String>) {
        let Some(endpoint) = self.endpoints.get(&own).filter(|it| !it.lost.contains(&peer)) else {
            return;
        };
        let Some(&address) = endpoint.addresses.get(peer) else {
            return self.lose(own, peer, Loss::Unreachable(format!("there is no rank {peer}")));
        };
        match message {
            Ok(message) => {
                self.add_peer(own, peer, &address);
                self.enqueue(own, peer, address, Ok(message));
            }
            Err(why) => {
                self.enqueue(own, peer, address, Err(Loss::Closed));
                self.lose(own, peer, Loss::Unreachable(why));
            }
        }
    }

    pub fn receive(&mut self, sender: ServerAddress, Envelope { to, from, body }: Envelope) {
        let expects = |endpoint: &&EndpointState| endpoint.addresses.get(from) == Some(&sender);
        let endpoint =
            self.endpoints.get(&to).filter(expects).filter(|it| !it.lost.contains(&from));
        match (endpoint, body) {
            (Some(endpoint), Ok(message)) => {
                let handler = endpoint.handler.clone();
                self.deliveries.push(HandlerCall { handler, peer: from, event: Ok(message) });
                self.add_peer(to, from, &sender);
            }
            (Some(endpoint), Err(loss)) if endpoint.peers.contains_key(&from) => {
                self.lose(to, from, loss);
            }
            (None, Ok(_)) => self.enqueue(to, from, sender, Err(Loss::Closed)),
            (_, Err(_)) => {}
        }
    }

    /// Reports the loss of every rank behind the connection. Each is also sent a last message,
    /// which arrives if it lives and the connection is made again.
    pub fn lose_connection(&mut self, connection: u64, loss: &Loss) {
        let why = match loss {
            Loss::Unreachable(why) => format!("it could not reach this rank, and gave up: {why}"),
            _ => "it heard nothing from this host for OXCCL_HOST_TIMEOUT, and gave up; check the \
                  network"
                .into(),
        };
        for (own, peer) in self.users.remove(&connection).unwrap_or_default() {
            if let Some(address) = self.endpoints.get(&own).map(|it| it.addresses[peer]) {
                self.enqueue(own, peer, address, Err(Loss::Unreachable(why.clone())));
            }
            self.lose(own, peer, loss.clone());
        }
    }

    pub fn needs(&self, connection: u64) -> bool {
        self.users.contains_key(&connection)
    }

    pub fn connections_of(&self, own: EndpointId) -> impl Iterator<Item = u64> {
        self.endpoints.get(&own).into_iter().flat_map(|it| it.peers.values().copied())
    }

    fn enqueue(&mut self, own: EndpointId, peer: usize, address: ServerAddress, body: Body) {
        let envelope = Envelope { to: EndpointId { rank: peer, ..own }, from: own.rank, body };
        self.outgoing.push_back((address, envelope));
    }

    fn add_peer(&mut self, own: EndpointId, peer: usize, address: &ServerAddress) {
        if let Some(endpoint) = self.endpoints.get_mut(&own) {
            let connection =
                *endpoint.peers.entry(peer).or_insert_with(|| EventKey::connection_to(address));
            self.users.entry(connection).or_default().insert((own, peer));
        }
    }

    fn lose(&mut self, own: EndpointId, peer: usize, loss: Loss) {
        let Some(endpoint) = self.endpoints.get_mut(&own) else { return };
        endpoint.lost.insert(peer);
        let handler = endpoint.handler.clone();
        self.deliveries.push(HandlerCall { handler, peer, event: Err(loss) });
        if let Some(connection) = endpoint.peers.remove(&peer) {
            self.release(connection, own, peer);
        }
    }

    fn release(&mut self, connection: u64, own: EndpointId, peer: usize) {
        if let Some(users) = self.users.get_mut(&connection) {
            users.remove(&(own, peer));
            if users.is_empty() {
                self.users.remove(&connection);
            }
        }
    }
}
