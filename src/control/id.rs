//! The unique id, which tells ranks where their rendezvous is.

use std::net::{SocketAddr, ToSocketAddrs};

use serde::{Deserialize, Serialize};

use super::{ServerAddress, process};
use crate::error::{Error, Result};
use crate::os::Token;

/// The layout of the id. It outlives wire versions, so that two builds get as far as a handshake,
/// where each learns the other's host and library.
const FORMAT: u32 = 3;
const MAGIC: [u8; 6] = *b"oxccl\0";

/// Names a communicator that is yet to be made. An id that is never used costs nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BootstrapId {
    pub(super) server: ServerAddress,
    /// Names the rendezvous. `None` under `NCCL_COMM_ID`, where rank 0 serves only one.
    pub(super) session: Option<Token>,
}

impl BootstrapId {
    /// A fresh id, whose rendezvous is at this process.
    pub fn new() -> Result<Self> {
        Ok(Self { server: super::own_address()?, session: Some(Token::new()?) })
    }

    /// The id that `ncclGetUniqueId` gives: under `NCCL_COMM_ID`, the same in every process.
    pub fn for_job() -> Result<Self> {
        let settings = process::settings();
        if let Some(text) = &settings.comm_id {
            return Self::at(text);
        }
        // One process makes the id, and a wrong setting may keep the others from ever joining it.
        settings.notices.give();
        Self::new()
    }

    /// It may resolve a name, and so read the environment.
    pub(super) fn at(text: &str) -> Result<Self> {
        let sockets = resolve(text).map_err(|problem| {
            Error::argument(format!(
                "NCCL_COMM_ID={text} {problem}; give rank 0's address as host:port or [IPv6]:port"
            ))
        })?;
        // Hosts may spell one address in different ways, and this is no secret in any case.
        let secret = Token::from_bytes(u128::from(sockets[0].port()).to_le_bytes());
        let mut server = ServerAddress::new(secret, 0, 0);
        server.set_port(sockets[0].port());
        for socket in sockets {
            server.add(socket.ip());
        }
        Ok(Self { server, session: None })
    }

    pub fn to_bytes(self) -> Result<[u8; 128]> {
        let mut bytes = [0; 128];
        postcard::to_slice(&(MAGIC, FORMAT, self), &mut bytes).map_err(Error::internal)?;
        Ok(bytes)
    }

    pub fn from_bytes(bytes: &[u8; 128]) -> Result<Self> {
        let foreign = || {
            Error::argument(
                "the unique id does not come from oxccl's ncclGetUniqueId; pass one id to all \
                 ranks, and check that every rank loads oxccl",
            )
        };
        match postcard::take_from_bytes::<([u8; 6], u32)>(bytes) {
            Ok(((MAGIC, FORMAT), rest)) => postcard::from_bytes(rest).map_err(|_| foreign()),
            Ok(((MAGIC, format), _)) => Err(Error::usage(format!(
                "the unique id has format version {format}, and this process ({}) reads \
                 {FORMAT}; use the same oxccl on every rank",
                process::this_build()
            ))),
            _ => Err(foreign()),
        }
    }
}

/// At least one address, all with the same port.
fn resolve(text: &str) -> Result<Vec<SocketAddr>, String> {
    let (host, port) = text.rsplit_once(':').ok_or("has no port")?;
    let port = port.parse::<u16>().ok().filter(|&port| port > 0);
    let port = port.ok_or("does not end in a port from 1 to 65535")?;
    let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(bracketed) => bracketed,
        None if host.contains(':') => return Err("needs brackets round its address".into()),
        None => host,
    };
    if host.is_empty() {
        return Err("has no host".into());
    }
    let found = (host, port).to_socket_addrs();
    let mut sockets: Vec<_> =
        found.map_err(|cause| format!("cannot be resolved ({cause})"))?.collect();
    sockets.sort();
    sockets.dedup();
    if sockets.is_empty() { Err("resolves to no address".into()) } else { Ok(sockets) }
}
