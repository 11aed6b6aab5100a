//! A test through a transport: verbs, or a plugin.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use oxccl_net::{Net, Opening};

use super::endpoint::{
    Endpoint, ListeningEndpoint, PairTiming, PortHandle, PortResult, TestStream, in_words,
    no_answer, stalled,
};
use crate::os::{Mapping, SharedFile};
use crate::transport::net::plugin::{NetBuffer, Pipe};

const SLOTS: usize = 8;
const SLOT_BYTES: usize = 512 << 10;
const WORD_BYTES: usize = size_of::<u64>();
const BETWEEN_POLLS: Duration = Duration::from_micros(200);

pub(super) struct NetEndpoint {
    pub net: Arc<dyn Net>,
    pub device: usize,
}

impl Endpoint for NetEndpoint {
    fn listen(&self) -> PortResult<(Box<dyn ListeningEndpoint>, PortHandle)> {
        let (opening, handle) = self.net.listen(self.device).map_err(in_words)?;
        Ok((Box::new(opening), handle.into()))
    }

    fn connect(&self, handle: &[u8], patience: Duration) -> PortResult<Box<dyn TestStream>> {
        let handle = handle.try_into().map_err(in_words)?;
        self.net.connect(self.device, handle).map_err(in_words)?.accept(patience)
    }
}

impl ListeningEndpoint for Box<dyn Opening> {
    fn accept(&mut self, patience: Duration) -> PortResult<Box<dyn TestStream>> {
        let bytes = SLOTS * SLOT_BYTES;
        let file = SharedFile::new("oxccl-doctor", bytes as u64).map_err(in_words)?;
        let memory = Arc::new(file.map(0, bytes as u64).map_err(in_words)?);
        let start = Instant::now();
        while start.elapsed() < patience {
            // An error near the end only says that the peer has given up first.
            let is_late = || start.elapsed() > patience * 3 / 4;
            let explain = |error| if is_late() { no_answer(patience) } else { cause(error) };
            if let Some(connection) = self.poll().map_err(explain)? {
                let buffer = NetBuffer::host(memory.clone(), 0, bytes);
                let pipe = Pipe::new(connection, buffer).map_err(in_words)?;
                return Ok(Box::new(MessageStream { pipe, memory }));
            }
            thread::sleep(BETWEEN_POLLS);
        }
        Err(no_answer(patience))
    }
}

/// Without the verbs transport's advice on its patience, which the tests override.
fn cause(error: impl ToString) -> String {
    let words = error.to_string();
    words.split_once(" stayed down for ").map_or(&*words, |(cause, _)| cause).into()
}

/// Full messages, and then a short one for each slot: some plugins break if a connection closes
/// with receives posted. A message's last word is its number, counted from 1.
struct MessageStream {
    pipe: Pipe,
    memory: Arc<Mapping>,
}

impl MessageStream {
    fn last_word(&self, message: usize, bytes: usize) -> Option<&AtomicU64> {
        let word = (message % SLOTS * SLOT_BYTES + bytes).checked_sub(WORD_BYTES)? / WORD_BYTES;
        self.memory.words().get(word)
    }

    fn post(&mut self, message: usize, bytes: usize) -> PortResult<bool> {
        self.pipe.post(message % SLOTS * SLOT_BYTES, bytes).map_err(in_words)
    }

    /// The length of the next message that has ended, if one has.
    fn poll(&mut self, progress: &mut Instant, patience: Duration) -> PortResult<Option<usize>> {
        let ended = self.pipe.poll().map_err(cause)?;
        match ended {
            Some(_) => *progress = Instant::now(),
            None if progress.elapsed() > patience => return Err(stalled(patience)),
            // A launcher may have bound every port's thread to one core.
            None => thread::yield_now(),
        }
        Ok(ended)
    }
}

impl TestStream for MessageStream {
    fn send(&mut self, timing: PairTiming) -> PortResult<()> {
        let (start, mut progress) = (Instant::now(), Instant::now());
        let (mut posted, mut ended, mut short) = (0, 0, 0);
        while short < SLOTS || ended < posted {
            if short < SLOTS && posted < ended + SLOTS {
                let is_over = posted > 0 && start.elapsed() >= timing.length;
                let bytes = if is_over { WORD_BYTES } else { SLOT_BYTES };
                self.last_word(posted, bytes).inspect(|it| it.store(posted as u64 + 1, Relaxed));
                if self.post(posted, bytes)? {
                    (posted, short) = (posted + 1, short + usize::from(is_over));
                    continue;
                }
            }
            ended += usize::from(self.poll(&mut progress, timing.patience)?.is_some());
        }
        Ok(())
    }

    fn receive(&mut self, timing: PairTiming) -> PortResult<u64> {
        let (mut posted, mut ended, mut full, mut progress) = (0, 0, 0, Instant::now());
        while ended < full + SLOTS {
            while posted < full + SLOTS && self.post(posted, SLOT_BYTES)? {
                posted += 1;
            }
            let Some(bytes) = self.poll(&mut progress, timing.patience)? else { continue };
            let number = self.last_word(ended, bytes).map(|word| word.load(Relaxed));
            (ended, full) = (ended + 1, full + usize::from(bytes == SLOT_BYTES));
            if number != Some(ended as u64) {
                return Err(format!("message {ended} arrived with the wrong data"));
            }
        }
        Ok((full * SLOT_BYTES) as u64)
    }
}
