//! One rank's communicator and stream: the calls that the benchmark measures.

use std::ffi::{c_int, c_void};
use std::ptr;

use oxccl_harness::api::{
    Api, DataType, RawComm, RedOp, ResultCode, SCALAR_HOST_IMMEDIATE, UniqueId,
};
use oxccl_harness::runtime::{Buffer, Runtime, Stream};
use oxccl_harness::{Error, Result};

use super::case::{Case, UnevenParts};
use super::collective::{Collective, Operation};

/// Calls a library function that the table always has, and checks its result.
macro_rules! call {
    ($api:expr, $name:literal, $function:ident($($arg:expr),*)) => {
        $api.check($name, ($api.$function)($($arg),*))
    };
}

pub struct Communicator<'a> {
    pub api: &'a Api,
    pub runtime: &'a Runtime,
    device: usize,
    /// NULL before [`Self::init`].
    pub raw: RawComm,
    pub stream: Stream,
    pub rank: usize,
    pub ranks: usize,
    /// The one element that [`Self::reduce_token`] reduces.
    token: Buffer,
}

/// What a case's calls need besides their buffers.
pub struct Prepared {
    /// The `ncclRedOp_t`.
    op: c_int,
    /// What an uneven all-to-all sends, and what it receives.
    parts: [UnevenParts; 2],
}

impl<'a> Communicator<'a> {
    pub fn new(
        api: &'a Api,
        runtime: &'a Runtime,
        device: usize,
        (rank, ranks): (usize, usize),
    ) -> Result<Self> {
        runtime.set_device(device)?;
        let (stream, token) = (runtime.stream()?, runtime.alloc(size_of::<i32>())?);
        token.upload(0, &0i32.to_ne_bytes(), &stream)?;
        Ok(Self { api, runtime, device, raw: ptr::null_mut(), stream, rank, ranks, token })
    }

    /// In a group, `self` must stay where it is until the group has ended.
    pub fn init(&mut self, id: UniqueId) -> Result<()> {
        self.select()?;
        let (size, index) = (self.ranks as c_int, self.rank as c_int);
        // SAFETY: the pointer is valid for the call.
        unsafe {
            call!(self.api, "ncclCommInitRank", comm_init_rank(&mut self.raw, size, id, index))
        }
    }

    /// Makes this rank's device the thread's current one.
    pub fn select(&self) -> Result<()> {
        self.runtime.set_device(self.device)
    }

    pub fn destroy(self) -> Result<()> {
        // SAFETY: the communicator is live, and is not used again.
        unsafe { call!(self.api, "ncclCommDestroy", comm_destroy(self.raw)) }
    }

    /// Stops whatever is still running, without waiting for peers.
    pub fn abort(&self) {
        // SAFETY: the communicator is live, and is not used again.
        _ = unsafe { (self.api.comm_abort)(self.raw) };
    }

    /// Pass the result to [`Self::release`] afterwards.
    pub fn prepare(&self, case: &Case) -> Result<Prepared> {
        let parts = [true, false].map(|sending| match case.collective {
            Collective::AllToAllV => case.uneven_parts(self.rank, self.ranks, sending),
            _ => UnevenParts::default(),
        });
        Ok(Prepared { op: self.operator(case)?, parts })
    }

    fn operator(&self, case: &Case) -> Result<c_int> {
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

    pub fn release(&self, case: &Case, prepared: &Prepared) -> Result<()> {
        if case.operation != Some(Operation::MulSum) {
            return Ok(());
        }
        // SAFETY: the communicator is live.
        unsafe { call!(self.api, "ncclRedOpDestroy", red_op_destroy(prepared.op, self.raw)) }
    }

    /// Enqueues one call.
    ///
    /// # Safety
    /// `from` and `to` must have room for the case's input and output until the call has finished.
    pub unsafe fn enqueue(
        &self,
        case: &Case,
        &Prepared { op, ref parts }: &Prepared,
        from: *const c_void,
        to: *mut c_void,
    ) -> Result<()> {
        let (api, comm, stream) = (self.api, self.raw, self.stream.raw());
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
                Collective::AllToAllV => return self.exchange_unevenly(case, parts, from, to),
            }
        };
        api.check(name, result)
    }

    /// A collective as a group of sends and receives, as programs write it for NCCL before 2.28.
    ///
    /// # Safety
    /// As for [`Self::enqueue`].
    unsafe fn exchange(&self, case: &Case, from: *const c_void, to: *mut c_void) -> Result<()> {
        let (api, comm, stream) = (self.api, self.raw, self.stream.raw());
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

    /// By RCCL's call, or where there is none by sends and receives.
    ///
    /// # Safety
    /// As for [`Self::enqueue`].
    unsafe fn exchange_unevenly(
        &self,
        case: &Case,
        [sent, received]: &[UnevenParts; 2],
        from: *const c_void,
        to: *mut c_void,
    ) -> Result<()> {
        let (api, comm, stream) = (self.api, self.raw, self.stream.raw());
        let (kind, width) = (case.data_type.raw(), case.data_type.size());
        if let Some(call) = api.allto_allv.or(api.all_to_allv) {
            let [a, b, c, d] =
                [&sent.counts, &sent.offsets, &received.counts, &received.offsets].map(Vec::as_ptr);
            // SAFETY: each array has an item for each rank, and the buffers hold all parts.
            return api
                .check("ncclAlltoAllv", unsafe { call(from, a, b, to, c, d, kind, comm, stream) });
        }
        api.group(|| {
            for peer in 0..self.ranks {
                let from = from.wrapping_byte_add(sent.offsets[peer] * width);
                let to = to.wrapping_byte_add(received.offsets[peer] * width);
                // SAFETY: the buffers hold all parts.
                unsafe {
                    if let count @ 1.. = sent.counts[peer] {
                        call!(api, "ncclSend", send(from, count, kind, peer as _, comm, stream))?;
                    }
                    if let count @ 1.. = received.counts[peer] {
                        call!(api, "ncclRecv", recv(to, count, kind, peer as _, comm, stream))?;
                    }
                }
            }
            Ok(())
        })
    }

    /// Enqueues the smallest all-reduce on `comm`, which is this communicator or a child of it.
    pub fn reduce_token(&self, comm: RawComm) -> Result<()> {
        let (token, kind, op) = (self.token.at(0), DataType::Int32.raw(), RedOp::Sum.raw());
        let stream = self.stream.raw();
        // SAFETY: the token holds one element, and the communicator and the stream are live.
        unsafe {
            call!(self.api, "ncclAllReduce", all_reduce(token, token, 1, kind, op, comm, stream))
        }
    }

    /// Fails if the library has met an error in work that it accepted.
    pub fn check_health(&self) -> Result<()> {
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
