//! The process's listeners and the one thread behind them. It hosts meetings, hands out shared
//! memory, passes tree connections to the ranks that wait for them, and carries control messages.
//! It never blocks on any one caller, and nobody blocks while holding its lock.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix_futex_sync::{Condvar, Mutex};

use super::Address;
use super::channel::Channel;
use super::exchange::Delivery;
use super::handshake::{Answer, Build, Door, Introduction, Knock, Welcome};
use super::lines::Lines;
use super::lobby::{Lobby, Ticket};
use super::local::{self, Local};
use super::poller::{Bell, Key, Poller};
use super::venue::Venue;
use super::wire;
use crate::error::{Error, Result};
use crate::log;
use crate::os::{self, PerProcess, SharedFile, Token};

/// Beyond this, children that have left before their parent came are forgotten.
const ARRIVALS_KEPT: usize = 64;
/// How long an exit waits for control messages that are not yet acknowledged.
const LONGEST_FLUSH: Duration = Duration::from_millis(300);

pub struct Switchboard {
    pub local: Arc<Local>,
    pub poller: Poller,
    pub board: Mutex<Board>,
    /// Notified after each round of work.
    pub worked: Condvar,
}

pub struct Board {
    pub lobby: Lobby,
    pub venue: Venue,
    pub lines: Lines,
    pub offers: HashMap<Token, Vec<SharedFile>>,
    /// The open ones, each with the bell of the rank behind it.
    pub doors: HashMap<Door, Arc<Bell>>,
    /// Children that wait to be let in.
    pub arrivals: Vec<(Door, usize, Channel)>,
}

static RUNNING: PerProcess<Mutex<Option<Arc<Switchboard>>>> = PerProcess::new();

/// Starts the switchboard if need be.
pub fn own_address() -> Result<Address> {
    Ok(Switchboard::get()?.local.address)
}

/// Only a live process can repeat a message. It polls, since a signal's handler may call `exit` on a
/// thread that holds the lock.
extern "C" fn flush_at_exit() {
    let began = Instant::now();
    let Some(switchboard) = RUNNING.get().try_lock().and_then(|it| it.clone()) else { return };
    let is_flushed = || switchboard.board.try_lock().is_some_and(|it| it.lines.are_all_flushed());
    while !is_flushed() && began.elapsed() < LONGEST_FLUSH {
        std::thread::sleep(Duration::from_millis(1));
    }
}

impl Switchboard {
    /// Starts it if need be.
    pub fn get() -> Result<Arc<Self>> {
        Self::running().map_or_else(|| Self::start(local::this_build()), Ok)
    }

    /// A forked child does not get its parent's.
    pub fn running() -> Option<Arc<Self>> {
        RUNNING.get().lock().clone()
    }

    pub fn start(build: Build) -> Result<Arc<Self>> {
        let mut running = RUNNING.get().lock();
        if let Some(switchboard) = &*running {
            return Ok(switchboard.clone());
        }
        let (local, listeners) = Local::listen(build)?;
        let (local, poller, mut lobby) = (Arc::new(local), Poller::new()?, Lobby::new()?);
        lobby.listen(listeners, local.address.secret, None, &poller)?;
        let (venue, offers, doors, arrivals) = Default::default();
        let board = Board { lobby, venue, lines: Lines::new(&local), offers, doors, arrivals };
        let switchboard =
            Arc::new(Self { local, poller, board: Mutex::new(board), worked: Condvar::new() });
        let for_thread = switchboard.clone();
        os::spawn("switchboard", move || for_thread.run())?;
        os::at_exit(flush_at_exit);
        Ok(running.insert(switchboard).clone())
    }

    fn run(&self) {
        let mut due = None;
        loop {
            let keys = self.poller.wait(due);
            let deliveries;
            (deliveries, due) = self.work(&mut self.board.lock(), &keys);
            self.worked.notify_all();
            deliveries.into_iter().for_each(Delivery::make);
        }
    }

