//! One rank's channels: which of them a pass of the proxy polls, and in what order.
//!
//! The hot channels are those that recent calls have used, and each pass polls them all. The cold
//! ones are swept. When one of those moves, the call is of a new kind, so all are hot until the
//! next.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::channel::Channel;
use super::net_fifo::FifoKey;
use super::sweep::Sweep;
use crate::algo::Placement;

/// A channel stays hot for so many calls. Time does not count: calls may be far apart.
const HOT_CALLS: u64 = 8;
const COLD_BATCH: usize = 8;
/// A chunk waits for others to be posted for about a tenth of its time on a 400 Gb/s wire.
const BYTES_A_NANOSECOND_OF_WAITING: u64 = 512;
const MOST_WAITS: usize = 8;

pub struct ChannelSet {
    rank: usize,
    placement: Arc<Placement>,
    all: Vec<Channel>,
    is_sorted: bool,
    /// Indices into `all`; the hot ones in rising order.
    hot: Vec<usize>,
    cold: Vec<usize>,
    sweep: Sweep,
    call: u64,
}

impl ChannelSet {
    pub fn new(rank: usize, placement: Arc<Placement>) -> Self {
        let (all, hot, cold, sweep) = Default::default();
        Self { rank, placement, all, is_sorted: true, hot, cold, sweep, call: 0 }
    }

    pub fn add(&mut self, mut channel: Channel) {
        channel.last_call = self.call;
        self.all.push(channel);
        self.is_sorted = false;
    }

    pub fn into_channels(self) -> Vec<Channel> {
        self.all
    }

    pub fn heat_all(&mut self) {
        self.cold.clear();
        self.hot.clear();
        self.hot.extend(0..self.all.len());
    }

    /// `call` counts the calls that kernels have begun.
    pub fn begin_call(&mut self, call: u64) {
        self.call = call;
        self.cold.extend(self.hot.extract_if(.., |&mut index| {
            let channel = &self.all[index];
            let is_needed = channel.is_busy() || channel.drain.has_begun();
            call.wrapping_sub(channel.last_call) > HOT_CALLS && !is_needed
        }));
    }

    /// Has `poll` advance each hot channel, and takes out those for which it gives `None`.
    /// Otherwise it says whether the channel moved.
    pub fn poll_hot(&mut self, mut poll: impl FnMut(&mut Channel) -> Option<bool>) -> Vec<Channel> {
        if !self.is_sorted {
            self.sort();
        }
        self.gather_sends();
        let mut ended = Vec::new();
        for &index in &self.hot {
            match poll(&mut self.all[index]) {
                Some(true) => self.all[index].last_call = self.call,
                Some(false) => {}
                None => ended.push(index),
            }
        }
        if ended.is_empty() {
            return Vec::new();
        }
        let mut indices = 0..;
        let has_ended =
            |_: &mut _| indices.next().is_some_and(|it| ended.binary_search(&it).is_ok());
        let ended = self.all.extract_if(.., has_ended).collect();
        self.heat_all();
        ended
    }

    /// Returns whether a cold channel has work, or has failed. The next pass takes that up.
    pub fn sweep_cold(&mut self, budget: Duration) -> bool {
        let woken = self.sweep.find(&mut self.cold, (COLD_BATCH, budget), |&mut index| {
            let channel = &mut self.all[index];
            match channel.net_fifo.key.sending {
                true => channel.look().is_some(),
                false => channel.advance().unwrap_or(true),
            }
        });
        let Some(at) = woken else { return false };
        self.all[self.cold[at]].last_call = self.call;
        self.heat_all();
        true
    }

    /// Senders first. Each rank starts with the peer after itself, so that ranks which send to many
    /// peers at once do not all queue at one receiver's port.
    fn sort(&mut self) {
        self.all.sort_by_cached_key(|channel| {
            let FifoKey { peer, class, sending } = channel.net_fifo.key;
            (!sending, class as u8, channel.index, self.placement.distance(self.rank, peer))
        });
        self.is_sorted = true;
        self.heat_all();
    }

    /// Looks for posted chunks until no more appear, so that those which a kernel posts together
    /// start in one pass, and so in order.
    fn gather_sends(&mut self) {
        let Self { all, hot, .. } = self;
        let senders = &hot[..hot.partition_point(|&index| all[index].net_fifo.key.sending)];
        let look = |all: &mut [Channel]| senders.iter().filter_map(|&it| all[it].look()).max();
        let Some(bytes) = look(all) else { return };
        let peer = |&index: &usize| all[index].net_fifo.key.peer;
        if senders.iter().all(|other| peer(other) == peer(&senders[0])) {
            return;
        }
        let wait = Duration::from_nanos(bytes / BYTES_A_NANOSECOND_OF_WAITING);
        for _ in 0..MOST_WAITS {
            let start = Instant::now();
            while look(all).is_none() {
                if start.elapsed() >= wait {
                    return;
                }
            }
        }
    }
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use std::sync::atomic::Ordering::{Relaxed, Release};
    use std::sync::atomic::{AtomicBool, AtomicUsize};
    use std::sync::{Arc, Mutex};

