//! The listeners, and the connections that have yet to prove the secret. Its room is bounded, and
//! whoever dawdles is dropped when room is needed: a real rank then calls again.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use oxccl_net_socket::PrivateSocket;
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Resource, getrlimit};

use super::handshake::{Introduction, Opening};
use super::poller::{self, Key, Poller, Waker};
use super::secure_socket::{self, SecureSocket};
use crate::error::{Error, Result};
use crate::os::{self, Token};

const MOST_ROOM: u64 = 256;
/// How long a connection is safe in a full acceptor, before and after it has sent the greeting.
/// That counts from when a caller last got through, or a crowd of slow ranks would evict each
/// other.
const GRACE: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(1)];
/// How long it may stay in any case.
const DEADLINE: Duration = Duration::from_secs(10);
/// How often an acceptor with no room tries again.
const RETRY: Duration = Duration::from_millis(10);
/// How long callers wait for a free descriptor before they are told that there is none.
const STARVATION: Duration = Duration::from_secs(1);

struct Listener {
    socket: PrivateSocket,
    secret: Token,
    only_for: Option<Token>,
}

/// What the acceptor knows of a connection.
pub struct Ticket {
    pub number: u64,
    /// The one meeting that its listener serves, under `NCCL_COMM_ID`.
    pub only_for: Option<Token>,
    /// Set if it took the spare descriptor, and must be sent away.
    pub refusal: Option<Error>,
    since: Instant,
}

pub struct Acceptor {
    listeners: Vec<Listener>,
    /// By number, and so by age.
    silent: BTreeMap<u64, (Ticket, PrivateSocket, Opening)>,
    greeted: BTreeMap<u64, (Ticket, SecureSocket)>,
    accepted: u64,
    last_accept: Instant,
    last_passage: Instant,
    /// When to look at the listeners again, if callers were left waiting.
    retry: Option<Instant>,
    starved_since: Option<Instant>,
    /// Given up to accept a caller when the process has no other descriptor.
    spare: Option<Waker>,
}

impl Acceptor {
    pub fn new() -> Result<Self> {
        let (listeners, silent, greeted, accepted, retry, starved_since) = Default::default();
        let (last_accept, last_passage, spare) =
            (Instant::now(), Instant::now(), Some(Waker::new()?));
        Ok(Self {
            listeners,
            silent,
            greeted,
            accepted,
            last_accept,
            last_passage,
            retry,
            starved_since,
            spare,
        })
    }

    pub fn listen(
        &mut self,
        sockets: Vec<PrivateSocket>,
        secret: Token,
        only_for: Option<Token>,
        poller: &Poller,
    ) -> Result<()> {
        sockets.iter().try_for_each(|socket| poller.watch(socket, Key::Listeners))?;
        self.listeners.extend(sockets.into_iter().map(|socket| Listener {
            socket,
            secret,
            only_for,
        }));
        Ok(())
    }

    /// Closes the listeners that serve only `job`, and drops their callers.
    pub fn close(&mut self, job: Token) {
        self.listeners.retain(|listener| listener.only_for != Some(job));
        self.silent.retain(|_, (ticket, ..)| ticket.only_for != Some(job));
        self.greeted.retain(|_, (ticket, _)| ticket.only_for != Some(job));
    }

    fn oldest(&self) -> [Option<&Ticket>; 2] {
        [self.silent.values().next().map(|it| &it.0), self.greeted.values().next().map(|it| &it.0)]
    }

    /// Drops one connection that is older than its kind may be, and says whether there was one.
    fn evict(&mut self, ages: [Duration; 2]) -> bool {
        let found = (self.oldest().into_iter().zip(ages))
            .find_map(|(ticket, age)| ticket.filter(|it| it.since.elapsed() >= age));
        let Some(number) = found.map(|ticket| ticket.number) else { return false };
        self.silent.remove(&number);
        self.greeted.remove(&number);
        true
    }

    fn make_room(&mut self) -> bool {
        let stuck_for = self.last_passage.elapsed();
        self.evict(GRACE.map(|grace| if stuck_for >= grace { grace } else { DEADLINE }))
    }

