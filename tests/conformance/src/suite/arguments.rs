//! Bad calls get the right code and a message, and leave the communicator usable.
//!
//! Only rank 0 makes them, so a refused call that advanced a counter would put it out of step.

use std::ffi::{c_int, c_void};
use std::ptr;

use anyhow::{Context as _, Result};
use oxccl_harness::api::SCALAR_HOST_IMMEDIATE;
use oxccl_harness::api::{Api, Config, DataType, RawComm, RawStream, RedOp, ResultCode};

use crate::case::Kind;
use crate::catalog::Catalog;
use crate::fixture::{Batch, Comm, Context, code_of, expect_code, group, refuses};

const ARGUMENT: ResultCode = ResultCode::INVALID_ARGUMENT;
const USAGE: ResultCode = ResultCode::INVALID_USAGE;
const FLOAT: c_int = DataType::Float32.raw();
const NULL: *mut c_void = ptr::null_mut();

pub fn register(catalog: &mut Catalog) {
    let ranks = catalog.typical_rank_count();
    catalog.add("arguments::data_calls", ranks, data_calls).oxccl_only();
    catalog.add("arguments::operators", ranks, operators).oxccl_only();
    catalog.add("arguments::error_in_a_group", ranks, error_in_a_group).oxccl_only();
    catalog.add("arguments::misused_groups", ranks, misused_groups).oxccl_only();
    catalog.add("arguments::init_and_queries", 1, init_and_queries).oxccl_only();
}

/// The arguments of any call that moves data.
#[derive(Clone, Copy)]
struct Arguments {
    send: *mut c_void,
    recv: *mut c_void,
    count: usize,
    data_type: c_int,
    operator: c_int,
    /// The root or the peer.
    rank: c_int,
    handle: RawComm,
    stream: RawStream,
}

impl Arguments {
    /// Valid on rank 0, for a buffer of at least 8 KiB.
    fn valid(comm: &Comm, buffer: *mut c_void) -> Self {
        Self {
            send: buffer,
            recv: buffer.wrapping_byte_add(4096),
            count: 4,
            data_type: FLOAT,
            operator: RedOp::Sum.raw(),
            rank: 0,
            handle: comm.handle().raw,
            stream: comm.cx.stream().raw(),
        }
    }

    /// Calls the function of that name. One argument must be wrong, or the call would run.
    fn call(self, api: &Api, name: &str, ranks: usize) -> ResultCode {
        let Self { send, recv, count, data_type: ty, operator: op, rank, handle, stream } = self;
        let (counts, offsets) = (vec![count; ranks], Vec::from_iter((0..ranks).map(|r| 4 * r)));
        let (counts, offsets) = (counts.as_ptr(), offsets.as_ptr());
        // SAFETY: the library must refuse the wrong argument, and the others are valid.
        let code = unsafe {
            match name {
                "AllReduce" => Some((api.all_reduce)(send, recv, count, ty, op, handle, stream)),
                "Reduce" => Some((api.reduce)(send, recv, count, ty, op, rank, handle, stream)),
                "ReduceScatter" => {
                    Some((api.reduce_scatter)(send, recv, count, ty, op, handle, stream))
                }
                "Broadcast" => Some((api.broadcast)(send, recv, count, ty, rank, handle, stream)),
                "Bcast" => Some((api.bcast)(recv, count, ty, rank, handle, stream)),
                "AllGather" => Some((api.all_gather)(send, recv, count, ty, handle, stream)),
                "AlltoAll" => api.allto_all.map(|f| f(send, recv, count, ty, handle, stream)),
                "AlltoAllv" => api
                    .allto_allv
                    .map(|f| f(send, counts, offsets, recv, counts, offsets, ty, handle, stream)),
                "Gather" => api.gather.map(|f| f(send, recv, count, ty, rank, handle, stream)),
                "Scatter" => api.scatter.map(|f| f(send, recv, count, ty, rank, handle, stream)),
                "Send" => Some((api.send)(send, count, ty, rank, handle, stream)),
                "Recv" => Some((api.recv)(recv, count, ty, rank, handle, stream)),
                _ => None,
            }
        };
        code.unwrap_or_else(|| panic!("the library has no nccl{name}"))
    }
}

