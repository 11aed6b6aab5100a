//! One communicator, as the ranks of one thread hold it.

use std::ffi::c_int;
use std::{env, ptr, thread};

use anyhow::{Result, ensure};
use oxccl_harness::api::ResultCode;
use oxccl_harness::runtime::Stream;

use super::{Batch, Comm, Context, group};
use crate::case::{Generator, Kind, Op};

/// Whatever a test does not release is destroyed once every rank has finished.
pub struct Team<'a> {
    pub cx: &'a Context<'a>,
    /// The test's ranks that it holds, in the order of their ranks in it.
    pub members: Vec<usize>,
    /// One for each station that is a member. With none, every method does nothing.
    pub comms: Vec<Comm>,
}

impl<'a> Team<'a> {
    /// Joins all ranks by `ncclCommInitRank`, in a group if this thread drives several.
    pub fn new(cx: &'a Context<'a>) -> Result<Self> {
        cx.case("creating a communicator");
        let id = cx.unique_id()?;
        let mut handles = vec![ptr::null_mut(); cx.stations.len()];
        together(cx, || {
            for (station, handle) in cx.stations.iter().zip(&mut handles) {
                cx.runtime.set_device(station.device)?;
                if let (2.., Some(host)) = (cx.stations.len(), cx.test.hosts.get(station.rank)) {
                    // SAFETY: the variable exists already, so only one pointer of the environment
                    // changes, and the C library never frees the old value.
                    unsafe { env::set_var("NCCL_HOSTID", host) };
                }
                let (ranks, rank) = (cx.ranks as c_int, station.rank as c_int);
                // SAFETY: the handle outlives the group.
                let code = unsafe { (cx.api.comm_init_rank)(handle, ranks, id, rank) };
                cx.api.check("ncclCommInitRank", code)?;
            }
            Ok(())
        })?;
        let comms = handles.into_iter().map(|raw| Comm::adopt(cx.api, raw));
        let team = Self::of(cx, comms.collect::<Result<_>>()?);
        // One thread's init may still allocate, which would wait for another's first kernel.
        cx.barrier()?;
        Ok(team)
    }

    /// A communicator of all ranks.
    pub fn of(cx: &'a Context<'a>, comms: Vec<Comm>) -> Self {
        Self { cx, members: (0..cx.ranks).collect(), comms }
    }

    pub fn batch(&self, ops: Vec<Op>) -> Result<Batch<'a>> {
        Batch::among(self.cx, &self.members, ops)
    }

    /// Checks what the communicator says of its size, its ranks and their devices.
    pub fn check_queries(&self) -> Result<()> {
        let api = self.cx.api;
        for (seat, comm) in self.cx.seats(&self.members).iter().zip(&self.comms) {
            for (name, query, want) in [
                ("ncclCommCount", api.comm_count, self.members.len()),
                ("ncclCommUserRank", api.comm_user_rank, seat.rank),
                ("ncclCommCuDevice", api.comm_cu_device, seat.station.device),
            ] {
                let (mut got, rank) = (-1, seat.station.rank);
                // SAFETY: the pointer is valid for the call.
                api.check(name, unsafe { query(comm.raw, &mut got) })?;
                ensure!(got == want as c_int, "{name} on rank {rank}: got {got}, want {want}");
            }
        }
        Ok(())
    }

    /// Checks the queries, and that data moves between the members in their order.
    pub fn check(&self) -> Result<()> {
        self.cx.case(format_args!("using the communicator of ranks {:?}", self.members));
        self.check_queries()?;
        let mut generator = self.cx.generator_for(self.members.len());
        let calls = [(Kind::AllGather, 100), (Kind::AllReduce, 600_000), (Kind::Transfer, 1000)];
        self.run_back_to_back(calls.map(|(kind, bytes)| generator.sized(kind, bytes)).into())
    }

    /// The handle of the thread's first rank.
    pub fn comm(&self) -> Comm {
        self.comms[0]
    }

    /// Runs one operation to its end, and checks it.
    pub fn run(&self, op: Op) -> Result<()> {
        self.cx.case(format_args!("{op:?}"));
        self.run_back_to_back(vec![op])
    }

    pub fn run_each(&self, ops: impl IntoIterator<Item = Op>) -> Result<()> {
        ops.into_iter().try_for_each(|op| self.run(op))
    }

    /// Shows that the communicator works, with every kind of operation at two sizes.
    pub fn prove(&self, generator: &mut Generator) -> Result<()> {
        self.run_each(generator.tour(&[100, 70_000]))
    }

    /// Enqueues the operations with no wait between them, then checks them all.
    pub fn run_back_to_back(&self, ops: Vec<Op>) -> Result<()> {
        let batch = self.batch(ops)?;
        self.enqueue_all(&batch)?;
        self.finish(&batch)
    }

    pub fn run_as_group(&self, ops: Vec<Op>) -> Result<()> {
        let batch = self.batch(ops)?;
        group(self.cx.api, || self.enqueue_all(&batch))?;
        self.finish(&batch)
    }

    /// Makes the calls of one operation for each of the thread's ranks, on its own stream.
    pub fn enqueue(&self, batch: &Batch, index: usize) -> Result<()> {
        let mut ranks = self.cx.seats(&self.members).into_iter().zip(&self.comms).enumerate();
        together(self.cx, || {
            ranks.try_for_each(|(local, (seat, &comm))| {
                batch.call(index, local, comm, &seat.station.stream)
            })
        })
    }

    pub fn enqueue_all(&self, batch: &Batch) -> Result<()> {
        (0..batch.ops.len()).try_for_each(|index| self.enqueue(batch, index))
    }

    /// Waits for the stations' streams, then checks the batch.
    pub fn finish(&self, batch: &Batch) -> Result<()> {
        self.cx.stations.iter().try_for_each(|station| self.wait_for(&station.stream))?;
        batch.verify()
    }

    /// Polls, because a failed operation holds its stream.
    pub fn wait_for(&self, stream: &Stream) -> Result<()> {
        loop {
            let done = stream.is_done()?;
            for comm in &self.comms {
                let state = comm.async_error()?;
                let healthy = state == ResultCode::SUCCESS;
                ensure!(healthy, "ncclCommGetAsyncError gave {state}: {}", comm.last_error());
            }
            if done {
                return Ok(());
            }
            thread::yield_now();
        }
    }
}

/// A thread that drives several ranks must group their calls.
pub fn together(cx: &Context, calls: impl FnOnce() -> Result<()>) -> Result<()> {
    if cx.stations.len() > 1 { group(cx.api, calls) } else { calls() }
}
