//! Checked messages between two ends in one thread. Every buffer is reused as soon as it is free.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use oxccl_net::{Connection, Key, Memory, MemoryKind, Net, Opening, Request, Result};

pub const SLOT: usize = 96 << 10;
const SIZES: [usize; 7] = [128, 0, SLOT, 1, 4097, 20_000, 8];
const UNTOUCHED: u8 = 0xee;

pub fn wait_for(what: &str, mut has_happened: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !has_happened() {
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// The sending end, and the receiving one.
pub fn connect(from: &dyn Net, to: &dyn Net) -> Result<[Box<dyn Connection>; 2]> {
    let (accepting, handle) = to.listen(0)?;
    open_both([from.connect(0, &handle)?, accepting])
}

pub fn open_both(mut openings: [Box<dyn Opening>; 2]) -> Result<[Box<dyn Connection>; 2]> {
    let mut ends = [None, None];
    wait_for("a connection", || {
        for (opening, end) in openings.iter_mut().zip(&mut ends) {
            *end = end.take().or_else(|| opening.poll().transpose());
        }
        ends.iter().all(Option::is_some)
    });
    let [sender, receiver] = ends.map(Option::unwrap);
    Ok([sender?, receiver?])
}

/// No two messages that are near each other agree in any byte.
fn content(number: usize) -> &'static [u8] {
    static PATTERN: LazyLock<Vec<u8>> =
        LazyLock::new(|| Vec::from_iter(0..233).repeat(SLOT / 233 + 2));
    &PATTERN[number * 31 % 233..][..SIZES[number % SIZES.len()]]
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Buffers {
    Host,
    /// As NCCL registers them with a plugin.
    Gpu,
    GpuWithScratch,
}

/// `bytes` as memory of that kind, and the dma-buf that tests/rdma/stand-in/dma_buf.h describes.
pub fn describe(bytes: &mut [u8], buffers: Buffers) -> (Memory, File) {
    let (address, bytes) = (bytes.as_mut_ptr() as usize, bytes.len());
    let (mut file, offset) = (tempfile::tempfile().unwrap(), 8192 + address % 4096);
    let words = [address - offset, offset, offset + bytes].map(usize::to_ne_bytes);
    file.write_all(words.as_flattened()).unwrap();
    let dma_buf = MemoryKind::DmaBuf { file: file.as_raw_fd(), offset: offset as u64 };
    let kind = if buffers == Buffers::Host { MemoryKind::Host } else { dma_buf };
    (Memory { address, bytes, kind }, file)
}

pub struct End {
    pub connection: Box<dyn Connection>,
    /// Each has a registration of its own.
    slots: Vec<(Vec<u8>, Key)>,
    _scratch: Vec<u8>,
    /// With the message's length, if the request is its flush.
    requests: VecDeque<(Request, Option<usize>)>,
    pub finished: usize,
    pub flushes: bool,
}

impl End {
    pub fn new(
        mut connection: Box<dyn Connection>,
        depth: usize,
        buffers: Buffers,
    ) -> Result<Self> {
        let (mut slots, mut _scratch) = (Vec::new(), vec![0; 1]);
        let (scratch, _file) = describe(&mut _scratch, buffers);
        for _ in 0..depth {
            let mut slot = vec![0; SLOT];
            let (memory, _file) = describe(&mut slot, buffers);
            // SAFETY: the slots and the scratch are dropped after the connection.
            let key = unsafe {
                match buffers {
                    Buffers::GpuWithScratch => connection.register_with_scratch(memory, scratch),
                    _ => connection.register(memory),
                }
            };
            slots.push((slot, key?));
        }
        let requests = VecDeque::new();
        Ok(Self { connection, slots, _scratch, requests, finished: 0, flushes: true })
    }

    fn post(&mut self, goal: usize, fill: impl Fn(usize, &mut [u8]) -> usize) -> Result<()> {
        let depth = self.slots.len();
        for number in self.finished + self.requests.len()..goal.min(self.finished + depth) {
            let (slot, key) = &mut self.slots[number % depth];
            let bytes = fill(number, slot);
            // SAFETY: the slot is registered, and no request is on it.
            let request = unsafe { self.connection.post(*key, slot.as_mut_ptr() as usize, bytes) }?;
            self.requests.push_back((request.expect("32 requests fit"), None));
        }
        Ok(())
    }

    fn test(&mut self) -> Result<Option<(usize, Option<usize>)>> {
        let Some(&(request, flushed)) = self.requests.front() else { return Ok(None) };
        // SAFETY: it is forgotten once it has ended.
        let bytes = unsafe { self.connection.test(request) }?;
        Ok(bytes.inspect(|_| self.requests.pop_front().map_or((), drop)).map(|it| (it, flushed)))
    }

    /// Advances, and says whether `goal` messages have gone.
    pub fn send(&mut self, goal: usize) -> Result<bool> {
        self.post(goal, |number, slot| {
            let message = content(number);
            slot[..message.len()].copy_from_slice(message);
            message.len()
        })?;
        while let Some((bytes, _)) = self.test()? {
            assert_eq!(bytes, content(self.finished).len());
            self.finished += 1;
        }
        Ok(self.finished >= goal)
    }

    pub fn receive(&mut self, goal: usize) -> Result<bool> {
        self.post(goal, |_, slot| {
            slot.fill(UNTOUCHED);
            SLOT
        })?;
        while let Some((bytes, flushed)) = self.test()? {
            let (slot, key) = &self.slots[self.finished % self.slots.len()];
            if flushed.is_none() && self.flushes {
                // SAFETY: the slot is registered.
                let flush = unsafe { self.connection.flush(*key, slot.as_ptr() as usize, bytes) }?;
                if let Some(flush) = flush {
                    self.requests.push_front((flush, Some(bytes)));
                    continue;
                }
            }
            let (message, rest) = slot.split_at(flushed.unwrap_or(bytes));
            assert!(message == content(self.finished), "wrong data");
            assert!(rest.first().is_none_or(|&byte| byte == UNTOUCHED), "a write went too far");
            self.finished += 1;
        }
        Ok(self.finished >= goal)
    }
}

pub struct Traffic {
    pub sender: End,
    pub receiver: End,
}

impl Traffic {
    pub fn new(from: &dyn Net, to: &dyn Net, depth: usize, buffers: Buffers) -> Result<Self> {
        Self::over(connect(from, to)?, depth, buffers)
    }

    pub fn over(ends: [Box<dyn Connection>; 2], depth: usize, buffers: Buffers) -> Result<Self> {
        let [sender, receiver] = ends.map(|end| End::new(end, depth, buffers));
        Ok(Self { sender: sender?, receiver: receiver? })
    }

    /// Moves `count` messages, and calls `fault` while some of them are in flight.
    pub fn run_with(&mut self, count: usize, fault: impl FnOnce()) -> Result<()> {
        let (goal, mut fault) = (self.receiver.finished + count, Some(fault));
        let mut outcome = Ok(false);
        wait_for("the messages", || {
            outcome =
                self.receiver.receive(goal).and_then(|all| Ok(self.sender.send(goal)? && all));
            if self.receiver.finished + count * 3 / 4 >= goal {
                fault.take().into_iter().for_each(|fault| fault());
            }
            outcome != Ok(false)
        });
        outcome.map(drop)
    }

    pub fn run(&mut self, count: usize) {
        self.run_with(count, || ()).unwrap();
    }
}
