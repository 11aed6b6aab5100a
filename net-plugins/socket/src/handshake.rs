//! How both ends of a stream prove that they know the handle's key, without sending it.
//!
//! 1. The sender sends `MAGIC`, the opening's id and a nonce.
//! 2. The listener sends a nonce and its proof, or zeros if it has no such opening.
//! 3. On the one connection that it keeps, the sender sends the stream's number and its proof.
//!
//! A proof covers both nonces, so it is of no use on another connection. It also covers the
//! listener's address as that end sees it, so a wrong host that is dialled cannot pass the steps on
//! to the right one. The sender's address is left out, since containers' networks translate it.

use std::io::{self, Read};

use blake3::Hash;
use socket2::SockAddr;

use crate::handle::{MAGIC, OpeningId, Secret, random, take};
use crate::sys::PrivateSocket;

type Nonce = [u8; 16];

pub const GREETING_BYTES: usize = MAGIC.len() + size_of::<OpeningId>() + size_of::<Nonce>();
const REPLY_BYTES: usize = size_of::<Nonce>() + blake3::OUT_LEN;
pub const CONFIRMATION_BYTES: usize = 1 + blake3::OUT_LEN;
const REFUSAL: [u8; REPLY_BYTES] = [0; REPLY_BYTES];

/// The key of one connection. Its proofs are of a type that compares in constant time.
pub struct ConnectionKey([u8; blake3::KEY_LEN]);

impl ConnectionKey {
    fn new(secret: &Secret, nonces: [Nonce; 2], listener: &SockAddr) -> io::Result<Self> {
        let listener = listener.as_socket().ok_or(io::ErrorKind::Unsupported)?;
        // An IPv6 scope differs between hosts, and is left out.
        let address = format!("{} {}", listener.ip().to_canonical(), listener.port());
        let parts = [&secret.key[..], &secret.id, nonces.as_flattened(), address.as_bytes()];
        Ok(Self(blake3::derive_key("oxccl Socket handshake 2", &parts.concat())))
    }

    fn listener_proof(&self) -> Hash {
        blake3::keyed_hash(&self.0, &[])
    }

    fn sender_proof(&self, stream: u8) -> Hash {
        blake3::keyed_hash(&self.0, &[stream])
    }

    /// The stream that a true step 3 names.
    pub fn confirmed_stream(&self, mut confirmation: &[u8]) -> Option<u8> {
        let [stream] = take(&mut confirmation)?;
        (self.sender_proof(stream) == *confirmation).then_some(stream)
    }
}

pub struct Greeting {
    pub id: OpeningId,
    nonce: Nonce,
}

impl Greeting {
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let rest = &mut bytes.strip_prefix(&MAGIC)?;
        Some(Self { id: take(rest)?, nonce: take(rest)? })
    }

    pub fn reply(&self, socket: &PrivateSocket, secret: &Secret) -> io::Result<ConnectionKey> {
        let nonce = random()?;
        let key = ConnectionKey::new(secret, [self.nonce, nonce], &socket.local_addr()?)?;
        send_all(socket, &[&nonce, key.listener_proof().as_bytes()]).map(|()| key)
    }

    pub fn refuse(&self, socket: &PrivateSocket) {
        _ = send_all(socket, &[&REFUSAL]);
    }
}

#[derive(Default)]
pub struct SenderHandshake {
    /// Once it has been sent.
    nonce: Option<Nonce>,
    reader: PartReader,
}

impl SenderHandshake {
    /// Fails with `WouldBlock` until the listener has replied.
    pub fn advance(
        &mut self,
        socket: &PrivateSocket,
        secret: &Secret,
        stream: u8,
    ) -> io::Result<()> {
        let own = self.nonce.map_or_else(random, Ok)?;
        if self.nonce.replace(own).is_none() {
            send_all(socket, &[&MAGIC, &secret.id, &own])?;
        }
        let reply = self.reader.read(socket, REPLY_BYTES)?;
        if reply == REFUSAL {
            return Err(io::Error::other("it expects no such connection"));
        }
        let mut proof = &reply[..];
        let theirs = take(&mut proof).ok_or(io::ErrorKind::InvalidData)?;
        let key = ConnectionKey::new(secret, [own, theirs], &socket.peer_addr()?)?;
        if key.listener_proof() != *proof {
            return Err(io::Error::other("another program answered, or a relay or forwarded port"));
        }
        send_all(socket, &[&[stream], key.sender_proof(stream).as_bytes()])
    }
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
fn send_all(socket: &PrivateSocket, parts: &[&[u8]]) -> io::Result<()> {
    let bytes = parts.concat();
    if socket.send_quietly(&bytes)? < bytes.len() {
        return Err(io::ErrorKind::WriteZero.into());
    }
    Ok(())
}
