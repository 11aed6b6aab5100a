//! Connects to another process's control server: picks an address, and does the client's handshake.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_net_socket::PrivateSocket;
use oxccl_net_socket::dial::{Dial, RetryPolicy};
use rustix::event::{PollFd, PollFlags};

use self::DialStep::{Introduced, PausedUntil, Tcp, Unix};
use super::connection_error::ConnectionError;
use super::handshake::Handshake;
use super::process::{self, LocalProcess};
use super::requests::{Answer, Introduction, ServerRequest, Welcome};
use super::secure_socket::{self, SecureSocket};
use super::wait_deadline::{Cancel, TICKS, WaitDeadline};
use super::wire::{self, Broken, Wire};
use super::{ServerAddress, poller};
use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::os::{self, Token};

/// After one address has refused, the others get this long, since that one may be another host's.
const AFTER_REFUSAL: Duration = Duration::from_secs(4);
/// When a dialer that has reached nothing warns of it.
const EARLY_WARNING: Duration = Duration::from_secs(10);
/// How long a reconnection tries only the address of the connection that it replaces.
const SAME_ADDRESS: Duration = Duration::from_secs(2);
pub const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// A connection that broke. Its address is known to be the peer's, so a refusal there is final.
#[derive(Clone, Copy)]
pub struct LostSocket {
    pub address: Option<SocketAddr>,
    /// The peer's kernel closed it cleanly. If nothing answers there now, the address is gone with
    /// the process, as when a container ends.
    pub was_closed: bool,
}

impl LostSocket {
    fn was_local(&self, local: &LocalProcess, peer: &ServerAddress) -> bool {
        peer.shares_loopback_with(&local.address)
            && self.address.is_none_or(|address| address.ip().is_loopback())
    }

    fn used(&self, mut address: SocketAddr) -> bool {
        address.set_port(self.address.map_or(0, |own| own.port()));
        self.address == Some(address)
    }
}

/// The state of one TCP connection's handshake.
#[derive(Default)]
struct TcpHandshake {
    handshake: Option<Handshake>,
    wire: Option<Wire>,
}

enum DialStep {
    PausedUntil(Instant),
    Unix(PrivateSocket, Handshake),
    /// `quiet_since` is when the dial began, or last had a connection.
    Tcp {
        dial: Dial<TcpHandshake>,
        quiet_since: Instant,
    },
    Introduced(Box<SecureSocket>),
}

/// One request to a control server. A busy server may close before it answers; it is dialled again.
pub struct Dialer {
    local: Arc<LocalProcess>,
    peer: ServerAddress,
    introduction: Introduction,
    /// Under `NCCL_COMM_ID` the server may not listen yet, so refusals are retried without limit.
    may_be_early: bool,
    previous: Option<LostSocket>,
    state: DialStep,
    paused: Duration,
    last_dialled: Instant,
    /// Whether a TCP connection was open when last polled.
    is_connected: bool,
}

impl Dialer {
    pub fn new(local: &Arc<LocalProcess>, peer: ServerAddress, request: &ServerRequest) -> Self {
        let request = wire::encode(request).unwrap_or_default();
        Self {
            local: local.clone(),
            peer,
            introduction: Introduction { build: local.build.clone(), session: None, request },
            may_be_early: false,
            previous: None,
            state: PausedUntil(Instant::now()),
            paused: Duration::ZERO,
            last_dialled: Instant::now(),
            is_connected: false,
        }
    }

    /// `session` is the unique id's.
    pub fn for_session(mut self, session: Option<Token>) -> Self {
        (self.introduction.session, self.may_be_early) = (session, session.is_none());
        self
    }

    pub fn following(mut self, previous: LostSocket, pause: Duration) -> Self {
        (self.previous, self.state) = (Some(previous), PausedUntil(Instant::now() + pause));
        self
    }

    pub fn is_introduced(&self) -> bool {
        matches!(self.state, Introduced(_))
    }

