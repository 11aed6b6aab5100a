//! Follows the calls that a rank's kernels report, and raises their events.
//!
//! The kernels number their collectives, and apart from those their launches of sends and receives.
//! Without graphs, those are the launches that were made, in order. With graphs, a call's signature
//! tells whether it is the next eager one, or which captured one is being replayed.

use std::collections::VecDeque;
use std::sync::Arc;

use super::abi::{self, EventHandle, KernelFields};
use super::operation::{Operation, Sequences};
use super::plugin::ProfilerContext;
use crate::health::{Health, TimedCall};
use crate::kernel_abi::{self, Traffic};

/// What the kernels time as one: a collective, or all sends and receives of a launch.
pub struct TimedWork {
    pub traffic: Traffic,
    /// A collective's signature, or the bytes of the sends and receives as the kernels add them up.
    pub key: u64,
    pub operations: Vec<Operation>,
}

struct AwaitedWork {
    work: TimedWork,
    /// Its number is greater than this.
    after: u64,
    /// Those of its operations' events that want kernel events, once they have been raised.
    parents: Option<Vec<EventHandle>>,
}

/// One of the two numberings.
#[derive(Default)]
struct WorkQueue {
    /// The number of the latest call whose events have begun.
    seen: u64,
    /// That call's kernel events, until it ends.
    running: Option<Vec<EventHandle>>,
    eager: VecDeque<AwaitedWork>,
    /// In the order of capture. A graph holds the other reference.
    captured: Vec<Arc<TimedWork>>,
    /// Where in `captured` the next replayed call is likely to be.
    cursor: usize,
}

pub struct KernelEvents {
    pub context: ProfilerContext,
    health: Arc<Health>,
    /// Plugins expect each vendor's own clock.
    nanoseconds_a_tick: u64,
    /// In ticks, and never 0, which plugins take for no time at all.
    latest_time: u64,
    sequences: Sequences,
    /// By `Traffic`.
    queues: [WorkQueue; 2],
    pub has_graphs: bool,
}

impl KernelEvents {
    pub fn new(context: ProfilerContext, health: Arc<Health>, nanoseconds_a_tick: u64) -> Self {
        let (sequences, queues) = Default::default();
        Self {
            context,
            health,
            nanoseconds_a_tick,
            latest_time: 1,
            sequences,
            queues,
            has_graphs: false,
        }
    }

    fn begun(&self, traffic: Traffic) -> u64 {
        match traffic {
            Traffic::Collectives => self.health.collectives_begun(),
            Traffic::P2p => self.health.p2p_begun(),
        }
    }

    /// Just before an eager launch. Once there are graphs, events wait for their kernel, so that all
    /// ranks give a call the same sequence number.
    pub fn expect(&mut self, launch: Vec<TimedWork>, wanted: u64) {
        let raised = (!self.has_graphs).then(|| self.raise(&Vec::from_iter(&launch), wanted));
        let mut raised = raised.into_iter().flatten();
        for work in launch {
            let (after, parents) = (self.begun(work.traffic), raised.next());
            self.queues[work.traffic as usize].eager.push_back(AwaitedWork {
                work,
                after,
                parents,
            });
        }
    }

    /// Just before a captured launch.
    pub fn expect_replays(&mut self, launch: &[Arc<TimedWork>]) {
        self.has_graphs = true;
        self.poll();
        for work in launch {
            let captured = &mut self.queues[work.traffic as usize].captured;
            // Only when it would grow, so that a long capture takes linear time.
            if captured.len() == captured.capacity() {
                captured.retain(|work| Arc::strong_count(work) > 1);
            }
            captured.push(work.clone());
        }
    }

    /// Raises a group event with those of the operations inside it. Returns each work's parents.
    fn raise(&mut self, launch: &[&TimedWork], wanted: u64) -> Vec<Vec<EventHandle>> {
        let Self { context, sequences, .. } = self;
        let has_any = launch.iter().any(|work| !work.operations.is_empty());
        let group =
            context.start(if has_any { wanted } else { 0 }, abi::GROUP, EventHandle::NULL, |_| {});
        let mut start =
            |operation: &Operation| operation.start((context, wanted), group, sequences);
        let mut events = Vec::from_iter(
            launch.iter().map(|work| Vec::from_iter(work.operations.iter().map(&mut start))),
        );
        events.iter().flatten().for_each(|&event| context.stop(event));
        context.stop(group);
        let is_parent =
            |event: &EventHandle| *event != EventHandle::NULL && wanted & abi::KERNEL_CHANNEL != 0;
        events.iter_mut().for_each(|events| events.retain(is_parent));
        events
    }

