//! One end of a plugin's connection.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::Arc;

use super::plugin::Plugin;
use crate::c::{self, Later, Pointer, Signature, Size, Version};
use crate::{Connection, Key, Memory, MemoryKind, Request, Result};

/// A connection carries one stream of messages, so any tag does if both ends use it.
const TAG: c_int = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Sending,
    Receiving,
}

#[derive(Clone, Copy)]
struct InFlight {
    request: Request,
    raw: Pointer,
    bytes: usize,
}

pub struct Comm<V: Version> {
    plugin: Arc<Plugin<V>>,
    raw: Pointer,
    end: End,
    /// By key. A plugin's handle may be null.
    registrations: Vec<Option<Pointer>>,
    messages: VecDeque<InFlight>,
    flushes: VecDeque<InFlight>,
    started: usize,
}

// SAFETY: NCCL also makes a comm on one thread and uses it on another.
unsafe impl<V: Version> Send for Comm<V> {}

impl<V: Version> Comm<V> {
    /// What a plugin of this version has room for.
    const MOST_REQUESTS: usize = if V::NUMBER < 8 { 8 } else { 32 };

    /// `None` for a null comm.
    pub fn of(plugin: &Arc<Plugin<V>>, raw: Pointer, end: End) -> Option<Box<dyn Connection>> {
        if raw.is_null() {
            return None;
        }
        let (registrations, messages, flushes) = Default::default();
        let plugin = Arc::clone(plugin);
        Some(Box::new(Self { plugin, raw, end, registrations, messages, flushes, started: 0 }))
    }

    fn size<S: Size>(&self, bytes: usize) -> Result<S> {
        S::try_from(bytes).map_err(|_| {
            self.plugin.error(format_args!("version {} cannot express {bytes} bytes", V::NUMBER))
        })
    }

    fn registration(&self, key: Key) -> Result<Pointer> {
        let found = self.registrations.get(key.0).copied().flatten();
        found.ok_or_else(|| self.plugin.error(format_args!("{key:?} is not registered")))
    }

    fn track(&mut self, raw: Pointer, bytes: usize) -> Option<InFlight> {
        self.started = self.started.wrapping_add(1);
        (!raw.is_null()).then_some(InFlight { request: Request(self.started), raw, bytes })
    }

    /// The length that the plugin reports, once the request has ended.
    unsafe fn test_raw(&self, raw: Pointer) -> Result<Option<c_int>> {
        // Room for a whole group of receives, as NCCL gives.
        let (mut done, mut lengths) = (0, [0; 32]);
        // SAFETY: the caller vouches for the request.
        let test = |f: c::Test| unsafe { f(raw, &raw mut done, lengths.as_mut_ptr()) };
        self.plugin.call("test", self.plugin.table.test, test)?;
        Ok((done != 0).then_some(lengths[0]))
    }

    fn received(&self, message: InFlight, length: c_int) -> Result<usize> {
        let (plugin, room) = (&self.plugin, message.bytes);
        if let consumed @ Some(_) = plugin.table.irecv_consumed.get() {
            // SAFETY: the receive has ended, and with no offload its data is in our buffer.
            plugin.call("irecvConsumed", consumed, |f| unsafe { f(self.raw, 1, message.raw) })?;
        }
        usize::try_from(length).ok().filter(|&length| length <= room).ok_or_else(|| {
            plugin.error(format_args!("it reports {length} bytes in a receive of {room}"))
        })
    }
}

impl<V: Version> Connection for Comm<V> {
    unsafe fn register(&mut self, memory: Memory) -> Result<Key> {
        let (plugin, comm, mut handle) = (&self.plugin, self.raw, null_mut());
        let registration = &raw mut handle;
        let data: Pointer = with_exposed_provenance_mut(memory.address);
        if let MemoryKind::DmaBuf { file, offset } = memory.kind {
            // Some plugins take the offset as that of the address, and others as that of its page.
            let into_page = (memory.address % rustix::param::page_size()).min(offset as usize);
            let (data, bytes) = (data.wrapping_byte_sub(into_page), memory.bytes + into_page);
            let offset = offset - into_page as u64;
            // SAFETY: the caller vouches for the memory.
            plugin.call("regMrDmaBuf", plugin.table.reg_mr_dma_buf, |f| unsafe {
                f(comm, data, bytes, c::GPU, offset, file, registration)
            })?;
        } else {
            let kind = if memory.kind == MemoryKind::Host { c::HOST } else { c::GPU };
            let bytes = self.size(memory.bytes)?;
            let arguments = c::RegMr { comm, data, bytes, kind, registration };
            // SAFETY: as above.
            plugin.call("regMr", plugin.table.reg_mr, |f| unsafe { f.call(arguments) })?;
        }
        let free = self.registrations.iter().position(Option::is_none).unwrap_or_else(|| {
            self.registrations.push(None);
            self.registrations.len() - 1
        });
        self.registrations[free] = Some(handle);
        Ok(Key(free))
    }

