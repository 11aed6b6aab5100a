//! Why another process cannot be talked to.

use super::channel::Broken;
use super::{Loss, local};
use crate::error::Error;

#[derive(Debug)]
pub enum Failure {
    /// Nothing listens there, or something else does, or it no longer has what was asked for.
    Gone,
    /// A connection was reset, which does not show whether the process lives.
    Reset,
    /// The host stopped answering.
    Silent,
    Unreachable(String),
    Error(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl From<Broken> for Failure {
    fn from(broken: Broken) -> Self {
        match broken {
            Broken::Closed => Self::Gone,
            Broken::Reset => Self::Reset,
            Broken::Silent => Self::Silent,
            Broken::Garbled => Self::Unreachable(
                "a message from it was damaged; check the network between the hosts".into(),
            ),
        }
    }
}

impl Failure {
    /// `who` is a noun, and `gone` what to say of it if it has gone.
    pub fn explain(self, who: &str, gone: &str) -> Error {
        match self {
            Self::Gone => Error::remote(format!("{who} {gone}")),
            Self::Reset => Error::remote(format!(
                "the connection to {who} was reset: either the network did that (check any \
                 firewall, and try again), or {who} {gone}"
            )),
            Self::Silent => Error::remote(format!(
                "the host of {who} has been silent for {} s (OXCCL_HOST_TIMEOUT); check that host \
                 and the network",
                local::settings().host_timeout.as_secs()
            )),
            Self::Unreachable(why) => Error::remote(format!("cannot reach {who}: {why}")),
            Self::Error(error) => error,
        }
    }
}

impl From<Failure> for Loss {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Gone => Self::Died,
            Failure::Reset => Self::Unreachable("the connection to it was reset".into()),
            Failure::Silent => Self::Silent,
            Failure::Unreachable(why) => Self::Unreachable(why),
            Failure::Error(error) => Self::Unreachable(error.to_string()),
        }
    }
}
