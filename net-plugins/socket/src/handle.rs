//! What a listener publishes: its addresses, and the secret of one opening.

use std::io;
use std::net::{IpAddr, SocketAddr};

use oxccl_net::Handle;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::settings::MAX_STREAMS;

/// Ends in the version of the handle, the handshake and the framing.
pub const MAGIC: [u8; 3] = *b"ox\x02";
pub type OpeningId = [u8; 8];
const ADDRESS_ROOM: usize = size_of::<Handle>() - MAGIC.len() - 1 - 8 - size_of::<Secret>();

#[derive(Clone, Copy)]
pub struct Secret {
    /// Sent in the clear.
    pub id: OpeningId,
    /// Never sent.
    pub key: [u8; 16],
}

impl Secret {
    pub fn new() -> io::Result<Self> {
        Ok(Self { id: random()?, key: random()? })
    }
}

pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    // A request this short is never cut.
    rustix::io::retry_on_intr(|| getrandom(&mut bytes[..], GetRandomFlags::empty()))?;
    Ok(bytes)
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
        let Secret { id, key } = self.secret;
        let namespace = self.namespace.to_le_bytes();
        let mut bytes = [&MAGIC[..], &[self.streams], &namespace, &id, &key].concat();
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
        let secret = Secret { id: take(rest)?, key: take(rest)? };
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
