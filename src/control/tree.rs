//! A binary tree over a communicator's ranks: all-gathers in logarithmic rounds, and failures that
//! reach every rank with their cause.

use std::rc::Rc;
use std::time::Duration;

use rustix::event::PollFd;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::poller;
use super::rendezvous::children_of;
use super::secure_socket::SecureSocket;
use super::wait_deadline::{Cancel, WaitDeadline};
use super::wire::{self, Broken};
use crate::error::{Error, ErrorKind, Result};

/// The limit on one all-gather's result: 16 KiB a rank at 16,384 ranks.
pub const TABLE_BYTES: usize = 256 << 20;
pub const LEFT: &str = "died or aborted during the call; see its own log";
/// Each level times out this much later than the one below, which knows better who is missing.
const SLACK_A_LEVEL: Duration = Duration::from_millis(100);

/// What messages call each rank.
pub type RankNames = Rc<dyn Fn(usize) -> String>;

pub struct Tree<'a> {
    pub rank: usize,
    pub ranks: usize,
    pub cancel: Cancel<'a>,
    /// Until there are any, ranks go by their numbers.
    names: Option<RankNames>,
    /// The place in the tree, counted level by level from the top.
    pub(super) position: usize,
    pub(super) parent: Option<Neighbour>,
    pub(super) children: Vec<Neighbour>,
}

pub(super) struct Neighbour {
    pub rank: usize,
    pub socket: SecureSocket,
    pub name: String,
}

impl Neighbour {
    pub fn new(rank: usize, socket: SecureSocket) -> Self {
        Self { rank, socket, name: format!("rank {rank}") }
    }

    /// Never blocks. A message is an encoded `Result`, and an error in it is raised.
    pub fn receive(&mut self) -> Result<Option<Vec<u8>>> {
        let lost = |broken: Broken| broken.explain(&self.name, LEFT);
        match self.socket.receive_bytes(TABLE_BYTES).map_err(lost)? {
            Some(message) => self.decode::<()>(&message).map(|()| Some(message)),
            None => self.socket.has_unacked().map(|_| None).map_err(lost),
        }
    }

    /// For a neighbour from which no message is due: fails if it has failed, or has sent one.
    pub fn check(&mut self) -> Result<()> {
        self.receive()?.map_or(Ok(()), |_| Err(self.out_of_step()))
    }

    fn decode<T: DeserializeOwned>(&self, message: &[u8]) -> Result<T> {
        wire::decode::<Result<T>>(message).ok_or_else(|| self.out_of_step())?
    }

    pub fn send_go_ahead(&mut self) {
        self.socket.send(&Result::<()>::Ok(()));
    }

    fn out_of_step(&self) -> Error {
        Error::usage(format!(
            "{} is in a different call; make the same calls in the same order on every rank",
            self.name
        ))
    }
}

fn encode<T: Serialize>(value: &T) -> Result<Vec<u8>> {
    let bytes = wire::encode(&Result::<&T>::Ok(value))?;
    if bytes.len() > TABLE_BYTES {
        return Err(Error::internal(format!("an all-gather of {} bytes is too long", bytes.len())));
    }
    Ok(bytes)
}

impl<'a> Tree<'a> {
    pub(super) fn alone(rank: usize, ranks: usize, cancel: Cancel<'a>) -> Self {
        Self { rank, ranks, cancel, names: None, position: rank, parent: None, children: vec![] }
    }

    /// Only the first call counts, so that a split keeps naming ranks as the old communicator does.
    pub fn set_names(&mut self, names: RankNames) {
        let names = self.names.get_or_insert(names).clone();
        self.neighbours().for_each(|neighbour| neighbour.name = names(neighbour.rank));
    }

    pub fn names(&self) -> RankNames {
        self.names.clone().unwrap_or_else(|| Rc::new(|rank| format!("rank {rank}")))
    }

    pub(super) fn deadline(&self, slack: Duration) -> WaitDeadline {
        WaitDeadline::new(self.names()(self.rank), slack)
    }

    pub(super) fn has_all_children(&self) -> bool {
        self.children.len() >= children_of(self.position, self.ranks).count()
    }

    fn neighbours(&mut self) -> impl Iterator<Item = &mut Neighbour> {
        self.parent.iter_mut().chain(&mut self.children)
    }

    /// Sleeps until a neighbour or one of `others` is ready, for a tick at most.
    pub(super) fn sleep(&self, deadline: &WaitDeadline, others: &[PollFd]) -> Result<()> {
        (self.cancel)()?;
        let neighbours = self.parent.iter().chain(&self.children).map(|it| it.socket.watch());
        let mut watched: Vec<_> = neighbours.chain(others.iter().cloned()).collect();
        poller::wait(&mut watched, deadline.tick());
        Ok(())
    }

