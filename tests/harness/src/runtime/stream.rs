//! Streams and events.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use super::backend::Runtime;
use super::driver::{Driver, Handle, STREAM_NON_BLOCKING, call};
use crate::api::RawStream;
use crate::error::Result;

/// A queue of device work. On the host it is the NULL stream, whose work is done on return.
pub struct Stream {
    pub(super) runtime: Runtime,
    handle: Handle,
}

/// A point in a GPU stream.
pub struct Event {
    driver: Arc<Driver>,
    handle: Handle,
}

// SAFETY: both vendors let any thread use a stream.
unsafe impl Send for Stream {}
// SAFETY: both vendors lock a stream inside each call.
unsafe impl Sync for Stream {}
// SAFETY: both vendors let any thread use an event.
unsafe impl Send for Event {}

impl Runtime {
    /// A new stream on the current device, which does not order with the NULL stream.
    pub fn stream(&self) -> Result<Stream> {
        let mut stream = self.null_stream();
        if let Some(driver) = &self.driver {
            // SAFETY: the pointer is valid for the call.
            unsafe { call!(driver, stream_create(&mut stream.handle, STREAM_NON_BLOCKING)) }?;
        }
        Ok(stream)
    }

    pub fn null_stream(&self) -> Stream {
        Stream { runtime: self.clone(), handle: ptr::null_mut() }
    }

    /// A new event on the current GPU, with timing.
    pub fn event(&self) -> Result<Event> {
        let driver = self.gpu("events")?;
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is valid for the call.
        unsafe { call!(driver, event_create(&mut handle, 0)) }?;
        Ok(Event { driver: driver.clone(), handle })
    }
}

impl Stream {
    pub fn raw(&self) -> RawStream {
        self.handle
    }

    pub fn synchronize(&self) -> Result<()> {
        let Some(driver) = &self.runtime.driver else { return Ok(()) };
        // SAFETY: the stream is live.
        unsafe { call!(driver, stream_synchronize(self.handle)) }
    }

    /// Whether all work enqueued so far has finished.
    pub fn is_done(&self) -> Result<bool> {
        let Some(driver) = &self.runtime.driver else { return Ok(true) };
        let query = driver.stream_query;
        // SAFETY: the stream is live.
        driver.check_done(query.name, unsafe { (query.call)(self.handle) })
    }

    /// Makes this stream's later work wait for `event`.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: the stream and the event are live.
        unsafe { call!(event.driver, stream_wait_event(self.handle, event.handle, 0)) }
    }
}

impl Event {
    /// The `cudaEvent_t` or `hipEvent_t`.
    pub fn raw(&self) -> *mut c_void {
        self.handle
    }

    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the stream and the event are live.
        unsafe { call!(self.driver, event_record(self.handle, stream.handle)) }
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { call!(self.driver, event_synchronize(self.handle)) }
    }

    pub fn is_done(&self) -> Result<bool> {
        let query = self.driver.event_query;
        // SAFETY: the event is live.
        self.driver.check_done(query.name, unsafe { (query.call)(self.handle) })
    }

    /// The device's time from `start` to this event. Both must be done.
    pub fn since(&self, start: &Event) -> Result<Duration> {
        let mut millis = 0.0;
        // SAFETY: both events are live, and the pointer is valid for the call.
        unsafe { call!(self.driver, event_elapsed(&mut millis, start.handle, self.handle)) }?;
        Ok(Duration::try_from_secs_f64(f64::from(millis) / 1e3).unwrap_or_default())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Some(driver) = self.runtime.driver.as_ref().filter(|_| !self.handle.is_null()) {
            // SAFETY: the stream is destroyed once; work still in it runs to its end.
            _ = unsafe { call!(driver, stream_destroy(self.handle)) };
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is destroyed once.
        _ = unsafe { call!(self.driver, event_destroy(self.handle)) };
    }
}