    /// Never blocks. Returns the socket once the server has granted the request.
    pub fn poll(&mut self) -> Result<Option<SecureSocket>, ConnectionError> {
        loop {
            let now = Instant::now();
            let state = std::mem::replace(&mut self.state, PausedUntil(now));
            self.state = match state {
                PausedUntil(end) if now < end => return self.pending(state),
                PausedUntil(_) => self.begin()?,
                Unix(socket, mut handshake) => {
                    match secure_socket::open(socket.as_fd(), &mut handshake) {
                        Ok(None) => return self.pending(Unix(socket, handshake)),
                        Ok(Some(wire)) => self.introduce(socket, wire),
                        Err(broken) => self.redial(broken)?,
                    }
                }
                Tcp { mut dial, mut quiet_since } => {
                    match self.poll_dial(&mut dial, &mut quiet_since) {
                        Ok(None) => return self.pending(Tcp { dial, quiet_since }),
                        Ok(Some((socket, wire))) => self.introduce(socket, wire),
                        Err(failure) => match (failure, self.previous.take()) {
                            (ConnectionError::Unreachable(_), Some(it)) if it.was_closed => {
                                return Err(ConnectionError::Gone);
                            }
                            (ConnectionError::Unreachable(_), Some(_)) => self.begin()?,
                            (failure, _) => return Err(failure),
                        },
                    }
                }
                Introduced(mut socket) => match socket.receive() {
                    Ok(None) => {
                        socket.has_unacked()?;
                        return self.pending(Introduced(socket));
                    }
                    Ok(Some(welcome)) => return self.check(&welcome).map(|()| Some(*socket)),
                    Err(broken) => self.redial(broken)?,
                },
            };
        }
    }

    fn pending(&mut self, state: DialStep) -> Result<Option<SecureSocket>, ConnectionError> {
        self.state = state;
        Ok(None)
    }

    fn begin(&mut self) -> Result<DialStep, ConnectionError> {
        os::allow_descriptors();
        let began = Instant::now();
        let was_here = self.previous.is_some_and(|it| it.was_local(&self.local, &self.peer));
        let is_here = was_here || self.local.is_here(&self.peer)?;
        if is_here && self.peer.is_local(&self.local.address) {
            let failed = |cause| Error::system("connect to another rank", cause);
            let (socket, path) = process::unix_socket(&self.peer).map_err(failed)?;
            return match socket.connect(&path) {
                Ok(()) => Ok(Unix(socket, Handshake::client(self.peer.secret, Token::new()?))),
                Err(cause) => match cause.kind() {
                    io::ErrorKind::ConnectionRefused => Err(ConnectionError::Gone),
                    // The listener's backlog is full.
                    io::ErrorKind::WouldBlock => Ok(PausedUntil(began + TICKS[0])),
                    _ => Err(failed(cause).into()),
                },
            };
        }
        let mut addresses = self.local.addresses_of(&self.peer, is_here);
        // All hosts may have a bridge at one address, and a refusal by ours would look like death.
        if !self.may_be_early && !addresses.iter().all(|address| self.local.has(address.ip())) {
            addresses.retain(|address| !self.local.has(address.ip()));
        }
        match self.previous {
            Some(previous) if addresses.iter().any(|&address| previous.used(address)) => {
                addresses.retain(|&address| previous.used(address));
            }
            _ => self.previous = self.previous.filter(|previous| previous.was_closed),
        }
        if addresses.is_empty() {
            if self.previous.is_some() {
                return Err(ConnectionError::Gone);
            }
            return Err(ConnectionError::Unreachable(
                "it is on another host or in another network namespace, and listens on no \
                 interface but loopback; NCCL_SOCKET_IFNAME there must allow one that joins the \
                 hosts, and that one must be up when the process makes its first id or communicator"
                    .into(),
            ));
        }
        let limit =
            if self.may_be_early { Duration::MAX } else { process::settings().host_timeout };
        let limit = self.previous.map_or(limit, |_| limit.min(SAME_ADDRESS));
        let retry = RetryPolicy { unreachable: limit, retry_refused: self.may_be_early };
        Ok(Tcp { dial: Dial::new(&addresses, retry), quiet_since: began })
    }

    fn poll_dial(
        &mut self,
        dial: &mut Dial<TcpHandshake>,
        quiet_since: &mut Instant,
    ) -> Result<Option<(PrivateSocket, Wire)>, ConnectionError> {
        // Time for which this process was stopped says nothing about the peer.
        if std::mem::replace(&mut self.last_dialled, Instant::now()).elapsed() > AFTER_REFUSAL / 2 {
            *quiet_since = Instant::now();
        }
        self.is_connected = false;
        let outcome = dial.poll(|socket, tcp| {
            *quiet_since = Instant::now();
            let done = handshake_step(socket, tcp, self.peer.secret)?;
            self.is_connected = true;
            self.previous.iter_mut().for_each(|previous| previous.was_closed = false);
            Ok(done)
        });
        let refused = !self.may_be_early && dial.was_refused();
        match outcome {
            Ok(Some(dialled)) => Ok(dialled.proof.wire.map(|wire| (dialled.socket, wire))),
            Ok(None) if !refused || quiet_since.elapsed() < AFTER_REFUSAL => Ok(None),
            Err(error) if error.kind == oxccl_net::ErrorKind::System => {
                Err(Error::new(ErrorKind::System, error.message).into())
            }
            _ if refused => {
                log::info!(Init, "a process has gone: tried {}", dial.tried());
                Err(ConnectionError::Gone)
            }
            _ => Err(ConnectionError::Unreachable(self.advice(dial))),
        }
    }

