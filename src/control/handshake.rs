//! How a connection begins, with no I/O.
//!
//! 1. The client sends the greeting and a nonce.
//! 2. The server sends a nonce and an empty frame, which only a holder of the secret can make.
//! 3. The client sends an `Introduction`, which proves that it has the secret too.
//! 4. The server sends a `Welcome`.
//!
//! All wire versions share these steps and the outer fields of those two messages.

use super::wire::{Broken, OVERHEAD_BYTES, Wire, WireBuffers};
use crate::os::Token;

/// The limit on a message of the handshake or of a rendezvous.
pub const SHORT_BYTES: usize = 16 << 10;
const GREETING: &[u8] = b"\0oxccl\r\n";
const NONCE_BYTES: usize = 16;

/// One end of a connection, in steps 1 and 2.
pub struct Handshake {
    pub buffers: WireBuffers,
    secret: Token,
    nonce: Token,
    is_client: bool,
}

impl Handshake {
    pub fn client(secret: Token, nonce: Token) -> Self {
        let mut buffers = WireBuffers::default();
        buffers.output.add(GREETING);
        buffers.output.add(nonce.bytes());
        Self { buffers, secret, nonce, is_client: true }
    }

    pub fn server(secret: Token, nonce: Token) -> Self {
        Self { buffers: WireBuffers::default(), secret, nonce, is_client: false }
    }

    /// Once the input holds the other end's step, moves the buffers into a wire and returns it.
    pub fn advance(&mut self) -> Result<Option<Wire>, Broken> {
        let (before, after) =
            if self.is_client { (&[][..], OVERHEAD_BYTES) } else { (GREETING, 0) };
        let input = self.buffers.input.waiting();
        if input.iter().zip(before).any(|(got, due)| got != due) {
            return Err(Broken::Garbled);
        }
        let end = before.len() + NONCE_BYTES;
        if input.len() < end + after {
            return Ok(None);
        }
        let (own, theirs) = (&self.nonce.bytes()[..], input[before.len()..end].to_vec());
        let mut buffers = std::mem::take(&mut self.buffers);
        buffers.input.take(end);
        if self.is_client {
            let mut wire = Wire::new(buffers, self.secret, [own, &theirs], true);
            return Ok(wire.pop(0)?.map(|_| wire));
        }
        buffers.output.add(own);
        let mut wire = Wire::new(buffers, self.secret, [&theirs, own], false);
        wire.push(&[]);
        Ok(Some(wire))
    }
}
