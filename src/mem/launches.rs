//! One rank's launches on a GPU: whether they have ended, and whether a graph may repeat them.
//! `enqueue/order.rs` keeps this up to date.

use std::any::Any;
use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

use crate::device::{Capture, Device, Event, GraphRecord, Stream, Streams};
use crate::error::Result;
use crate::health::Health;

/// For how long a rank with graphs must have begun no call to count as idle, where only that can
/// tell.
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
    /// Recorded by each eager launch.
    pub finished: Event,
    /// Recorded after the last launch of each replay. It is not always safe to query.
    pub replayed: Event,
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
    /// The addresses of the registrations that it keeps.
    pub kept: HashSet<usize>,
}

impl History {
    pub fn graph_of(&mut self, capture: Capture) -> Option<&mut Graph> {
        self.graphs.iter_mut().rfind(|graph| graph.capture == capture.id)
    }
}

impl Events {
    pub(super) fn have_passed(&self, device: &dyn Device) -> Result<bool> {
        let Some(streams) = device.streams() else { return Ok(true) };
        Ok(streams.has_passed(&self.finished)? && streams.has_passed(&self.replayed)?)
    }
}

impl Launches {
    pub(super) fn new(
        device: Arc<dyn Device>,
        streams: &dyn Streams,
        health: Arc<Health>,
    ) -> Result<Self> {
        let (finished, replayed) = (streams.launch_event()?, streams.launch_event()?);
        let events = Arc::new(Events { finished, replayed, chain: streams.chain_event()? });
        let (history, begun) = (Mutex::default(), Mutex::new((0, Instant::now())));
        Ok(Self { device, health, events, history, begun })
    }

    pub(super) fn have_ended(&self) -> Result<bool> {
        self.events.have_passed(&*self.device)
    }

    /// The same for the reaper, beside which a graph may be replayed at any time. Where the runtime
    /// cannot then be asked, replays are judged by the words that their kernels write. That may
    /// miss one, but a graph holds all that its replays use, and on such a runtime a free holds up
    /// nothing.
    pub(super) fn are_seen_to_have_ended(&self) -> Result<bool> {
        let streams = self.device.streams().filter(|it| !it.can_query_beside_replays());
        let Some(streams) = streams.filter(|_| self.are_in_graphs()) else {
            return self.have_ended();
        };
        let (activity, mut begun) = (self.health.activity(), self.begun.lock());
        if begun.0 != activity.begun {
            *begun = (activity.begun, Instant::now());
        }
        let is_quiet = begun.1.elapsed() >= QUIET_FOR && !activity.expecting;
        Ok(is_quiet && streams.has_passed(&self.events.finished)?)
    }

    /// Whether a graph that holds one of them is alive, or is being captured.
    pub(super) fn are_in_graphs(&self) -> bool {
        self.history.lock().graphs.iter().any(|graph| graph.alive.strong_count() > 0)
    }
}
