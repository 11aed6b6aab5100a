//! Moves the chunks that kernels ask for on one channel of a pooled link. `exec/pooled.h` is the
//! other side.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use super::fifo_channel::damaged;
use super::net_fifo::NetFifo;
use super::plugin::Pipe;
use super::registered::PipeSegments;
use crate::error::Result;
use crate::kernel_abi::{ASKED, DECLINED, IN_BUFFER, MAX_REQUESTS, WRAPS, remote_control};

pub struct PooledChannel {
    // Before `place`, so that the connection has closed when that tells the kernel so.
    pipe: Pipe,
    place: ChannelPlace,
    segments: PipeSegments,
    /// The request that the kernel will make next, and whether `look` has reported it.
    next: usize,
    has_seen_next: bool,
    /// The requests that the pipe has, each with whether it is on the application's buffer.
    started: VecDeque<(usize, bool)>,
    finished: u64,
    first_sequence: u64,
}

struct ChannelPlace {
    net_fifo: Arc<NetFifo>,
    index: u32,
}

impl ChannelPlace {
    fn word(&self, number: usize) -> &AtomicU64 {
        &self.net_fifo.control(self.index)[number]
    }

    fn request(&self, number: usize) -> &[AtomicU64] {
        self.net_fifo.request(self.index, number)
    }
}

impl Drop for ChannelPlace {
    fn drop(&mut self) {
        self.word(remote_control::EXPOSED).store(0, Release);
    }
}

impl PooledChannel {
    pub fn new(net_fifo: Arc<NetFifo>, index: u32, pipe: Pipe, first_sequence: u64) -> Self {
        Self {
            pipe,
            place: ChannelPlace { net_fifo, index },
            segments: PipeSegments::default(),
            next: 0,
            has_seen_next: false,
            started: VecDeque::with_capacity(MAX_REQUESTS),
            finished: 0,
            first_sequence,
        }
    }

    fn sending(&self) -> bool {
        self.place.net_fifo.key.sending
    }

    /// The state of the next request, once the kernel has made it.
    fn asked(&self) -> Option<u64> {
        let state = self.place.request(self.next)[0].load(Acquire);
        (state & ASKED != 0 && self.started.iter().all(|it| it.0 != self.next)).then_some(state)
    }

    fn is_exposed(&self) -> bool {
        self.started.iter().any(|it| it.1)
    }

    pub fn is_full(&self) -> bool {
        !self.sending() && !self.is_busy()
    }

    pub fn read_ahead(&mut self) -> bool {
        let landed = self.pipe.read_ahead().max(self.finished);
        self.place.word(remote_control::LANDED).swap(landed, Relaxed) != landed
    }

    pub fn has_unstarted(&self) -> bool {
        self.asked().is_some()
    }

    /// Only closing the connection takes a request back.
    pub fn is_withdrawn(&self) -> bool {
        self.is_exposed() && self.place.word(remote_control::WITHDRAWN).load(Relaxed) != 0
    }

    pub fn is_busy(&self) -> bool {
        !self.started.is_empty() || self.has_unstarted()
    }

    /// A buffer that is no longer registered also counts, as a chunk of no length.
    pub fn look(&mut self) -> Option<u64> {
        let fresh = self.asked().filter(|_| !std::mem::replace(&mut self.has_seen_next, true));
        let is_stale = self.started.is_empty() && self.segments.has_stale();
        fresh.map(|state| u64::from(state as u32)).or(is_stale.then_some(0))
    }

    pub fn advance(&mut self, may_start: bool) -> Result<bool> {
        let mut moved = false;
        while let Some(&(number, _)) = self.started.front()
            && self.pipe.poll()?.is_some()
        {
            self.started.pop_front();
            self.finished += 1;
            self.count();
            self.place.request(number)[0].store(0, Release);
            moved = true;
        }
        self.segments.remove_stale(&mut self.pipe)?;
        while let Some(state) = self.asked().filter(|_| may_start)
            && self.start(state)?
        {
            (self.has_seen_next, moved) = (false, true);
        }
        let exposed = self.place.word(remote_control::EXPOSED);
        if !self.is_exposed() && exposed.load(Relaxed) != 0 {
            exposed.store(0, Release);
        }
        Ok(moved)
    }

    /// False means: try again later.
    fn start(&mut self, state: u64) -> Result<bool> {
        let Self { pipe, place, segments, .. } = self;
        let (request, fifo) = (place.request(self.next), &place.net_fifo);
        let (at, bytes, is_in_buffer) =
            (request[1].load(Relaxed), state as u32, state & IN_BUFFER != 0);
        let following = if state & WRAPS != 0 { 0 } else { self.next + 1 };
        if bytes > fifo.geometry.slot_bytes || following == MAX_REQUESTS {
            return Err(damaged("request", state));
        }
        let (buffer, offset) = if is_in_buffer {
            let range = at..at.saturating_add(bytes.into());
            let Some(found) = fifo
                .buffers()
                .and_then(|all| segments.find(all, range, pipe, (fifo.key.peer, fifo.key.sending)))
            else {
                request[0].store(DECLINED, Release);
                return Ok(true);
            };
            // The kernel sets its word before it reads this one, so at least one sees the other's.
            place.word(remote_control::EXPOSED).store(1, Relaxed);
            fence(SeqCst);
            if place.word(remote_control::WITHDRAWN).load(Relaxed) != 0 {
                return Ok(false);
            }
            found
        } else {
            (0, at as usize)
        };
        if fifo.key.sending {
            fifo.flush_for_nic();
        }
        if !pipe.post_in(buffer, offset, bytes as usize)? {
            return Ok(false);
        }
        self.started.push_back((self.next, is_in_buffer));
        self.next = following;
        self.count();
        Ok(true)
    }

    /// Keeps a FIFO's counters for the watchdog. A chunk that was asked for is as good as taken.
    fn count(&self) {
        let freed = self.first_sequence.wrapping_add(self.finished);
        let unfinished = if self.sending() { self.started.len() as u64 } else { 0 };
        self.place.word(remote_control::FREED).store(freed, Relaxed);
        self.place.word(remote_control::POSTED).store(freed.wrapping_add(unfinished), Relaxed);
    }
}
