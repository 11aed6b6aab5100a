//! One rank's communicator and stream: the calls that the benchmark measures, and waits for.

use std::ffi::{c_int, c_void};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use oxccl_harness::api::{
    Api, DataType, RawComm, RedOp, ResultCode, SCALAR_HOST_IMMEDIATE, UniqueId,
};
use oxccl_harness::job::Job;
use oxccl_harness::runtime::{Buffer, Runtime, Stream};
use oxccl_harness::{Error, Result};

use super::case::Case;
use super::collective::{Collective, Operation};

/// Seldom enough that asking does not disturb a measurement.
const ERROR_POLL: Duration = Duration::from_millis(10);

/// Calls a library function that the table always has, and checks its result.
macro_rules! call {
    ($api:expr, $name:literal, $function:ident($($arg:expr),*)) => {
        $api.check($name, ($api.$function)($($arg),*))
    };
}

pub struct Communicator<'a> {
    pub job: &'a Job,
    pub api: Api,
    pub raw: RawComm,
    pub stream: Stream,
    pub rank: usize,
    pub ranks: usize,
    /// The one element that [`Self::align`] reduces.
    token: Buffer,
    /// Between two polls of the stream.
    sleep: Duration,
}

impl<'a> Communicator<'a> {
    pub fn new(
        api: Api,
        runtime: &Runtime,
        job: &'a Job,
        id: UniqueId,
        sleep: Duration,
    ) -> Result<Self> {
        let (rank, ranks) = (job.rank(), job.size());
        let (stream, token) = (runtime.stream()?, runtime.alloc(size_of::<i32>())?);
        token.upload(0, &0i32.to_ne_bytes(), &stream)?;
        let (mut raw, size, index) = (ptr::null_mut(), ranks as c_int, rank as c_int);
        // SAFETY: the pointer is valid for the call.
        unsafe { call!(api, "ncclCommInitRank", comm_init_rank(&mut raw, size, id, index)) }?;
        Ok(Self { job, api, raw, stream, rank, ranks, token, sleep })
    }

    pub fn destroy(self) -> Result<()> {
        // SAFETY: the communicator is live, and is not used again.
        unsafe { call!(self.api, "ncclCommDestroy", comm_destroy(self.raw)) }
    }

    /// Stops whatever is still running, without waiting for peers.
    pub fn abort(self) {
        // SAFETY: the communicator is live, and is not used again.
        _ = unsafe { (self.api.comm_abort)(self.raw) };
    }

    /// The `ncclRedOp_t` for a case. Pass it to [`Self::release_operator`] afterwards.
    pub fn operator(&self, case: &Case) -> Result<c_int> {
        let built_in = match case.operation {
            None | Some(Operation::Sum) => RedOp::Sum,
            Some(Operation::Prod) => RedOp::Prod,
            Some(Operation::Max) => RedOp::Max,
            Some(Operation::Min) => RedOp::Min,
            Some(Operation::Avg) => RedOp::Avg,
            Some(Operation::MulSum) => return self.create_mul_sum(case),
        };
        Ok(built_in.raw())
    }

    fn create_mul_sum(&self, case: &Case) -> Result<c_int> {
        let mut bits = Operation::scalar(case.data_type, self.rank).to_le();
        let (mut op, scalar, kind) = (0, (&raw mut bits).cast(), case.data_type.raw());
        let create = self.api.red_op_create_pre_mul_sum;
        // SAFETY: both pointers are valid for the call, and the scalar is as wide as any element.
        let result = unsafe { create(&mut op, scalar, kind, SCALAR_HOST_IMMEDIATE, self.raw) };
        self.api.check("ncclRedOpCreatePreMulSum", result).map(|()| op)
    }

    pub fn release_operator(&self, case: &Case, op: c_int) -> Result<()> {
        if case.operation != Some(Operation::MulSum) {
            return Ok(());
        }
        // SAFETY: the communicator is live.
        unsafe { call!(self.api, "ncclRedOpDestroy", red_op_destroy(op, self.raw)) }
    }

    /// Enqueues one call.
    ///
    /// # Safety
    /// `from` and `to` must have room for the case's input and output until the call has finished.
    pub unsafe fn enqueue(
        &self,
        case: &Case,
        op: c_int,
        from: *const c_void,
        to: *mut c_void,
    ) -> Result<()> {
        let (api, comm, stream) = (&self.api, self.raw, self.stream.raw());
        let (count, kind, root) = (case.count, case.data_type.raw(), case.root.unwrap_or(0) as _);
        // SAFETY: the communicator and the stream are live, and the caller vouches for the buffers.
        let (name, result) = unsafe {
            match case.collective {
                Collective::AllReduce => {
                    ("ncclAllReduce", (api.all_reduce)(from, to, count, kind, op, comm, stream))
                }
                Collective::Reduce => {
                    ("ncclReduce", (api.reduce)(from, to, count, kind, op, root, comm, stream))
                }
                Collective::Broadcast => {
                    ("ncclBroadcast", (api.broadcast)(from, to, count, kind, root, comm, stream))
                }
                Collective::AllGather => {
                    ("ncclAllGather", (api.all_gather)(from, to, count, kind, comm, stream))
                }
                Collective::ReduceScatter => {
                    let result = (api.reduce_scatter)(from, to, count, kind, op, comm, stream);
                    ("ncclReduceScatter", result)
                }
                Collective::AllToAll => match api.allto_all.or(api.all_to_all) {
                    Some(call) => ("ncclAlltoAll", call(from, to, count, kind, comm, stream)),
                    None => return self.exchange(case, from, to),
                },
                Collective::Gather => match api.gather {
                    Some(call) => ("ncclGather", call(from, to, count, kind, root, comm, stream)),
                    None => return self.exchange(case, from, to),
                },
                Collective::Scatter => match api.scatter {
                    Some(call) => ("ncclScatter", call(from, to, count, kind, root, comm, stream)),
                    None => return self.exchange(case, from, to),
                },
                Collective::SendRecv => return self.exchange(case, from, to),
            }
        };
        api.check(name, result)
    }

