//! Where a process listens.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::os::Token;

/// An IPv4 address takes one word and an IPv6 address four. No more fit in a unique id.
const WORDS: usize = 16;

/// How to reach a control server, and its secret. Equal addresses mean the same process.
#[derive(Clone, Copy, derive_more::Debug, PartialEq, Eq, Serialize, Deserialize)]
#[debug("{:016x} at {:?}", self.name(), self.sockets())] // Keeps the secret out of logs.
pub struct ServerAddress {
    pub(super) secret: Token,
    host: [u8; 8],
    network: [u8; 8],
    port: [u8; 2],
    count: u8,
    /// A bit for each IP address that is IPv6.
    wide: [u8; 2],
    words: [[u8; 4]; WORDS],
}

impl ServerAddress {
    /// `host` and `network` are the identities that `os` gives. It has no IP address yet.
    pub(super) fn new(secret: Token, host: u64, network: u64) -> Self {
        let (host, network) = (host.to_le_bytes(), network.to_le_bytes());
        let (port, count, wide, words) = Default::default();
        Self { secret, host, network, port, count, wide, words }
    }

    pub(super) fn set_port(&mut self, port: u16) {
        self.port = port.to_le_bytes();
    }

    /// Zero if the process does not listen on TCP.
    pub(super) fn port(&self) -> u16 {
        u16::from_le_bytes(self.port)
    }

    /// Says whether there was room.
    pub(super) fn add(&mut self, ip: IpAddr) -> bool {
        let wide = u16::from_le_bytes(self.wide);
        let start = 4 * (usize::from(self.count) + 3 * wide.count_ones() as usize);
        let octets = match ip {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let Some(room) = self.words.as_flattened_mut().get_mut(start..start + octets.len()) else {
            return false;
        };
        room.copy_from_slice(&octets);
        self.wide = (wide | u16::from(ip.is_ipv6()) << self.count).to_le_bytes();
        self.count += 1;
        true
    }

    /// Best first.
    pub(super) fn sockets(&self) -> Vec<SocketAddr> {
        let mut rest = self.words.as_flattened();
        let next = |index| {
            let (ip, after) = if u16::from_le_bytes(self.wide) >> index & 1 == 1 {
                rest.split_first_chunk::<16>().map(|(ip, after)| (IpAddr::from(*ip), after))?
            } else {
                rest.split_first_chunk::<4>().map(|(ip, after)| (IpAddr::from(*ip), after))?
            };
            rest = after;
            Some(SocketAddr::new(ip, self.port()))
        };
        (0..usize::from(self.count).min(WORDS)).map_while(next).collect()
    }

    /// Whether the two processes talk over Unix sockets, and so can pass descriptors, as far as
    /// their identities tell.
    pub fn is_local(&self, other: &Self) -> bool {
        self.host == other.host && self.shares_loopback_with(other)
    }

    pub(super) fn shares_loopback_with(&self, other: &Self) -> bool {
        self.network == other.network
    }

    /// Tells processes apart without revealing the secret.
    pub(super) fn name(&self) -> u64 {
        // The context is fixed: other builds must find this Unix socket, to report the mismatch.
        let key = blake3::derive_key("oxccl switchboard name", self.secret.bytes());
        u64::from_le_bytes(std::array::from_fn(|index| key[index]))
    }

    /// In the abstract namespace, where anyone on the host can list it.
    pub(super) fn unix_path(&self) -> String {
        format!("\0oxccl-{:016x}", self.name())
    }
}
