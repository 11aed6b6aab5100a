//! GIN's proxy: takes the descriptors that kernels post, hands them to the put transport, and tells
//! the kernels what is complete. It runs on that transport's thread.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use rustix_futex_sync::Mutex;

use super::descriptor::{self, USED_WORDS};
use super::gin_memory::GinLayout;
use crate::error::{Error, Result};
use crate::health::Health;
use crate::mem::WindowId;
use crate::os::Mapping;
use crate::transport::net::put::{Put, PutActivity, PutClient, PutData, PutSignal, WindowPlace};

type Submit<'a> = &'a mut dyn FnMut(Put, u64) -> Result<()>;

struct TakenSlot {
    is_complete: bool,
    counter: Option<u32>,
}

#[derive(Default)]
struct GinQueue {
    /// Kernels see this count, so it passes an operation only once all before it are complete.
    completed: u32,
    taken: VecDeque<TakenSlot>,
}

impl GinQueue {
    fn next(&self) -> u32 {
        self.completed.wrapping_add(self.taken.len() as u32)
    }
}

pub struct GinQueues {
    layout: GinLayout,
    host: Arc<Mapping>,
    signals: WindowId,
    /// The rank of each context's first queue.
    first_peer: usize,
    queues: Vec<GinQueue>,
    /// Nothing more is sent: the device communicator has ended, or something has failed.
    is_stopped: bool,
}

impl GinQueues {
    pub fn new(layout: GinLayout, host: Arc<Mapping>, signals: WindowId, rank: usize) -> Self {
        let queues = (0..layout.queues()).map(|_| GinQueue::default()).collect();
        let first_peer = rank % layout.shape.stride as usize;
        Self { layout, host, signals, first_peer, queues, is_stopped: false }
    }

    pub fn stop(&mut self) {
        self.is_stopped = true;
    }

    /// Whether all that kernels have posted is complete, or never will be.
    pub fn is_settled(&self) -> bool {
        let is_empty = |(index, queue): (usize, &GinQueue)| {
            let next = &self.host.words()[self.layout.slot_word(index, queue.next())];
            queue.taken.is_empty() && next.load(Relaxed) & 1 == 0
        };
        self.is_stopped || self.queues.iter().enumerate().all(is_empty)
    }

    /// Empties a queue's next slot, if a kernel has written all of it.
    fn take(&self, index: usize) -> Option<[u64; USED_WORDS]> {
        let queue = &self.queues[index];
        let slot = &self.host.words()[self.layout.slot_word(index, queue.next())..];
        let first = slot[0].load(Acquire);
        // A kernel that ignores the room in its queue gets no more of it.
        if first & 1 == 0 || queue.taken.len() == self.layout.shape.depth as usize {
            return None;
        }
        let slot = &slot[..descriptor::written_words(first)];
        if slot.iter().any(|word| word.load(Acquire) & 1 == 0) {
            return None;
        }
        let words = std::array::from_fn(|at| slot[at].load(Relaxed));
        slot.iter().for_each(|word| word.store(0, Relaxed));
        Some(words)
    }

    /// Returns whether there was anything to take.
    fn poll(&mut self, submit: Submit) -> Result<bool> {
        let mut is_busy = false;
        for index in 0..self.queues.len() {
            while let Some(words) = self.take(index) {
                self.start(index, &words, submit)?;
                is_busy = true;
            }
        }
        Ok(is_busy)
    }

    fn start(&mut self, index: usize, words: &[u64; USED_WORDS], submit: Submit) -> Result<()> {
        let shape = &self.layout.shape;
        let (context, place) = (index / shape.peers as usize, index % shape.peers as usize);
        let peer = self.first_peer + place * shape.stride as usize;
        let blame = |error: Error| {
            error.within(format_args!("a kernel's GIN call to rank {peer} on context {context}"))
        };
        let queue = &mut self.queues[index];
        let token = (index as u64) << 32 | u64::from(queue.next());
        let signals =
            WindowPlace { window: self.signals, offset: self.layout.signal_bytes_before(context) };
        let decoded = descriptor::decode(words, shape, signals);
        let counter = decoded.as_ref().ok().and_then(|operation| operation.counter);
        queue.taken.push_back(TakenSlot { is_complete: false, counter });
        match decoded.map(|operation| (operation.data, operation.signal)).map_err(blame)? {
            (PutData::None, PutSignal::None) => self.complete(token),
            (data, signal) => submit(Put { peer, data, signal }, token).map_err(blame)?,
        }
        Ok(())
    }

    fn complete(&mut self, token: u64) {
        let index = (token >> 32) as usize;
        let queue = &mut self.queues[index];
        let at = (token as u32).wrapping_sub(queue.completed);
        let Some(slot) = queue.taken.get_mut(at as usize) else { return };
        slot.is_complete = true;
        if let Some(counter) = slot.counter {
            let context = index / self.layout.shape.peers as usize;
            self.host.words()[self.layout.counter_word(context, counter)].fetch_add(1, Release);
        }
        while queue.taken.front().is_some_and(|slot| slot.is_complete) {
            queue.taken.pop_front();
            queue.completed = queue.completed.wrapping_add(1);
        }
        self.publish(index);
    }

    /// Also releases the emptied slots to the kernels that fill them next.
    fn publish(&self, index: usize) {
        let count = |at: usize| self.queues.get(at).map_or(0, |it| u64::from(it.completed));
        let pair = count(index & !1) | count(index | 1) << 32;
        self.host.words()[self.layout.completed_word(index)].store(pair, Release);
    }

    /// Counts all that is posted as complete, and sends none of it.
    fn discard(&mut self) {
        for index in 0..self.queues.len() {
            let queue = &mut self.queues[index];
            *queue = GinQueue { completed: queue.next(), taken: VecDeque::new() };
            while self.take(index).is_some() {
                self.queues[index].completed = self.queues[index].completed.wrapping_add(1);
            }
            self.publish(index);
        }
    }
}

/// After an abort. NCCL's kernels wait for room in a queue without looking at the abort flag, so the
/// queues are emptied for as long as kernels can reach them.
pub fn discard_while_mapped(queues: &Mutex<GinQueues>) {
    while Arc::strong_count(&queues.lock().host) > 1 {
        queues.lock().discard();
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub struct GinClient {
    pub queues: Arc<Mutex<GinQueues>>,
    pub health: Arc<Health>,
}

impl GinClient {
    /// What has failed never counts as complete, so a kernel that waits for it holds its stream.
    fn fail(&self, error: Error) {
        self.queues.lock().stop();
        self.health.fail(error);
    }
}

impl PutClient for GinClient {
    fn poll(&mut self, submit: Submit) -> PutActivity {
        let mut queues = self.queues.lock();
        if queues.is_stopped {
            return PutActivity::Ended;
        }
        let polled = queues.poll(submit);
        drop(queues);
        match polled {
            Ok(true) => PutActivity::Busy,
            Ok(false) => PutActivity::Idle,
            Err(error) => {
                self.fail(error);
                PutActivity::Ended
            }
        }
    }

    fn complete(&mut self, token: u64, outcome: Result<()>) {
        let mut queues = self.queues.lock();
        match outcome {
            _ if queues.is_stopped => {}
            Ok(()) => queues.complete(token),
            Err(error) => {
                drop(queues);
                self.fail(error.within("a kernel's GIN call cannot finish"));
            }
        }
    }
}

impl Drop for GinClient {
    fn drop(&mut self) {
        self.queues.lock().stop();
    }
}
