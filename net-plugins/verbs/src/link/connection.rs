//! The connection that callers hold. They share its end with the event thread.

use std::sync::Arc;

use oxccl_net::{Connection, Error, ErrorKind, Key, Memory, Recoveries, Request, Result};
use rustix_futex_sync::Mutex;

use super::event_thread::{EventThread, SharedEnd, service};
use super::io::VerbsIo;
use crate::fork::LeakInChild;
use crate::protocol::{End, Ticket};

struct OwnedEnd {
    end: Arc<SharedEnd>,
    event_thread: Arc<EventThread>,
}

/// Releases everything now, even if the event thread is about to look at it.
impl Drop for OwnedEnd {
    fn drop(&mut self) {
        if let Some(mut end) = self.end.lock().take() {
            end.send_disconnect(None);
        }
    }
}

pub struct VerbsConnection(LeakInChild<OwnedEnd>);

impl VerbsConnection {
    pub fn new(end: End<VerbsIo>, event_thread: Arc<EventThread>) -> Self {
        let end = Arc::new(Mutex::new(Some(end)));
        Self(LeakInChild::new(OwnedEnd { end, event_thread }))
    }

    fn with<T>(&self, act: impl FnOnce(&mut End<VerbsIo>) -> Result<T>) -> Result<T> {
        let closed = || Err(Error::new(ErrorKind::Internal, "the connection is closed"));
        self.0.end.lock().as_mut().map_or_else(closed, act)
    }

    /// # Safety
    /// The memory and the scratch must outlive the registration.
    unsafe fn register_on_rails(&self, memory: Memory, scratch: Option<Memory>) -> Result<Key> {
        self.with(|end| {
            // SAFETY: as the caller promises.
            let (key, retired) = unsafe { end.io.register(memory, scratch) }?;
            retired.into_iter().for_each(|(rail, cause)| end.close(rail, cause));
            Ok(key)
        })
    }

    /// The caller services the connection until it is open, and from then on the event thread does.
    pub fn try_open(&self) -> Result<bool> {
        // Once a rail is up, the offers of deferred rails are left for the event thread to read.
        let mut open = self.with(|end| {
            end.tick(end.io.fabric.opened_at.elapsed());
            end.is_open()
        })?;
        if !open {
            service(&self.0.end, |_, _| ());
            open = self.with(|end| end.is_open())?;
        }
        if open {
            self.0.event_thread.adopt(&self.0.end);
        }
        Ok(open)
    }
}

fn request(ticket: Ticket) -> Request {
    match ticket {
        Ticket::Message(sequence) => Request((sequence as usize) << 1),
        Ticket::Flush(id) => Request((id as usize) << 1 | 1),
    }
}

fn ticket(Request(number): Request) -> Ticket {
    match number & 1 {
        0 => Ticket::Message(number as u64 >> 1),
        _ => Ticket::Flush((number >> 1) as u32),
    }
}

impl Connection for VerbsConnection {
    unsafe fn register(&mut self, memory: Memory) -> Result<Key> {
        // SAFETY: as the caller promises.
        unsafe { self.register_on_rails(memory, None) }
    }

    unsafe fn register_with_scratch(&mut self, memory: Memory, scratch: Memory) -> Result<Key> {
        // SAFETY: as the caller promises.
        unsafe { self.register_on_rails(memory, Some(scratch)) }
    }

    unsafe fn deregister(&mut self, key: Key) -> Result<()> {
        self.with(|end| {
            end.io.deregister(key);
            Ok(())
        })
    }

    unsafe fn post(&mut self, key: Key, address: usize, bytes: usize) -> Result<Option<Request>> {
        self.with(|end| Ok(end.post(end.io.span(key, address, bytes)?)?.map(request)))
    }

    unsafe fn flush(&mut self, key: Key, address: usize, bytes: usize) -> Result<Option<Request>> {
        self.with(|end| {
            if bytes == 0 || !end.io.needs_flush(key) {
                return Ok(None);
            }
            Ok(Some(request(end.flush(end.io.span(key, address, bytes)?)?)))
        })
    }

    unsafe fn test(&mut self, request: Request) -> Result<Option<usize>> {
        self.with(|end| Ok(end.test(ticket(request))?.map(|bytes| bytes as usize)))
    }

    fn recoveries(&self) -> Recoveries {
        self.with(|end| Ok(end.recoveries())).unwrap_or_default()
    }
}
