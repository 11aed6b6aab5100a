//! A GPU's streams and events. Streams are the application's, and vouched for at the API boundary.
//!
//! HIP remembers the stream of an event's last `hipEventRecord`. Once that stream is being captured
//! it refuses a wait for the event, and a query spoils the capture; once the stream is gone, it
//! takes the event for passed. So a launch event is recorded only with a kernel, or by a graph.

use std::any::Any;
use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use super::api::{self, call, get};
use super::device::Gpu;
use super::graphs::GraphEditor;
use crate::device::{Capture, Device, Event, GraphRecord, Launch, Region, Stream, Streams};
use crate::error::{Error, Result};

type GraphPayload = Arc<dyn Any + Send + Sync>;

unsafe extern "C" fn drop_owner(owner: *mut c_void) {
    // SAFETY: the runtime passes back, once, the box that `keep` gave it.
    drop(unsafe { Box::from_raw(owner.cast::<GraphPayload>()) });
}

impl Gpu {
    fn event(&self, flags: c_uint) -> Result<Event> {
        // SAFETY: the region destroys the event once.
        unsafe {
            let flags = flags | api::EVENT_DISABLE_TIMING;
            let event = self.binding.with_relaxed(|api| get!(api.create_event(flags)))?;
            Ok(Event(self.region(event as u64, move |api| call!(api.destroy_event(event)))))
        }
    }

    fn edit<T>(&self, capture: Capture, work: impl FnOnce(GraphEditor) -> Result<T>) -> Result<T> {
        self.binding.with(|_| work(GraphEditor { gpu: self, capture }))
    }
}

impl Streams for Gpu {
    fn stream(&self) -> Result<Region> {
        // SAFETY: the region destroys the stream once.
        unsafe {
            let flags = api::STREAM_NON_BLOCKING;
            let stream = self.binding.with_relaxed(|api| get!(api.create_stream(flags, 0)))?;
            Ok(self.region(stream as u64, move |api| call!(api.destroy_stream(stream))))
        }
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        // SAFETY: see the module.
        self.binding.with_relaxed_here(|api| unsafe { call!(api.synchronize(stream.0)) })
    }

    fn synchronize_all(&self) -> Result<()> {
        // SAFETY: it takes nothing.
        self.binding.with_relaxed(|api| unsafe { call!(api.synchronize_all()) })
    }

    fn chain(&self, event: &Event, earlier: Stream, later: Stream) -> Result<()> {
        self.record_foreign(event.handle(), earlier)?;
        self.wait(later, event)
    }

    fn chain_event(&self) -> Result<Event> {
        self.event(0)
    }

    fn record_foreign(&self, event: usize, stream: Stream) -> Result<()> {
        // SAFETY: see the module.
        self.binding.with(|api| unsafe { call!(api.record_event(event, stream.0)) })
    }

    /// Later kernels on this device need no flush of the caches, and the host has `write_back`.
    fn launch_event(&self) -> Result<Event> {
        self.event(self.binding.driver.hip.as_ref().map_or(0, |_| api::HIP_EVENT_WITHOUT_FLUSH))
    }

    fn record(&self, event: &Event, stream: Stream) -> Result<()> {
        match self.binding.driver.hip {
            Some(_) => self.launch(&Launch::EMPTY, stream, Some(event)),
            None => self.record_foreign(event.handle(), stream),
        }
    }

    fn wait(&self, stream: Stream, event: &Event) -> Result<()> {
        // SAFETY: see the module.
        self.binding.with(|api| unsafe { call!(api.wait_event(stream.0, event.handle(), 0)) })
    }

    fn has_passed(&self, event: &Event) -> Result<bool> {
        if !self.binding.is_alive() {
            return Ok(true);
        }
        self.binding.with_relaxed(|api| {
            // SAFETY: the event is ours, and its device has not been reset.
            match unsafe { (api.query_event.call)(event.handle()) } {
                api::NOT_READY => Ok(false),
                code => api.check(api.query_event.name, code).map(|()| true),
            }
        })
    }

    fn can_query_beside_replays(&self) -> bool {
        self.binding.driver.api.vendor.locks_events_in_replays()
    }

    /// Waiting for a kernel makes HIP write back the whole device's cache.
    fn write_back(&self) -> Result<()> {
        self.binding.driver.hip.as_ref().map_or(Ok(()), |_| self.run(&Launch::EMPTY))
    }

    fn capture(&self, stream: Stream) -> Result<Option<Capture>> {
        let (mut status, mut id, mut graph, nodes, count) = (0, 0, 0, null_mut(), null_mut());
        // SAFETY: see the module; the pointers are to locals.
        self.binding.with(|api| unsafe {
            call!(api.capture_info(stream.0, &mut status, &mut id, &mut graph, nodes, count))
        })?;
        match status {
            api::CAPTURE_STATUS_NONE => Ok(None),
            api::CAPTURE_STATUS_ACTIVE => Ok(Some(Capture { id, graph, stream })),
            _ => Err(Error::usage(
                "an earlier error invalidated the stream's capture; end it and capture again",
            )),
        }
    }

    fn wait_in_graph(&self, capture: Capture, event: &Event) -> Result<()> {
        self.edit(capture, |editor| editor.wait(event))
    }

    fn follow(&self, capture: Capture, record: &GraphRecord) -> Result<()> {
        self.edit(capture, |editor| editor.follow(record.end))
    }

    fn record_in_graph(
        &self,
        capture: Capture,
        event: &Event,
        earlier: Option<GraphRecord>,
        after_kernel: bool,
    ) -> Result<GraphRecord> {
        self.edit(capture, |editor| match &self.binding.driver.hip {
            Some(hip) => editor.record_in_line(&hip.linear, event, earlier, after_kernel),
            None => editor.record_as_leaf(event, earlier),
        })
    }

    fn keep(&self, capture: Capture, owner: GraphPayload) -> Result<()> {
        // SAFETY: the capture keeps its graph valid. The object takes the box, and the graph takes
        // the object.
        self.binding.with(|api| unsafe {
            let owner = Box::into_raw(Box::new(owner)).cast();
            let object =
                get!(api.create_user_object(owner, drop_owner, 1, api::USER_OBJECT_NO_SYNC))
                    .inspect_err(|_| drop_owner(owner))?;
            call!(api.retain_user_object(capture.graph, object, 1, api::USER_OBJECT_MOVE))
                .inspect_err(|_| drop(call!(api.release_user_object(object, 1))))
        })
    }
}