    use oxccl_net::{Connection, Key, Memory, Request, Result};

    use super::*;
    use crate::algo::Class;
    use crate::kernel_abi::{RemoteGeometry, remote_control};
    use crate::os::SharedFile;
    use crate::transport::net::net_fifo::{NetFifo, SlotMemory};
    use crate::transport::net::plugin::{NetBuffer, Pipe};

    const RANK: usize = 2;
    const GEOMETRY: RemoteGeometry = RemoteGeometry { channels: 2, slot_bytes: 1024 };

    #[derive(Default)]
    struct Wire {
        /// The peer and the channel of each send, as they start.
        sends: Mutex<Vec<(usize, u32)>>,
        tests: AtomicUsize,
        /// The next receive to be tested ends.
        has_message: AtomicBool,
    }

    struct FakeConnection(Arc<Wire>, FifoKey, u32);

    impl Connection for FakeConnection {
        unsafe fn register(&mut self, _: Memory) -> Result<Key> {
            Ok(Key(0))
        }

        unsafe fn deregister(&mut self, _: Key) -> Result<()> {
            Ok(())
        }

        unsafe fn post(&mut self, _: Key, _: usize, _: usize) -> Result<Option<Request>> {
            self.0.sends.lock().unwrap().extend(self.1.sending.then_some((self.1.peer, self.2)));
            Ok(Some(Request(0)))
        }

        unsafe fn flush(&mut self, _: Key, _: usize, _: usize) -> Result<Option<Request>> {
            Ok(None)
        }

        unsafe fn test(&mut self, _: Request) -> Result<Option<usize>> {
            self.0.tests.fetch_add(1, Relaxed);
            Ok((self.1.sending || self.0.has_message.swap(false, Relaxed)).then_some(0))
        }
    }

    fn link(set: &mut ChannelSet, wire: &Arc<Wire>, peer: usize, sending: bool) -> Arc<NetFifo> {
        let key = FifoKey { peer, class: Class::Bulk, sending };
        let fifo = Arc::new(NetFifo::new(key, GEOMETRY, SlotMemory::Own, None, 0).unwrap());
        let bytes = GEOMETRY.channel_bytes();
        for index in (0..GEOMETRY.channels).rev() {
            let slots = SharedFile::new("test", bytes).unwrap().map(0, bytes).unwrap();
            let buffer = NetBuffer::host(Arc::new(slots), 0, bytes as usize);
            let pipe = Pipe::new(Box::new(FakeConnection(wire.clone(), key, index)), buffer);
            set.add(Channel::new(fifo.clone(), index, pipe.unwrap(), 0));
        }
        fifo
    }

    /// `hosts` are by rank.
    fn set_of(hosts: impl ExactSizeIterator<Item = u32> + Clone) -> ChannelSet {
        ChannelSet::new(RANK, Placement::new(hosts).into())
    }

    fn post(fifo: &NetFifo) {
        for channel in 0..GEOMETRY.channels {
            fifo.control(channel)[remote_control::POSTED].fetch_add(1, Release);
        }
    }

    fn pass(set: &mut ChannelSet) {
        assert!(set.poll_hot(|channel| channel.advance().ok()).is_empty());
        set.sweep_cold(Duration::ZERO);
    }

    #[test]
    fn sends_start_with_the_next_rank_wherever_the_pass_was() {
        let wanted = [0, 1].map(|channel| [3, 4, 5, 6, 0, 1].map(|peer| (peer, channel))).concat();
        for (posts_at, calls) in (0..wanted.len()).flat_map(|at| [(at, 0), (at, 100)]) {
            let (mut set, wire) = (set_of(0..7), Arc::default());
            let fifos = [4, 0, 6, 3, 1, 5].map(|peer| link(&mut set, &wire, peer, true));
            pass(&mut set);
            let mut polled = 0..;
            set.poll_hot(|channel| {
                if polled.next() == Some(posts_at) {
                    fifos.iter().for_each(|fifo| post(fifo));
                }
                channel.advance().ok()
            });
            set.begin_call(calls);
            (0..3).for_each(|_| pass(&mut set));
            assert_eq!(*wire.sends.lock().unwrap(), wanted, "at {posts_at}, after {calls} calls");
        }
    }

    #[test]
    fn a_pass_polls_few_unused_channels_and_each_still_receives() {
        let (mut set, wire) = (set_of(0..35), Arc::<Wire>::default());
        let fifos = Vec::from_iter((3..35).map(|peer| link(&mut set, &wire, peer, false)));
        pass(&mut set);
        let arrived = |fifo: &Arc<NetFifo>| fifo.total(remote_control::POSTED, 0);
        for message in 1..=8 {
            set.begin_call(100 * message);
            wire.tests.store(0, Relaxed);
            pass(&mut set);
            assert_eq!(wire.tests.load(Relaxed), COLD_BATCH);
            wire.has_message.store(true, Relaxed);
            pass(&mut set);
            assert_eq!(fifos.iter().map(arrived).sum::<u64>(), message);
        }
        assert!(fifos.iter().all(|fifo| arrived(fifo) <= 2), "the sweep must move on");
    }
}