    /// Every rank's value, by rank.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&mut self, own: T) -> Result<Vec<T>> {
        let mut entries = self.gather_from_children(own)?;
        let (table, all) = if self.parent.is_some() {
            let entries = encode(&std::mem::take(&mut entries))?;
            (self.ask_parent(&entries)?, None)
        } else {
            entries.sort_by_key(|entry| entry.0);
            let all: Vec<_> = entries.into_iter().map(|entry| entry.1).collect();
            (encode(&all)?, Some(all))
        };
        self.tell_children(&table)?;
        let all = match &self.parent {
            Some(parent) => parent.decode(&table)?,
            None => all.unwrap_or_default(),
        };
        if all.len() != self.ranks {
            return Err(Error::internal("an all-gather lost a rank"));
        }
        Ok(all)
    }

    fn gather_from_children<T: DeserializeOwned>(&mut self, own: T) -> Result<Vec<(usize, T)>> {
        let levels_below = self.ranks.ilog2().saturating_sub((self.position + 1).ilog2());
        let mut deadline = self.deadline(SLACK_A_LEVEL * levels_below);
        let mut entries = vec![(self.rank, own)];
        let mut awaited: Vec<_> = self.children.iter().map(|child| child.rank).collect();
        loop {
            for child in &mut self.children {
                if !awaited.contains(&child.rank) {
                    child.check()?;
                } else if let Some(message) = child.receive()? {
                    entries.extend(child.decode::<Vec<(usize, T)>>(&message)?);
                    awaited.retain(|&rank| rank != child.rank);
                }
            }
            let Some(&slow) = awaited.first() else { return Ok(entries) };
            self.parent.iter_mut().try_for_each(Neighbour::check)?;
            deadline.check(true, || held_up_by(&self.names()(slow)))?;
            self.sleep(&deadline, &[])?;
        }
    }

    fn ask_parent(&mut self, entries: &[u8]) -> Result<Vec<u8>> {
        let levels = self.ranks.ilog2() + (self.position + 1).ilog2();
        let mut deadline = self.deadline(Duration::from_secs(2) + SLACK_A_LEVEL * levels);
        self.parent.iter_mut().for_each(|parent| parent.socket.push(entries));
        while let Some(parent) = &mut self.parent {
            if let Some(table) = parent.receive()? {
                return Ok(table);
            }
            // A parent warns of a slow child. For the top rank, its first child does.
            deadline.check(self.position == 1, || held_up_by(&parent.name))?;
            self.children.iter_mut().try_for_each(Neighbour::check)?;
            self.sleep(&deadline, &[])?;
        }
        Err(Error::internal("the top of a tree has no parent"))
    }

    fn tell_children(&mut self, table: &[u8]) -> Result<()> {
        let mut deadline = self.deadline(Duration::ZERO);
        for child in &mut self.children {
            child.socket.push(table);
            child.socket.flush();
        }
        while let Some(child) = self.children.iter_mut().find(|it| !it.socket.is_flushed()) {
            (self.cancel)()?;
            deadline.check(true, || held_up_by(&child.name))?;
            let unacked = child.socket.has_unacked();
            unacked.map_err(|broken| broken.explain(&child.name, LEFT))?;
            let unflushed = self.children.iter().filter(|it| !it.socket.is_flushed());
            let mut watched: Vec<_> = unflushed.map(|it| it.socket.watch_room()).collect();
            poller::wait(&mut watched, deadline.tick());
            self.children.iter_mut().for_each(|child| child.socket.flush());
        }
        Ok(())
    }

    pub fn barrier(&mut self) -> Result<()> {
        self.all_gather(true).map(drop)
    }

    /// Runs `work`, and if it fails here, makes it fail on the other ranks with the same cause.
    pub fn together<T>(mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        work(&mut self).inspect_err(|error| self.send_error(&self.for_other_ranks(error)))
    }

    /// An error of this rank's, worded for the others.
    pub(super) fn for_other_ranks(&self, error: &Error) -> Error {
        match error.kind() {
            ErrorKind::Remote => error.clone(),
            _ => Error::remote(format!("{} failed: {error}", self.names()(self.rank))),
        }
    }

    pub(super) fn send_error(&mut self, failure: &Error) {
        self.neighbours().for_each(|it| it.socket.send(&Result::<(), _>::Err(failure)));
    }
}

fn held_up_by(name: &str) -> String {
    format!(
        "{name}, or a rank that it waits for in turn, to finish a step of setting up; that \
         process may be stopped, or stuck in its GPU runtime"
    )
}
