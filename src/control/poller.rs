//! Sleeping on descriptors.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd, poll};

use crate::error::{Error, Result};

/// Says whether any descriptor is ready.
pub fn wait(descriptors: &mut [PollFd], longest: Duration) -> bool {
    poll(descriptors, Timespec::try_from(longest).ok().as_ref()).is_ok_and(|ready| ready > 0)
}

/// Wakes a thread that sleeps on descriptors.
pub struct Waker(OwnedFd);

impl Waker {
    pub fn new() -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        eventfd(0, flags).map(Self).map_err(|cause| Error::system("open an eventfd", cause))
    }

    pub fn ring(&self) {
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    pub fn watch(&self) -> PollFd<'_> {
        PollFd::new(&self.0, PollFlags::IN)
    }
}

/// What an event is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    Waker,
    Listeners,
    /// A connection in the acceptor or at a meeting, by its number.
    Caller(u64),
    /// The line to another process, by [`Key::line_of`].
    ControlConnection(u64),
}

const LINE: u64 = 1 << 63;

impl Key {
    pub fn line_of(address: &super::ServerAddress) -> u64 {
        address.name() | LINE
    }

    fn pack(self) -> u64 {
        match self {
            Self::Waker => 0,
            Self::Listeners => 1,
            Self::Caller(number) => number + 2,
            Self::ControlConnection(key) => key,
        }
    }

    fn unpack(data: u64) -> Self {
        match data {
            0 => Self::Waker,
            1 => Self::Listeners,
            LINE.. => Self::ControlConnection(data),
            _ => Self::Caller(data - 2),
        }
    }
}

/// Edge-triggered: whoever is told of a socket reads it dry. Keys may be stale.
pub struct Poller {
    epoll: OwnedFd,
    pub bell: Waker,
}

impl Poller {
    pub fn new() -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)
            .map_err(|cause| Error::system("open an epoll descriptor", cause))?;
        let poller = Self { epoll, bell: Waker::new()? };
        poller.watch(&poller.bell.0, Key::Waker)?;
        Ok(poller)
    }

    /// Does nothing for a socket that is watched already.
    pub fn watch(&self, socket: impl AsFd, key: Key) -> Result<()> {
        use epoll::EventFlags as Flags;
        let room = if key == Key::Waker { Flags::empty() } else { Flags::OUT };
        let data = epoll::EventData::new_u64(key.pack());
        match epoll::add(&self.epoll, socket, data, Flags::IN | Flags::ET | room) {
            Ok(()) | Err(rustix::io::Errno::EXIST) => Ok(()),
            Err(cause) => Err(Error::system("watch a socket", cause)),
        }
    }

    pub fn forget(&self, socket: impl AsFd) {
        let _ = epoll::delete(&self.epoll, socket);
    }

    pub fn wait(&self, until: Option<Instant>) -> Vec<Key> {
        // Old kernels take whole milliseconds in an `int`.
        let longest = until.map(|until| until.saturating_duration_since(Instant::now()));
        let longest = longest.and_then(|it| it.min(Duration::from_secs(3600)).try_into().ok());
        let mut events = Vec::with_capacity(256);
        let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), longest.as_ref());
        events.iter().map(|event: &epoll::Event| Key::unpack(event.data.u64())).collect()
    }
}
