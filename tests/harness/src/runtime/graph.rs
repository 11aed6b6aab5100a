//! Capturing a stream's work in a graph, and replaying it.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use super::driver::{Driver, Handle, call};
use super::stream::Stream;
use crate::error::{Error, Result};

/// Which threads may make calls that are unsafe during a capture, such as allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CaptureMode {
    /// No thread may.
    Global = 0,
    /// Any but the capturing thread may.
    ThreadLocal = 1,
    /// Any thread may.
    Relaxed = 2,
}

impl CaptureMode {
    pub const ALL: [Self; 3] = [Self::Global, Self::ThreadLocal, Self::Relaxed];
}

/// Captured work, ready to launch. Drop it before its communicator, which NCCL waits for.
pub struct Graph {
    driver: Arc<Driver>,
    definition: Handle,
    executable: Handle,
}

// SAFETY: any thread may use a graph, one at a time.
unsafe impl Send for Graph {}

impl Stream {
    /// Records what `enqueue` puts on this stream, without running it.
    pub fn capture<E: From<Error>>(
        &self,
        mode: CaptureMode,
        enqueue: impl FnOnce() -> Result<(), E>,
    ) -> Result<Graph, E> {
        let driver = self.runtime.gpu("graphs")?;
        let null = ptr::null_mut();
        let mut graph = Graph { driver: driver.clone(), definition: null, executable: null };
        // SAFETY: the stream is live.
        unsafe { call!(driver, begin_capture(self.raw(), mode as c_int)) }?;
        let enqueued = enqueue();
        // SAFETY: the stream is live, and the pointer is valid for the call.
        let ended = unsafe { call!(driver, end_capture(self.raw(), &mut graph.definition)) };
        // The capture is ended first in any case, or the stream would stay unusable.
        enqueued?;
        ended?;
        // SAFETY: the definition is live, and the pointer is valid for the call.
        unsafe { call!(driver, graph_instantiate(&mut graph.executable, graph.definition, 0)) }?;
        Ok(graph)
    }
}

impl Graph {
    /// Enqueues one replay. The buffers that were captured must still exist.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the graph and the stream are live.
        unsafe { call!(self.driver, graph_launch(self.executable, stream.raw())) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if !self.executable.is_null() {
            // SAFETY: it is destroyed once; a replay in flight runs to its end.
            _ = unsafe { call!(self.driver, graph_exec_destroy(self.executable)) };
        }
        if !self.definition.is_null() {
            // SAFETY: it is destroyed once.
            _ = unsafe { call!(self.driver, graph_destroy(self.definition)) };
        }
    }
}
