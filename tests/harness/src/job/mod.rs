//! A control plane for rank processes that does not go through the library under test.
//!
//! Each rank holds a [`Job`], a connection to one [`Hub`]. The hub relays all-gathers, and when
//! a rank fails or its connection closes, it tells the others which one. [`Processes`] starts the
//! ranks that belong on this host.

mod address;
mod hub;
mod processes;
mod rank;
mod wire;

use std::process::Command;

pub use hub::{Hub, Report};
pub use processes::Processes;
pub use rank::Job;

use crate::{Error, Result};

const SEAT_VARIABLE: &str = "HARNESS_JOB_SEAT";

/// One rank's place in a job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seat {
    pub rank: usize,
    pub size: usize,
    /// The hub, as `host:port`, or as `@name` for an abstract Unix socket.
    pub address: String,
    /// Tells this job from another that meets at the same address. It is not a secret.
    pub job: String,
}

impl Seat {
    /// The seat that the parent process gave this one, if any.
    pub fn inherited() -> Result<Option<Self>> {
        let Ok(text) = std::env::var(SEAT_VARIABLE) else { return Ok(None) };
        let malformed = || Error::Job(format!("{SEAT_VARIABLE} is malformed; unset it"));
        Self::parse(&text).map(Some).ok_or_else(malformed)
    }

    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.splitn(4, ' ');
        let (rank, size) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        let (address, job) = (fields.next()?.to_owned(), fields.next()?.to_owned());
        (rank < size).then_some(Self { rank, size, address, job })
    }

    fn pass_to(&self, command: &mut Command) {
        let Self { rank, size, address, job } = self;
        command.env(SEAT_VARIABLE, format!("{rank} {size} {address} {job}"));
    }
}
