//! The rendezvous sessions that this process serves, and their ranks' connections.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use super::rendezvous::{LEFT, RankReport, Rendezvous, Replies, Reply};
use super::requests::{Hello, InitRefusal};
use super::secure_socket::SecureSocket;
use crate::error::Error;
use crate::os::Token;

const EMPTY_SESSIONS_KEPT: usize = 256;

#[derive(Default)]
pub struct RendezvousServer {
    clients: HashMap<u64, (Token, SecureSocket)>,
    active: HashMap<Token, Rendezvous>,
    /// Those that have failed, or have had only refusals. Newest first.
    empty: VecDeque<(Token, Rendezvous)>,
    /// The sessions that have ended, whose `NCCL_COMM_ID` listeners must now be closed.
    pub ended: Vec<Token>,
}

impl RendezvousServer {
    /// The connections that will soon close: all but the first of each session.
    pub fn transient_clients(&self) -> usize {
        self.clients.len().saturating_sub(self.active.len())
    }

    pub fn is_open(&self, session: Token) -> bool {
        self.active.contains_key(&session)
    }

    pub fn arrive(&mut self, session: Token, connection: u64, socket: SecureSocket, hello: Hello) {
        self.clients.insert(connection, (session, socket));
        self.update(session, |rendezvous| rendezvous.arrive(connection, hello, Instant::now()));
    }

    pub fn note_refusal(&mut self, session: Token, refusal: InitRefusal) {
        self.update(session, |rendezvous| {
            rendezvous.note_refusal(refusal, Instant::now());
            Replies::new()
        });
    }

    pub fn fail(&mut self, session: Token, error: Error) {
        self.update(session, |rendezvous| rendezvous.fail(error));
    }

    pub fn serve(&mut self, connection: u64) {
        let Some((session, socket)) = self.clients.get_mut(&connection) else { return };
        let (session, report) = (*session, socket.receive());
        match report {
            Ok(None) => {}
            Ok(Some(RankReport::Failed(error))) => self.fail(session, error),
            Ok(Some(RankReport::Linked)) => {
                self.clients.remove(&connection);
                self.update(session, |rendezvous| rendezvous.linked(connection));
            }
            Err(broken) => {
                self.clients.remove(&connection);
                let rank = self.active.get(&session).and_then(|it| it.rank_at(connection));
                if let Some(rank) = rank {
                    self.fail(session, broken.explain(&format!("rank {rank}"), LEFT));
                }
            }
        }
    }

    pub fn due(&self) -> Option<Instant> {
        self.active.values().filter_map(Rendezvous::due).min()
    }

    pub fn tick(&mut self, now: Instant) {
        let due = self.active.iter().filter(|it| it.1.due().is_some_and(|due| due <= now));
        for session in due.map(|it| *it.0).collect::<Vec<_>>() {
            self.update(session, |rendezvous| rendezvous.tick(now));
        }
    }

    fn update(&mut self, session: Token, event: impl FnOnce(&mut Rendezvous) -> Replies) {
        let known = self.active.remove(&session).or_else(|| {
            let index = self.empty.iter().position(|empty| empty.0 == session)?;
            Some(self.empty.remove(index)?.1)
        });
        let mut rendezvous = known.unwrap_or_default();
        for (connection, reply) in event(&mut rendezvous) {
            if let Some((_, socket)) = self.clients.get_mut(&connection) {
                socket.send(&reply);
            }
            if matches!(reply, Reply::Go | Reply::Refused(_)) {
                self.clients.remove(&connection);
            }
        }
        if !rendezvous.has_ranks() {
            self.ended.extend(rendezvous.has_failed().then_some(session));
            self.empty.truncate(EMPTY_SESSIONS_KEPT - 1);
            self.empty.push_front((session, rendezvous));
        } else if rendezvous.is_done() {
            self.ended.push(session);
        } else {
            self.active.insert(session, rendezvous);
        }
    }
}
