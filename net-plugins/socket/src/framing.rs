//! Messages on a byte stream: each is its length, as 8 little-endian bytes, and then its data.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, recvmsg, sendmsg};

const HEADER: usize = 8;
/// A message that fits here takes one call to receive, and a copy that is cheaper than another call.
const STAGING: usize = HEADER + (16 << 10) + 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Out,
    In,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Finished(usize),
    /// No message has begun to arrive.
    Quiet,
    /// The socket has no more room, or no more of this message.
    Blocked,
    /// The message is too large for this thread.
    Declined,
}

pub enum Fault {
    Socket(Errno),
    Closed,
    TooLong { message: u64, receive: usize },
}

fn unless_blocked<T>(result: rustix::io::Result<T>) -> Result<Option<T>, Fault> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(Errno::AGAIN | Errno::INTR) => Ok(None),
        Err(error) => Err(Fault::Socket(error)),
    }
}

#[derive(Default)]
pub struct Writer {
    /// Of the current message, with its header.
    sent: usize,
}

impl Writer {
    pub fn step(&mut self, socket: BorrowedFd, data: &[u8], large: usize) -> Result<Step, Fault> {
        if data.len() >= large {
            return Ok(Step::Declined);
        }
        let header = (data.len() as u64).to_le_bytes();
        let parts = [&header[self.sent.min(HEADER)..], &data[self.sent.saturating_sub(HEADER)..]];
        let parts = parts.map(IoSlice::new);
        let sent = sendmsg(socket, &parts, &mut Default::default(), SendFlags::NOSIGNAL);
        self.sent += unless_blocked(sent)?.unwrap_or(0);
        if self.sent < HEADER + data.len() {
            return Ok(Step::Blocked);
        }
        self.sent = 0;
        Ok(Step::Finished(data.len()))
    }
}

/// Reads ahead into a buffer of its own, so a receive is never written past its message's end.
pub struct Reader {
    staging: Vec<u8>,
    staged: std::ops::Range<usize>,
    /// The current message's length, once its header has come.
    length: Option<usize>,
    received: usize,
}

impl Reader {
    pub fn new() -> Self {
        Self { staging: vec![0; STAGING], staged: 0..0, length: None, received: 0 }
    }

    pub fn step(
        &mut self,
        socket: BorrowedFd,
        into: &mut [u8],
        large: usize,
    ) -> Result<Step, Fault> {
        if self.length.is_none() {
            self.length = self.header(socket, into.len())?;
        }
        let Some(length) = self.length else { return Ok(Step::Quiet) };
        let copied = self.staged.len().min(length - self.received);
        into[self.received..][..copied]
            .copy_from_slice(&self.staging[self.staged.start..][..copied]);
        self.staged.start += copied;
        self.received += copied;

        let missing = length - self.received;
        if missing > 0 {
            if length >= large {
                return Ok(Step::Declined);
            }
            // Only the next header is read ahead: its message is probably long too.
            let mut parts = [&mut into[self.received..length], &mut self.staging[..HEADER]]
                .map(IoSliceMut::new);
            let read = recvmsg(socket, &mut parts, &mut Default::default(), RecvFlags::empty());
            let read = arrived(read.map(|message| message.bytes))?;
            self.staged = 0..read.saturating_sub(missing);
            self.received += read.min(missing);
            if read < missing {
                return Ok(Step::Blocked);
            }
        }
        (self.length, self.received) = (None, 0);
        Ok(Step::Finished(length))
    }

    /// Reads all that the socket holds. Returns how many whole messages now wait here. A fault is
    /// left to the receive that lacks its data.
    pub fn read_ahead(&mut self, socket: BorrowedFd) -> usize {
        loop {
            if self.staged.end == self.staging.len() {
                self.staging.resize(2 * self.staging.len(), 0);
            }
            match recv(socket, &mut self.staging[self.staged.end..], RecvFlags::empty()) {
                Ok((read @ 1.., _)) => self.staged.end += read,
                _ => break,
            }
        }
        let rest = |bytes: &'_ [u8]| {
            let (&header, data) = bytes.split_first_chunk()?;
            data.len().checked_sub(u64::from_le_bytes(header).try_into().ok()?)
        };
        let staged = &self.staging[self.staged.clone()];
        let after_first = match self.length {
            Some(length) => staged.len().checked_sub(length - self.received),
            None => rest(staged),
        };
        std::iter::successors(after_first, |&left| rest(&staged[staged.len() - left..])).count()
    }

    fn header(&mut self, socket: BorrowedFd, receive: usize) -> Result<Option<usize>, Fault> {
        if self.staged.len() < HEADER {
            self.staging.copy_within(self.staged.clone(), 0);
            self.staged = 0..self.staged.len();
            let read = recv(socket, &mut self.staging[self.staged.end..], RecvFlags::empty());
            self.staged.end += arrived(read.map(|(bytes, _)| bytes))?;
        }
        let Some(&header) = self.staging[self.staged.clone()].first_chunk() else {
            return Ok(None);
        };
        self.staged.start += HEADER;
        match u64::from_le_bytes(header) {
            message if message > receive as u64 => Err(Fault::TooLong { message, receive }),
            message => Ok(Some(message as usize)),
        }
    }
}

fn arrived(read: rustix::io::Result<usize>) -> Result<usize, Fault> {
    match unless_blocked(read)? {
        Some(0) => Err(Fault::Closed),
        bytes => Ok(bytes.unwrap_or(0)),
    }
}
