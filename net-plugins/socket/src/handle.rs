//! What a listener publishes, and the handshake by which both ends prove that they know it.
//!
//! The client sends `MAGIC` and the secret's `id`, and the listener sends its `reply`. The client
//! then sends the `confirmation` and the stream's number, on the one connection that it keeps. A
//! wrong host that is dialled thus learns only the id, which does not open a connection.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};

use oxccl_net::Handle;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::settings::MAX_STREAMS;
use crate::sys::PrivateSocket;

/// Ends in the version of the handle, the handshake and the framing.
pub const MAGIC: [u8; 3] = *b"ox\x01";
pub type Token = [u8; 8];
/// The reply to an id that no opening has.
pub const REFUSAL: Token = [0; 8];
const ADDRESS_ROOM: usize = size_of::<Handle>() - MAGIC.len() - 1 - 8 - 3 * size_of::<Token>();

#[derive(Clone, Copy)]
pub struct Secret {
    pub id: Token,
    pub reply: Token,
    pub confirmation: Token,
}

impl Secret {
    pub fn new() -> io::Result<Self> {
        let mut tokens = [Token::default(); 3];
        // A request this short is never cut.
        rustix::io::retry_on_intr(|| {
            getrandom(tokens.as_flattened_mut(), GetRandomFlags::empty())
        })?;
        let [id, reply, confirmation] = tokens;
        Ok(Self { id, reply, confirmation })
    }
}

pub struct ListenHandle {
    pub streams: u8,
    pub namespace: u64,
    pub secret: Secret,
    pub addresses: Vec<SocketAddr>,
}

impl ListenHandle {
    /// Those of the addresses that a handle has room for, favouring the first.
    pub fn fitting(mut addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
        let mut room = ADDRESS_ROOM;
        addresses.retain(|address| {
            let left = room.checked_sub(if address.is_ipv4() { 3 + 4 } else { 3 + 16 });
            room = left.unwrap_or(room);
            left.is_some()
        });
        addresses
    }

    pub fn encode(&self) -> Handle {
        let Secret { id, reply, confirmation } = self.secret;
        let namespace = self.namespace.to_le_bytes();
        let mut bytes =
            [&MAGIC[..], &[self.streams], &namespace, &id, &reply, &confirmation].concat();
        for address in &self.addresses {
            match address.ip() {
                IpAddr::V4(ip) => bytes.extend([4].into_iter().chain(ip.octets())),
                IpAddr::V6(ip) => bytes.extend([6].into_iter().chain(ip.octets())),
            }
            bytes.extend(address.port().to_le_bytes());
        }
        std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
    }

    pub fn decode(handle: &Handle) -> Option<Self> {
        let rest = &mut handle.strip_prefix(&MAGIC)?;
        let [streams] = take(rest)?;
        let namespace = u64::from_le_bytes(take(rest)?);
        let secret = Secret { id: take(rest)?, reply: take(rest)?, confirmation: take(rest)? };
        let mut addresses = Vec::new();
        loop {
            let ip = match take(rest) {
                Some([4]) => IpAddr::from(take::<4>(rest)?),
                Some([6]) => IpAddr::from(take::<16>(rest)?),
                Some([0]) | None => break,
                Some(_) => return None,
            };
            addresses.push(SocketAddr::new(ip, u16::from_le_bytes(take(rest)?)));
        }
        (1..=MAX_STREAMS).contains(&streams).then_some(Self {
            streams,
            namespace,
            secret,
            addresses,
        })
    }
}

pub fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*first)
}

/// Collects one part of the handshake, and never reads past it.
#[derive(Default)]
pub struct PartReader(Vec<u8>);

impl PartReader {
    /// Fails with `WouldBlock` until all has come.
    pub fn read(&mut self, socket: &PrivateSocket, length: usize) -> io::Result<Vec<u8>> {
        let missing = length - self.0.len();
        (&**socket).take(missing as u64).read_to_end(&mut self.0)?;
        if self.0.len() < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(std::mem::take(&mut self.0))
    }
}

/// A part of the handshake always fits in the empty buffer of a new socket.
pub fn send_all(socket: &PrivateSocket, parts: &[&[u8]]) -> io::Result<()> {
    let bytes = parts.concat();
    if socket.send_quietly(&bytes)? < bytes.len() {
        return Err(io::ErrorKind::WriteZero.into());
    }
    Ok(())
}
