//! Waits on many streams with one call.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix_futex_sync::Mutex;

use crate::framing::Direction;
use crate::stream::Stream;

/// Lets things that are polled in turn share one system call a round.
#[derive(Default)]
pub struct Rounds(AtomicU64);

impl Rounds {
    /// Whether nobody has had a turn since this asker last asked.
    pub fn is_my_turn(&self, seen: &mut u64) -> bool {
        let mine = self.0.load(Relaxed) == *seen;
        *seen = if mine { self.0.fetch_add(1, Relaxed) + 1 } else { self.0.load(Relaxed) };
        mine
    }
}

pub struct Watch {
    epoll: OwnedFd,
    streams: Mutex<HashMap<u64, Arc<Stream>>>,
}

/// Never zero. If it is reused, a stale event costs its new owner one needless attempt.
fn token(stream: &Arc<Stream>) -> u64 {
    Arc::as_ptr(stream) as u64
}

impl Watch {
    pub fn new() -> io::Result<Self> {
        let epoll = oxccl_net::open_descriptor(|| epoll::create(CreateFlags::CLOEXEC))?;
        Ok(Self { epoll, streams: Mutex::default() })
    }

    /// Makes every wait end at once while `waker` is readable.
    pub fn interrupt_on(&self, waker: impl AsFd) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, waker, EventData::new_u64(0), EventFlags::IN)?)
    }

    /// Has the stream reported once when it can move. If that fails, it is left unwatched.
    pub fn arm(&self, stream: &Arc<Stream>) -> bool {
        let flags = match stream.direction {
            Direction::Out => EventFlags::OUT | EventFlags::ONESHOT,
            Direction::In => EventFlags::IN | EventFlags::ONESHOT,
        };
        let data = EventData::new_u64(token(stream));
        stream.watched.store(true, Release);
        // Under the stream's lock, so that a closed stream is never listed again.
        let armed = stream.with_socket(|socket| {
            self.streams.lock().entry(token(stream)).or_insert_with(|| stream.clone());
            epoll::modify(&self.epoll, socket, data, flags)
                .or_else(|_| epoll::add(&self.epoll, socket, data, flags))
        });
        let armed = matches!(armed, Some(Ok(())));
        if !armed {
            stream.watched.store(false, Release);
        }
        armed
    }

    /// Follows the stream's closing.
    pub fn forget(&self, stream: &Arc<Stream>) {
        self.streams.lock().remove(&token(stream));
    }

    /// Hands over at most `N` streams that can move.
    pub fn collect<const N: usize>(&self, block: bool, mut ready: impl FnMut(Arc<Stream>)) {
        let mut events = [const { MaybeUninit::uninit() }; N];
        let at_once = (!block).then(Timespec::default);
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, at_once.as_ref()) else {
            return;
        };
        for event in events {
            let stream = self.streams.lock().get(&{ event.data }.u64()).cloned();
            stream.map(&mut ready);
        }
    }
}