    fn advice(&self, dial: &Dial<TcpHandshake>) -> String {
        let here = self.local.interfaces.as_ref().err().map(|why| format!(". Here, {why}"));
        format!(
            "host {} tried {}; check that no firewall is in the way, or set NCCL_SOCKET_IFNAME to \
             an interface that joins the hosts{}",
            self.local.build.host,
            dial.tried(),
            here.unwrap_or_default()
        )
    }

    fn introduce(&self, socket: PrivateSocket, wire: Wire) -> DialStep {
        let mut socket = SecureSocket::new(socket, wire);
        socket.send(&self.introduction);
        Introduced(Box::new(socket))
    }

    fn redial(&mut self, broken: Broken) -> Result<DialStep, ConnectionError> {
        if !matches!(broken, Broken::Closed | Broken::Reset) {
            return Err(broken.into());
        }
        // Only pauses count, since this process may itself have been stopped.
        if !self.may_be_early && self.paused >= process::settings().host_timeout {
            return Err(ConnectionError::Unreachable(
                "it keeps hanging up; see its own log".into(),
            ));
        }
        let pause = self.paused.clamp(Duration::from_millis(1), LONGEST_PAUSE);
        self.paused += pause;
        Ok(PausedUntil(Instant::now() + pause))
    }

    fn check(&self, welcome: &Welcome) -> Result<(), ConnectionError> {
        self.local.build.check_against(&welcome.build)?;
        match wire::decode(&welcome.answer) {
            Some(Answer::Granted) => Ok(()),
            Some(Answer::Refused(error)) => Err(error.into()),
            Some(Answer::Absent) | None => Err(ConnectionError::Gone),
        }
    }

    /// What to sleep on between polls, for at most [`Self::longest_sleep`].
    pub fn descriptors(&self) -> Vec<PollFd<'_>> {
        match &self.state {
            PausedUntil(_) => Vec::new(),
            Unix(socket, _) => vec![PollFd::new(socket, PollFlags::IN)],
            Tcp { dial, .. } => dial.descriptors().collect(),
            Introduced(socket) => vec![socket.watch()],
        }
    }

    pub fn longest_sleep(&self) -> Duration {
        match &self.state {
            PausedUntil(end) => end.saturating_duration_since(Instant::now()),
            Tcp { dial, .. } => dial.longest_sleep(),
            _ => Duration::from_secs(1),
        }
    }

    /// Blocks until the request is answered. `who` names the server in messages.
    pub fn finish(
        mut self,
        who: &str,
        deadline: &mut WaitDeadline,
        cancel: Cancel,
    ) -> Result<SecureSocket, ConnectionError> {
        let mut has_warned = self.may_be_early;
        loop {
            if let Some(socket) = self.poll()? {
                return Ok(socket);
            }
            cancel()?;
            let searching = match &self.state {
                Tcp { dial, quiet_since } if !self.is_connected => Some((dial, quiet_since)),
                _ => None,
            };
            let whom = || match searching {
                Some((dial, _)) => format!("{who}: {}", self.advice(dial)),
                None => format!("{who}, which does not answer; it may be stopped"),
            };
            if !has_warned && searching.is_some_and(|(_, since)| since.elapsed() > EARLY_WARNING) {
                has_warned = true;
                log::alert!("still trying to reach {}", whom());
            }
            deadline.check(true, whom)?;
            poller::wait(&mut self.descriptors(), self.longest_sleep().min(deadline.tick()));
        }
    }
}

/// Says whether the other end has proved to be the peer.
fn handshake_step(
    socket: &PrivateSocket,
    tcp: &mut TcpHandshake,
    secret: Token,
) -> io::Result<bool> {
    let handshake = match &mut tcp.handshake {
        Some(handshake) => handshake,
        not_begun => {
            secure_socket::keep_alive(socket);
            not_begun.insert(Handshake::client(secret, Token::new().map_err(io::Error::other)?))
        }
    };
    tcp.wire = secure_socket::open(socket.as_fd(), handshake).map_err(|broken| match broken {
        Broken::Closed | Broken::Reset => {
            io::Error::new(io::ErrorKind::ConnectionAborted, "it hung up")
        }
        Broken::Silent => io::ErrorKind::TimedOut.into(),
        Broken::Garbled => {
            io::Error::new(io::ErrorKind::ConnectionRefused, "another job or program listens there")
        }
    })?;
    let silence = os::unanswered_for(socket.as_fd());
    if silence.is_some_and(|silence| silence >= process::settings().host_timeout) {
        return Err(io::ErrorKind::TimedOut.into());
    }
    Ok(tcp.wire.is_some())
}
