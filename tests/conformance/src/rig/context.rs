//! A test's view of the world, on one of the threads that drive ranks.

use std::cell::Cell;
use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;

use anyhow::{Result, anyhow, bail};
use oxccl_harness::api::{Api, UniqueId};
use oxccl_harness::job::Job;
use oxccl_harness::runtime::{Buffer, Runtime, Stream};
use rustix_futex_sync::Mutex;

use super::Progress;
use crate::case::Generator;
use crate::catalog::Test;
use crate::options::Options;

const ARENA_BYTES: usize = 48 << 20;

/// One rank's stream and memory. They are made before any test runs, since allocating or freeing
/// may wait for another rank's kernel.
pub struct Station {
    pub rank: usize,
    pub device: usize,
    pub stream: Stream,
    pub(super) arena: Buffer,
    pub(super) arena_used: Cell<usize>,
}

impl Station {
    pub fn new(runtime: &Runtime, rank: usize) -> Result<Self> {
        let device = rank % runtime.device_count();
        runtime.set_device(device)?;
        runtime.fp8_encoding(device)?.adopt();
        let (stream, arena) = (runtime.stream()?, runtime.alloc(ARENA_BYTES)?);
        Ok(Self { rank, device, stream, arena, arena_used: Cell::new(0) })
    }
}

/// A station, and its rank in some communicator.
#[derive(Clone, Copy)]
pub struct Seat<'a> {
    pub station: &'a Station,
    pub rank: usize,
}

/// Where the threads of one process exchange values.
pub struct Meeting {
    barrier: Barrier,
    value: Mutex<Vec<u8>>,
}

impl Meeting {
    pub fn new(threads: usize) -> Self {
        Self { barrier: Barrier::new(threads), value: Mutex::default() }
    }
}

/// How to reach the other threads that drive ranks, without the library.
#[derive(Clone, Copy)]
pub enum Peers<'a> {
    /// Processes that have no part in the test, or have finished it, contribute `None`.
    Processes(&'a Job),
    Threads(&'a Meeting),
    Nobody,
}

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub api: &'static Api,
    pub runtime: &'a Runtime,
    pub options: &'a Options,
    pub test: &'a Test,
    pub ranks: usize,
    /// The ranks that this thread drives.
    pub stations: &'a [Station],
    pub peers: Peers<'a>,
    pub progress: &'a Progress,
}

impl<'a> Context<'a> {
    /// This thread's part of a communicator whose rank `i` is the test's rank `members[i]`.
    pub fn seats(&self, members: &[usize]) -> Vec<Seat<'a>> {
        let seat = |station: &'a Station| {
            let rank = members.iter().position(|&member| member == station.rank)?;
            Some(Seat { station, rank })
        };
        self.stations.iter().filter_map(seat).collect()
    }

    /// The first, and most often the only, rank of this thread.
    pub fn rank(&self) -> usize {
        self.stations[0].rank
    }

    /// The stream of [`Self::rank`].
    pub fn stream(&self) -> &Stream {
        &self.stations[0].stream
    }

    /// Makes the same operations on every rank. A test needs only one.
    pub fn generator(&self) -> Generator {
        self.generator_for(self.ranks)
    }

    /// The same for a communicator of another size.
    pub fn generator_for(&self, ranks: usize) -> Generator {
        let mut hasher = DefaultHasher::new();
        (self.options.seed, &self.test.name).hash(&mut hasher);
        Generator::new(hasher.finish(), ranks, self.test.promises())
    }

    /// Names what this thread does from now on, and restarts its deadline.
    pub fn case(&self, case: impl Display) {
        self.progress.enter(&self.driver(), case.to_string());
    }

    /// Runs `body`, and words its error or panic as a report.
    pub fn attempt(&self, body: impl FnOnce(&Self) -> Result<()>) -> Result<(), String> {
        self.case("the start of the test");
        let run = || {
            self.runtime.set_device(self.stations[0].device)?;
            body(self)
        };
        let outcome = catch_unwind(AssertUnwindSafe(run));
        outcome.unwrap_or_else(|_| Err(anyhow!("the test panicked"))).map_err(|error| {
            let driver = self.driver();
            format!("{error:#}\n{driver} failed in: {}", self.progress.case_of(&driver))
        })
    }

    pub fn barrier(&self) -> Result<()> {
        self.share(Vec::new()).map(drop)
    }

    /// A new id, made by rank 0 and known to all.
    pub fn unique_id(&self) -> Result<UniqueId> {
        let own = if self.rank() == 0 { self.api.unique_id()?.0.to_vec() } else { Vec::new() };
        self.share(own)?.try_into().map(UniqueId).map_err(|_| anyhow!("rank 0 sent no id"))
    }

    /// Waits for all ranks, and gives each the value of rank 0.
    pub fn share(&self, own: Vec<u8>) -> Result<Vec<u8>> {
        match self.peers {
            Peers::Processes(job) => {
                Ok(job.all_gather(&Some(own))?.swap_remove(0).unwrap_or_default())
            }
            Peers::Threads(meeting) => {
                if self.rank() == 0 {
                    *meeting.value.lock() = own;
                }
                meeting.barrier.wait();
                let value = meeting.value.lock().clone();
                meeting.barrier.wait();
                Ok(value)
            }
            Peers::Nobody => Ok(own),
        }
    }

    /// The value of every rank. They must be processes.
    pub fn gather(&self, own: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let Peers::Processes(job) = self.peers else { bail!("the ranks are not processes") };
        Ok(job.all_gather(&Some(own))?.into_iter().flatten().collect())
    }

    fn driver(&self) -> String {
        match self.stations {
            [only] => format!("rank {}", only.rank),
            _ => "the thread of all ranks".to_owned(),
        }
    }
}
