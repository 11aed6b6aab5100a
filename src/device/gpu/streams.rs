//! A GPU's events, and the graphs that its streams are being captured into.
//!
//! Streams are the application's, and vouched for at the API boundary. Graphs and nodes come from
//! the runtime, and stay valid while the capture lasts.

use std::any::Any;
use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use super::api::{self, RawHandle, call, get};
use super::device::Gpu;
use crate::device::{Capture, Event, Node, Region, Stream, Streams};
use crate::error::{Error, Result};

type GraphPayload = Arc<dyn Any + Send + Sync>;

fn handle(event: &Event) -> RawHandle {
    event.0.address as RawHandle
}

unsafe extern "C" fn drop_owner(owner: *mut c_void) {
    // SAFETY: the runtime passes back, once, the box that `keep` gave it.
    drop(unsafe { Box::from_raw(owner.cast::<GraphPayload>()) });
}

impl Streams for Gpu {
    fn stream(&self) -> Result<Region> {
        // SAFETY: the region destroys the stream once.
        unsafe {
            let flags = api::STREAM_NON_BLOCKING;
            let stream = self.binding.with_relaxed(|api| get!(api.create_stream(flags)))?;
            Ok(self.region(stream as u64, move |api| call!(api.destroy_stream(stream))))
        }
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        // SAFETY: see the module.
        self.binding.with_relaxed_here(|api| unsafe { call!(api.synchronize(stream.0)) })
    }

    fn event(&self) -> Result<Event> {
        // SAFETY: the region destroys the event once.
        unsafe {
            let flags = api::EVENT_DISABLE_TIMING;
            let event = self.binding.with_relaxed(|api| get!(api.create_event(flags)))?;
            Ok(Event(self.region(event as u64, move |api| call!(api.destroy_event(event)))))
        }
    }

    fn record(&self, event: &Event, stream: Stream) -> Result<()> {
        self.record_foreign(handle(event), stream)
    }

    fn record_foreign(&self, event: usize, stream: Stream) -> Result<()> {
        // SAFETY: see the module.
        self.binding.with(|api| unsafe { call!(api.record_event(event, stream.0)) })
    }

    fn wait(&self, stream: Stream, event: &Event) -> Result<()> {
        let wait = || {
            // SAFETY: see the module.
            self.binding.with(|api| unsafe {
                let code = (api.wait_event.call)(stream.0, handle(event), 0);
                let outcome = api.check(api.wait_event.name, code);
                if code != api::CAPTURE_ISOLATION {
                    return outcome;
                }
                // HIP refuses once the event's stream has begun a capture, so the host must wait.
                self.binding.with_relaxed(|api| call!(api.await_event(handle(event))))
            })
        };
        if stream == Stream::PER_THREAD { wait() } else { self.binding.keeping_last_error(wait) }
    }

    fn has_passed(&self, event: &Event) -> Result<bool> {
        if !self.binding.is_alive() {
            return Ok(true);
        }
        self.binding.with_relaxed(|api| {
            // SAFETY: the event is ours, and its device has not been reset.
            match unsafe { (api.query_event.call)(handle(event)) } {
                api::NOT_READY => Ok(false),
                code => api.check(api.query_event.name, code).map(|()| true),
            }
        })
    }

    fn capture(&self, stream: Stream) -> Result<Option<Capture>> {
        let (mut status, mut id, mut graph, nodes, count) = (0, 0, 0, null_mut(), null_mut());
        // SAFETY: see the module; the pointers are to locals.
        self.binding.with(|api| unsafe {
            call!(api.capture_info(stream.0, &mut status, &mut id, &mut graph, nodes, count))
        })?;
        match status {
            api::CAPTURE_STATUS_NONE => Ok(None),
            api::CAPTURE_STATUS_ACTIVE => Ok(Some(Capture { id, graph })),
            _ => Err(Error::usage(
                "an earlier error invalidated the stream's capture; end it and capture again",
            )),
        }
    }

    fn last_node(&self, stream: Stream) -> Result<Node> {
        let (mut status, mut id, mut graph, mut nodes, mut count) = (0, 0, 0, null(), 0);
        // SAFETY: see the module; the list stays valid until the next call on the stream.
        self.binding.with(|api| unsafe {
            call!(api.capture_info(
                stream.0,
                &mut status,
                &mut id,
                &mut graph,
                &mut nodes,
                &mut count
            ))?;
            match count {
                1 => Ok(Node(*nodes)),
                _ => Err(Error::usage(
                    "another thread used the stream during the call; give each its own",
                )),
            }
        })
    }

    fn follow(&self, stream: Stream, node: Node) -> Result<()> {
        // SAFETY: see the module.
        self.binding.with(|api| unsafe {
            call!(api.update_capture(stream.0, &node.0, 1, api::ADD_DEPENDENCIES))
        })
    }

    fn event_nodes(&self, capture: Capture, event: &Event) -> Result<(Node, Node)> {
        let wait = self.wait_node(capture, event)?;
        // SAFETY: see the module.
        self.binding.with(|api| unsafe {
            Ok((wait, Node(get!(api.add_record_node(capture.graph, null(), 0, handle(event)))?)))
        })
    }

    fn wait_node(&self, capture: Capture, event: &Event) -> Result<Node> {
        // SAFETY: see the module.
        self.binding.with(|api| unsafe {
            get!(api.add_wait_node(capture.graph, null(), 0, handle(event))).map(Node)
        })
    }

    fn move_edge(&self, capture: Capture, node: Node, old: Option<Node>, new: Node) -> Result<()> {
        self.binding.keeping_last_error(|| {
            // SAFETY: see the module.
            self.binding.with(|api| unsafe {
                if let Some(old) = old {
                    // A graph that allocates memory refuses this, and the edge is only redundant.
                    let _ = call!(api.remove_edges(capture.graph, &old.0, &node.0, 1));
                }
                call!(api.add_edges(capture.graph, &new.0, &node.0, 1))
            })
        })
    }

    fn keep(&self, capture: Capture, owner: GraphPayload) -> Result<()> {
        // SAFETY: see the module. The object takes the box, and the graph takes the object.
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