    unsafe fn deregister(&mut self, key: Key) -> Result<()> {
        let handle = self.registration(key)?;
        self.registrations[key.0] = None;
        // SAFETY: the handle is this comm's, and is not used again.
        self.plugin.call("deregMr", self.plugin.table.dereg_mr, |f| unsafe { f(self.raw, handle) })
    }

    unsafe fn post(&mut self, key: Key, address: usize, bytes: usize) -> Result<Option<Request>> {
        if self.messages.len() + self.flushes.len() >= Self::MOST_REQUESTS {
            return Ok(None);
        }
        let (plugin, comm, limit) = (&self.plugin, self.raw, self.plugin.max_message);
        let mut registration = self.registration(key)?;
        let mut data: Pointer = with_exposed_provenance_mut(address);
        // Anything but null here would tell irecv that we will not test the request.
        let mut raw = null_mut();
        let request = &raw mut raw;
        if self.end == End::Receiving {
            let (mut room, mut tag, mut profile) = (self.size(bytes.min(limit))?, TAG, null_mut());
            let arguments = c::Irecv {
                comm,
                count: 1,
                data: &raw mut data,
                bytes: &raw mut room,
                tags: &raw mut tag,
                registrations: &raw mut registration,
                profiles: &raw mut profile,
                request,
            };
            // SAFETY: the caller vouches for the memory, and each array has its one element.
            plugin.call("irecv", plugin.table.irecv, |f| unsafe { f.call(arguments) })?;
        } else if bytes <= limit {
            let (bytes, profile) = (self.size(bytes)?, null_mut());
            let arguments =
                c::Isend { comm, data, bytes, tag: TAG, registration, profile, request };
            // SAFETY: the caller vouches for the memory.
            plugin.call("isend", plugin.table.isend, |f| unsafe { f.call(arguments) })?;
        } else {
            return Err(plugin.error(format_args!(
                "a message of {bytes} bytes exceeds its limit of {limit}; lower NCCL_BUFFSIZE"
            )));
        }
        let message = self.track(raw, bytes);
        self.messages.extend(message);
        Ok(message.map(|message| message.request))
    }

    unsafe fn flush(&mut self, key: Key, address: usize, bytes: usize) -> Result<Option<Request>> {
        let iflush = self.plugin.table.iflush;
        if self.end == End::Sending || bytes == 0 || iflush.is_none() {
            return Ok(None);
        }
        let (mut registration, mut length) = (self.registration(key)?, self.size(bytes)?);
        let (mut data, mut raw) = (with_exposed_provenance_mut(address), null_mut());
        // SAFETY: the caller vouches for the memory, and each array has its one element.
        self.plugin.call("iflush", iflush, |f| unsafe {
            f(self.raw, 1, &raw mut data, &raw mut length, &raw mut registration, &raw mut raw)
        })?;
        let flush = self.track(raw, bytes);
        self.flushes.extend(flush);
        Ok(flush.map(|flush| flush.request))
    }

    /// Only the oldest message and the oldest flush reach the plugin: a plugin that reads its
    /// stream in `test` would otherwise give the oldest receive's data to a later one.
    unsafe fn test(&mut self, request: Request) -> Result<Option<usize>> {
        let oldest =
            |queue: &VecDeque<InFlight>| queue.front().copied().filter(|r| r.request == request);
        if let Some(flush) = oldest(&self.flushes) {
            // SAFETY: it is in flight.
            let ended = unsafe { self.test_raw(flush.raw) }?;
            return Ok(ended.and_then(|_| self.flushes.pop_front()).map(|flush| flush.bytes));
        }
        let Some(message) = oldest(&self.messages) else { return Ok(None) };
        // SAFETY: it is in flight.
        let Some(length) = (unsafe { self.test_raw(message.raw) })? else { return Ok(None) };
        self.messages.pop_front();
        match self.end {
            // Not every plugin reports the length of a send.
            End::Sending => Ok(Some(message.bytes)),
            End::Receiving => self.received(message, length).map(Some),
        }
    }
}

impl<V: Version> Drop for Comm<V> {
    fn drop(&mut self) {
        for key in 0..self.registrations.len() {
            // SAFETY: NCCL's abort also deregisters under requests in flight, and then closes.
            let _ = unsafe { self.deregister(Key(key)) };
        }
        let (name, close) = match self.end {
            End::Sending => ("closeSend", self.plugin.table.close_send),
            End::Receiving => ("closeRecv", self.plugin.table.close_recv),
        };
        // SAFETY: the comm is open, and is not used again.
        let _ = self.plugin.call(name, close, |f| unsafe { f(self.raw) });
    }
}