    pub fn due(&self) -> Option<Instant> {
        let deadlines = self.oldest().into_iter().flatten().map(|ticket| ticket.since + DEADLINE);
        deadlines.chain(self.retry).min()
    }

    /// `guests` are the connections that have passed through and will soon close. They take room.
    pub fn tend(&mut self, has_callers: bool, guests: usize, poller: &Poller) {
        while self.evict([DEADLINE; 2]) {}
        if !has_callers && self.retry.is_none() {
            return;
        }
        self.retry = None;
        os::allow_descriptors();
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let room = (limit / 4).clamp(1, MOST_ROOM) as usize;
        for _ in 0..MOST_ROOM {
            let waiting = self.listeners_with_callers();
            if waiting.is_empty() {
                self.starved_since = None;
                return;
            }
            for index in waiting {
                // Guests may be waiting for a caller in the queue, so it never stops altogether.
                let is_full = self.silent.len() + self.greeted.len() + guests >= room;
                let may_enter =
                    !is_full || self.make_room() || self.last_accept.elapsed() >= RETRY * 10;
                if !(may_enter && self.accept(index, poller)) {
                    self.retry = Some(Instant::now() + RETRY);
                    return;
                }
            }
        }
        self.retry = Some(Instant::now());
    }

    /// In an order that starves none of them.
    fn listeners_with_callers(&self) -> Vec<usize> {
        let watch = self.listeners.iter().map(|it| PollFd::new(&it.socket, PollFlags::IN));
        let mut watched: Vec<_> = watch.collect();
        poller::wait(&mut watched, Duration::ZERO);
        let mut ready: Vec<_> =
            (0..watched.len()).filter(|&index| !watched[index].revents().is_empty()).collect();
        let turn = self.accepted as usize % ready.len().max(1);
        ready.rotate_left(turn);
        ready
    }

    /// Says whether it is worth going on.
    fn accept(&mut self, index: usize, poller: &Poller) -> bool {
        self.spare = self.spare.take().or_else(|| Waker::new().ok());
        let (mut outcome, mut refusal) = (self.listeners[index].socket.accept_private(), None);
        match outcome.as_ref().err().and_then(std::io::Error::raw_os_error) {
            Some(code @ (libc::EMFILE | libc::ENFILE)) => {
                if self.make_room() {
                    return true;
                }
                if self.starved_since.get_or_insert_with(Instant::now).elapsed() < STARVATION {
                    return false;
                }
                let (pid, host) = (std::process::id(), os::host_name());
                let action = format!("accept a rank's connection in process {pid} on host {host}");
                refusal = Some(Error::system(action, std::io::Error::from_raw_os_error(code)));
                self.spare = None;
                outcome = self.listeners[index].socket.accept_private();
            }
            _ => self.starved_since = None,
        }
        let (Ok(socket), Ok(nonce)) = (outcome, Token::new()) else { return false };
        (self.accepted, self.last_accept) = (self.accepted + 1, Instant::now());
        let (Listener { secret, only_for, .. }, number) = (&self.listeners[index], self.accepted);
        let ticket = Ticket { number, only_for: *only_for, refusal, since: self.last_accept };
        if poller.watch(&socket, Key::Caller(number)).is_ok() {
            self.silent.insert(number, (ticket, socket, Opening::callee(*secret, nonce)));
        }
        true
    }

    /// Gives the connection up once it has proved the secret.
    pub fn serve(&mut self, number: u64) -> Option<(Ticket, SecureSocket, Introduction)> {
        if let Some((ticket, socket, mut opening)) = self.silent.remove(&number) {
            match secure_socket::open(socket.as_fd(), &mut opening).ok()? {
                Some(wire) => {
                    _ = self.greeted.insert(number, (ticket, SecureSocket::new(socket, wire)))
                }
                None => _ = self.silent.insert(number, (ticket, socket, opening)),
            }
        }
        let (ticket, mut secure_socket) = self.greeted.remove(&number)?;
        let Some(introduction) = secure_socket.receive().ok()? else {
            self.greeted.insert(number, (ticket, secure_socket));
            return None;
        };
        self.last_passage = Instant::now();
        Some((ticket, secure_socket, introduction))
    }
}
