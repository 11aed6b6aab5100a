//! Chooses a network transport (a plugin, verbs or TCP), and wraps its connections safely.

mod candidate;
mod choose;
mod loader;
mod pipe;
mod probe;
#[cfg(test)]
mod tests;
mod threads;

pub(crate) use candidate::{Candidate, Kind, Unusable};
pub(crate) use choose::{notices, open, open_tcp, survey, warn_if_missing, warn_if_slow};
pub(crate) use pipe::{NetBuffer, Pipe};
pub(crate) use probe::try_registration;

use oxccl_net::{Host, Level};

use crate::error::{Error, ErrorKind};
use crate::log;
use crate::settings::Variables;

/// Gives transports our settings and our log.
impl Host for Variables {
    fn variable(&self, name: &str) -> Option<String> {
        self.get(name)
    }

    fn log(&self, level: Level, message: &str) {
        match level {
            Level::Info => log::info!(Init, "{message}"),
            Level::Warning => log::alert!("{message}"),
        }
    }

    fn warn_of_setting(&self, message: &str) {
        if log::first_time(message) {
            log::alert!("{message}");
        }
    }
}

impl From<oxccl_net::Error> for Error {
    fn from(error: oxccl_net::Error) -> Self {
        let kind = match error.kind {
            oxccl_net::ErrorKind::System => ErrorKind::System,
            oxccl_net::ErrorKind::Internal => ErrorKind::Internal,
            oxccl_net::ErrorKind::InvalidArgument => ErrorKind::InvalidArgument,
            oxccl_net::ErrorKind::InvalidUsage => ErrorKind::InvalidUsage,
            oxccl_net::ErrorKind::Remote => ErrorKind::Remote,
        };
        Self::new(kind, error.message)
    }
}
