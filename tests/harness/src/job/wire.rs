//! The messages between ranks and their coordinator: postcard, after a 4-byte length.

use std::io::{self, Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use socket2::Socket;

use crate::error::{Error, Result};

#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub job: String,
    pub rank: usize,
    pub size: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) enum ToCoordinator {
    Contribute(Vec<u8>),
    Report(Vec<u8>),
    Fail(String),
    Finish,
    Forward { to: usize, bytes: Vec<u8> },
}

#[derive(Serialize, Deserialize)]
pub(super) enum ToRank {
    Gathered(Vec<Vec<u8>>),
    Failed { rank: Option<usize>, reason: String },
    Forwarded { from: usize, bytes: Vec<u8> },
}

pub(super) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value)
        .map_err(|error| Error::Job(format!("cannot encode a message: {error}")))
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|error| {
        Error::Job(format!("cannot decode a message ({error}); do all ranks run the same command?"))
    })
}

pub(super) fn send(mut socket: &Socket, message: &impl Serialize) -> io::Result<()> {
    let body = encode(message).map_err(io::Error::other)?;
    let len = u32::try_from(body.len()).map_err(io::Error::other)?;
    socket.write_all(&[&len.to_le_bytes(), body.as_slice()].concat())
}

pub(super) fn receive<T: DeserializeOwned>(mut socket: &Socket) -> io::Result<T> {
    let mut len = [0; 4];
    socket.read_exact(&mut len)?;
    // The buffer grows with what arrives, so a stray client's "length" allocates nothing.
    let mut body = Vec::new();
    socket.take(u32::from_le_bytes(len).into()).read_to_end(&mut body)?;
    decode(&body).map_err(io::Error::other)
}
