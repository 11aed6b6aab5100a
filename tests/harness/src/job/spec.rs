//! What a process must know to join a job, and how its parent passes that on.

use std::env;
use std::process::Command;

use crate::error::{Error, Result};
use crate::launcher;

const VARIABLE: &str = "HARNESS_JOB";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobSpec {
    pub size: usize,
    /// The coordinator, as `host:port`, or as `@name` for an abstract Unix socket.
    pub address: String,
    /// Tells this job from another that meets at the same address. It is not a secret.
    pub name: String,
}

impl JobSpec {
    /// The job that this process was started for, if any, and its rank in it.
    pub fn inherited() -> Result<Option<(Self, usize)>> {
        let Ok(text) = env::var(VARIABLE) else { return Ok(None) };
        let both = Self::parse(&text).zip(launcher::own_rank());
        let malformed = || Error::Job(format!("{VARIABLE} is malformed; unset it"));
        both.filter(|(spec, rank)| *rank < spec.size).map(Some).ok_or_else(malformed)
    }

    pub fn pass_to<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env(VARIABLE, format!("{} {} {}", self.size, self.address, self.name))
    }

    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.splitn(3, ' ');
        let size = fields.next()?.parse().ok()?;
        Some(Self { size, address: fields.next()?.into(), name: fields.next()?.into() })
    }
}
