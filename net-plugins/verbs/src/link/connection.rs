//! The connection that callers hold. They share its end with the keeper.

use std::sync::Arc;

use oxccl_net::{Connection, Error, ErrorKind, Key, Memory, Request, Result};
use rustix_futex_sync::Mutex;

use super::keeper::{Keeper, SharedEnd, tend};
use super::wire::VerbsWire;
use crate::protocol::{End, Ticket};
use crate::unforked::Unforked;

struct Owner {
    end: Arc<SharedEnd>,
    keeper: Arc<Keeper>,
}

/// Releases everything now, even if the keeper is about to look at it.
impl Drop for Owner {
    fn drop(&mut self) {
        if let Some(mut end) = self.end.lock().take() {
            end.say_farewell(None);
        }
    }
}

pub struct VerbsConnection(Unforked<Owner>);

impl VerbsConnection {
    pub fn new(end: End<VerbsWire>, keeper: Arc<Keeper>) -> Self {
        let end = Arc::new(Mutex::new(Some(end)));
        Self(Unforked::new(Owner { end, keeper }))
    }

    fn with<T>(&self, act: impl FnOnce(&mut End<VerbsWire>) -> Result<T>) -> Result<T> {
        let closed = || Err(Error::new(ErrorKind::Internal, "the connection is closed"));
        self.0.end.lock().as_mut().map_or_else(closed, act)
    }

    /// The caller tends the connection until it is open, and from then on the keeper does.
    pub fn try_open(&self) -> Result<bool> {
        tend(&self.0.end, |_, _| ());
        let open = self.with(|end| end.is_open())?;
        if open {
            self.0.keeper.adopt(&self.0.end);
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
        self.with(|end| {
            // SAFETY: as the caller promises.
            let (key, retired) = unsafe { end.wire.register(memory) }?;
            retired.into_iter().for_each(|(rail, cause)| end.close(rail, cause));
            Ok(key)
        })
    }

    unsafe fn deregister(&mut self, key: Key) -> Result<()> {
        self.with(|end| {
            end.wire.deregister(key);
            Ok(())
        })
    }

    unsafe fn post(&mut self, key: Key, address: usize, bytes: usize) -> Result<Option<Request>> {
        self.with(|end| Ok(end.post(end.wire.span(key, address, bytes)?)?.map(request)))
    }

    unsafe fn flush(&mut self, key: Key, address: usize, bytes: usize) -> Result<Option<Request>> {
        self.with(|end| {
            if bytes == 0 || !end.wire.needs_flush(key) {
                return Ok(None);
            }
            Ok(Some(request(end.flush(end.wire.span(key, address, bytes)?)?)))
        })
    }

    unsafe fn test(&mut self, request: Request) -> Result<Option<usize>> {
        self.with(|end| Ok(end.test(ticket(request))?.map(|bytes| bytes as usize)))
    }
}
