//! The meetings that this process hosts, and their guests' connections.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use super::failure::ConnectionError;
use super::rendezvous::{Hello, LEFT, Refusal, Rendezvous, Replies, Reply, Report};
use super::secure_socket::SecureSocket;
use crate::error::Error;
use crate::os::Token;

const EMPTY_MEETINGS_KEPT: usize = 256;

#[derive(Default)]
pub struct RendezvousServer {
    guests: HashMap<u64, (Token, SecureSocket)>,
    meetings: HashMap<Token, Rendezvous>,
    /// Those that have failed, or have had only refusals. Newest first.
    empty: VecDeque<(Token, Rendezvous)>,
    /// The meetings that have ended, for the owner to take.
    pub ended: Vec<Token>,
}

impl RendezvousServer {
    /// All but the first guest of each meeting.
    pub fn passing_guests(&self) -> usize {
        self.guests.len().saturating_sub(self.meetings.len())
    }

    pub fn is_open(&self, job: Token) -> bool {
        self.meetings.contains_key(&job)
    }

    pub fn arrive(
        &mut self,
        job: Token,
        connection: u64,
        secure_socket: SecureSocket,
        hello: Hello,
    ) {
        self.guests.insert(connection, (job, secure_socket));
        self.in_meeting(job, |meeting| meeting.arrive(connection, hello, Instant::now()));
    }

    pub fn note_refusal(&mut self, job: Token, refusal: Refusal) {
        self.in_meeting(job, |meeting| {
            meeting.note_refusal(refusal, Instant::now());
            Replies::new()
        });
    }

    pub fn fail(&mut self, job: Token, error: Error) {
        self.in_meeting(job, |meeting| meeting.fail(error));
    }

    pub fn serve(&mut self, connection: u64) {
        let Some((job, secure_socket)) = self.guests.get_mut(&connection) else { return };
        let (job, report) = (*job, secure_socket.receive());
        match report {
            Ok(None) => {}
            Ok(Some(Report::Failed(error))) => self.fail(job, error),
            Ok(Some(Report::Linked)) => {
                self.guests.remove(&connection);
                self.in_meeting(job, |meeting| meeting.linked(connection));
            }
            Err(broken) => {
                self.guests.remove(&connection);
                if let Some(rank) = self.meetings.get(&job).and_then(|it| it.rank_at(connection)) {
                    self.fail(
                        job,
                        ConnectionError::from(broken).explain(&format!("rank {rank}"), LEFT),
                    );
                }
            }
        }
    }

    pub fn due(&self) -> Option<Instant> {
        self.meetings.values().filter_map(Rendezvous::due).min()
    }

    pub fn tick(&mut self, now: Instant) {
        let due = self.meetings.iter().filter(|it| it.1.due().is_some_and(|due| due <= now));
        for job in due.map(|it| *it.0).collect::<Vec<_>>() {
            self.in_meeting(job, |meeting| meeting.tick(now));
        }
    }

    fn in_meeting(&mut self, job: Token, event: impl FnOnce(&mut Rendezvous) -> Replies) {
        let known = self.meetings.remove(&job).or_else(|| {
            let index = self.empty.iter().position(|empty| empty.0 == job)?;
            Some(self.empty.remove(index)?.1)
        });
        let mut meeting = known.unwrap_or_default();
        for (connection, reply) in event(&mut meeting) {
            if let Some((_, secure_socket)) = self.guests.get_mut(&connection) {
                secure_socket.send(&reply);
            }
            if matches!(reply, Reply::Go | Reply::Refused(_)) {
                self.guests.remove(&connection);
            }
        }
        if !meeting.has_guests() {
            self.ended.extend(meeting.has_failed().then_some(job));
            self.empty.truncate(EMPTY_MEETINGS_KEPT - 1);
            self.empty.push_front((job, meeting));
        } else if meeting.is_done() {
            self.ended.push(job);
        } else {
            self.meetings.insert(job, meeting);
        }
    }
}
