//! Calling another process's control server: finding a way there, and the caller's handshake.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_net_socket::PrivateSocket;
use oxccl_net_socket::dial::{Dial, Patience};
use rustix::event::{PollFd, PollFlags};

use super::failure::ConnectionError;
use super::handshake::{Answer, Introduction, Opening, Request, Welcome};
use super::local::{self, Local};
use super::secure_socket::{self, Broken, SecureSocket};
use super::wait_deadline::{Cancel, TICKS, WaitDeadline};
use super::wire::{self, Wire};
use super::{ServerAddress, poller};
use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::os::{self, Token};

/// Once one address has refused, the others get this long: it may lead to another host.
const SECOND_OPINION: Duration = Duration::from_secs(4);
/// When a call that has reached nothing says what it is trying.
const EARLY_WARNING: Duration = Duration::from_secs(10);
/// How long a call tries only the route of the connection that it replaces.
const SAME_ROUTE: Duration = Duration::from_secs(2);
pub const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// A connection that broke. Its route is known to lead to the peer, so a refusal there is final.
#[derive(Clone, Copy)]
pub struct Previous {
    pub route: Option<SocketAddr>,
    /// The peer's kernel closed it in order. If nothing answers next, the address has ended with
    /// the process, as a container's does.
    pub was_closed: bool,
}

impl Previous {
    fn took(&self, mut route: SocketAddr) -> bool {
        route.set_port(self.route.map_or(0, |own| own.port()));
        self.route == Some(route)
    }
}

/// The state of one TCP connection's handshake.
#[derive(Default)]
struct Proof {
    opening: Option<Opening>,
    wire: Option<Wire>,
}

enum Stage {
    PausedUntil(Instant),
    Unix(PrivateSocket, Opening),
    /// `quiet_since` is when the dial began, or last had a connection.
    Tcp {
        dial: Dial<Proof>,
        quiet_since: Instant,
    },
    Introduced(Box<SecureSocket>),
}

/// A busy control server may hang up at any point before its welcome, and is then called again.
pub struct Dialer {
    local: Arc<Local>,
    peer: ServerAddress,
    introduction: Introduction,
    /// Under `NCCL_COMM_ID`, the callee may not listen yet.
    is_patient: bool,
    previous: Option<Previous>,
    stage: Stage,
    paused: Duration,
    last_dialled: Instant,
    /// Whether a TCP connection was open when last polled.
    is_connected: bool,
}

impl Dialer {
    pub fn new(local: &Arc<Local>, peer: ServerAddress, request: &Request) -> Self {
        let request = wire::encode(request).unwrap_or_default();
        Self {
            local: local.clone(),
            peer,
            introduction: Introduction { build: local.build.clone(), job: None, request },
            is_patient: false,
            previous: None,
            stage: Stage::PausedUntil(Instant::now()),
            paused: Duration::ZERO,
            last_dialled: Instant::now(),
            is_connected: false,
        }
    }

    /// `job` is the unique id's.
    pub fn for_meeting(mut self, job: Option<Token>) -> Self {
        (self.introduction.job, self.is_patient) = (job, job.is_none());
        self
    }

    pub fn following(mut self, previous: Previous, pause: Duration) -> Self {
        (self.previous, self.stage) = (Some(previous), Stage::PausedUntil(Instant::now() + pause));
        self
    }

    pub fn is_introduced(&self) -> bool {
        matches!(self.stage, Stage::Introduced(_))
    }