fn data_calls(cx: &Context) -> Result<()> {
    const ROOTED: [&str; 7] = ["Reduce", "Broadcast", "Bcast", "Gather", "Scatter", "Send", "Recv"];
    const UNROOTED: [&str; 5] =
        ["AllReduce", "ReduceScatter", "AllGather", "AlltoAll", "AlltoAllv"];
    const REDUCING: [&str; 3] = ["AllReduce", "Reduce", "ReduceScatter"];
    const A_BLOCK_A_RANK: [&str; 5] =
        ["ReduceScatter", "AllGather", "AlltoAll", "Gather", "Scatter"];

    let (buffer, comm) = (cx.runtime.alloc(8192)?, Comm::new(cx)?);
    let valid = Arguments::valid(&comm, buffer.at(0));
    let all = [&ROOTED[..], &UNROOTED].concat();
    let except = |names: &[&str]| all.iter().copied().filter(|n| !names.contains(n)).collect();
    let cases: [(&str, Arguments, Vec<&str>); 11] = [
        ("a NULL send buffer", Arguments { send: NULL, ..valid }, except(&["Bcast", "Recv"])),
        ("a NULL receive buffer", Arguments { recv: NULL, ..valid }, except(&["Send"])),
        ("a NULL communicator", Arguments { handle: NULL, ..valid }, all.clone()),
        ("type 12", Arguments { data_type: 12, ..valid }, all.clone()),
        ("type -1", Arguments { data_type: -1, ..valid }, all.clone()),
        ("a size of 2^64", Arguments { count: 1 << 62, ..valid }, all.clone()),
        (
            "a size that overflows once multiplied by the ranks",
            Arguments { count: (usize::MAX / 4).div_ceil(cx.ranks) + 1, ..valid },
            A_BLOCK_A_RANK.into(),
        ),
        ("rank -1", Arguments { rank: -1, ..valid }, ROOTED.into()),
        ("a rank past the last", Arguments { rank: cx.ranks as c_int, ..valid }, ROOTED.into()),
        ("operator -1", Arguments { operator: -1, ..valid }, REDUCING.into()),
        ("an operator that was never made", Arguments { operator: 5, ..valid }, REDUCING.into()),
    ];
    let mut generator = cx.generator();
    for (fault, arguments, names) in cases {
        for name in names.into_iter().filter(|_| cx.rank() == 0) {
            let what = format!("nccl{name} with {fault}");
            refuses(cx, &what, ARGUMENT, || arguments.call(cx.api, name, cx.ranks))?;
        }
        comm.run_each(generator.every_kind(&[100])).with_context(|| format!("after {fault}"))?;
    }
    Ok(())
}

fn operators(cx: &Context) -> Result<()> {
    let (api, buffer, comm) = (cx.api, cx.runtime.alloc(8192)?, Comm::new(cx)?);
    let (valid, handle) = (Arguments::valid(&comm, buffer.at(0)), comm.handle().raw);
    let (mut two, mut made) = (2.0f32, -1);
    let (scalar, host): (*mut c_void, _) = ((&raw mut two).cast(), SCALAR_HOST_IMMEDIATE);
    // SAFETY: each pointer is valid or NULL, which the library must refuse.
    let create = |out, scalar, data_type, residence| unsafe {
        (api.red_op_create_pre_mul_sum)(out, scalar, data_type, residence, handle)
    };
    // SAFETY: the call takes no pointer but the handle.
    let destroy = |operator| unsafe { (api.red_op_destroy)(operator, handle) };
    if cx.rank() == 0 {
        let out = &raw mut made;
        refuses(cx, "a NULL result", ARGUMENT, || create(ptr::null_mut(), scalar, FLOAT, host))?;
        refuses(cx, "a NULL scalar", ARGUMENT, || create(out, NULL, FLOAT, host))?;
        refuses(cx, "a scalar of type 12", ARGUMENT, || create(out, scalar, 12, host))?;
        refuses(cx, "destroying ncclSum", ARGUMENT, || destroy(RedOp::Sum.raw()))?;

        api.check("ncclRedOpCreatePreMulSum", create(out, scalar, FLOAT, host))?;
        let all_reduce = |data_type| {
            Arguments { operator: made, data_type, ..valid }.call(api, "AllReduce", cx.ranks)
        };
        refuses(cx, "another type's operator", ARGUMENT, || all_reduce(DataType::Int32.raw()))?;
        api.check("ncclRedOpDestroy", destroy(made))?;
        refuses(cx, "a destroyed operator", ARGUMENT, || all_reduce(FLOAT))?;
        refuses(cx, "destroying an operator twice", ARGUMENT, || destroy(made))?;
    }
    comm.check_every_kind(&mut cx.generator())
}

