//! Keeps a communicator's launches in the order of issue, across streams and graph replays.
//!
//! One event stands for all launches so far. An eager launch waits for it, unless its stream does
//! so anyway, and records it anew. A graph does both once in each replay, around its launches;
//! inside the graph, each launch follows the one before.

use std::any::Any;
use std::sync::Arc;

use crate::comm::Engine;
use crate::device::{Capture, Stream, Streams};
use crate::error::Result;
use crate::mem::launches::{Graph, Launches};

impl Launches {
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
            let follows = same && !history.ever_captured;
            return if follows { Ok(()) } else { streams.wait(stream, &self.events.latest) };
        };
        if let Some(graph) = history.graph_of(capture) {
            return match &graph.record {
                Some(record) => streams.follow(capture, record),
                None => streams.wait_in_graph(capture, &self.events.latest),
            };
        }
        let kept: Arc<dyn Any + Send + Sync> = Arc::new(engine.clone());
        streams.keep(capture, kept.clone())?;
        history.ever_captured = true;
        history.graphs.retain(|graph| graph.alive.strong_count() > 0);
        let alive = Arc::downgrade(&kept);
        history.graphs.push(Graph { capture: capture.id, alive, record: None });
        streams.wait_in_graph(capture, &self.events.latest)
    }

    /// `led` says that the launch succeeded with this rank as its first member. An eager one has
    /// then recorded this rank's event already.
    pub fn after_launch(
        &self,
        streams: &dyn Streams,
        stream: Stream,
        capture: Option<Capture>,
        led: bool,
    ) -> Result<()> {
        let (mut history, event) = (self.history.lock(), &self.events.latest);
        let Some(capture) = capture else {
            history.stream = Some(stream);
            return if led { Ok(()) } else { streams.record(event, stream) };
        };
        if let Some(Graph { record, .. }) = history.graph_of(capture) {
            *record = Some(streams.record_in_graph(capture, event, record.take(), led)?);
        }
        Ok(())
    }
}
