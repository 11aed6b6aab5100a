//! One socket and its queue of requests, which the connection's thread or a worker moves.

use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use oxccl_net::{Error, ErrorKind, Result};
use rustix_futex_sync::Mutex;

use crate::framing::{Direction, Fault, Reader, Step, Writer};
use crate::sys::{self, PrivateSocket};

/// How many requests may be in flight.
pub const DEPTH: usize = 64;

#[derive(Default)]
struct Slot {
    address: AtomicUsize,
    /// The size that was posted, and once it has finished the message's length.
    bytes: AtomicUsize,
}

enum Framing {
    Out(Writer),
    In(Reader),
}

struct Pipe {
    socket: PrivateSocket,
    framing: Framing,
}

/// The queue is outside the lock, so that posting and testing never wait for a worker.
pub struct Stream {
    pub direction: Direction,
    /// Set while a [`crate::watch::Watch`] has it, when the connection's thread leaves it alone.
    pub watched: AtomicBool,
    slots: [Slot; DEPTH],
    posted: AtomicUsize,
    finished: AtomicUsize,
    retransmissions: AtomicU64,
    failure: OnceLock<Error>,
    pipe: Mutex<Option<Pipe>>,
    link: String,
}

impl Stream {
    pub fn new(socket: PrivateSocket, direction: Direction, link: String) -> Self {
        let framing = match direction {
            Direction::Out => Framing::Out(Writer::default()),
            Direction::In => Framing::In(Reader::new()),
        };
        Self {
            direction,
            watched: AtomicBool::new(false),
            slots: std::array::from_fn(|_| Slot::default()),
            posted: AtomicUsize::new(0),
            finished: AtomicUsize::new(0),
            retransmissions: AtomicU64::new(0),
            failure: OnceLock::new(),
            pipe: Mutex::new(Some(Pipe { socket, framing })),
            link,
        }
    }

    /// # Safety
    /// One thread posts at a time, and the request [`DEPTH`] before this one has finished. The
    /// memory is the stream's until the request finishes or the stream is closed.
    pub unsafe fn post(&self, address: usize, bytes: usize) {
        let number = self.posted.load(Relaxed);
        let slot = &self.slots[number % DEPTH];
        // A slice may not begin at null, even if it is empty.
        slot.address.store(if bytes == 0 { 1 } else { address }, Relaxed);
        slot.bytes.store(bytes, Relaxed);
        self.posted.store(number + 1, Release);
    }

    pub fn finished(&self) -> usize {
        self.finished.load(Acquire)
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// The length of the message, if it has finished. A later failure does not undo that.
    pub fn outcome(&self, number: usize) -> Result<Option<usize>> {
        let health = self.check();
        if number < self.finished() {
            return Ok(Some(self.slots[number % DEPTH].bytes.load(Relaxed)));
        }
        health.map(|()| None)
    }

    /// Moves the requests before `end`, declining messages of `large` bytes or more. If it stops
    /// short of that for a reason other than a failure, it gives the reason.
    pub fn pump(&self, end: usize, large: usize) -> Option<Step> {
        let mut pipe = self.pipe.lock();
        let Pipe { socket, framing } = pipe.as_mut().filter(|_| self.failure.get().is_none())?;
        for number in self.finished.load(Relaxed)..end.min(self.posted.load(Acquire)) {
            let slot = &self.slots[number % DEPTH];
            let (address, bytes) = (slot.address.load(Relaxed), slot.bytes.load(Relaxed));
            let memory = std::ptr::slice_from_raw_parts_mut(address as *mut u8, bytes);
            let step = match framing {
                // SAFETY: `post` vouched for it until `close`, which waits for the lock.
                Framing::Out(writer) => writer.step(socket.as_fd(), unsafe { &*memory }, large),
                // SAFETY: as above.
                Framing::In(reader) => reader.step(socket.as_fd(), unsafe { &mut *memory }, large),
            };
            match step {
                Ok(Step::Finished(length)) => slot.bytes.store(length, Relaxed),
                Ok(stop) => return Some(stop),
                Err(fault) => {
                    _ = self.failure.set(self.explain(fault));
                    return None;
                }
            }
            self.finished.store(number + 1, Release);
        }
        None
    }

    /// Returns how many messages have arrived whole, for a posted receive or not.
    pub fn read_ahead(&self) -> usize {
        let mut pipe = self.pipe.lock();
        let Some(Pipe { socket, framing: Framing::In(reader) }) = pipe.as_mut() else { return 0 };
        let held = reader.read_ahead(socket.as_fd());
        if held > 0 {
            // The socket may never again look readable.
            self.watched.store(false, Release);
        }
        self.finished() + held
    }

    /// As last read if a worker has the socket, since the caller must not wait for that.
    pub fn retransmissions(&self) -> u64 {
        if let Some(Some(pipe)) = self.pipe.try_lock().as_deref() {
            self.retransmissions.store(sys::retransmissions(pipe.socket.as_fd()), Relaxed);
        }
        self.retransmissions.load(Relaxed)
    }

    /// `None` once it is closed.
    pub fn with_socket<T>(&self, action: impl FnOnce(&PrivateSocket) -> T) -> Option<T> {
        self.pipe.lock().as_ref().map(|pipe| action(&pipe.socket))
    }

    /// Nothing touches posted memory after this. For some minutes the kernel still delivers what it
    /// has taken, because a sender never has unread input, which would turn the close into a reset.
    pub fn close(&self) {
        self.pipe.lock().take();
    }

    fn explain(&self, fault: Fault) -> Error {
        use rustix::io::Errno;
        let gone = "the peer has ended, or closed its communicator; see its log";
        let (kind, cause) = match fault {
            Fault::Closed => (ErrorKind::Remote, format!("closed: {gone}")),
            Fault::Socket(error @ (Errno::CONNRESET | Errno::PIPE)) => {
                (ErrorKind::Remote, format!("{error}: {gone}"))
            }
            Fault::Socket(
                error @ (Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::NETDOWN),
            ) => (ErrorKind::Remote, format!("{error}: check the link and the peer's host")),
            Fault::Socket(error) => (ErrorKind::System, error.to_string()),
            Fault::TooLong { message, receive } => (
                ErrorKind::InvalidUsage,
                format!(
                    "a message of {message} bytes met a receive of {receive}; \
                     check that the ranks make the same calls with the same settings"
                ),
            ),
        };
        Error::new(kind, format!("{}: {cause}", self.link))
    }
}
