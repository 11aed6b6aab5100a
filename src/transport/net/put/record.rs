//! What a sender announces. A message of records is followed by one message for each that has data.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use super::operation::{PutSignal, WindowPlace};
use crate::error::{Error, Result};

pub const MOST_RECORDS: usize = 32;
/// Room for that many, with every number at its longest.
pub const MESSAGE_WORDS: usize = 320;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PutRecord {
    pub target: WindowPlace,
    /// On the wire, at most a chunk.
    pub bytes: u64,
    pub then: PutAction,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum PutAction {
    Signal(PutSignal),
    /// Asks for a put in the other direction, which ends in `Answered`.
    Get {
        source: WindowPlace,
        target: WindowPlace,
        bytes: u64,
    },
    Answered,
}

/// Returns the message's length.
pub fn write(records: &[PutRecord], message: &[AtomicU64]) -> Result<usize> {
    let mut words = [0; MESSAGE_WORDS];
    let bytes = postcard::to_slice(records, words.as_mut_bytes()).map_err(Error::internal)?.len();
    let used = message.iter().zip(words).take(bytes.div_ceil(8));
    used.for_each(|(word, value)| word.store(value, Relaxed));
    Ok(bytes)
}

pub fn read(message: &[AtomicU64], bytes: usize) -> Result<Vec<PutRecord>> {
    let words = Vec::from_iter(message.iter().take(bytes.div_ceil(8)).map(|it| it.load(Relaxed)));
    postcard::from_bytes(words.as_bytes())
        .map_err(|_| Error::argument("its description is unreadable; use one library on all ranks"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_records_fit_in_a_message() {
        let (place, bytes) = (WindowPlace { window: u32::MAX, offset: u64::MAX }, u64::MAX);
        let then = PutAction::Get { source: place, target: place, bytes };
        let message = Vec::from_iter((0..MESSAGE_WORDS).map(|_| AtomicU64::new(0)));
        let length = write(&[PutRecord { target: place, bytes, then }; MOST_RECORDS], &message);
        assert_eq!(read(&message, length.unwrap()).unwrap().len(), MOST_RECORDS);
    }
}
