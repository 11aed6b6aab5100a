//! What a test asks of a port, whatever its transport.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Errors are causes in words, for the report.
pub(super) type PortResult<T> = Result<T, String>;

/// What a sender needs to reach a port that listens.
pub type PortHandle = Vec<u8>;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PairTiming {
    /// For the first connection to open.
    pub first_contact: Duration,
    /// For any later step.
    pub patience: Duration,
    /// How long each direction sends.
    pub length: Duration,
}

impl PairTiming {
    /// The most that a test may take: each direction opens, sends, drains and closes.
    pub fn longest(&self) -> Duration {
        2 * (self.length + 3 * self.patience)
    }
}

pub(super) trait Endpoint: Send + Sync {
    fn listen(&self) -> PortResult<(Box<dyn ListeningEndpoint>, PortHandle)>;
    fn connect(&self, handle: &[u8], patience: Duration) -> PortResult<Box<dyn TestStream>>;
}

pub(super) trait ListeningEndpoint {
    fn accept(&mut self, patience: Duration) -> PortResult<Box<dyn TestStream>>;
}

/// The sending or the receiving end.
pub(super) trait TestStream {
    fn send(&mut self, timing: PairTiming) -> PortResult<()>;
    /// Returns how many bytes came.
    fn receive(&mut self, timing: PairTiming) -> PortResult<u64>;
}

pub(super) fn in_words(error: impl ToString) -> String {
    error.to_string()
}

pub(super) fn no_answer(patience: Duration) -> String {
    format!("no answer in {} s", patience.as_secs_f32())
}

pub(super) fn stalled(patience: Duration) -> String {
    format!("it connected, but no data passed for {} s; check the MTU", patience.as_secs_f32())
}
