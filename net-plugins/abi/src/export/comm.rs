//! A [`Connection`] as NCCL uses a comm: from two threads, with requests that are bare pointers.

use std::collections::BTreeMap;

use rustix_futex_sync::Mutex;

use super::process::misuse;
use crate::{Connection, Error, ErrorKind, Key, Memory, MemoryKind, Request, Result};

/// NCCL keeps up to 32 messages in flight; the rest is for their flushes.
const MOST_MESSAGES: usize = 32;
const SLOTS: usize = 2 * MOST_MESSAGES;

/// The caller's handle for a registration. Zero is the null handle.
pub type Registration = usize;

/// The caller's handle for a request. It points back to its comm.
pub struct RequestHandle {
    pub comm: *const Comm,
    pub slot: usize,
}

pub struct Comm {
    pub tickets: [RequestHandle; SLOTS],
    pub state: Mutex<State>,
}

#[derive(Clone, Copy)]
struct InFlight {
    request: Request,
    registration: Registration,
    /// Registered for this request alone.
    borrowed: bool,
}

pub struct State {
    /// The connection, or the error that ended it.
    connection: Result<Box<dyn Connection>>,
    registrations: BTreeMap<Registration, (Key, Memory)>,
    registered: Registration,
    /// The registration of `placeholder`, which empty messages use whatever their own pointer.
    empty: Option<Registration>,
    placeholder: Box<u64>,
    slots: [Option<InFlight>; SLOTS],
}

impl Comm {
    /// The comm must not move, since its tickets point at it.
    pub fn leak(connection: Box<dyn Connection>) -> *mut Self {
        let state = Mutex::new(State {
            connection: Ok(connection),
            registrations: BTreeMap::new(),
            registered: 0,
            empty: None,
            placeholder: Box::new(0),
            slots: [None; SLOTS],
        });
        let comm = Box::into_raw(Box::<Self>::new_uninit()).cast::<Self>();
        let tickets = std::array::from_fn(|slot| RequestHandle { comm, slot });
        // SAFETY: the allocation is new, and made for this type.
        unsafe { comm.write(Self { tickets, state }) };
        comm
    }
}

impl State {
    fn connection(&mut self) -> Result<&mut Box<dyn Connection>> {
        self.connection.as_mut().map_err(|error| error.clone())
    }

    /// Runs a step of the data path, where any error ends the connection.
    fn step<T>(&mut self, step: impl FnOnce(&mut dyn Connection) -> Result<T>) -> Result<T> {
        step(&mut **self.connection()?).inspect_err(|error| self.connection = Err(error.clone()))
    }

    /// # Safety
    /// As for [`Connection::register`].
    pub unsafe fn register(&mut self, memory: Memory) -> Result<Registration> {
        if memory.bytes == 0 {
            return Ok(0);
        }
        // SAFETY: the caller vouches for the memory.
        let key = unsafe { self.connection()?.register(memory) }?;
        self.registered += 1;
        self.registrations.insert(self.registered, (key, memory));
        Ok(self.registered)
    }

    pub fn deregister(&mut self, registration: Registration) -> Result<()> {
        let Some((key, _)) = self.registrations.remove(&registration) else {
            return if registration == 0 {
                Ok(())
            } else {
                Err(misuse("an unknown memory handle"))
            };
        };
        // An abort does this and then frees the memory. Only closing stops the requests.
        if self.slots.iter().flatten().any(|request| request.registration == registration) {
            let why = "memory was deregistered under a request in flight";
            self.connection = Err(Error::new(ErrorKind::InvalidUsage, why));
        }
        // SAFETY: the key is live, and no request uses it.
        self.connection.as_mut().map_or(Ok(()), |connection| unsafe { connection.deregister(key) })
    }

    /// The key of `registration`, if the range lies in it.
    fn covering(&self, registration: Registration, address: usize, bytes: usize) -> Option<Key> {
        let (key, memory) = self.registrations.get(&registration)?;
        let end = address.checked_sub(memory.address)?.checked_add(bytes)?;
        (end <= memory.bytes).then_some(*key)
    }

    fn admit(&mut self, request: InFlight) -> Result<usize> {
        let slot = self.slots.iter().position(Option::is_none);
        let slot = slot.ok_or_else(|| misuse("too many requests are in flight"))?;
        self.slots[slot] = Some(request);
        Ok(slot)
    }

    /// The request's slot. `None` means: try again later.
    ///
    /// # Safety
    /// The range must be valid, and be left alone until the request ends.
    pub unsafe fn post(
        &mut self,
        mut registration: Registration,
        mut address: usize,
        bytes: usize,
    ) -> Result<Option<usize>> {
        if self.slots[..MOST_MESSAGES].iter().all(Option::is_some) {
            return Ok(None);
        }
        let host = |address, bytes| Memory { address, bytes, kind: MemoryKind::Host };
        if bytes == 0 {
            address = (&raw mut *self.placeholder).expose_provenance();
            registration = match self.empty {
                Some(empty) => empty,
                // SAFETY: it is dropped after the connection.
                None => unsafe { self.register(host(address, size_of::<u64>())) }?,
            };
            self.empty = Some(registration);
        }
        // Callers of TCP plugins are used to host memory that needs no registration.
        let borrowed = self.covering(registration, address, bytes).is_none();
        let kind = self.registrations.get(&registration).map(|(_, memory)| memory.kind);
        if borrowed && kind.is_none_or(|kind| kind == MemoryKind::Host) {
            // SAFETY: the caller vouches for the range until the request ends, and so does this.
            registration = unsafe { self.register(host(address, bytes)) }?;
        }
        let key = self.covering(registration, address, bytes).ok_or_else(outside)?;
        // SAFETY: the range lies in the key's memory, and the caller leaves it alone.
        match self.step(|connection| unsafe { connection.post(key, address, bytes) })? {
            Some(request) => self.admit(InFlight { request, registration, borrowed }).map(Some),
            None if borrowed => self.deregister(registration).map(|()| None),
            None => Ok(None),
        }
    }

    /// The flush's slot. `None` means that the data is already visible.
    pub fn flush(
        &mut self,
        registration: Registration,
        address: usize,
        bytes: usize,
    ) -> Result<Option<usize>> {
        let kind = self.registrations.get(&registration).map(|(_, memory)| memory.kind);
        if bytes == 0 || kind.is_none_or(|kind| kind == MemoryKind::Host) {
            return Ok(None);
        }
        let key = self.covering(registration, address, bytes).ok_or_else(outside)?;
        // SAFETY: the range lies in the key's memory.
        let request = self.step(|connection| unsafe { connection.flush(key, address, bytes) })?;
        let flush = request.map(|request| InFlight { request, registration, borrowed: false });
        flush.map(|flush| self.admit(flush)).transpose()
    }

    pub fn test(&mut self, slot: usize) -> Result<Option<usize>> {
        let request = self.slots[slot].ok_or_else(|| misuse("the request has already ended"))?;
        // SAFETY: the request is this connection's, and in flight.
        let length = self.step(|connection| unsafe { connection.test(request.request) })?;
        if length.is_some() {
            self.slots[slot] = None;
            if request.borrowed {
                self.deregister(request.registration)?;
            }
        }
        Ok(length)
    }
}

fn outside() -> Error {
    misuse("a request lies outside the GPU memory of its handle")
}
