//! Keeps a communicator's launches in the order of issue, across streams and graph replays.
//!
//! Two events stand for all launches so far. An eager launch waits for both, unless its stream does
//! so anyway, and records one anew. In each replay a graph waits for both before its first launch,
//! and records the other after its last; inside the graph, each launch follows the one before.

use std::any::Any;
use std::collections::HashSet;
use std::sync::Arc;

use super::work_list::WorkList;
use crate::comm::Engine;
use crate::device::{Capture, Stream, Streams};
use crate::error::Result;
use crate::mem::launches::{Events, Graph, Launches};
use crate::mem::{GraphHold, Registration, watch_graph};

impl Launches {
    /// Makes `stream` wait for the launches so far. A capturing graph keeps `engine` alive.
    pub fn before_launch(
        &self,
        engine: &Arc<Engine>,
        streams: &dyn Streams,
        stream: Stream,
        capture: Option<Capture>,
    ) -> Result<()> {
        let (mut history, Events { finished, replayed, .. }) = (self.history.lock(), &*self.events);
        let Some(capture) = capture else {
            let same = history.stream == Some(stream) && stream != Stream::PER_THREAD;
            if history.ever_captured {
                streams.wait(stream, replayed)?;
            }
            return if same { Ok(()) } else { streams.wait(stream, finished) };
        };
        let wait =
            || [finished, replayed].iter().try_for_each(|it| streams.wait_in_graph(capture, it));
        if let Some(graph) = history.graph_of(capture) {
            return graph.record.as_ref().map_or_else(wait, |it| streams.follow(capture, it));
        }
        let kept: Arc<dyn Any + Send + Sync> = Arc::new(engine.clone());
        streams.keep(capture, kept.clone())?;
        history.ever_captured = true;
        history.graphs.retain(|graph| graph.alive.strong_count() > 0);
        let alive = Arc::downgrade(&kept);
        history.graphs.push(Graph {
            capture: capture.id,
            alive,
            record: None,
            kept: HashSet::new(),
        });
        wait()
    }

    /// After [`Self::before_launch`]. The graph keeps each once, however many of its calls use it.
    pub fn keep_in_graph(
        &self,
        streams: &dyn Streams,
        capture: Capture,
        registration: &Arc<Registration>,
    ) -> Result<()> {
        let (mut history, address) = (self.history.lock(), Arc::as_ptr(registration).addr());
        let kept = history.graph_of(capture).map(|graph| &mut graph.kept);
        if !kept.as_ref().is_some_and(|kept| kept.contains(&address)) {
            streams.keep(capture, Arc::new(GraphHold(registration.clone())))?;
            kept.map(|kept| kept.insert(address));
        }
        Ok(())
    }

    /// After [`Self::before_launch`]. A replay is to fail once the buffers of `work` are freed.
    pub fn watch_buffers(self: &Arc<Self>, capture: Capture, work: &WorkList) {
        let alive = self.history.lock().graph_of(capture).map(|graph| graph.alive.clone());
        alive.inspect(|alive| watch_graph(self, alive, &work.collectives, &work.registrations));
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
        let (mut history, Events { finished, replayed, .. }) = (self.history.lock(), &*self.events);
        let Some(capture) = capture else {
            history.stream = Some(stream);
            return if led { Ok(()) } else { streams.record(finished, stream) };
        };
        if let Some(Graph { record, .. }) = history.graph_of(capture) {
            *record = Some(streams.record_in_graph(capture, replayed, record.take(), led)?);
        }
        Ok(())
    }
}