    /// Never blocks. Gives the secure socket once it has been welcomed.
    pub fn poll(&mut self) -> Result<Option<SecureSocket>, ConnectionError> {
        loop {
            let now = Instant::now();
            let stage = std::mem::replace(&mut self.stage, Stage::PausedUntil(now));
            self.stage = match stage {
                Stage::PausedUntil(end) if now < end => return self.rest(stage),
                Stage::PausedUntil(_) => self.begin()?,
                Stage::Unix(socket, mut opening) => {
                    match secure_socket::open(socket.as_fd(), &mut opening) {
                        Ok(None) => return self.rest(Stage::Unix(socket, opening)),
                        Ok(Some(wire)) => self.introduce(socket, wire),
                        Err(broken) => self.call_again(broken)?,
                    }
                }
                Stage::Tcp { mut dial, mut quiet_since } => {
                    match self.poll_dial(&mut dial, &mut quiet_since) {
                        Ok(None) => return self.rest(Stage::Tcp { dial, quiet_since }),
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
                Stage::Introduced(mut secure_socket) => match secure_socket.receive() {
                    Ok(None) => {
                        secure_socket.is_owed()?;
                        return self.rest(Stage::Introduced(secure_socket));
                    }
                    Ok(Some(welcome)) => {
                        return self.check(&welcome).map(|()| Some(*secure_socket));
                    }
                    Err(broken) => self.call_again(broken)?,
                },
            };
        }
    }

    fn rest(&mut self, stage: Stage) -> Result<Option<SecureSocket>, ConnectionError> {
        self.stage = stage;
        Ok(None)
    }

    fn begin(&mut self) -> Result<Stage, ConnectionError> {
        os::allow_descriptors();
        let began = Instant::now();
        if self.peer.is_local(&self.local.address) {
            let failed = |cause| Error::system("connect to another rank", cause);
            let (socket, path) = local::unix_socket(&self.peer).map_err(failed)?;
            return match socket.connect(&path) {
                Ok(()) => Ok(Stage::Unix(socket, Opening::caller(self.peer.secret, Token::new()?))),
                Err(cause) => match cause.kind() {
                    io::ErrorKind::ConnectionRefused => Err(ConnectionError::Gone),
                    // The listener's backlog is full.
                    io::ErrorKind::WouldBlock => Ok(Stage::PausedUntil(began + TICKS[0])),
                    _ => Err(failed(cause).into()),
                },
            };
        }
        let mut routes = self.local.routes_to(&self.peer);
        // Every host may have a bridge at one address, and this one's refusal would pass for a death.
        if !self.is_patient && !routes.iter().all(|route| self.local.has(route.ip())) {
            routes.retain(|route| !self.local.has(route.ip()));
        }
        match self.previous {
            Some(previous) if routes.iter().any(|&route| previous.took(route)) => {
                routes.retain(|&route| previous.took(route));
            }
            _ => self.previous = self.previous.filter(|previous| previous.was_closed),
        }
        if routes.is_empty() {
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
        let limit = if self.is_patient { Duration::MAX } else { local::settings().host_timeout };
        let limit = self.previous.map_or(limit, |_| limit.min(SAME_ROUTE));
        let patience = Patience { unreachable: limit, retry_refused: self.is_patient };
        Ok(Stage::Tcp { dial: Dial::new(&routes, patience), quiet_since: began })
    }

    fn poll_dial(
        &mut self,
        dial: &mut Dial<Proof>,
        quiet_since: &mut Instant,
    ) -> Result<Option<(PrivateSocket, Wire)>, ConnectionError> {
        // Time for which this process was stopped says nothing about the peer.
        if std::mem::replace(&mut self.last_dialled, Instant::now()).elapsed() > SECOND_OPINION / 2
        {
            *quiet_since = Instant::now();
        }
        self.is_connected = false;
        let outcome = dial.poll(|socket, proof| {
            *quiet_since = Instant::now();
            let done = prove(socket, proof, self.peer.secret)?;
            self.is_connected = true;
            self.previous.iter_mut().for_each(|previous| previous.was_closed = false);
            Ok(done)
        });
        let refused = !self.is_patient && dial.was_refused();
        match outcome {
            Ok(Some(dialled)) => Ok(dialled.proof.wire.map(|wire| (dialled.socket, wire))),
            Ok(None) if !refused || quiet_since.elapsed() < SECOND_OPINION => Ok(None),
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

    fn advice(&self, dial: &Dial<Proof>) -> String {
        let here = self.local.interfaces.as_ref().err().map(|why| format!(". Here, {why}"));
        format!(
            "host {} tried {}; check that no firewall is in the way, or set NCCL_SOCKET_IFNAME to \
             an interface that joins the hosts{}",
            self.local.build.host,
            dial.tried(),
            here.unwrap_or_default()
        )
    }

    fn introduce(&self, socket: PrivateSocket, wire: Wire) -> Stage {
        let mut secure_socket = SecureSocket::new(socket, wire);
        secure_socket.send(&self.introduction);
        Stage::Introduced(Box::new(secure_socket))
    }

    fn call_again(&mut self, broken: Broken) -> Result<Stage, ConnectionError> {
        if !matches!(broken, Broken::Closed | Broken::Reset) {
            return Err(broken.into());
        }
        // Only pauses count, since this process may itself have been stopped.
        if !self.is_patient && self.paused >= local::settings().host_timeout {
            return Err(ConnectionError::Unreachable(
                "it keeps hanging up; see its own log".into(),
            ));
        }
        let pause = self.paused.clamp(Duration::from_millis(1), LONGEST_PAUSE);
        self.paused += pause;
        Ok(Stage::PausedUntil(Instant::now() + pause))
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
        match &self.stage {
            Stage::PausedUntil(_) => Vec::new(),
            Stage::Unix(socket, _) => vec![PollFd::new(socket, PollFlags::IN)],
            Stage::Tcp { dial, .. } => dial.descriptors().collect(),
            Stage::Introduced(secure_socket) => vec![secure_socket.watch()],
        }
    }

    pub fn longest_sleep(&self) -> Duration {
        match &self.stage {
            Stage::PausedUntil(end) => end.saturating_duration_since(Instant::now()),
            Stage::Tcp { dial, .. } => dial.longest_sleep(),
            _ => Duration::from_secs(1),
        }
    }

    /// Blocks until the call is over. `who` names the callee.
    pub fn finish(
        mut self,
        who: &str,
        wait_deadline: &mut WaitDeadline,
        cancel: Cancel,
    ) -> Result<SecureSocket, ConnectionError> {
        let mut has_warned = self.is_patient;
        loop {
            if let Some(secure_socket) = self.poll()? {
                return Ok(secure_socket);
            }
            cancel()?;
            let searching = match &self.stage {
                Stage::Tcp { dial, quiet_since } if !self.is_connected => Some((dial, quiet_since)),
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
            wait_deadline.check(true, whom)?;
            poller::wait(&mut self.descriptors(), self.longest_sleep().min(wait_deadline.tick()));
        }
    }
}

/// Says whether the other end has proved to be the peer.
fn prove(socket: &PrivateSocket, proof: &mut Proof, secret: Token) -> io::Result<bool> {
    let opening = match &mut proof.opening {
        Some(opening) => opening,
        unopened => {
            secure_socket::keep_alive(socket);
            unopened.insert(Opening::caller(secret, Token::new().map_err(io::Error::other)?))
        }
    };
    proof.wire = secure_socket::open(socket.as_fd(), opening).map_err(|broken| match broken {
        Broken::Closed | Broken::Reset => {
            io::Error::new(io::ErrorKind::ConnectionAborted, "it hung up")
        }
        Broken::Silent => io::ErrorKind::TimedOut.into(),
        Broken::Garbled => {
            io::Error::new(io::ErrorKind::ConnectionRefused, "another job or program listens there")
        }
    })?;
    let silence = os::unanswered_for(socket.as_fd());
    if silence.is_some_and(|silence| silence >= local::settings().host_timeout) {
        return Err(io::ErrorKind::TimedOut.into());
    }
    Ok(proof.wire.is_some())
}
