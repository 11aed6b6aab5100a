//! One rank's launches on a GPU: whether they have ended, and whether a graph may repeat them.
//! `enqueue/order.rs` keeps this up to date.

use std::any::Any;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

use crate::device::{Capture, Device, Event, GraphRecord, Stream, Streams};
use crate::error::Result;
use crate::health::Health;

/// For how long a rank with graphs must have begun no call before the reaper asks for its event.
const QUIET_FOR: Duration = Duration::from_millis(2);

pub struct Launches {
    pub(super) device: Arc<dyn Device>,
    pub(super) health: Arc<Health>,
    pub events: Arc<Events>,
    pub history: Mutex<History>,
    /// The kernels' count of what they have begun, and when it was first seen at that.
    begun: Mutex<(u64, Instant)>,
}

pub struct Events {
    /// Recorded by each eager launch, and after the last launch of each replay.
    pub latest: Event,
    /// For [`Streams::chain`].
    pub chain: Event,
}

#[derive(Default)]
pub struct History {
    /// The stream of the latest eager launch.
    pub stream: Option<Stream>,
    /// Once set, a replay may have run at any time.
    pub ever_captured: bool,
    pub graphs: Vec<Graph>,
}

pub struct Graph {
    /// The id of its capture.
    pub capture: u64,
    /// Lives for as long as the graph or a copy of it does.
    pub alive: Weak<dyn Any + Send + Sync>,
    /// After the rank's latest launch in the graph.
    pub record: Option<GraphRecord>,
}

impl History {
    pub fn graph_of(&mut self, capture: Capture) -> Option<&mut Graph> {
        self.graphs.iter_mut().rfind(|graph| graph.capture == capture.id)
    }
}

impl Events {
    pub(super) fn have_passed(&self, device: &dyn Device) -> Result<bool> {
        device.streams().map_or(Ok(true), |streams| streams.has_passed(&self.latest))
    }
}

impl Launches {
    pub(super) fn new(
        device: Arc<dyn Device>,
        streams: &dyn Streams,
        health: Arc<Health>,
    ) -> Result<Self> {
        let events =
            Arc::new(Events { latest: streams.launch_event()?, chain: streams.chain_event()? });
        let (history, begun) = (Mutex::default(), Mutex::new((0, Instant::now())));
        Ok(Self { device, health, events, history, begun })
    }

    pub(super) fn have_ended(&self) -> Result<bool> {
        self.events.have_passed(&*self.device)
    }

    /// The same for the reaper, which may be told no for a moment longer. Up to HIP 7.2 a replay
    /// records an event without its lock, so a rank that is replaying is judged by its kernels' count.
    pub(super) fn are_seen_to_have_ended(&self) -> Result<bool> {
        if self.are_in_graphs() {
            let (now, mut begun) = (self.health.activity().begun, self.begun.lock());
            if begun.0 != now {
                *begun = (now, Instant::now());
            }
            if begun.1.elapsed() < QUIET_FOR {
                return Ok(false);
            }
        }
        self.have_ended()
    }

    /// Whether a graph that holds one of them is alive, or is being captured.
    pub(super) fn are_in_graphs(&self) -> bool {
        self.history.lock().graphs.iter().any(|graph| graph.alive.strong_count() > 0)
    }
}