fn error_in_a_group(cx: &Context) -> Result<()> {
    let (buffer, comm, mut generator) = (cx.runtime.alloc(8192)?, Comm::new(cx)?, cx.generator());
    let bad = Arguments { data_type: 12, ..Arguments::valid(&comm, buffer.at(0)) };
    // The self send needs no other rank, so it would finish if it were launched.
    let ops = vec![generator.transfer(0, 0, 100), generator.sized(Kind::AllReduce, 100)];
    let batch = Batch::new(cx, ops)?;
    if cx.rank() == 0 {
        let mut inside = ResultCode::SUCCESS;
        refuses(cx, "the end of a group with a bad call", ARGUMENT, || {
            code_of(group(cx.api, || {
                comm.enqueue(&batch, 0)?;
                // Only the outermost end has to report it.
                _ = group(cx.api, || {
                    inside = bad.call(cx.api, "AllReduce", cx.ranks);
                    Ok(())
                });
                _ = comm.enqueue(&batch, 1);
                Ok(())
            }))
        })?;
        expect_code(cx.api, "the bad call itself", inside, ARGUMENT)?;
    }
    comm.check_every_kind(&mut generator)?;
    batch.verify_untouched()
}

fn misused_groups(cx: &Context) -> Result<()> {
    let (buffer, comm) = (cx.runtime.alloc(8192)?, Comm::new(cx)?);
    let valid = Arguments::valid(&comm, buffer.at(0));
    if cx.rank() == 0 {
        // SAFETY: the call takes no argument.
        refuses(cx, "an unmatched ncclGroupEnd", USAGE, || unsafe { (cx.api.group_end)() })?;
        for name in ["Send", "Recv"] {
            let lone = || valid.call(cx.api, name, cx.ranks);
            refuses(cx, &format!("a lone nccl{name} with itself"), USAGE, lone)?;
            refuses(cx, &format!("a group with only nccl{name} with itself"), USAGE, || {
                code_of(group(cx.api, || Ok(cx.api.check(name, lone())?)))
            })?;
        }
    }
    comm.check_every_kind(&mut cx.generator())
}

fn init_and_queries(cx: &Context) -> Result<()> {
    let (api, id, mut unset) = (cx.api, cx.unique_id()?, NULL);
    let (out, comm) = (&raw mut unset, Comm::new(cx)?);
    let handle = comm.handle().raw;
    let mut config = Config { magic: 0, ..Config::default() };
    let config = &raw mut config;
    // SAFETY: each pointer is valid or NULL, which the library must refuse.
    let cases: [(&str, &dyn Fn() -> ResultCode); 15] = unsafe {
        [
            ("a NULL id", &|| (api.get_unique_id)(ptr::null_mut())),
            ("a NULL result", &|| (api.comm_init_rank)(ptr::null_mut(), 1, id, 0)),
            ("no ranks", &|| (api.comm_init_rank)(out, 0, id, 0)),
            ("-1 ranks", &|| (api.comm_init_rank)(out, -1, id, 0)),
            ("16,385 ranks", &|| (api.comm_init_rank)(out, 16_385, id, 0)),
            ("rank -1", &|| (api.comm_init_rank)(out, 2, id, -1)),
            ("rank 2 of 2", &|| (api.comm_init_rank)(out, 2, id, 2)),
            ("a config without its magic", &|| (api.comm_init_rank_config)(out, 1, id, 0, config)),
            ("ncclCommInitAll into NULL", &|| (api.comm_init_all)(ptr::null_mut(), 1, &0)),
            ("ncclCommInitAll of -1 devices", &|| (api.comm_init_all)(out, -1, &0)),
            ("ncclCommInitAll on device -1", &|| (api.comm_init_all)(out, 1, &-1)),
            ("ncclCommCount into NULL", &|| (api.comm_count)(handle, ptr::null_mut())),
            ("ncclCommUserRank into NULL", &|| (api.comm_user_rank)(handle, ptr::null_mut())),
            ("ncclCommCuDevice into NULL", &|| (api.comm_cu_device)(handle, ptr::null_mut())),
            ("an async error into NULL", &|| (api.comm_get_async_error)(handle, ptr::null_mut())),
        ]
    };
    cases.into_iter().try_for_each(|(what, call)| refuses(cx, what, ARGUMENT, call))?;
    comm.check_every_kind(&mut cx.generator())
}
