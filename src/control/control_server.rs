//! The process's listeners and the one thread behind them. It hosts meetings, hands out shared
//! memory, passes tree connections to the ranks that wait for them, and carries control messages.
//! It never blocks on any one caller, and nobody blocks while holding its lock.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix_futex_sync::{Condvar, Mutex};

use super::ServerAddress;
use super::acceptor::{Acceptor, Ticket};
use super::exchange::Delivery;
use super::handshake::{Answer, Build, ChildSlot, Introduction, Request, Welcome};
use super::lines::ControlConnections;
use super::local::{self, Local};
use super::poller::{Key, Poller, Waker};
use super::rendezvous_server::RendezvousServer;
use super::secure_socket::SecureSocket;
use super::wire;
use crate::error::{Error, Result};
use crate::log;
use crate::os::{self, PerProcess, SharedFile, Token};

/// Beyond this, children that have left before their parent came are forgotten.
const ARRIVALS_KEPT: usize = 64;
/// How long an exit waits for control messages that are not yet acknowledged.
const LONGEST_FLUSH: Duration = Duration::from_millis(300);

pub struct ControlServer {
    pub local: Arc<Local>,
    pub poller: Poller,
    pub board: Mutex<ServerState>,
    /// Notified after each round of work.
    pub worked: Condvar,
}

pub struct ServerState {
    pub acceptor: Acceptor,
    pub rendezvous_server: RendezvousServer,
    pub lines: ControlConnections,
    pub offers: HashMap<Token, Vec<SharedFile>>,
    /// The open ones, each with the bell of the rank behind it.
    pub doors: HashMap<ChildSlot, Arc<Waker>>,
    /// Children that wait to be let in.
    pub arrivals: Vec<(ChildSlot, usize, SecureSocket)>,
}

static RUNNING: PerProcess<Mutex<Option<Arc<ControlServer>>>> = PerProcess::new();

/// Starts the control server if need be.
pub fn own_address() -> Result<ServerAddress> {
    Ok(ControlServer::get()?.local.address)
}

/// Only a live process can repeat a message. It polls, since a signal's handler may call `exit` on a
/// thread that holds the lock.
extern "C" fn flush_at_exit() {
    let began = Instant::now();
    let Some(control_server) = RUNNING.get().try_lock().and_then(|it| it.clone()) else { return };
    let is_flushed =
        || control_server.board.try_lock().is_some_and(|it| it.lines.are_all_flushed());
    while !is_flushed() && began.elapsed() < LONGEST_FLUSH {
        std::thread::sleep(Duration::from_millis(1));
    }
}

impl ControlServer {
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
        if let Some(control_server) = &*running {
            return Ok(control_server.clone());
        }
        let (local, listeners) = Local::listen(build)?;
        let (local, poller, mut acceptor) = (Arc::new(local), Poller::new()?, Acceptor::new()?);
        acceptor.listen(listeners, local.address.secret, None, &poller)?;
        let (rendezvous_server, offers, doors, arrivals) = Default::default();
        let board = ServerState {
            acceptor,
            rendezvous_server,
            lines: ControlConnections::new(&local),
            offers,
            doors,
            arrivals,
        };
        let control_server =
            Arc::new(Self { local, poller, board: Mutex::new(board), worked: Condvar::new() });
        let for_thread = control_server.clone();
        os::spawn("control server", move || for_thread.run())?;
        os::at_exit(flush_at_exit);
        Ok(running.insert(control_server).clone())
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

