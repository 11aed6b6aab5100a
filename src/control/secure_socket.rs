//! Encrypted, authenticated frames on a socket. Nothing here blocks.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use oxccl_net_socket::PrivateSocket;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::TcpKeepalive;

use super::handshake::{Handshake, SHORT_BYTES};
use super::wire::{self, Broken, ByteQueue, Wire};
use super::{poller, process};
use crate::os;

pub const MAX_FILES: usize = 4;
const READ_BYTES: usize = 16 << 10;

impl From<Errno> for Broken {
    fn from(cause: Errno) -> Self {
        // A connection that times out reports the last complaint of the network, if there was one.
        match cause {
            Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH => Self::Silent,
            Errno::HOSTDOWN | Errno::NETDOWN => Self::Silent,
            Errno::CONNRESET | Errno::CONNABORTED => Self::Reset,
            _ => Self::Closed,
        }
    }
}

/// Says whether anything had arrived.
fn read(
    socket: BorrowedFd,
    input: &mut ByteQueue,
    files: &mut Vec<OwnedFd>,
) -> Result<bool, Broken> {
    let mut bytes = [0; READ_BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let buffers = &mut [IoSliceMut::new(&mut bytes)];
    let count = match net::recvmsg(socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC) {
        Err(Errno::AGAIN) => return Ok(false),
        outcome => outcome?.bytes,
    };
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            files.extend(received);
        }
    }
    files.truncate(MAX_FILES);
    input.add(&bytes[..count]);
    if count == 0 { Err(Broken::Closed) } else { Ok(true) }
}

/// Writes what the socket will take. `files` go with the first byte.
fn write(socket: BorrowedFd, output: &mut ByteQueue, files: &[BorrowedFd]) -> Result<(), Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(files));
    }
    while !output.waiting().is_empty() {
        let buffers = &[IoSlice::new(output.waiting())];
        match net::sendmsg(socket, buffers, &mut control, SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN) => break,
            sent => output.take(sent?),
        }
        control.clear();
    }
    Ok(())
}

/// Takes the first two steps of a handshake as far as they will go.
pub fn open(socket: BorrowedFd, handshake: &mut Handshake) -> Result<Option<Wire>, Broken> {
    write(socket, &mut handshake.buffers.output, &[])?;
    while read(socket, &mut handshake.buffers.input, &mut Vec::new())? {
        if let Some(wire) = handshake.advance()? {
            return Ok(Some(wire));
        }
    }
    Ok(None)
}

/// Makes an idle TCP connection fail when the other host has been silent for too long, and gives
/// that time. A Unix socket gives `None`.
pub fn keep_alive(socket: &PrivateSocket) -> Option<Duration> {
    let limit = process::settings().host_timeout;
    let interval = (limit.as_secs() / 6).clamp(1, i16::MAX as u64);
    let probes = (limit.as_secs() / interval).saturating_sub(1).clamp(1, i8::MAX as u64);
    let interval = Duration::from_secs(interval);
    let keepalive = TcpKeepalive::new().with_time(interval).with_interval(interval);
    socket.set_tcp_keepalive(&keepalive.with_retries(probes as u32)).ok().map(|()| limit)
}

pub struct SecureSocket {
    socket: PrivateSocket,
    wire: Wire,
    pub files: Vec<OwnedFd>,
    /// The other end, over TCP.
    pub peer_address: Option<SocketAddr>,
    host_timeout: Option<Duration>,
    /// Why it failed, kept since the kernel says so only once. Earlier messages are returned first.
    broken: Option<Broken>,
}

impl SecureSocket {
    pub fn new(socket: PrivateSocket, wire: Wire) -> Self {
        let host_timeout = keep_alive(&socket);
        let peer_address = socket.peer_addr().ok().and_then(|peer| peer.as_socket());
        Self { socket, wire, files: Vec::new(), peer_address, host_timeout, broken: None }
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// What to sleep on until there is something to receive, or room for what waits to be sent.
    pub fn watch(&self) -> PollFd<'_> {
        let room = if self.is_flushed() { PollFlags::empty() } else { PollFlags::OUT };
        PollFd::new(&self.socket, PollFlags::IN | room)
    }

    pub fn watch_room(&self) -> PollFd<'_> {
        PollFd::new(&self.socket, PollFlags::OUT)
    }

    pub fn is_tcp(&self) -> bool {
        self.host_timeout.is_some()
    }

    pub fn is_closed(&self) -> bool {
        poller::wait(&mut [PollFd::new(&self.socket, PollFlags::RDHUP)], Duration::ZERO)
    }

    pub fn is_flushed(&self) -> bool {
        self.wire.buffers.output.waiting().is_empty()
    }

    pub fn push(&mut self, message: &[u8]) {
        self.wire.push(message);
    }

    /// A closed peer is no error here: the next receive tells why it left.
    pub fn flush(&mut self) {
        let _ = self.flush_with(&[]);
    }

    pub fn flush_with(&mut self, files: &[BorrowedFd]) -> Result<(), Errno> {
        let output = &mut self.wire.buffers.output;
        write(self.socket.as_fd(), output, files).inspect_err(|&cause| {
            *output = ByteQueue::default();
            self.broken.get_or_insert(cause.into());
        })
    }

    /// For this module's own messages, which always have an encoding.
    pub fn send(&mut self, message: &impl Serialize) {
        self.push(&wire::encode(message).unwrap_or_default());
        self.flush();
    }

    pub fn receive_bytes(&mut self, most_bytes: usize) -> Result<Option<Vec<u8>>, Broken> {
        self.flush();
        loop {
            if let Some(message) = self.wire.pop(most_bytes)? {
                return Ok(Some(message));
            }
            match read(self.socket.as_fd(), &mut self.wire.buffers.input, &mut self.files) {
                Ok(true) => continue,
                Ok(false) => {}
                Err(broken) => _ = self.broken.get_or_insert(broken),
            }
            return match self.broken {
                None => Ok(None),
                // Only its other end can reset a Unix socket.
                Some(Broken::Reset) if !self.is_tcp() => Err(Broken::Closed),
                Some(broken) => Err(broken),
            };
        }
    }

    /// For short messages.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Broken> {
        let message = self.receive_bytes(SHORT_BYTES)?;
        message.map(|bytes| wire::decode(&bytes).ok_or(Broken::Garbled)).transpose()
    }

    /// Whether the other host has yet to acknowledge some bytes. The kernel sends no keepalive
    /// meanwhile, so poll this: it fails once the host has been silent for too long.
    pub fn has_unacked(&self) -> Result<bool, Broken> {
        let Some(limit) = self.host_timeout else { return Ok(false) };
        match os::unanswered_for(self.fd()) {
            Some(silence) if silence >= limit => Err(Broken::Silent),
            unacked => Ok(unacked.is_some()),
        }
    }
}
