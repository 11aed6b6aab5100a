//! One rank's launches on a GPU: whether they have ended, and whether a graph may repeat them.
//! `enqueue/order.rs` keeps this up to date.

use std::any::Any;
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;

use crate::device::{Capture, Device, Event, Node, Stream, Streams};
use crate::error::Result;
use crate::health::Health;

pub struct Launches {
    pub(super) device: Arc<dyn Device>,
    pub(super) health: Arc<Health>,
    pub events: Arc<Events>,
    pub history: Mutex<History>,
}

pub struct Events {
    /// Recorded after each eager launch.
    pub finished: Event,
    /// Recorded at the end of each replay. One event cannot serve both, because HIP reports an
    /// event as passed once the stream that last recorded it is destroyed.
    pub replayed: Event,
    /// Recorded and waited for at once, to make one stream follow another.
    pub hand_over: Event,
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
    pub capture: Capture,
    /// Lives for as long as the graph or a copy of it does.
    pub alive: Weak<dyn Any + Send + Sync>,
    /// The nodes before and after the rank's launches in the graph.
    pub wait: Node,
    pub record: Node,
    pub latest_launch: Option<Node>,
}

impl Events {
    pub(super) fn new(streams: &dyn Streams) -> Result<Self> {
        let event = || streams.event();
        Ok(Self { finished: event()?, replayed: event()?, hand_over: event()? })
    }

    pub(super) fn have_passed(&self, device: &dyn Device) -> Result<bool> {
        let Some(streams) = device.streams() else { return Ok(true) };
        Ok(streams.has_passed(&self.finished)? && streams.has_passed(&self.replayed)?)
    }
}

impl Launches {
    pub(super) fn have_ended(&self) -> Result<bool> {
        self.events.have_passed(&*self.device)
    }

    /// Whether a graph that holds one of them is alive, or is being captured.
    pub(super) fn are_in_graphs(&self) -> bool {
        self.history.lock().graphs.iter().any(|graph| graph.alive.strong_count() > 0)
    }
}
