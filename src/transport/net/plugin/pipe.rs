//! One connection with its registered buffers.

use std::any::Any;
use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use oxccl_net::{Connection, Key, Memory, MemoryKind, Net, Request};

use crate::error::{Error, Result};
use crate::health::link_meter::ConnectionMeter;
use crate::os::Mapping;

/// Every transport has room for this many requests, a flush included.
const MOST_IN_FLIGHT: usize = 8;

/// Memory for a transport to read or write, which stays alive as long as this does.
#[derive(Clone)]
pub(crate) struct NetBuffer {
    /// `None` for a range outside its mapping, which `Pipe::new` refuses.
    memory: Option<Memory>,
    /// GPU memory of the same owner that a flush may overwrite.
    scratch: Option<Memory>,
    _owner: Arc<dyn Any + Send + Sync>,
    _dma_buf: Option<Arc<OwnedFd>>,
}

impl NetBuffer {
    pub fn host(mapping: Arc<Mapping>, offset: usize, bytes: usize) -> Self {
        let memory = fits(offset, bytes, mapping.bytes()).then(|| {
            let address = mapping.start().expose_provenance() + offset;
            Memory { address, bytes, kind: MemoryKind::Host }
        });
        Self { memory, scratch: None, _owner: mapping, _dma_buf: None }
    }

    /// `owner` keeps the range allocated. A dma-buf comes with the offset of `address` in it.
    pub fn gpu(
        owner: Arc<dyn Any + Send + Sync>,
        address: u64,
        bytes: usize,
        dma_buf: Option<(Arc<OwnedFd>, u64)>,
    ) -> Self {
        let kind = dma_buf.as_ref().map_or(MemoryKind::Gpu, |(file, offset)| MemoryKind::DmaBuf {
            file: file.as_raw_fd(),
            offset: *offset,
        });
        let memory = Some(Memory { address: address as usize, bytes, kind });
        Self { memory, scratch: None, _owner: owner, _dma_buf: dma_buf.map(|(file, _)| file) }
    }

    /// The application's own memory, on the host back end. It must outlast the requests on it, as
    /// it must outlast the call that they are for.
    pub fn applications(owner: Arc<dyn Any + Send + Sync>, address: u64, bytes: usize) -> Self {
        let memory = Some(Memory { address: address as usize, bytes, kind: MemoryKind::Host });
        Self { memory, scratch: None, _owner: owner, _dma_buf: None }
    }

    pub fn range(&self) -> Range<u64> {
        self.memory.map_or(0..0, |it| it.address as u64..(it.address + it.bytes) as u64)
    }

    /// What lies in `range`.
    pub fn part(&self, range: Range<u64>) -> Self {
        let whole = self.range();
        let (start, end) = (range.start.max(whole.start), range.end.min(whole.end));
        let memory = self.memory.filter(|_| start < end).map(|Memory { mut kind, .. }| {
            if let MemoryKind::DmaBuf { offset, .. } = &mut kind {
                *offset += start - whole.start;
            }
            Memory { address: start as usize, bytes: (end - start) as usize, kind }
        });
        Self { memory, ..self.clone() }
    }

    /// Lends flushes the byte `distance` before the buffer, in the same allocation and dma-buf.
    pub fn with_scratch_before(mut self, distance: u64) -> Self {
        self.scratch = self.memory.map(|Memory { address, mut kind, .. }| {
            if let MemoryKind::DmaBuf { offset, .. } = &mut kind {
                *offset -= distance;
            }
            Memory { address: address - distance as usize, bytes: 1, kind }
        });
        self
    }

    /// See [`Net::check_other_rails`].
    pub fn check_other_rails(&self, net: &dyn Net, nic: usize) -> Result<()> {
        // SAFETY: this keeps the memory alive.
        Ok(unsafe { net.check_other_rails(nic, self.memory()?) }?)
    }

    fn memory(&self) -> Result<Memory> {
        self.memory.ok_or_else(|| Error::internal("a buffer exceeds its mapping"))
    }
}

fn fits(offset: usize, bytes: usize, within: usize) -> bool {
    offset.checked_add(bytes).is_some_and(|end| end <= within)
}

#[derive(Clone, Copy)]
enum RequestStage {
    Moving { request: Request, key: Key, address: usize, is_on_gpu: bool },
    Flushing { request: Request, key: Key, bytes: usize },
    Ended { bytes: usize },
}

struct PipeBuffer {
    buffer: NetBuffer,
    memory: Memory,
    key: Key,
}

/// The sending or the receiving end. Requests end in the order that they were posted.
pub(crate) struct Pipe {
    // Before the buffers, so that it is dropped first, and every access with it.
    connection: Box<dyn Connection>,
    /// Its own, and then those that were added.
    buffers: Vec<PipeBuffer>,
    requests: VecDeque<RequestStage>,
    /// A connection that has failed is not called again.
    failure: Option<Error>,
    meter: Option<ConnectionMeter>,
}

impl Pipe {
    pub fn new(connection: Box<dyn Connection>, buffer: NetBuffer) -> Result<Self> {
        let requests = VecDeque::with_capacity(MOST_IN_FLIGHT);
        let mut pipe =
            Self { connection, buffers: Vec::new(), requests, failure: None, meter: None };
        pipe.add(buffer).map(|_| pipe)
    }