    fn raise_one(&mut self, work: &TimedWork) -> Vec<EventHandle> {
        self.raise(&[work], self.context.wanted()).concat()
    }

    /// Raises the events that are due. Returns whether there were any, or more are on their way.
    pub fn poll(&mut self) -> bool {
        self.follow(Traffic::Collectives) | self.follow(Traffic::P2p)
    }

    fn follow(&mut self, traffic: Traffic) -> bool {
        let (at, begun) = (traffic as usize, self.begun(traffic));
        let seen_before = self.queues[at].seen;
        loop {
            let seen = self.queues[at].seen;
            if let Some(running) = self.queues[at].running.take() {
                match self.health.timed_call(traffic, seen) {
                    Some(TimedCall { ended_ns: None, .. }) => {
                        self.queues[at].running = Some(running);
                        return true;
                    }
                    call => self.stop_kernel_events(&running, call.and_then(|call| call.ended_ns)),
                }
            }
            if seen >= begun {
                return seen != seen_before || !self.queues[at].eager.is_empty();
            }
            match self.health.timed_call(traffic, seen + 1) {
                Some(call) => {
                    let parents = self.parents_of(traffic, &call);
                    self.queues[at].running =
                        Some(self.start_kernel_events(&parents, Some(call.began_ns)));
                }
                // The latest call's entry may land after its number.
                None if seen + 1 == begun => return true,
                None => self.skip(traffic, seen + 1),
            }
            self.queues[at].seen += 1;
        }
    }

    fn parents_of(&mut self, traffic: Traffic, call: &TimedCall) -> Vec<EventHandle> {
        let key = match traffic {
            Traffic::Collectives => call.signature,
            Traffic::P2p => call.signature >> kernel_abi::P2P_BYTES_SHIFT,
        };
        let WorkQueue { eager, captured, cursor, .. } = &mut self.queues[traffic as usize];
        let is_it = |next: &AwaitedWork| {
            !self.has_graphs || next.work.key == key && next.after < call.number
        };
        if eager.front().is_some_and(is_it) {
            return self.take_eager(traffic);
        }
        let mut in_turn = (*cursor..*cursor + captured.len()).map(|index| index % captured.len());
        // A graph may have gone since its last replay, but a live one is likelier.
        let matches = |&index: &usize| captured[index].key == key;
        let is_live = |index: &usize| matches(index) && Arc::strong_count(&captured[*index]) > 1;
        let Some(index) = in_turn.clone().find(is_live).or_else(|| in_turn.find(matches)) else {
            return Vec::new();
        };
        let work = captured[index].clone();
        *cursor = index + 1;
        self.raise_one(&work)
    }

    fn take_eager(&mut self, traffic: Traffic) -> Vec<EventHandle> {
        let next = self.queues[traffic as usize].eager.pop_front();
        next.map(|next| next.parents.unwrap_or_else(|| self.raise_one(&next.work)))
            .unwrap_or_default()
    }

    /// Later calls have overwritten this one's times. Plugins hold an operation until its kernel
    /// event has come, so each eager one that it may have been gets one of no length.
    fn skip(&mut self, traffic: Traffic, number: u64) {
        while self.queues[traffic as usize].eager.front().is_some_and(|next| next.after < number) {
            let parents = self.take_eager(traffic);
            let events = self.start_kernel_events(&parents, None);
            self.stop_kernel_events(&events, None);
            if !self.has_graphs {
                break;
            }
        }
    }

    fn ticks(&mut self, nanoseconds: Option<u64>) -> u64 {
        self.latest_time =
            nanoseconds.map_or(self.latest_time, |it| (it / self.nanoseconds_a_tick).max(1));
        self.latest_time
    }

    fn start_kernel_events(
        &mut self,
        parents: &[EventHandle],
        began_ns: Option<u64>,
    ) -> Vec<EventHandle> {
        let (fields, kind) =
            (KernelFields { channel: 0, began: self.ticks(began_ns) }, abi::KERNEL_CHANNEL);
        parents
            .iter()
            .map(|&parent| self.context.start(kind, kind, parent, |it| it.kernel = fields))
            .collect()
    }

    fn stop_kernel_events(&mut self, events: &[EventHandle], ended_ns: Option<u64>) {
        let ended = self.ticks(ended_ns);
        for &event in events {
            self.context.record(event, abi::KERNEL_CHANNEL_STOP, Some(ended));
            self.context.stop(event);
        }
    }
}
