//! The bytes of one connection, with no I/O: frames that are enciphered and authenticated.
//!
//! A frame is a 32-bit length, that many bytes, and a tag. ChaCha20-Poly1305 seals it, with a key
//! for each connection and direction, and the frame's number as the nonce.

use chacha20poly1305::{AeadInOut, ChaCha20Poly1305, KeyInit, Nonce};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::os::Token;

const PREFIX_BYTES: usize = 4;
const TAG_BYTES: usize = 16;
pub const OVERHEAD_BYTES: usize = PREFIX_BYTES + TAG_BYTES;
/// An emptied buffer keeps no more room than this.
const RESTING_BYTES: usize = 4096;

/// Why a connection carries no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Broken {
    Closed,
    /// By the network, or by the kernel of a process that ended with input unread.
    Reset,
    /// The other end sent what no rank would.
    Garbled,
    /// The other host's kernel has stopped answering.
    Silent,
}

pub fn encode(message: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(message).map_err(Error::internal)
}

pub fn decode<T: DeserializeOwned>(message: &[u8]) -> Option<T> {
    postcard::from_bytes(message).ok()
}

/// Bytes that are added at one end and taken from the other.
#[derive(Default)]
pub struct ByteQueue {
    bytes: Vec<u8>,
    taken: usize,
}

impl ByteQueue {
    pub fn waiting(&self) -> &[u8] {
        &self.bytes[self.taken..]
    }

    pub fn add(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    pub fn drain(&mut self) -> Vec<u8> {
        std::mem::take(self).waiting().to_vec()
    }

    pub fn take(&mut self, count: usize) {
        self.taken += count;
        if self.taken * 2 >= self.bytes.len() {
            self.bytes.drain(..std::mem::take(&mut self.taken));
            self.bytes.shrink_to(RESTING_BYTES.max(self.bytes.len() * 2));
        }
    }
}

/// One direction of a connection.
struct FrameCipher {
    cipher: ChaCha20Poly1305,
    frames: u64,
}

impl FrameCipher {
    fn new(material: &[u8], from_client: bool) -> Self {
        let material = [material, &[u8::from(from_client)]].concat();
        let key = blake3::derive_key("oxccl bootstrap frames", &material);
        Self { cipher: ChaCha20Poly1305::new(&key.into()), frames: 0 }
    }

    fn nonce(&self) -> Nonce {
        let mut nonce = Nonce::default();
        nonce[..8].copy_from_slice(&self.frames.to_le_bytes());
        nonce
    }

    fn seal(&mut self, body: &mut [u8]) -> [u8; TAG_BYTES] {
        let tag = self.cipher.encrypt_inout_detached(&self.nonce(), &[], body.into());
        self.frames += 1;
        tag.expect("the cipher takes 256 GiB, and a frame has a 32-bit length").into()
    }

    fn open(&mut self, frame: &[u8]) -> Result<Vec<u8>, Broken> {
        let (body, &tag) = frame.split_last_chunk::<TAG_BYTES>().ok_or(Broken::Garbled)?;
        let mut message = body.to_vec();
        self.cipher
            .decrypt_inout_detached(&self.nonce(), &[], message.as_mut_slice().into(), &tag.into())
            .map_err(|_| Broken::Garbled)?;
        self.frames += 1;
        Ok(message)
    }
}

/// A connection's buffers. The handshake's first bytes pass through them bare.
#[derive(Default)]
pub struct WireBuffers {
    pub input: ByteQueue,
    pub output: ByteQueue,
}

pub struct Wire {
    pub buffers: WireBuffers,
    sending: FrameCipher,
    receiving: FrameCipher,
}

impl Wire {
    /// `nonces` are the client's and the server's.
    pub fn new(buffers: WireBuffers, secret: Token, nonces: [&[u8]; 2], is_client: bool) -> Self {
        let material = [secret.bytes(), nonces[0], nonces[1]].concat();
        let [sending, receiving] =
            [is_client, !is_client].map(|from| FrameCipher::new(&material, from));
        Self { buffers, sending, receiving }
    }

    pub fn push(&mut self, message: &[u8]) {
        let output = &mut self.buffers.output;
        output.add(&(message.len() as u32).to_le_bytes());
        let start = output.bytes.len();
        output.add(message);
        let tag = self.sending.seal(&mut output.bytes[start..]);
        output.add(&tag);
    }

    /// The next message, if all of it has arrived. No room is set aside for one that has not.
    pub fn pop(&mut self, most_bytes: usize) -> Result<Option<Vec<u8>>, Broken> {
        let input = &mut self.buffers.input;
        let Some((prefix, rest)) = input.waiting().split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*prefix) as usize;
        if length > most_bytes {
            return Err(Broken::Garbled);
        }
        let Some(frame) = rest.get(..length + TAG_BYTES) else { return Ok(None) };
        let message = self.receiving.open(frame)?;
        input.take(length + OVERHEAD_BYTES);
        Ok(Some(message))
    }
}
