//! An open connection. Message `n` travels whole on stream `n` modulo the number of streams.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use oxccl_net::{
    Connection, Error, ErrorKind, Host, Key, Memory, MemoryKind, Recoveries, Request, Result,
};

use crate::framing::{Direction, Step};
use crate::interfaces::Interfaces;
use crate::settings::Settings;
use crate::stream::{DEPTH, Stream};
use crate::sys::PrivateSocket;
use crate::watch::{Rounds, Watch};
use crate::workers::Workers;

/// After this many attempts in vain, a stream joins the idle ones, which share one call a round.
const ATTEMPTS_BEFORE_IDLE: u32 = 256;

/// What moves a stream when its connection's thread does not.
pub struct Pollers {
    idle: Watch,
    rounds: Rounds,
    workers: Option<Workers>,
    large: usize,
}

impl Pollers {
    pub fn new(settings: Settings, host: Arc<dyn Host>) -> io::Result<Self> {
        let workers = (settings.threads > 0).then(|| Workers::new(settings.threads, host));
        let workers = workers.transpose()?;
        let large = if workers.is_some() { settings.large } else { usize::MAX };
        Ok(Self { idle: Watch::new()?, rounds: Rounds::default(), workers, large })
    }
}

/// A stream, and what only the connection's thread knows about it.
struct Driver {
    stream: Arc<Stream>,
    idle: bool,
    vain_attempts: u32,
    round: u64,
}

impl Driver {
    /// Advances the stream's requests before `end`.
    fn drive(&mut self, pollers: &Pollers, end: usize) {
        let stream = &self.stream;
        let before = stream.finished();
        if before >= end {
            return;
        }
        if self.idle && stream.watched.load(Acquire) && pollers.rounds.is_my_turn(&mut self.round) {
            pollers.idle.collect::<64>(false, |ready| ready.watched.store(false, Release));
        }
        if stream.watched.load(Acquire) {
            return;
        }
        self.idle = false;
        let mut stop = stream.pump(end, pollers.large);
        if stop == Some(Step::Declined) {
            if pollers.workers.as_ref().is_some_and(|workers| workers.adopt(stream)) {
                self.vain_attempts = 0;
                return;
            }
            stop = stream.pump(end, usize::MAX);
        }
        let in_vain = stop.is_some() && stream.finished() == before;
        self.vain_attempts = if in_vain { self.vain_attempts + 1 } else { 0 };
        if self.vain_attempts == ATTEMPTS_BEFORE_IDLE {
            (self.idle, self.vain_attempts) = (pollers.idle.arm(stream), 0);
        }
    }
}

pub struct TcpConnection {
    drivers: Vec<Driver>,
    pollers: Arc<Pollers>,
    posted: usize,
    /// By request, modulo the depth.
    in_flight: [bool; DEPTH],
}

impl TcpConnection {
    pub fn new(
        interfaces: &Interfaces,
        pollers: Arc<Pollers>,
        direction: Direction,
        sockets: Vec<PrivateSocket>,
    ) -> Self {
        let driver = |socket| {
            let link = name_link(interfaces, &socket, direction);
            let stream = Arc::new(Stream::new(socket, direction, link));
            Driver { stream, idle: false, vain_attempts: 0, round: 0 }
        };
        let drivers = sockets.into_iter().map(driver).collect();
        Self { drivers, pollers, posted: 0, in_flight: [false; DEPTH] }
    }

    fn drive_streams(&mut self, except: Option<usize>) {
        let streams = self.drivers.len();
        for (index, driver) in self.drivers.iter_mut().enumerate() {
            if Some(index) != except {
                driver.drive(&self.pollers, (self.posted + streams - 1 - index) / streams);
            }
        }
    }
}

fn name_link(interfaces: &Interfaces, socket: &PrivateSocket, direction: Direction) -> String {
    let [local, peer] = [socket.local_addr(), socket.peer_addr()].map(|it| it.ok()?.as_socket());
    let interface = local.and_then(|local| interfaces.name_of(local.ip()));
    let interface = interface.map_or(String::new(), |name| format!(" on {name}"));
    let ends = if direction == Direction::Out { [local, peer] } else { [peer, local] };
    let [from, to] = ends.map(|end| end.map_or("a closed socket".into(), |end| end.to_string()));
    format!("TCP link{interface} from {from} to {to}")
}

impl Connection for TcpConnection {
    unsafe fn register(&mut self, memory: Memory) -> Result<Key> {
        if memory.kind != MemoryKind::Host {
            let message = "TCP cannot reach GPU memory; stage it through host memory";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        Ok(Key(0))
    }

    unsafe fn deregister(&mut self, _: Key) -> Result<()> {
        Ok(())
    }

    unsafe fn post(&mut self, _: Key, address: usize, bytes: usize) -> Result<Option<Request>> {
        let (number, streams) = (self.posted, self.drivers.len());
        let driver = &mut self.drivers[number % streams];
        if driver.stream.direction == Direction::Out {
            driver.stream.check()?;
        }
        if std::mem::replace(&mut self.in_flight[number % DEPTH], true) {
            self.drive_streams(None);
            return Ok(None);
        }
        // SAFETY: `in_flight` bounds the queue, and the caller keeps the memory valid.
        unsafe { driver.stream.post(address, bytes) };
        self.posted += 1;
        if driver.stream.direction == Direction::Out {
            driver.drive(&self.pollers, number / streams + 1);
        }
        Ok(Some(Request(number)))
    }

    unsafe fn flush(&mut self, _: Key, _: usize, _: usize) -> Result<Option<Request>> {
        Ok(None)
    }

    unsafe fn test(&mut self, Request(number): Request) -> Result<Option<usize>> {
        let streams = self.drivers.len();
        let (own, index_in_stream) = (number % streams, number / streams);
        self.drivers[own].drive(&self.pollers, index_in_stream + 1);
        let outcome = self.drivers[own].stream.outcome(index_in_stream)?;
        if outcome.is_none() {
            // A caller may test just one request, while the peer waits for another.
            self.drive_streams(Some(own));
        }
        self.in_flight[number % DEPTH] = outcome.is_none();
        Ok(outcome)
    }

    fn read_ahead(&mut self) -> u64 {
        self.drivers.iter().map(|driver| driver.stream.read_ahead() as u64).sum()
    }

    fn recoveries(&self) -> Recoveries {
        let retries = self.drivers.iter().map(|driver| driver.stream.retransmissions()).sum();
        Recoveries { retries, failovers: 0 }
    }
}

impl Drop for TcpConnection {
    fn drop(&mut self) {
        for Driver { stream, .. } in &self.drivers {
            stream.close();
            self.pollers.idle.forget(stream);
            self.pollers.workers.iter().for_each(|workers| workers.forget(stream));
        }
    }
}
