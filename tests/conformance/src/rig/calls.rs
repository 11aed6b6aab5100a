//! Turns an operation into one rank's calls.

use std::ffi::{c_int, c_void};
use std::ptr;

use anyhow::{Context as _, Result};
use oxccl_harness::api::{Api, CollConfig, RawComm, RawStream, RedOp, ResultCode};
use oxccl_harness::api::{SCALAR_DEVICE, SCALAR_HOST_IMMEDIATE};
use oxccl_harness::reference::{Collective, Operator};

use super::group;
use crate::case::{Op, Shape, Variant};

/// One rank's arguments, beyond those that the operation gives.
pub(super) struct Caller<'a> {
    pub api: &'a Api,
    pub rank: usize,
    pub ranks: usize,
    pub send: *mut c_void,
    pub recv: *mut c_void,
    pub scalar: *mut c_void,
    pub bias: *mut c_void,
    pub comm: RawComm,
    pub stream: RawStream,
}

impl Caller<'_> {
    /// # Safety
    /// The pointers must be those of the operation's buffers, which must outlive the work.
    pub unsafe fn call(&self, op: &Op) -> Result<()> {
        let Self { api, rank, send, recv, comm, stream, .. } = *self;
        let (count, data_type) = (op.count, op.data_type.raw());
        // SAFETY: passed on to the caller.
        unsafe {
            match op.shape {
                Shape::Collective(ref collective) => self.collective(op, collective),
                Shape::Bcast { root } => {
                    let code = (api.bcast)(recv, count, data_type, root as c_int, comm, stream);
                    Ok(api.check("ncclBcast", code)?)
                }
                Shape::AllToAllv { layout_seed } => self.all_to_allv(op, layout_seed),
                Shape::Transfer { from, to } => {
                    let both_ends = || {
                        if rank == from {
                            let code =
                                (api.send)(send, count, data_type, to as c_int, comm, stream);
                            api.check("ncclSend", code)?;
                        }
                        if rank == to {
                            let from = from as c_int;
                            let code = (api.recv)(recv, count, data_type, from, comm, stream);
                            api.check("ncclRecv", code)?;
                        }
                        Ok(())
                    };
                    if from == to { group(api, both_ends) } else { both_ends() }
                }
            }
        }
    }

    /// # Safety
    /// As for [`Self::call`].
    unsafe fn collective(&self, op: &Op, collective: &Collective) -> Result<()> {
        let operator = self.create_operator(op)?;
        // SAFETY: passed on to the caller; a config is read only during the call.
        let code = unsafe {
            match &op.variant {
                Variant::Configured(config) => {
                    let config = config.as_ref().map_or(ptr::null(), ptr::from_ref);
                    self.configured(op, collective, operator, config)
                }
                _ => self.unconfigured(op, collective, operator),
            }
        }?;
        self.api.check("the collective", code)?;
        if let Some(Operator::PreMulSum(_)) = op.operator() {
            // SAFETY: an operator may be destroyed as soon as the call is made, even in a group.
            let code = unsafe { (self.api.red_op_destroy)(operator, self.comm) };
            self.api.check("ncclRedOpDestroy", code)?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::call`].
    unsafe fn unconfigured(
        &self,
        op: &Op,
        collective: &Collective,
        operator: c_int,
    ) -> Result<ResultCode> {
        let Self { api, send, recv, comm, stream, .. } = *self;
        let (count, data_type) = (op.count, op.data_type.raw());
        let all_to_all = if op.rccl_spelling { api.all_to_all } else { api.allto_all };
        // SAFETY: passed on to the caller.
        let code = unsafe {
            match *collective {
                _ if matches!(op.variant, Variant::Biased) => {
                    let call = exported(api.all_reduce_with_bias)?;
                    call(send, recv, count, data_type, operator, comm, stream, self.bias)
                }
                Collective::AllReduce(_) => {
                    (api.all_reduce)(send, recv, count, data_type, operator, comm, stream)
                }
                Collective::Reduce { root, .. } => {
                    (api.reduce)(send, recv, count, data_type, operator, root as _, comm, stream)
                }
                Collective::ReduceScatter(_) => {
                    (api.reduce_scatter)(send, recv, count, data_type, operator, comm, stream)
                }
                Collective::Broadcast { root } => {
                    (api.broadcast)(send, recv, count, data_type, root as _, comm, stream)
                }
                Collective::AllGather => {
                    (api.all_gather)(send, recv, count, data_type, comm, stream)
                }
                Collective::AllToAll => {
                    exported(all_to_all)?(send, recv, count, data_type, comm, stream)
                }
                Collective::Gather { root } => {
                    exported(api.gather)?(send, recv, count, data_type, root as _, comm, stream)
                }
                Collective::Scatter { root } => {
                    exported(api.scatter)?(send, recv, count, data_type, root as _, comm, stream)
                }
            }
        };
        Ok(code)
    }

    /// # Safety
    /// As for [`Self::call`], and `config` must be NULL or valid.
    unsafe fn configured(
        &self,
        op: &Op,
        collective: &Collective,
        operator: c_int,
        config: *const CollConfig,
    ) -> Result<ResultCode> {
        let Self { api, send, recv, comm, stream, .. } = *self;
        let (count, ty) = (op.count, op.data_type.raw());
        // SAFETY: passed on to the caller.
        unsafe {
            let reducing = |call: unsafe extern "C" fn(_, _, _, _, _, _, _, _) -> _| {
                call(send.cast_const(), recv, count, ty, operator, comm, stream, config)
            };
            let rooted = |call: unsafe extern "C" fn(_, _, _, _, _, _, _, _) -> _, root| {
                call(send.cast_const(), recv, count, ty, root as c_int, comm, stream, config)
            };
            let plain = |call: unsafe extern "C" fn(_, _, _, _, _, _, _) -> _| {
                call(send.cast_const(), recv, count, ty, comm, stream, config)
            };
            Ok(match *collective {
                Collective::AllReduce(_) => reducing(exported(api.all_reduce_config)?),
                Collective::ReduceScatter(_) => reducing(exported(api.reduce_scatter_config)?),
                Collective::Reduce { root, .. } => {
                    let call = exported(api.reduce_config)?;
                    call(send, recv, count, ty, operator, root as _, comm, stream, config)
                }
                Collective::Broadcast { root } => rooted(exported(api.broadcast_config)?, root),
                Collective::Gather { root } => rooted(exported(api.gather_config)?, root),
                Collective::Scatter { root } => rooted(exported(api.scatter_config)?, root),
                Collective::AllGather => plain(exported(api.all_gather_config)?),
                Collective::AllToAll => plain(exported(api.allto_all_config)?),
            })
        }
    }

    /// # Safety
    /// As for [`Self::call`].
    unsafe fn all_to_allv(&self, op: &Op, layout_seed: u64) -> Result<()> {
        let Self { api, comm, stream, .. } = *self;
        let call = exported(if op.rccl_spelling { api.all_to_allv } else { api.allto_allv })?;
        let [send, recv] = op.uneven_blocks(layout_seed, self.rank, self.ranks);
        // SAFETY: each array has an entry for each rank, and is read only during the call.
        let code = unsafe {
            call(
                self.send,
                send.counts.as_ptr(),
                send.offsets.as_ptr(),
                self.recv,
                recv.counts.as_ptr(),
                recv.offsets.as_ptr(),
                op.data_type.raw(),
                comm,
                stream,
            )
        };
        Ok(api.check("ncclAllToAllv", code)?)
    }

    fn create_operator(&self, op: &Op) -> Result<c_int> {
        let scalars = match op.operator() {
            None | Some(Operator::Sum) => return Ok(RedOp::Sum.raw()),
            Some(Operator::Prod) => return Ok(RedOp::Prod.raw()),
            Some(Operator::Max) => return Ok(RedOp::Max.raw()),
            Some(Operator::Min) => return Ok(RedOp::Min.raw()),
            Some(Operator::Avg) => return Ok(RedOp::Avg.raw()),
            Some(Operator::PreMulSum(scalars)) => scalars,
        };
        // The bytes past the scalar are set, to show a library that reads too many.
        let mut immediate = scalars[self.rank] | !op.data_type.mask();
        let (scalar, residence) = match op.scalar_on_device {
            true => (self.scalar, SCALAR_DEVICE),
            false => ((&raw mut immediate).cast(), SCALAR_HOST_IMMEDIATE),
        };
        let (create, mut operator) = (self.api.red_op_create_pre_mul_sum, -1);
        // SAFETY: an immediate scalar is copied by the call; a device scalar is one of the buffers.
        let code =
            unsafe { create(&mut operator, scalar, op.data_type.raw(), residence, self.comm) };
        self.api.check("ncclRedOpCreatePreMulSum", code)?;
        Ok(operator)
    }
}

/// An optional entry point that the test cannot do without.
pub fn exported<F>(function: Option<F>) -> Result<F> {
    function.context("the library does not export this call")
}
