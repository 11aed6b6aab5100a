//! Keeps a communicator's launches in the order of issue, across streams and graph replays.
//!
//! Two events stand for "all launches so far". An eager launch waits for both and records one anew.
//! A graph waits for both and records the other once for each replay, with nodes at its ends;
//! inside the graph, each launch follows the one before.

use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;

use super::engine::Engine;
use crate::device::{Capture, Event, Node, Stream, Streams};
use crate::error::Result;

pub struct Events {
    finished: Event,
    /// Apart from `finished`, which HIP takes for passed once its last stream is destroyed.
    replayed: Event,
    /// Recorded and waited for at once, to make one stream follow another.
    hand_over: Event,
}

impl Events {
    pub fn have_passed(&self, streams: &dyn Streams) -> Result<bool> {
        Ok(streams.has_passed(&self.finished)? && streams.has_passed(&self.replayed)?)
    }
}

pub struct Order {
    events: Arc<Events>,
    history: Mutex<History>,
}

#[derive(Default)]
struct History {
    /// The stream of the latest eager launch.
    stream: Option<Stream>,
    /// Once set, a replay may have run at any time.
    ever_captured: bool,
    graphs: Vec<Graph>,
}

struct Graph {
    capture: Capture,
    /// Owned by the graph.
    hold: Weak<Arc<Engine>>,
    wait: Node,
    record: Node,
    latest: Option<Node>,
}

impl Order {
    pub fn new(streams: &dyn Streams) -> Result<Self> {
        let event = || streams.event();
        let events = Events { finished: event()?, replayed: event()?, hand_over: event()? };
        Ok(Self { events: Arc::new(events), history: Mutex::default() })
    }

    pub fn events(&self) -> Arc<Events> {
        self.events.clone()
    }

    /// Whether a graph that holds one of these launches is alive, or is being captured.
    pub fn has_graphs(&self) -> bool {
        self.history.lock().graphs.iter().any(|graph| graph.hold.strong_count() > 0)
    }

    /// Makes `later` wait for what `earlier` holds now.
    pub fn chain(&self, streams: &dyn Streams, earlier: Stream, later: Stream) -> Result<()> {
        streams.record(&self.events.hand_over, earlier)?;
        streams.wait(later, &self.events.hand_over)
    }

    /// Makes `stream` wait for the earlier launches of `engine`, whose order this is.
    pub fn before_launch(
        &self,
        engine: &Arc<Engine>,
        streams: &dyn Streams,
        stream: Stream,
        capture: Option<Capture>,
    ) -> Result<()> {
        let mut history = self.history.lock();
        let Some(capture) = capture else {
            let same = history.stream == Some(stream) && stream != Stream::PER_THREAD;
            if history.ever_captured {
                streams.wait(stream, &self.events.replayed)?;
            } else if same {
                return Ok(());
            }
            return streams.wait(stream, &self.events.finished);
        };
        if let Some(graph) = history.graphs.iter().rfind(|graph| graph.capture == capture) {
            return streams.follow(stream, graph.latest.unwrap_or(graph.wait));
        }
        let hold = Arc::new(engine.clone());
        streams.keep(capture, hold.clone())?;
        let (wait, record) = streams.event_nodes(capture, &self.events.replayed)?;
        streams.move_edge(
            capture,
            wait,
            None,
            streams.wait_node(capture, &self.events.finished)?,
        )?;
        history.ever_captured = true;
        history.graphs.retain(|graph| graph.hold.strong_count() > 0);
        history.graphs.push(Graph {
            capture,
            hold: Arc::downgrade(&hold),
            wait,
            record,
            latest: None,
        });
        streams.follow(stream, wait)
    }

    pub fn after_launch(
        &self,
        streams: &dyn Streams,
        stream: Stream,
        capture: Option<Capture>,
    ) -> Result<()> {
        let mut history = self.history.lock();
        if let Some(graph) = history.graphs.iter_mut().rfind(|graph| Some(graph.capture) == capture)
        {
            let launch = streams.last_node(stream)?;
            return streams.move_edge(
                graph.capture,
                graph.record,
                graph.latest.replace(launch),
                launch,
            );
        }
        history.stream = Some(stream);
        streams.record(&self.events.finished, stream)
    }
}
