//! The one error type of this crate, and the library's result codes that it carries.

use std::ffi::c_int;
use std::fmt;
use std::process::ExitStatus;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("cannot load {library}: {reason}")]
    Load { library: String, reason: String },
    #[error("{library} does not export {symbol}")]
    MissingSymbol { library: String, symbol: &'static str },
    /// A call into the collective library failed; `message` is from `ncclGetLastError`.
    #[error("{call} returned {code}{}{message}", if .message.is_empty() { "" } else { ": " })]
    Call { call: String, code: ResultCode, message: String },
    /// HIP or CUDA failed, or cannot do what was asked.
    #[error("{0}")]
    Runtime(String),
    /// A rank of the job failed, died or left early.
    #[error("rank {rank} {reason}")]
    Rank { rank: usize, reason: String },
    /// The control plane itself failed.
    #[error("{0}")]
    Job(String),
}

impl Error {
    pub(crate) fn died(rank: usize, status: ExitStatus) -> Self {
        Self::Rank { rank, reason: format!("died with {status}") }
    }
}

/// `ncclResult_t`. Not an enum, since a library may return any value.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[repr(transparent)]
#[must_use]
pub struct ResultCode(pub c_int);

impl ResultCode {
    pub const SUCCESS: Self = Self(0);
    pub const UNHANDLED_CUDA_ERROR: Self = Self(1);
    pub const SYSTEM_ERROR: Self = Self(2);
    pub const INTERNAL_ERROR: Self = Self(3);
    pub const INVALID_ARGUMENT: Self = Self(4);
    pub const INVALID_USAGE: Self = Self(5);
    pub const REMOTE_ERROR: Self = Self(6);
    pub const IN_PROGRESS: Self = Self(7);
    pub const TIMEOUT: Self = Self(8);
}

impl fmt::Display for ResultCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::SUCCESS => "ncclSuccess",
            Self::UNHANDLED_CUDA_ERROR => "ncclUnhandledCudaError",
            Self::SYSTEM_ERROR => "ncclSystemError",
            Self::INTERNAL_ERROR => "ncclInternalError",
            Self::INVALID_ARGUMENT => "ncclInvalidArgument",
            Self::INVALID_USAGE => "ncclInvalidUsage",
            Self::REMOTE_ERROR => "ncclRemoteError",
            Self::IN_PROGRESS => "ncclInProgress",
            Self::TIMEOUT => "ncclTimeout",
            Self(other) => return write!(f, "the unknown result {other}"),
        })
    }
}

impl fmt::Debug for ResultCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
