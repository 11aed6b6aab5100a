//! How a connection begins, with no I/O.
//!
//! 1. The caller sends the greeting and a nonce.
//! 2. The callee sends a nonce and an empty frame, which only a holder of the secret can make.
//! 3. The caller sends an [`Introduction`], which proves the same of it.
//! 4. The callee sends a [`Welcome`].
//!
//! All wire versions share these steps and the outer fields of those two messages.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::ServerAddress;
use super::rendezvous::{Hello, Refusal};
use super::wire::{Buffers, Garbled, OVERHEAD_BYTES, Wire};
use crate::error::{Error, Result};
use crate::os::Token;

/// Changes whenever two builds could no longer share a communicator.
pub const WIRE_VERSION: u32 = 4;
/// The limit on a message of the handshake or of a meeting.
pub const SHORT_BYTES: usize = 16 << 10;
const GREETING: &[u8] = b"\0oxccl\r\n";
const NONCE_BYTES: usize = 16;

/// A process and the oxccl that it runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Build {
    pub version: u32,
    pub host: String,
    pub pid: u32,
    pub library: String,
}

impl fmt::Display for Build {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}, pid {} on host {}", self.library, self.pid, self.host)
    }
}

impl Build {
    pub fn check_against(&self, callee: &Self) -> Result<()> {
        if self.version == callee.version {
            return Ok(());
        }
        Err(Error::usage(format!(
            "wire version {} ({self}) cannot work with wire version {} ({callee}); use the same \
             oxccl on every rank",
            self.version, callee.version
        )))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Introduction {
    pub build: Build,
    /// The meeting that the caller is for, which must hear of it even if it is refused.
    pub job: Option<Token>,
    /// A [`Request`], if the versions match.
    pub request: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub struct Welcome {
    pub build: Build,
    /// An [`Answer`], if the versions match.
    pub answer: Vec<u8>,
}

/// A communicator's name with a label for one use of it, or a fresh token.
pub type Name = (Token, [u64; 2]);

/// Where one rank of one tree receives its children.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ChildSlot {
    pub tree: Name,
    pub rank: usize,
}

/// What the caller wants.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Meet(Hello),
    /// A child comes to its parent. Unless it `may_be_early`, the door must be open.
    Join {
        door: ChildSlot,
        child: usize,
        may_be_early: bool,
    },
    Fetch(Token),
    /// The process at this address has control messages.
    ControlConnection(ServerAddress),
    Refusal(Refusal),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Granted,
    /// The door or the offer is no longer there.
    Absent,
    Refused(Error),
}

/// One end of a connection, in steps 1 and 2.
pub struct Opening {
    pub buffers: Buffers,
    secret: Token,
    nonce: Token,
    is_caller: bool,
}

impl Opening {
    pub fn caller(secret: Token, nonce: Token) -> Self {
        let mut buffers = Buffers::default();
        buffers.output.add(GREETING);
        buffers.output.add(nonce.bytes());
        Self { buffers, secret, nonce, is_caller: true }
    }

    pub fn callee(secret: Token, nonce: Token) -> Self {
        Self { buffers: Buffers::default(), secret, nonce, is_caller: false }
    }

    /// Gives the wire, which takes the buffers over, once the input holds the other end's step.
    pub fn advance(&mut self) -> Result<Option<Wire>, Garbled> {
        let (before, after) =
            if self.is_caller { (&[][..], OVERHEAD_BYTES) } else { (GREETING, 0) };
        let input = self.buffers.input.waiting();
        if input.iter().zip(before).any(|(got, due)| got != due) {
            return Err(Garbled);
        }
        let end = before.len() + NONCE_BYTES;
        if input.len() < end + after {
            return Ok(None);
        }
        let (own, theirs) = (&self.nonce.bytes()[..], input[before.len()..end].to_vec());
        let mut buffers = std::mem::take(&mut self.buffers);
        buffers.input.take(end);
        if self.is_caller {
            let mut wire = Wire::new(buffers, self.secret, [own, &theirs], true);
            return Ok(wire.pop(0)?.map(|_| wire));
        }
        buffers.output.add(own);
        let mut wire = Wire::new(buffers, self.secret, [&theirs, own], false);
        wire.push(&[]);
        Ok(Some(wire))
    }
}