    /// A collective as a group of sends and receives, as programs write it for NCCL before 2.28.
    ///
    /// # Safety
    /// As for [`Self::enqueue`].
    unsafe fn exchange(&self, case: &Case, from: *const c_void, to: *mut c_void) -> Result<()> {
        let (api, comm, stream) = (&self.api, self.raw, self.stream.raw());
        let (rank, ranks, root) = (self.rank, self.ranks, case.root.unwrap_or(0));
        let (count, kind) = (case.count, case.data_type.raw());
        let only = |peer: usize| peer..peer + 1;
        let all_at_root = if rank == root { 0..ranks } else { 0..0 };
        let (receivers, senders) = match case.collective {
            Collective::Gather => (only(root), all_at_root),
            Collective::Scatter => (all_at_root, only(root)),
            Collective::SendRecv => (only((rank + 1) % ranks), only((rank + ranks - 1) % ranks)),
            _ => (0..ranks, 0..ranks),
        };
        let part_bytes = count * case.data_type.size();
        api.group(|| {
            for (part, peer) in receivers.enumerate() {
                let from = from.wrapping_byte_add(part * part_bytes);
                // SAFETY: the input has a part for each receiver.
                unsafe {
                    call!(api, "ncclSend", send(from, count, kind, peer as _, comm, stream))
                }?;
            }
            for (part, peer) in senders.enumerate() {
                let to = to.wrapping_byte_add(part * part_bytes);
                // SAFETY: the output has a part for each sender.
                unsafe { call!(api, "ncclRecv", recv(to, count, kind, peer as _, comm, stream)) }?;
            }
            Ok(())
        })
    }

    /// A barrier that ranks leave within microseconds of each other, which sockets cannot give.
    pub fn align(&self) -> Result<()> {
        self.reduce_token(self.raw)
    }

    /// How long it takes to split off a communicator of the same ranks, and to use it once.
    pub fn time_split(&self) -> Result<Duration> {
        let lacking =
            || Error::Runtime("the library has no ncclCommSplit; leave --split out".into());
        let (split, mut child) = (self.api.comm_split.ok_or_else(lacking)?, ptr::null_mut());
        self.align()?;
        let start = Instant::now();
        // SAFETY: the communicator is live, and the pointer is valid for the call.
        let result = unsafe { split(self.raw, 0, self.rank as c_int, &mut child, ptr::null_mut()) };
        self.api.check("ncclCommSplit", result)?;
        self.reduce_token(child)?;
        let time = start.elapsed();
        // SAFETY: the child is live, and is not used again.
        unsafe { call!(self.api, "ncclCommDestroy", comm_destroy(child)) }.map(|()| time)
    }

    fn reduce_token(&self, comm: RawComm) -> Result<()> {
        let (token, kind, op) = (self.token.at(0), DataType::Int32.raw(), RedOp::Sum.raw());
        let stream = self.stream.raw();
        // SAFETY: the token holds one element, and the communicator and the stream are live.
        unsafe {
            call!(self.api, "ncclAllReduce", all_reduce(token, token, 1, kind, op, comm, stream))
        }?;
        self.wait()
    }

    /// Waits for the stream. It polls, because a failed collective may hold its stream for ever.
    pub fn wait(&self) -> Result<()> {
        let mut last_asked = Instant::now();
        while !self.stream.is_done()? {
            if last_asked.elapsed() > ERROR_POLL {
                self.check_health()?;
                last_asked = Instant::now();
            }
            if self.sleep.is_zero() { thread::yield_now() } else { thread::sleep(self.sleep) }
        }
        Ok(())
    }

    /// Fails if another rank has, or if the library has met an error in work that it accepted.
    pub fn check_health(&self) -> Result<()> {
        self.job.check()?;
        let mut code = ResultCode::SUCCESS;
        // SAFETY: the communicator is live, and the pointer is valid for the call.
        unsafe {
            call!(self.api, "ncclCommGetAsyncError", comm_get_async_error(self.raw, &mut code))
        }?;
        if matches!(code, ResultCode::SUCCESS | ResultCode::IN_PROGRESS) {
            return Ok(());
        }
        Err(Error::Call { call: "a running call".into(), code, message: self.api.last_error() })
    }
}
