//! A binary tree over a communicator's ranks: all-gathers in logarithmic rounds, and failures that
//! reach every rank with their cause.

use std::rc::Rc;
use std::time::Duration;

use rustix::event::PollFd;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::failure::ConnectionError;
use super::rendezvous::children_of;
use super::secure_socket::SecureSocket;
use super::wait_deadline::{Cancel, WaitDeadline};
use super::{poller, wire};
use crate::error::{Error, ErrorKind, Result};

/// The limit on one all-gather's result: 16 KiB a rank at 16,384 ranks.
pub const TABLE_BYTES: usize = 256 << 20;
pub const LEFT: &str = "died or aborted during the call; see its own log";
/// Each level of a tree is this much slower to time out than the one below, which knows more.
const SLACK_A_LEVEL: Duration = Duration::from_millis(100);

/// What messages call each rank.
pub type Names = Rc<dyn Fn(usize) -> String>;

pub struct Tree<'a> {
    pub rank: usize,
    pub ranks: usize,
    pub cancel: Cancel<'a>,
    /// Until there are any, ranks go by their numbers.
    names: Option<Names>,
    /// The place in the tree, counted level by level from the top.
    pub(super) seat: usize,
    pub(super) parent: Option<Neighbour>,
    pub(super) children: Vec<Neighbour>,
}

pub(super) struct Neighbour {
    pub rank: usize,
    pub secure_socket: SecureSocket,
    pub name: String,
}

impl Neighbour {
    pub fn new(rank: usize, secure_socket: SecureSocket) -> Self {
        Self { rank, secure_socket, name: format!("rank {rank}") }
    }

    /// Never blocks. A message is an encoded `Result`, and an error in it is raised.
    pub fn receive(&mut self) -> Result<Option<Vec<u8>>> {
        let received =
            self.secure_socket.receive_bytes(TABLE_BYTES).and_then(|message| match message {
                None => self.secure_socket.is_owed().map(|_| None),
                message => Ok(message),
            });
        let message =
            received.map_err(|broken| ConnectionError::from(broken).explain(&self.name, LEFT))?;
        if let Some(bytes) = &message {
            self.decode::<()>(bytes)?;
        }
        Ok(message)
    }

    /// For a neighbour that has nothing to say now, unless it has failed.
    pub fn check(&mut self) -> Result<()> {
        self.receive()?.map_or(Ok(()), |_| Err(self.out_of_step()))
    }

    fn decode<T: DeserializeOwned>(&self, message: &[u8]) -> Result<T> {
        wire::decode::<Result<T>>(message).ok_or_else(|| self.out_of_step())?
    }

    pub fn send_go_ahead(&mut self) {
        self.secure_socket.send(&Result::<()>::Ok(()));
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
        Self { rank, ranks, cancel, names: None, seat: rank, parent: None, children: Vec::new() }
    }

    /// The first names stay: in a split they are the old communicator's, in which the call is made.
    pub fn offer_names(&mut self, names: Names) {
        let names = self.names.get_or_insert(names).clone();
        self.neighbours().for_each(|neighbour| neighbour.name = names(neighbour.rank));
    }

    pub fn names(&self) -> Names {
        self.names.clone().unwrap_or_else(|| Rc::new(|rank| format!("rank {rank}")))
    }

    pub(super) fn wait_deadline(&self, slack: Duration) -> WaitDeadline {
        WaitDeadline::new(Some(self.names()(self.rank)), slack)
    }

    pub(super) fn has_all_children(&self) -> bool {
        self.children.len() >= children_of(self.seat, self.ranks).count()
    }

    fn neighbours(&mut self) -> impl Iterator<Item = &mut Neighbour> {
        self.parent.iter_mut().chain(&mut self.children)
    }

    /// Sleeps until a neighbour or one of `others` stirs, for a tick at most.
    pub(super) fn sleep(&self, wait_deadline: &WaitDeadline, others: &[PollFd]) -> Result<()> {
        (self.cancel)()?;
        let neighbours =
            self.parent.iter().chain(&self.children).map(|it| it.secure_socket.watch());
        poller::wait(
            &mut neighbours.chain(others.iter().cloned()).collect::<Vec<_>>(),
            wait_deadline.tick(),
        );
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
        let levels_below = self.ranks.ilog2().saturating_sub((self.seat + 1).ilog2());
        let mut wait_deadline = self.wait_deadline(SLACK_A_LEVEL * levels_below);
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
            wait_deadline.check(true, || held_up_by(&self.names()(slow)))?;
            self.sleep(&wait_deadline, &[])?;
        }
    }

    fn ask_parent(&mut self, entries: &[u8]) -> Result<Vec<u8>> {
        let levels = self.ranks.ilog2() + (self.seat + 1).ilog2();
        let mut wait_deadline = self.wait_deadline(Duration::from_secs(2) + SLACK_A_LEVEL * levels);
        self.parent.iter_mut().for_each(|parent| parent.secure_socket.push(entries));
        while let Some(parent) = &mut self.parent {
            if let Some(table) = parent.receive()? {
                return Ok(table);
            }
            // Every rank but the top one is named by its parent.
            wait_deadline.check(self.seat == 1, || held_up_by(&parent.name))?;
            self.children.iter_mut().try_for_each(Neighbour::check)?;
            self.sleep(&wait_deadline, &[])?;
        }
        Err(Error::internal("the top of a tree has no parent"))
    }

    fn tell_children(&mut self, table: &[u8]) -> Result<()> {
        let mut wait_deadline = self.wait_deadline(Duration::ZERO);
        for child in &mut self.children {
            child.secure_socket.push(table);
            child.secure_socket.flush();
        }
        while let Some(child) = self.children.iter_mut().find(|it| !it.secure_socket.is_flushed()) {
            (self.cancel)()?;
            wait_deadline.check(true, || held_up_by(&child.name))?;
            let owed = child.secure_socket.is_owed();
            owed.map_err(|broken| ConnectionError::from(broken).explain(&child.name, LEFT))?;
            let unflushed = self.children.iter().filter(|it| !it.secure_socket.is_flushed());
            poller::wait(
                &mut unflushed.map(|it| it.secure_socket.watch_room()).collect::<Vec<_>>(),
                wait_deadline.tick(),
            );
            self.children.iter_mut().for_each(|child| child.secure_socket.flush());
        }
        Ok(())
    }

    pub fn barrier(&mut self) -> Result<()> {
        self.all_gather(true).map(drop)
    }

    /// Runs `work`, and if it fails here, makes it fail on the other ranks with the same cause.
    pub fn together<T>(mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        work(&mut self).inspect_err(|error| self.spread(&self.as_news(error)))
    }

    /// An error of this rank's, as the others should hear it.
    pub(super) fn as_news(&self, error: &Error) -> Error {
        match error.kind() {
            ErrorKind::Remote => error.clone(),
            _ => Error::remote(format!("{} failed: {error}", self.names()(self.rank))),
        }
    }

    pub(super) fn spread(&mut self, news: &Error) {
        self.neighbours().for_each(|it| it.secure_socket.send(&Result::<(), _>::Err(news)));
    }
}

fn held_up_by(name: &str) -> String {
    format!(
        "{name}, or a rank that it waits for in turn, to finish a step of setting up; that \
         process may be stopped, or stuck in its GPU runtime"
    )
}
