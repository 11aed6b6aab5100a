//! One connection with its one registered buffer.

use std::any::Any;
use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use oxccl_net::{Connection, Key, Memory, MemoryKind, Net, Request};

use crate::error::{Error, Result};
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
    Moving { request: Request, address: usize },
    Flushing { request: Request, bytes: usize },
    Ended { bytes: usize },
}

/// The sending or the receiving end. Requests end in the order that they were posted.
pub(crate) struct Pipe {
    // Before the buffer, so that it is dropped first, and every access with it.
    connection: Box<dyn Connection>,
    _buffer: NetBuffer,
    memory: Memory,
    key: Key,
    requests: VecDeque<RequestStage>,
    /// A connection that has failed is not called again.
    failure: Option<Error>,
}

impl Pipe {
    pub fn new(mut connection: Box<dyn Connection>, buffer: NetBuffer) -> Result<Self> {
        let memory = buffer.memory()?;
        // SAFETY: the buffer keeps the memory and the scratch alive, and outlives the connection.
        let key = unsafe {
            match buffer.scratch {
                Some(scratch) => connection.register_with_scratch(memory, scratch),
                None => connection.register(memory),
            }
        }?;
        let requests = VecDeque::with_capacity(MOST_IN_FLIGHT);
        Ok(Self { connection, _buffer: buffer, memory, key, requests, failure: None })
    }

    /// Starts a send from, or a receive into, a range of the buffer. False means: try again later.
    pub fn post(&mut self, offset: usize, bytes: usize) -> Result<bool> {
        if !fits(offset, bytes, self.memory.bytes) {
            let size = self.memory.bytes;
            return Err(Error::internal(format!(
                "{bytes} bytes at {offset} exceed a buffer of {size}"
            )));
        }
        self.unless_failed(|pipe| {
            if pipe.requests.len() == MOST_IN_FLIGHT {
                return Ok(false);
            }
            let address = pipe.memory.address + offset;
            // SAFETY: the range is registered, and safe code sees it only as atomics or not at all.
            let request = unsafe { pipe.connection.post(pipe.key, address, bytes) }?;
            pipe.requests.extend(request.map(|request| RequestStage::Moving { request, address }));
            Ok(request.is_some())
        })
    }

    /// The length of the oldest request, once it has ended and its data is visible to kernels.
    pub fn poll(&mut self) -> Result<Option<usize>> {
        self.unless_failed(Self::advance)?;
        let Some(&RequestStage::Ended { bytes }) = self.requests.front() else { return Ok(None) };
        self.requests.pop_front();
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
        let Self { connection, memory, key, requests, .. } = self;
        let Some(stage) = requests.front_mut() else { return Ok(()) };
        if let RequestStage::Moving { request, address } = *stage
            // SAFETY: the request is this connection's, and in flight.
            && let Some(bytes) = unsafe { connection.test(request) }?
        {
            *stage = RequestStage::Ended { bytes };
            if memory.kind != MemoryKind::Host && bytes > 0 {
                // SAFETY: the message lies in the range that was posted.
                if let Some(request) = unsafe { connection.flush(*key, address, bytes) }? {
                    *stage = RequestStage::Flushing { request, bytes };
                }
            }
        }
        if let RequestStage::Flushing { request, bytes } = *stage
            // SAFETY: the request is this connection's, and in flight.
            && unsafe { connection.test(request) }?.is_some()
        {
            *stage = RequestStage::Ended { bytes };
        }
        Ok(())
    }
}
