//! Sleeping on descriptors.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd, poll};

use crate::error::{Error, Result};
use crate::os;

/// Says whether any descriptor is ready.
pub fn wait(descriptors: &mut [PollFd], longest: Duration) -> bool {
    poll(descriptors, Timespec::try_from(longest).ok().as_ref()).is_ok_and(|ready| ready > 0)
}

/// Wakes a thread that sleeps on descriptors.
pub struct Waker(OwnedFd);

impl Waker {
    pub fn new() -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        os::open_descriptor(|| eventfd(0, flags))
            .map(Self)
            .map_err(|cause| Error::system("open an eventfd", cause))
    }

    pub fn wake(&self) {
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    pub fn reset(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    pub fn watch(&self) -> PollFd<'_> {
        PollFd::new(&self.0, PollFlags::IN)
    }
}

/// What an event is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKey {
    Waker,
    Listeners,
    /// A connection in the acceptor or at a rendezvous, by its number.
    Accepted(u64),
    /// The control connection to another process, by [`EventKey::connection_to`].
    Connection(u64),
}

const CONNECTION_BIT: u64 = 1 << 63;

impl EventKey {
    pub fn connection_to(address: &super::ServerAddress) -> u64 {
        address.name() | CONNECTION_BIT
    }

    fn pack(self) -> u64 {
        match self {
            Self::Waker => 0,
            Self::Listeners => 1,
            Self::Accepted(number) => number + 2,
            Self::Connection(key) => key,
        }
    }

    fn unpack(data: u64) -> Self {
        match data {
            0 => Self::Waker,
            1 => Self::Listeners,
            CONNECTION_BIT.. => Self::Connection(data),
            _ => Self::Accepted(data - 2),
        }
    }
}

/// Edge-triggered, so a ready socket must be read until it would block. Keys may be stale.
pub struct Poller {
    epoll: OwnedFd,
    pub waker: Waker,
}

impl Poller {
    pub fn new() -> Result<Self> {
        let epoll = os::open_descriptor(|| epoll::create(epoll::CreateFlags::CLOEXEC))
            .map_err(|cause| Error::system("open an epoll descriptor", cause))?;
        let poller = Self { epoll, waker: Waker::new()? };
        poller.watch(&poller.waker.0, EventKey::Waker)?;
        Ok(poller)
    }

    /// Does nothing for a socket that is watched already.
    pub fn watch(&self, socket: impl AsFd, key: EventKey) -> Result<()> {
        use epoll::EventFlags as Flags;
        let room = if key == EventKey::Waker { Flags::empty() } else { Flags::OUT };
        let data = epoll::EventData::new_u64(key.pack());
        match epoll::add(&self.epoll, socket, data, Flags::IN | Flags::ET | room) {
            Ok(()) | Err(rustix::io::Errno::EXIST) => Ok(()),
            Err(cause) => Err(Error::system("watch a socket", cause)),
        }
    }

    pub fn forget(&self, socket: impl AsFd) {
        let _ = epoll::delete(&self.epoll, socket);
    }

    pub fn wait(&self, until: Option<Instant>) -> Vec<EventKey> {
        // Old kernels take whole milliseconds in an `int`.
        let longest = until.map(|until| until.saturating_duration_since(Instant::now()));
        let longest = longest.and_then(|it| it.min(Duration::from_secs(3600)).try_into().ok());
        let mut events = Vec::with_capacity(256);
        let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), longest.as_ref());
        events.iter().map(|event: &epoll::Event| EventKey::unpack(event.data.u64())).collect()
    }
}
