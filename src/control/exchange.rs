//! Which posts are in touch with which, and who must hear what. It does no I/O.

use std::collections::{HashMap, HashSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};

use serde::{Deserialize, Serialize};

use super::poller::Key;
use super::{Handler, Loss, ServerAddress, Topic};
use crate::os::Token;

/// Names one post.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct EndpointId {
    pub name: Token,
    pub topic: Topic,
    pub rank: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope {
    to: EndpointId,
    from: usize,
    /// A loss says that nothing more will come from the sender.
    body: Result<Vec<u8>, Loss>,
}

pub struct Delivery {
    handler: Weak<dyn Handler>,
    peer: usize,
    news: Result<Vec<u8>, Loss>,
}

impl Delivery {
    pub fn make(self) {
        // The thread serves every communicator of the process.
        let _ = catch_unwind(AssertUnwindSafe(|| match (self.handler.upgrade(), self.news) {
            (Some(handler), Ok(message)) => handler.hear(self.peer, &message),
            (Some(handler), Err(loss)) => handler.lost(self.peer, loss),
            (None, _) => {}
        }));
    }
}

struct EndpointState {
    addresses: Arc<[ServerAddress]>,
    handler: Weak<dyn Handler>,
    /// The ranks that it is in touch with, and the lines that lead to them.
    contacts: HashMap<usize, u64>,
    lost: HashSet<usize>,
}

#[derive(Default)]
pub struct Router {
    desks: HashMap<EndpointId, EndpointState>,
    /// The contacts that depend on each line.
    users: HashMap<u64, HashSet<(EndpointId, usize)>>,
    pub outgoing: VecDeque<(ServerAddress, Envelope)>,
    pub deliveries: Vec<Delivery>,
}

impl Router {
    /// Says whether the mailbox was free.
    pub fn open(
        &mut self,
        own: EndpointId,
        addresses: Arc<[ServerAddress]>,
        handler: Weak<dyn Handler>,
    ) -> bool {
        let is_free = !self.desks.contains_key(&own);
        let (contacts, lost) = Default::default();
        self.desks.entry(own).or_insert(EndpointState { addresses, handler, contacts, lost });
        is_free
    }

    pub fn close(&mut self, own: EndpointId) {
        let Some(desk) = self.desks.remove(&own) else { return };
        for (peer, line) in desk.contacts {
            self.release(line, own, peer);
            self.write(own, peer, desk.addresses[peer], Err(Loss::Closed));
        }
    }

    /// A message that could not be encoded loses the peer, since later ones would be out of order.
    pub fn send(&mut self, own: EndpointId, peer: usize, message: Result<Vec<u8>, String>) {
        let Some(desk) = self.desks.get(&own).filter(|desk| !desk.lost.contains(&peer)) else {
            return;
        };
        let Some(&address) = desk.addresses.get(peer) else {
            return self.lose(own, peer, Loss::Unreachable(format!("there is no rank {peer}")));
        };
        match message {
            Ok(message) => {
                self.touch(own, peer, &address);
                self.write(own, peer, address, Ok(message));
            }
            Err(why) => {
                self.write(own, peer, address, Err(Loss::Closed));
                self.lose(own, peer, Loss::Unreachable(why));
            }
        }
    }

    pub fn receive(&mut self, sender: ServerAddress, Envelope { to, from, body }: Envelope) {
        let expects = |desk: &&EndpointState| desk.addresses.get(from) == Some(&sender);
        let desk = self.desks.get(&to).filter(expects).filter(|desk| !desk.lost.contains(&from));
        match (desk, body) {
            (Some(desk), Ok(message)) => {
                self.deliveries.push(Delivery {
                    handler: desk.handler.clone(),
                    peer: from,
                    news: Ok(message),
                });
                self.touch(to, from, &sender);
            }
            (Some(desk), Err(loss)) if desk.contacts.contains_key(&from) => {
                self.lose(to, from, loss);
            }
            (None, Ok(_)) => self.write(to, from, sender, Err(Loss::Closed)),
            (_, Err(_)) => {}
        }
    }

    /// Each peer gets a last letter, in case it lives and the line comes back.
    pub fn lose_line(&mut self, line: u64, loss: &Loss) {
        let why = match loss {
            Loss::Unreachable(why) => format!("it could not reach this rank, and gave up: {why}"),
            _ => "it heard nothing from this host for OXCCL_HOST_TIMEOUT, and gave up; check the \
                  network"
                .into(),
        };
        for (own, peer) in self.users.remove(&line).unwrap_or_default() {
            if let Some(address) = self.desks.get(&own).map(|desk| desk.addresses[peer]) {
                self.write(own, peer, address, Err(Loss::Unreachable(why.clone())));
            }
            self.lose(own, peer, loss.clone());
        }
    }

    pub fn needs(&self, line: u64) -> bool {
        self.users.contains_key(&line)
    }

    pub fn lines_of(&self, own: EndpointId) -> impl Iterator<Item = u64> {
        self.desks.get(&own).into_iter().flat_map(|desk| desk.contacts.values().copied())
    }

    fn write(
        &mut self,
        own: EndpointId,
        peer: usize,
        address: ServerAddress,
        body: Result<Vec<u8>, Loss>,
    ) {
        let letter = Envelope { to: EndpointId { rank: peer, ..own }, from: own.rank, body };
        self.outgoing.push_back((address, letter));
    }

    fn touch(&mut self, own: EndpointId, peer: usize, address: &ServerAddress) {
        if let Some(desk) = self.desks.get_mut(&own) {
            let line = *desk.contacts.entry(peer).or_insert_with(|| Key::line_of(address));
            self.users.entry(line).or_default().insert((own, peer));
        }
    }

    fn lose(&mut self, own: EndpointId, peer: usize, loss: Loss) {
        let Some(desk) = self.desks.get_mut(&own) else { return };
        desk.lost.insert(peer);
        self.deliveries.push(Delivery { handler: desk.handler.clone(), peer, news: Err(loss) });
        if let Some(line) = desk.contacts.remove(&peer) {
            self.release(line, own, peer);
        }
    }

    fn release(&mut self, line: u64, own: EndpointId, peer: usize) {
        if let Some(users) = self.users.get_mut(&line) {
            users.remove(&(own, peer));
            if users.is_empty() {
                self.users.remove(&line);
            }
        }
    }
}
