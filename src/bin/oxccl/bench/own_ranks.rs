//! The ranks that one thread drives. What waits for peers is done for all of them in one group.

use std::ffi::c_int;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use oxccl_harness::api::{Api, RawComm, UniqueId};
use oxccl_harness::runtime::{CaptureMode, Graph};
use oxccl_harness::{Error, Result};

use super::communicator::Communicator;
use super::peers::Peers;

/// Seldom enough that asking does not disturb a measurement.
const ERROR_POLL: Duration = Duration::from_millis(10);

pub struct OwnRanks<'a> {
    pub peers: &'a Peers<'a>,
    pub api: &'a Api,
    pub comms: Vec<Communicator<'a>>,
    /// Whether the job has other groups, which [`Self::align`] does not reach.
    pub has_other_groups: bool,
    /// Between two polls of a stream.
    pub sleep: Duration,
}

/// Makes `calls` a group if they are `several`. A lone call stays bare, as programs write it.
pub fn grouped<E: From<Error>>(
    api: &Api,
    several: bool,
    calls: impl FnOnce() -> Result<(), E>,
) -> Result<(), E> {
    if several { api.group(calls) } else { calls() }
}

impl OwnRanks<'_> {
    pub fn init(&mut self, id: UniqueId) -> Result<()> {
        let several = self.comms.len() > 1;
        grouped(self.api, several, || self.comms.iter_mut().try_for_each(|comm| comm.init(id)))
    }

    /// Makes the same call on every rank.
    pub fn together<E: From<Error>>(
        &self,
        mut call: impl FnMut(usize, &Communicator) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut each = self.comms.iter().enumerate();
        grouped(self.api, self.comms.len() > 1, || each.try_for_each(|(at, comm)| call(at, comm)))
    }

    /// A barrier that ranks leave within microseconds of each other, which sockets cannot give.
    pub fn align(&self) -> Result<()> {
        self.together(|_, comm| comm.reduce_token(comm.raw))?;
        self.wait()
    }

    /// The same, and all groups start together.
    pub fn align_all_groups(&self) -> Result<()> {
        if self.has_other_groups {
            self.peers.barrier()?;
        }
        self.align()
    }

    /// How long it takes to split off a communicator of the same ranks, and to use it once.
    pub fn time_split(&self) -> Result<Duration> {
        let lacking =
            || Error::Runtime("the library has no ncclCommSplit; leave --split out".into());
        let split = self.api.comm_split.ok_or_else(lacking)?;
        let mut children: Vec<RawComm> = vec![ptr::null_mut(); self.comms.len()];
        let places = children.as_mut_ptr();
        self.align_all_groups()?;
        let start = Instant::now();
        self.together(|at, comm| {
            let (key, config) = (comm.rank as c_int, ptr::null_mut());
            // SAFETY: the communicator is live, and the child's place outlasts the group.
            self.api
                .check("ncclCommSplit", unsafe { split(comm.raw, 0, key, places.add(at), config) })
        })?;
        self.together(|at, comm| comm.reduce_token(children[at]))?;
        self.wait()?;
        let time = start.elapsed();
        for child in children {
            // SAFETY: the child is live, and is not used again.
            self.api.check("ncclCommDestroy", unsafe { (self.api.comm_destroy)(child) })?;
        }
        Ok(time)
    }

    /// A graph for each rank, of what `enqueue` puts on its stream.
    pub fn capture(&self, enqueue: &dyn Fn() -> Result<()>) -> Result<Vec<Graph>> {
        fn nest(comms: &[Communicator], enqueue: &dyn Fn() -> Result<()>) -> Result<Vec<Graph>> {
            let Some((last, others)) = comms.split_last() else {
                return enqueue().map(|()| Vec::new());
            };
            let mut graphs = Vec::new();
            last.select()?;
            // Global mode would forbid the library's own threads to allocate during the capture.
            // The inner graphs are instantiated meanwhile, which only the relaxed mode allows.
            let mode =
                if others.is_empty() { CaptureMode::ThreadLocal } else { CaptureMode::Relaxed };
            let graph = last.stream.capture(mode, || {
                graphs = nest(others, enqueue)?;
                last.select()
            })?;
            graphs.push(graph);
            Ok(graphs)
        }
        nest(&self.comms, enqueue)
    }

    pub fn replay(&self, graphs: &[Graph]) -> Result<()> {
        graphs.iter().zip(&self.comms).try_for_each(|(graph, comm)| graph.launch(&comm.stream))
    }

    /// Waits for the streams. It polls, because a failed collective may hold its stream for ever.
    pub fn wait(&self) -> Result<()> {
        let mut last_asked = Instant::now();
        for comm in &self.comms {
            while !comm.stream.is_done()? {
                if last_asked.elapsed() > ERROR_POLL {
                    self.check_health()?;
                    last_asked = Instant::now();
                }
                if self.sleep.is_zero() { thread::yield_now() } else { thread::sleep(self.sleep) }
            }
        }
        Ok(())
    }

    /// Fails if another rank has, or if the library has met an error in work that it accepted.
    pub fn check_health(&self) -> Result<()> {
        self.peers.job.check()?;
        self.comms.iter().try_for_each(Communicator::check_health)
    }
}
