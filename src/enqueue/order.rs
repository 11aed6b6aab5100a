//! Keeps a communicator's launches in the order of issue, across streams and graph replays.
//!
//! Two events stand for "all launches so far". An eager launch waits for both and records one anew.
//! A graph waits for both and records the other once for each replay, with nodes at its ends;
//! inside the graph, each launch follows the one before.

use std::any::Any;
use std::sync::Arc;

use crate::comm::Engine;
use crate::device::{Capture, Stream, Streams};
use crate::error::Result;
use crate::mem::launches::{Graph, Launches};

impl Launches {
    /// Makes `later` wait for what `earlier` holds now.
    pub fn chain(&self, streams: &dyn Streams, earlier: Stream, later: Stream) -> Result<()> {
        streams.record(&self.events.hand_over, earlier)?;
        streams.wait(later, &self.events.hand_over)
    }

    /// Makes `stream` wait for the launches so far. A capturing graph keeps `engine` alive.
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
            return streams.follow(stream, graph.latest_launch.unwrap_or(graph.wait));
        }
        let kept: Arc<dyn Any + Send + Sync> = Arc::new(engine.clone());
        streams.keep(capture, kept.clone())?;
        let (wait, record) = streams.event_nodes(capture, &self.events.replayed)?;
        let eager_wait = streams.wait_node(capture, &self.events.finished)?;
        streams.move_edge(capture, wait, None, eager_wait)?;
        history.ever_captured = true;
        history.graphs.retain(|graph| graph.alive.strong_count() > 0);
        let alive = Arc::downgrade(&kept);
        history.graphs.push(Graph { capture, alive, wait, record, latest_launch: None });
        streams.follow(stream, wait)
    }

    pub fn after_launch(
        &self,
        streams: &dyn Streams,
        stream: Stream,
        capture: Option<Capture>,
    ) -> Result<()> {
        let mut history = self.history.lock();
        if let Some(graph) = history.graphs.iter_mut().rfind(|it| Some(it.capture) == capture) {
            let launch = streams.last_node(stream)?;
            let previous = graph.latest_launch.replace(launch);
            return streams.move_edge(graph.capture, graph.record, previous, launch);
        }
        history.stream = Some(stream);
        streams.record(&self.events.finished, stream)
    }
}