    fn work(&self, board: &mut ServerState, keys: &[Key]) -> (Vec<Delivery>, Option<Instant>) {
        for &key in keys {
            match key {
                Key::Waker => self.poller.bell.silence(),
                Key::Listeners => {}
                Key::ControlConnection(key) => board.lines.serve(key, &self.poller),
                Key::Caller(number) => {
                    if let Some((ticket, secure_socket, introduction)) =
                        board.acceptor.serve(number)
                    {
                        self.admit(board, ticket, secure_socket, introduction);
                    }
                    board.rendezvous_server.serve(number);
                    board.close_ended_meetings();
                }
            }
        }
        let now = Instant::now();
        board.rendezvous_server.tick(now);
        board.close_ended_meetings();
        board.lines.tick(now, &self.poller);
        let guests = board.rendezvous_server.passing_guests();
        board.acceptor.tend(keys.contains(&Key::Listeners), guests, &self.poller);
        let due = [board.acceptor.due(), board.rendezvous_server.due(), board.lines.due()];
        (board.lines.take_deliveries(), due.into_iter().flatten().min())
    }

    fn admit(
        &self,
        board: &mut ServerState,
        ticket: Ticket,
        mut secure_socket: SecureSocket,
        caller: Introduction,
    ) {
        let job = ticket.only_for.or(caller.job);
        let objection = caller.build.check_against(&self.local.build).err().or(ticket.refusal);
        if let Some(error) = objection {
            log::warning!("{error}");
            self.answer(&mut secure_socket, &Answer::Refused(error.clone()), &[]);
            if let Some(job) = job {
                board.rendezvous_server.fail(job, error);
            }
            return;
        }
        match (wire::decode(&caller.request), job) {
            (Some(Request::Meet(hello)), Some(job)) => {
                self.answer(&mut secure_socket, &Answer::Granted, &[]);
                board.rendezvous_server.arrive(job, ticket.number, secure_socket, hello);
            }
            (Some(Request::Refusal(refusal)), Some(job)) => {
                self.answer(&mut secure_socket, &Answer::Granted, &[]);
                board.rendezvous_server.note_refusal(job, refusal);
            }
            (Some(Request::Join { door, child, may_be_early }), None)
                if may_be_early || board.doors.contains_key(&door) =>
            {
                self.answer(&mut secure_socket, &Answer::Granted, &[]);
                self.poller.forget(secure_socket.fd());
                board.queue_child(door, child, secure_socket);
            }
            (Some(Request::Fetch(offer)), None)
                if !secure_socket.is_tcp() && board.offers.contains_key(&offer) =>
            {
                let files: Vec<_> = board.offers[&offer].iter().map(|it| it.0.as_fd()).collect();
                self.answer(&mut secure_socket, &Answer::Granted, &files);
            }
            (Some(Request::ControlConnection(peer)), None) => {
                // Hanging up makes the caller try again, until this process's own call arrives.
                if board.lines.can_adopt(&peer) {
                    self.answer(&mut secure_socket, &Answer::Granted, &[]);
                    board.lines.adopt(peer, secure_socket, &self.poller);
                }
            }
            _ => self.answer(&mut secure_socket, &Answer::Absent, &[]),
        }
    }

    fn answer(&self, secure_socket: &mut SecureSocket, answer: &Answer, files: &[BorrowedFd]) {
        let answer = wire::encode(answer).unwrap_or_default();
        let welcome = Welcome { build: self.local.build.clone(), answer };
        secure_socket.push(&wire::encode(&welcome).unwrap_or_default());
        if let Err(cause) = secure_socket.flush_with(files)
            && !files.is_empty()
        {
            log::warning!("{}", Error::system("pass memory to another rank", cause));
        }
    }
}

impl ServerState {
    pub fn close_ended_meetings(&mut self) {
        self.rendezvous_server.ended.drain(..).for_each(|job| self.acceptor.close(job));
    }

    fn queue_child(&mut self, door: ChildSlot, child: usize, secure_socket: SecureSocket) {
        if self.arrivals.len() >= ARRIVALS_KEPT {
            self.arrivals.retain(|it| self.doors.contains_key(&it.0) || !it.2.is_closed());
        }
        self.arrivals.push((door, child, secure_socket));
        if let Some(bell) = self.doors.get(&door) {
            bell.ring();
        }
    }
}