    pub fn with_meter(self, meter: ConnectionMeter) -> Self {
        Self { meter: Some(meter), ..self }
    }

    /// Returns the buffer's number. An error leaves the pipe as it was.
    pub fn add(&mut self, buffer: NetBuffer) -> Result<usize> {
        let (memory, own) =
            (buffer.memory()?, self.buffers.first().map_or(&buffer, |it| &it.buffer));
        // SAFETY: the buffers keep the memory and the scratch alive, and outlive the registration.
        // HIP's plain memory is the exception: the NIC's driver pins that, or holds its dma-buf.
        let key = unsafe {
            match own.scratch {
                Some(scratch) => self.connection.register_with_scratch(memory, scratch),
                None => self.connection.register(memory),
            }
        }?;
        self.buffers.push(PipeBuffer { buffer, memory, key });
        Ok(self.buffers.len() - 1)
    }

    pub fn buffer_count(&self) -> usize {
        self.buffers.len()
    }

    /// Later buffers move down by one. False while a request is on this one.
    pub fn remove(&mut self, number: usize) -> Result<bool> {
        let own = self.buffers[number].key;
        let may_use = |stage: &RequestStage| match *stage {
            RequestStage::Moving { key, .. } | RequestStage::Flushing { key, .. } => key == own,
            RequestStage::Ended { .. } => false,
        };
        if self.requests.iter().any(may_use) {
            return Ok(false);
        }
        // SAFETY: the key is live, and no request uses it.
        self.unless_failed(|pipe| Ok(unsafe { pipe.connection.deregister(own) }?))?;
        self.buffers.remove(number);
        Ok(true)
    }

    /// Starts a send from, or a receive into, a range of its own buffer. False means: try again later.
    pub fn post(&mut self, offset: usize, bytes: usize) -> Result<bool> {
        self.post_in(0, offset, bytes)
    }

    pub fn post_in(&mut self, number: usize, offset: usize, bytes: usize) -> Result<bool> {
        let PipeBuffer { memory, key, .. } = self.buffers[number];
        if !fits(offset, bytes, memory.bytes) {
            let size = memory.bytes;
            return Err(Error::internal(format!(
                "{bytes} bytes at {offset} exceed a buffer of {size}"
            )));
        }
        self.unless_failed(|pipe| {
            if pipe.requests.len() == MOST_IN_FLIGHT {
                return Ok(false);
            }
            let (address, is_on_gpu) = (memory.address + offset, memory.kind != MemoryKind::Host);
            // Before the call, in which TCP may send all of it.
            let offered = pipe.meter.as_ref().filter(|it| it.is_sending()).map(|_| Instant::now());
            // SAFETY: the range is registered, and safe code sees it only as atomics or not at all.
            let request = unsafe { pipe.connection.post(key, address, bytes) }?;
            let stage = |request| RequestStage::Moving { request, key, address, is_on_gpu };
            pipe.requests.extend(request.map(stage));
            match (pipe.meter.as_mut().filter(|_| request.is_some()), offered) {
                (Some(meter), Some(offered)) => meter.note_send(offered),
                (Some(meter), None) => meter.note_receive(),
                (None, _) => {}
            }
            Ok(request.is_some())
        })
    }

    /// The length of the oldest request, once it has ended and its data is visible to kernels.
    pub fn poll(&mut self) -> Result<Option<usize>> {
        self.unless_failed(Self::advance)?;
        let Some(&RequestStage::Ended { bytes }) = self.requests.front() else { return Ok(None) };
        self.requests.pop_front();
        if let Some(meter) = &mut self.meter {
            meter.note_end(bytes as u64, self.requests.len(), || self.connection.recoveries());
        }
        Ok(Some(bytes))
    }

    /// See [`Connection::read_ahead`].
    pub fn read_ahead(&mut self) -> u64 {
        if self.failure.is_none() { self.connection.read_ahead() } else { 0 }
    }

    #[cfg(test)]
    pub fn in_flight(&self) -> usize {
        self.requests.len()
    }

    fn unless_failed<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.failure.clone().map_or(Ok(()), Err)?;
        work(self).inspect_err(|error| self.failure = Some(error.clone()))
    }

    /// Only the oldest request: a later one may report that the peer has closed, which must not
    /// hide a good message.
    fn advance(&mut self) -> Result<()> {
        let Self { connection, requests, .. } = self;
        let Some(stage) = requests.front_mut() else { return Ok(()) };
        if let RequestStage::Moving { request, key, address, is_on_gpu } = *stage
            // SAFETY: the request is this connection's, and in flight.
            && let Some(bytes) = unsafe { connection.test(request) }?
        {
            *stage = RequestStage::Ended { bytes };
            if is_on_gpu && bytes > 0 {
                // SAFETY: the message lies in the range that was posted.
                if let Some(request) = unsafe { connection.flush(key, address, bytes) }? {
                    *stage = RequestStage::Flushing { request, key, bytes };
                }
            }
        }
        if let RequestStage::Flushing { request, bytes, .. } = *stage
            // SAFETY: the request is this connection's, and in flight.
            && unsafe { connection.test(request) }?.is_some()
        {
            *stage = RequestStage::Ended { bytes };
        }
        Ok(())
    }
}
