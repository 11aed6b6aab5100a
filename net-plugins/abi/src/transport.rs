//! The traits that every transport implements. No call waits for the peer.

use std::os::fd::RawFd;
use std::path::PathBuf;
use std::sync::Arc;

pub type Result<T> = std::result::Result<T, Error>;

/// Numbered as `ncclResult_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    System = 2,
    Internal = 3,
    InvalidArgument = 4,
    InvalidUsage = 5,
    /// The peer has gone, or the link to it is down.
    Remote = 6,
}

/// The message names the device or link, the cause and the remedy. The caller adds the ranks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }
}

/// What a sender needs to reach a listener. The caller carries it to the sender.
pub type Handle = [u8; 128];

/// The ways in which a device may be able to reach GPU memory. Only a registration shows
/// whether one works.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GpuDirect {
    pub peer_memory: bool,
    pub dma_buf: bool,
    /// Why, in words.
    pub reason: String,
}

/// One port or interface.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Properties {
    pub name: String,
    /// Its folder under /sys/devices, unless it is virtual.
    pub pci_path: Option<PathBuf>,
    pub guid: u64,
    pub port: u32,
    pub megabits: u32,
    pub gpu_direct: GpuDirect,
}

/// Another device than its own for a sender to connect from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Detour {
    pub device: usize,
    /// The sender's own device has no known route, but is allowed and may work too.
    pub is_optional: bool,
}

pub trait Net: Send + Sync {
    /// As `NCCL_NET` spells it.
    fn name(&self) -> &str;
    fn devices(&self) -> &[Properties];
    /// Begins the receiving end of one connection.
    fn listen(&self, device: usize) -> Result<(Box<dyn Opening>, Handle)>;
    /// As [`Self::listen`], for a connection that serves sends and receives and no collective.
    fn listen_for_p2p(&self, device: usize) -> Result<(Box<dyn Opening>, Handle)> {
        self.listen(device)
    }
    /// As [`Self::listen_for_p2p`], for a connection that will expose windows. A transport that
    /// can do so lets no other connection reach what this one registers.
    fn listen_for_puts(&self, device: usize) -> Result<(Box<dyn Opening>, Handle)> {
        self.listen_for_p2p(device)
    }
    /// Begins the sending end.
    fn connect(&self, device: usize, handle: &Handle) -> Result<Box<dyn Opening>>;

    /// What peers' [`Self::detour`] needs to know of these devices, if the transport can tell which
    /// devices reach each other.
    fn describe_devices(&self) -> Option<Vec<u8>> {
        None
    }

    /// The device that is on the rail of a receiver's, if `device` cannot or should not send to
    /// that. `peer_devices` is from the receiver's [`Self::describe_devices`].
    fn detour(&self, _device: usize, _peer_devices: &[u8], _peer_device: usize) -> Option<Detour> {
        None
    }

    /// This transport, with the devices of each group sharing the traffic of their connections.
    /// `None` if it cannot merge devices.
    fn with_merged(&self, _groups: &[Vec<usize>]) -> Option<Arc<dyn Net>> {
        None
    }

    /// The devices that share the traffic of `device`'s connections, with that one first.
    fn merged_with(&self, device: usize) -> Vec<usize> {
        vec![device]
    }

    /// This transport, for connections of a communicator with that `trafficClass`. `None` if it
    /// has no way to take one but its variables.
    fn with_traffic_class(&self, _class: u8) -> Result<Option<Arc<dyn Net>>> {
        Ok(None)
    }

    /// For a transport that may put a connection of `device` on another device, to reach a peer on
    /// another rail: whether those take the GPU's `memory`. The error says why such connections
    /// need host memory.
    ///
    /// # Safety
    /// The memory must be valid during the call.
    unsafe fn check_other_rails(&self, _device: usize, _memory: Memory) -> Result<()> {
        Ok(())
    }
}

/// One end of a connection that is being made. Both ends must be polled.
pub trait Opening: Send {
    /// Is not called again after it has given a connection or an error.
    fn poll(&mut self) -> Result<Option<Box<dyn Connection>>>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    Host,
    /// GPU memory, through the kernel's peer memory client.
    Gpu,
    /// GPU memory that begins at `offset` in a dma-buf. The descriptor stays the caller's.
    DmaBuf {
        file: RawFd,
        offset: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    pub address: usize,
    pub bytes: usize,
    pub kind: MemoryKind,
}

/// A registration on one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(pub usize);

/// A send, a receive or a flush in flight on one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request(pub usize);

/// What a sending end has had to overcome since it opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Recoveries {
    /// Messages or segments that were sent again.
    pub retries: u64,
    /// Times that a working rail was lost.
    pub failovers: u64,
}

/// The sending or the receiving end. The nth send fills the nth receive, which may be longer.
///
/// Requests advance while they are tested. After an error the connection is of no more use.
/// Dropping it ends every registration and every access to their memory, and does not wait for the
/// peer; a send that has finished is still delivered.
pub trait Connection: Send {
    /// # Safety
    /// The memory must stay valid until it is deregistered or the connection is dropped.
    unsafe fn register(&mut self, memory: Memory) -> Result<Key>;

    /// Registers GPU memory, and lends its flushes some other bytes of the same GPU to overwrite.
    /// A transport that has those can let the data cross PCIe with relaxed ordering. Any number of
    /// registrations may share them.
    ///
    /// # Safety
    /// As for [`Self::register`], for both. Nothing may rely on what the scratch memory holds.
    unsafe fn register_with_scratch(&mut self, memory: Memory, _scratch: Memory) -> Result<Key> {
        // SAFETY: as the caller promises.
        unsafe { self.register(memory) }
    }

    /// # Safety
    /// The key must be live, and no request on its memory in flight.
    unsafe fn deregister(&mut self, key: Key) -> Result<()>;

    /// Starts a send or a receive, whichever this end does. `None` means: try again later.
    ///
    /// # Safety
    /// The range must lie in the memory of the live `key`, and be left alone until the request
    /// ends.
    unsafe fn post(&mut self, key: Key, address: usize, bytes: usize) -> Result<Option<Request>>;

    /// Makes a finished receive into GPU memory visible to kernels. `None` means that it already
    /// is, and is always the sending end's answer.
    ///
    /// # Safety
    /// The range must lie in the memory of the live `key`.
    unsafe fn flush(&mut self, key: Key, address: usize, bytes: usize) -> Result<Option<Request>>;

    /// The message's length, once the request has ended.
    ///
    /// # Safety
    /// The request must be this connection's, and must not have ended before.
    unsafe fn test(&mut self, request: Request) -> Result<Option<usize>>;

    /// For a receiving end whose sender has finished: takes over the messages that the sender's
    /// host still holds, though no receive is posted for them. Returns how many have arrived since
    /// the connection opened, or 0 if the transport holds none back.
    fn read_ahead(&mut self) -> u64 {
        0
    }

    /// As far as the transport can tell. It is asked at most ten times a second.
    fn recoveries(&self) -> Recoveries {
        Recoveries::default()
    }
}
