//! Dials a peer's addresses, staggered, and keeps the first that proves to be the peer.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use oxccl_net::{Error, ErrorKind, Result};
use rustix::event::{PollFd, PollFlags};

use crate::sys::{self, PrivateSocket};

/// The head start of an address that has not connected yet.
const STAGGER: Duration = Duration::from_millis(100);
/// The head start of one that has connected, and is most likely a peer that is busy.
const STAGGER_ONCE_CONNECTED: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub struct RetryPolicy {
    /// How long addresses that cannot be reached are tried. A connection that is made but silent
    /// is awaited without limit, since its process may be paused.
    pub unreachable: Duration,
    /// Whether to retry an address that refuses or fails the proof: the peer may not listen yet.
    pub retry_refused: bool,
}

enum AttemptState<S> {
    Untried,
    Connecting(PrivateSocket),
    Proving(PrivateSocket, S),
    PausedUntil(Instant),
    Failed,
}

struct Attempt<S> {
    address: SocketAddr,
    state: AttemptState<S>,
    pause: Duration,
    error: Option<io::Error>,
}

/// The connection that passed, and the state in which its proof ended.
pub struct Dialled<S> {
    pub socket: PrivateSocket,
    pub address: SocketAddr,
    pub proof: S,
}

/// `S` is the state of one connection's proof. Several addresses may lead to the same listener,
/// which must therefore not count on a connection until the dialler has used it after the proof.
pub struct Dial<S> {
    attempts: Vec<Attempt<S>>,
    retry: RetryPolicy,
    /// The time spent polling with no connection made. A pause of either process does not count.
    unreached: Duration,
    last_poll: Instant,
    last_start: Instant,
}

impl<S: Default> Dial<S> {
    pub fn new(addresses: &[SocketAddr], retry: RetryPolicy) -> Self {
        let untried = |&address| Attempt {
            address,
            state: AttemptState::Untried,
            pause: FIRST_PAUSE,
            error: None,
        };
        let now = Instant::now();
        let attempts = addresses.iter().map(untried).collect();
        Self { attempts, retry, unreached: Duration::ZERO, last_poll: now, last_start: now }
    }

    /// Never blocks. `prove` is called for each connection that is made, on each poll: it says
    /// `true` for the peer, `false` or `WouldBlock` while it awaits input, and else an error.
    pub fn poll(
        &mut self,
        mut prove: impl FnMut(&PrivateSocket, &mut S) -> io::Result<bool>,
    ) -> Result<Option<Dialled<S>>> {
        let now = Instant::now();
        let gap = now - std::mem::replace(&mut self.last_poll, now);
        if !self.attempts.iter().any(|attempt| matches!(attempt.state, AttemptState::Proving(..))) {
            self.unreached += gap.min(2 * LONGEST_PAUSE);
        }
        for index in 0..self.attempts.len() {
            if matches!(self.attempts[index].state, AttemptState::Untried) {
                if now < self.next_start() {
                    break;
                }
                self.last_start = now;
            }
            let attempt = &mut self.attempts[index];
            match attempt.advance(now, &mut prove) {
                Ok(None) => {}
                Ok(dialled) => return Ok(dialled),
                Err(error) if sys::is_out_of_descriptors(&error) => {
                    let (address, why) = (attempt.address, sys::explain(&error));
                    let message = format!("cannot connect to {address}: {why}");
                    return Err(Error::new(ErrorKind::System, message));
                }
                Err(error) => attempt.fail(error, now, self.retry),
            }
        }
        let overdue = self.unreached >= self.retry.unreachable;
        let has_hope = |attempt: &Attempt<S>| match attempt.state {
            AttemptState::Untried | AttemptState::Proving(..) => true,
            // However short the limit, each address is due one fair try.
            AttemptState::Connecting(_) => !overdue || now - self.last_start < STAGGER,
            AttemptState::PausedUntil(_) => !overdue,
            AttemptState::Failed => false,
        };
        if self.attempts.iter().any(has_hope) {
            return Ok(None);
        }
        let message = format!(
            "cannot reach the peer: tried {}. Check that it is running and that no firewall is \
             in the way, or set NCCL_SOCKET_IFNAME to an interface that joins the hosts",
            self.tried()
        );
        Err(Error::new(ErrorKind::Remote, message))
    }

    /// Whether an address refused or failed the proof, and none is untried or connected. That
    /// suggests a process that has ended, rather than a host that cannot be reached.
    pub fn was_refused(&self) -> bool {
        let open =
            |it: &Attempt<S>| matches!(it.state, AttemptState::Untried | AttemptState::Proving(..));
        let mut errors = self.attempts.iter().filter_map(|attempt| attempt.error.as_ref());
        errors.any(|error| !may_pass(error)) && !self.attempts.iter().any(open)
    }

