//! The one error type of this crate.

use crate::api::ResultCode;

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
