//! The one error type: a result code of the C ABI and a message for people.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// The result of a call into oxccl.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, as the C ABI classes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The GPU runtime refused a call: `ncclUnhandledCudaError`.
    Device = 1,
    /// The operating system refused a call: `ncclSystemError`.
    System = 2,
    /// A bug in oxccl: `ncclInternalError`.
    Internal = 3,
    /// An argument or a setting is wrong: `ncclInvalidArgument`.
    InvalidArgument = 4,
    /// The calls do not fit together, or are unsupported: `ncclInvalidUsage`.
    InvalidUsage = 5,
    /// Another rank died, failed or left: `ncclRemoteError`.
    Remote = 6,
}

/// A failure, with its cause and remedy in words.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// Whether the user has been told, so that an error passed on is not printed again.
    #[serde(skip)]
    pub(crate) reported: bool,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), reported: false }
    }

    pub(crate) fn argument(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidUsage, message)
    }

    pub(crate) fn remote(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Remote, message)
    }

    pub(crate) fn device(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Device, message)
    }

    pub(crate) fn internal(message: impl Display) -> Self {
        Self::new(
            ErrorKind::Internal,
            format!("{message}; this is a bug in oxccl, please report it"),
        )
    }

    /// `action` completes "cannot ...".
    pub(crate) fn system(action: impl Display, cause: impl Into<std::io::Error>) -> Self {
        let cause = cause.into();
        let remedy = match cause.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE) => "; raise the descriptor limit (ulimit -n)",
            Some(libc::ENOMEM | libc::ENOSPC) => "; free some memory or lower NCCL_BUFFSIZE",
            Some(libc::EAGAIN) => "; free some memory, or raise the limits (ulimit -u and -v)",
            _ => "",
        };
        Self::new(ErrorKind::System, format!("cannot {action}: {cause}{remedy}"))
    }

    /// Puts `context` in front of the message.
    pub(crate) fn within(self, context: impl Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    /// The class of this failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}
