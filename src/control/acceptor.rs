//! The listening sockets, and the connections that are still in their handshake. Their number is
//! limited, so slow ones are dropped to make room; a real rank then connects again.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use oxccl_net_socket::PrivateSocket;
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Resource, getrlimit};

use super::handshake::Handshake;
use super::poller::{self, EventKey, Poller, Waker};
use super::requests::Introduction;
use super::secure_socket::{self, SecureSocket};
use crate::error::{Error, Result};
use crate::os::{self, Token};

const MAX_PENDING: u64 = 256;
/// How long a full acceptor keeps a connection, before and after it has sent the greeting. Nothing
/// is evicted while handshakes keep completing, or many slow ranks would evict each other.
const GRACE: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(1)];
/// The limit on any handshake.
const DEADLINE: Duration = Duration::from_secs(10);
/// How often an acceptor with no room tries again.
const RETRY: Duration = Duration::from_millis(10);
/// How long clients wait for a free descriptor before they are told that there is none.
const STARVATION: Duration = Duration::from_secs(1);

struct ServerSocket {
    socket: PrivateSocket,
    secret: Token,
    only_for: Option<Token>,
}

/// What the acceptor knows of a connection.
pub struct AcceptInfo {
    pub number: u64,
    /// Under `NCCL_COMM_ID`, the only rendezvous session that its listener serves.
    pub only_for: Option<Token>,
    /// Set if it took the spare descriptor, and so must be refused.
    pub refusal: Option<Error>,
    since: Instant,
}

pub struct Acceptor {
    listeners: Vec<ServerSocket>,
    /// Before and after the greeting. Ordered by number, and so by age.
    silent: BTreeMap<u64, (AcceptInfo, PrivateSocket, Handshake)>,
    greeted: BTreeMap<u64, (AcceptInfo, SecureSocket)>,
    accepted: u64,
    last_accept: Instant,
    last_handshake: Instant,
    /// When to accept again, if clients were left in the kernel's queue.
    retry: Option<Instant>,
    starved_since: Option<Instant>,
    /// A descriptor that is closed to accept a client when the process has no other.
    spare: Option<Waker>,
}

impl Acceptor {
    pub fn new() -> Result<Self> {
        Ok(Self {
            listeners: Vec::new(),
            silent: BTreeMap::new(),
            greeted: BTreeMap::new(),
            accepted: 0,
            last_accept: Instant::now(),
            last_handshake: Instant::now(),
            retry: None,
            starved_since: None,
            spare: Some(Waker::new()?),
        })
    }

    pub fn listen(
        &mut self,
        sockets: Vec<PrivateSocket>,
        secret: Token,
        only_for: Option<Token>,
        poller: &Poller,
    ) -> Result<()> {
        sockets.iter().try_for_each(|socket| poller.watch(socket, EventKey::Listeners))?;
        let listeners = sockets.into_iter().map(|socket| ServerSocket { socket, secret, only_for });
        self.listeners.extend(listeners);
        Ok(())
    }

    /// Closes the listeners that serve only `session`, and drops their connections.
    pub fn close(&mut self, session: Token) {
        self.listeners.retain(|listener| listener.only_for != Some(session));
        self.silent.retain(|_, (info, ..)| info.only_for != Some(session));
        self.greeted.retain(|_, (info, _)| info.only_for != Some(session));
    }

    fn oldest(&self) -> [Option<&AcceptInfo>; 2] {
        [self.silent.values().next().map(|it| &it.0), self.greeted.values().next().map(|it| &it.0)]
    }

    /// Drops one connection that is older than its kind may be, and says whether there was one.
    fn evict(&mut self, ages: [Duration; 2]) -> bool {
        let found = (self.oldest().into_iter().zip(ages))
            .find_map(|(info, age)| info.filter(|it| it.since.elapsed() >= age));
        let Some(number) = found.map(|info| info.number) else { return false };
        self.silent.remove(&number);
        self.greeted.remove(&number);
        true
    }

    fn make_room(&mut self) -> bool {
        let stuck_for = self.last_handshake.elapsed();
        self.evict(GRACE.map(|grace| if stuck_for >= grace { grace } else { DEADLINE }))
    }

    pub fn due(&self) -> Option<Instant> {
        let deadlines = self.oldest().into_iter().flatten().map(|info| info.since + DEADLINE);
        deadlines.chain(self.retry).min()
    }

    /// Accepts what there is room for. The rendezvous's `clients` take room too.
    pub fn accept_pending(&mut self, is_readable: bool, clients: usize, poller: &Poller) {
        while self.evict([DEADLINE; 2]) {}
        if !is_readable && self.retry.is_none() {
            return;
        }
        self.retry = None;
        os::allow_descriptors();
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let capacity = (limit / 4).clamp(1, MAX_PENDING) as usize;
        for _ in 0..MAX_PENDING {
            let waiting = self.readable_listeners();
            if waiting.is_empty() {
                self.starved_since = None;
                return;
            }
            for index in waiting {
                // Those clients may be waiting for a rank in the queue, so never stop altogether.
                let is_full = self.silent.len() + self.greeted.len() + clients >= capacity;
                let may_accept =
                    !is_full || self.make_room() || self.last_accept.elapsed() >= RETRY * 10;
                if !(may_accept && self.accept(index, poller)) {
                    self.retry = Some(Instant::now() + RETRY);
                    return;
                }
            }
        }
        self.retry = Some(Instant::now());
    }

    /// The order rotates, so that no listener is starved.
    fn readable_listeners(&self) -> Vec<usize> {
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
        let (ServerSocket { secret, only_for, .. }, number) =
            (&self.listeners[index], self.accepted);
        let info = AcceptInfo { number, only_for: *only_for, refusal, since: self.last_accept };
        if poller.watch(&socket, EventKey::Accepted(number)).is_ok() {
            self.silent.insert(number, (info, socket, Handshake::server(*secret, nonce)));
        }
        true
    }

    /// Advances a handshake, and returns the connection once the client has proved the secret.
    pub fn serve(&mut self, number: u64) -> Option<(AcceptInfo, SecureSocket, Introduction)> {
        if let Some((info, socket, mut handshake)) = self.silent.remove(&number) {
            match secure_socket::open(socket.as_fd(), &mut handshake).ok()? {
                Some(wire) => {
                    _ = self.greeted.insert(number, (info, SecureSocket::new(socket, wire)))
                }
                None => _ = self.silent.insert(number, (info, socket, handshake)),
            }
        }
        let (info, mut socket) = self.greeted.remove(&number)?;
        let Some(introduction) = socket.receive().ok()? else {
            self.greeted.insert(number, (info, socket));
            return None;
        };
        self.last_handshake = Instant::now();
        Some((info, socket, introduction))
    }
}