    fn work(&self, board: &mut Board, keys: &[Key]) -> (Vec<Delivery>, Option<Instant>) {
        for &key in keys {
            match key {
                Key::Bell => self.poller.bell.silence(),
                Key::Listeners => {}
                Key::Line(key) => board.lines.serve(key, &self.poller),
                Key::Caller(number) => {
                    if let Some((ticket, channel, introduction)) = board.lobby.serve(number) {
                        self.admit(board, ticket, channel, introduction);
                    }
                    board.venue.serve(number);
                    board.close_ended_meetings();
                }
            }
        }
        let now = Instant::now();
        board.venue.tick(now);
        board.close_ended_meetings();
        board.lines.tick(now, &self.poller);
        let guests = board.venue.passing_guests();
        board.lobby.tend(keys.contains(&Key::Listeners), guests, &self.poller);
        let due = [board.lobby.due(), board.venue.due(), board.lines.due()];
        (board.lines.take_deliveries(), due.into_iter().flatten().min())
    }

    fn admit(&self, board: &mut Board, ticket: Ticket, mut channel: Channel, caller: Introduction) {
        let job = ticket.only_for.or(caller.job);
        let objection = caller.build.check_against(&self.local.build).err().or(ticket.refusal);
        if let Some(error) = objection {
            log::warning!("{error}");
            self.answer(&mut channel, &Answer::Refused(error.clone()), &[]);
            if let Some(job) = job {
                board.venue.fail(job, error);
            }
            return;
        }
        match (wire::decode(&caller.knock), job) {
            (Some(Knock::Meet(hello)), Some(job)) => {
                self.answer(&mut channel, &Answer::Granted, &[]);
                board.venue.arrive(job, ticket.number, channel, hello);
            }
            (Some(Knock::Refusal(refusal)), Some(job)) => {
                self.answer(&mut channel, &Answer::Granted, &[]);
                board.venue.note_refusal(job, refusal);
            }
            (Some(Knock::Join { door, child, may_be_early }), None)
                if may_be_early || board.doors.contains_key(&door) =>
            {
                self.answer(&mut channel, &Answer::Granted, &[]);
                self.poller.forget(channel.fd());
                board.queue_child(door, child, channel);
            }
            (Some(Knock::Fetch(offer)), None)
                if !channel.is_tcp() && board.offers.contains_key(&offer) =>
            {
                let files: Vec<_> = board.offers[&offer].iter().map(|it| it.0.as_fd()).collect();
                self.answer(&mut channel, &Answer::Granted, &files);
            }
            (Some(Knock::Line(peer)), None) => {
                // Hanging up makes the caller try again, until this process's own call arrives.
                if board.lines.can_adopt(&peer) {
                    self.answer(&mut channel, &Answer::Granted, &[]);
                    board.lines.adopt(peer, channel, &self.poller);
                }
            }
            _ => self.answer(&mut channel, &Answer::Absent, &[]),
        }
    }

    fn answer(&self, channel: &mut Channel, answer: &Answer, files: &[BorrowedFd]) {
        let answer = wire::encode(answer).unwrap_or_default();
        let welcome = Welcome { build: self.local.build.clone(), answer };
        channel.push(&wire::encode(&welcome).unwrap_or_default());
        if let Err(cause) = channel.flush_with(files)
            && !files.is_empty()
        {
            log::warning!("{}", Error::system("pass memory to another rank", cause));
        }
    }
}

impl Board {
    pub fn close_ended_meetings(&mut self) {
        self.venue.ended.drain(..).for_each(|job| self.lobby.close(job));
    }

    fn queue_child(&mut self, door: Door, child: usize, channel: Channel) {
        if self.arrivals.len() >= ARRIVALS_KEPT {
            self.arrivals.retain(|it| self.doors.contains_key(&it.0) || !it.2.is_closed());
        }
        self.arrivals.push((door, child, channel));
        if let Some(bell) = self.doors.get(&door) {
            bell.ring();
        }
    }
}