    /// Each address, and how it has fared.
    pub fn tried(&self) -> String {
        let describe = |attempt: &Attempt<S>| {
            let fate = match (&attempt.state, &attempt.error) {
                (AttemptState::Untried, _) => "not yet".into(),
                (AttemptState::Proving(..), _) => "connected, but silent".into(),
                (_, Some(error)) => error.to_string(),
                (_, None) => format!("no answer in {} s", self.unreached.as_secs()),
            };
            format!("{}: {fate}", attempt.address)
        };
        let all: Vec<_> = self.attempts.iter().map(describe).collect();
        if all.is_empty() { "no address".into() } else { all.join("; ") }
    }

    /// What to sleep on between polls, for at most [`Self::longest_sleep`].
    pub fn descriptors(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.attempts.iter().filter_map(|attempt| match &attempt.state {
            AttemptState::Connecting(socket) => Some(PollFd::new(socket, PollFlags::OUT)),
            AttemptState::Proving(socket, _) => Some(PollFd::new(socket, PollFlags::IN)),
            _ => None,
        })
    }

    pub fn longest_sleep(&self) -> Duration {
        let now = Instant::now();
        let due = self.attempts.iter().filter_map(|attempt| match attempt.state {
            AttemptState::Untried => Some(self.next_start()),
            AttemptState::PausedUntil(end) => Some(end),
            _ => None,
        });
        due.map(|due| due.saturating_duration_since(now)).fold(LONGEST_PAUSE, Duration::min)
    }

    /// Sleeps until a poll may have something to do, for at most `limit`.
    pub fn wait(&self, limit: Duration) {
        let mut descriptors: Vec<_> = self.descriptors().collect();
        sys::wait(&mut descriptors, Some(limit.min(self.longest_sleep())));
    }

    fn next_start(&self) -> Instant {
        let latest = self.attempts.iter().rfind(|it| !matches!(it.state, AttemptState::Untried));
        match latest.map(|attempt| &attempt.state) {
            Some(AttemptState::Connecting(_)) => self.last_start + STAGGER,
            Some(AttemptState::Proving(..)) => self.last_start + STAGGER_ONCE_CONNECTED,
            _ => self.last_start,
        }
    }
}

impl<S: Default> Attempt<S> {
    fn advance(
        &mut self,
        now: Instant,
        prove: &mut impl FnMut(&PrivateSocket, &mut S) -> io::Result<bool>,
    ) -> io::Result<Option<Dialled<S>>> {
        loop {
            match std::mem::replace(&mut self.state, AttemptState::Failed) {
                AttemptState::Untried => {
                    self.state = AttemptState::Connecting(start(self.address)?)
                }
                AttemptState::PausedUntil(end) if now >= end => self.state = AttemptState::Untried,
                AttemptState::Connecting(socket) if is_connected(&socket)? => {
                    self.state = AttemptState::Proving(socket, S::default());
                }
                AttemptState::Proving(socket, mut proof) => {
                    match prove(&socket, &mut proof) {
                        Ok(true) => {
                            return Ok(Some(Dialled { socket, address: self.address, proof }));
                        }
                        Err(error) if !sys::is_transient(&error) => return Err(error),
                        _ => self.state = AttemptState::Proving(socket, proof),
                    }
                    return Ok(None);
                }
                unchanged => {
                    self.state = unchanged;
                    return Ok(None);
                }
            }
        }
    }

    fn fail(&mut self, error: io::Error, now: Instant, retry: RetryPolicy) {
        if may_pass(&error) || retry.retry_refused {
            self.state = AttemptState::PausedUntil(now + self.pause);
            self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        }
        self.error = Some(error);
    }
}

/// Whether the fault is on the way, rather than an answer from the other end.
fn may_pass(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(
        error.kind(),
        NetworkUnreachable
            | HostUnreachable
            | NetworkDown
            | TimedOut
            | AddrNotAvailable
            | ConnectionAborted
            | ConnectionReset
    )
}

fn start(address: SocketAddr) -> io::Result<PrivateSocket> {
    let socket = PrivateSocket::tcp(address)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

fn is_connected(socket: &PrivateSocket) -> io::Result<bool> {
    let Ok(peer) = socket.peer_addr() else { return socket.take_error()?.map_or(Ok(false), Err) };
    // Dialling a free port of one's own host can connect a socket to itself.
    if peer.as_socket() == socket.local_addr()?.as_socket() {
        return Err(io::Error::from_raw_os_error(libc::ECONNREFUSED));
    }
    Ok(true)
}
