//! Why another process cannot be talked to.

use super::wire::Broken;
use super::{Loss, process};
use crate::error::Error;

#[derive(Debug, derive_more::From)]
pub enum ConnectionError {
    /// Nothing listens there, or something else does, or it no longer has what was asked for.
    Gone,
    /// A connection was reset, which does not show whether the process lives.
    Reset,
    /// The host stopped answering.
    Silent,
    Unreachable(String),
    #[from]
    Error(Error),
}

impl From<Broken> for ConnectionError {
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

impl ConnectionError {
    /// `who` names the process, and `gone` completes the sentence if it has gone.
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
                process::settings().host_timeout.as_secs()
            )),
            Self::Unreachable(why) => Error::remote(format!("cannot reach {who}: {why}")),
            Self::Error(error) => error,
        }
    }
}

impl Broken {
    pub fn explain(self, who: &str, gone: &str) -> Error {
        ConnectionError::from(self).explain(who, gone)
    }
}

impl From<ConnectionError> for Loss {
    fn from(failure: ConnectionError) -> Self {
        match failure {
            ConnectionError::Gone => Self::Died,
            ConnectionError::Reset => Self::Unreachable("the connection to it was reset".into()),
            ConnectionError::Silent => Self::Silent,
            ConnectionError::Unreachable(why) => Self::Unreachable(why),
            ConnectionError::Error(error) => Self::Unreachable(error.to_string()),
        }
    }
}
