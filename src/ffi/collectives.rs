//! Collectives, sends and receives, and their operators.

use std::ffi::{c_int, c_void};

use super::config::{self, CollConfigPtr};
use super::handles::CommHandle;
use super::{Out, array, guard_grouped, guard_on, null, on};
use crate::algo::{Call, Collective, DataType, Scalar};
use crate::comm::Comm;
use crate::device::Stream;
use crate::enqueue::{Extents, Extras};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::profiler::{CallRange, Payload};

pub fn data_type(code: c_int) -> Result<DataType> {
    let unknown = || {
        Error::argument(format!("unknown data type {code}; use 0 to {}", DataType::ALL.len() - 1))
    };
    DataType::ALL.get(code as usize).copied().ok_or_else(unknown)
}

#[inline]
fn range(
    name: &str,
    comm: &Comm,
    count: impl Fn() -> u64,
    data_type: DataType,
) -> Option<CallRange> {
    CallRange::open(name, || {
        Some(Payload { hash: comm.hash().ok()?, bytes: count().saturating_mul(data_type.bytes()) })
    })
}

/// Defines entry points, each perhaps with an exported twin that takes a config.
/// A collective without an operator or a root has 0 for it.
macro_rules! collectives {
    ($($name:ident $(and $twin:ident)? = $collective:ident $extra:tt;)*) => {$(
        collectives!(@one $name $collective $extra);
        $(collectives!(@one #[unsafe(no_mangle)] $twin $collective $extra config);)?
    )*};
    (
        @one $(#[$export:meta])? $name:ident $kind:ident
        ($(op: $op:ident)? $(root: $root:ident)?) $($cfg:ident)?
    ) => {
        $(#[$export])?
        pub unsafe extern "C" fn $name(
            send: Address, receive: Address, count: usize, datatype: c_int, $($op: c_int,)?
            $($root: c_int,)? comm: CommHandle, stream: usize, $($cfg: Option<CollConfigPtr>)?
        ) -> c_int {
            let arguments = CallArguments {
                send, receive, count, datatype, op: [$($op,)? 0][0], root: [$($root,)? 0][0],
            };
            let extras = || config::read_for_collective(None$(.or($cfg))?);
            collective(stringify!($name), Collective::$kind, arguments, extras, comm, stream)
        }
    };
}

collectives! {
    ncclAllReduce and ncclAllReduceConfig = AllReduce(op: op);
    ncclReduce and ncclReduceConfig = Reduce(op: op root: root);
    ncclReduceScatter and ncclReduceScatterConfig = ReduceScatter(op: op);
    ncclBroadcast and ncclBroadcastConfig = Broadcast(root: root);
    ncclAllGather and ncclAllGatherConfig = AllGather();
    ncclAlltoAll and ncclAlltoAllConfig = AllToAll();
    ncclAllToAll = AllToAll();
    ncclGather and ncclGatherConfig = Gather(root: root);
    ncclScatter and ncclScatterConfig = Scatter(root: root);
}

struct CallArguments {
    send: Address,
    receive: Address,
    count: usize,
    datatype: c_int,
    op: c_int,
    root: c_int,
}

fn collective(
    name: &str,
    collective: Collective,
    arguments: CallArguments,
    extras: impl FnOnce() -> Result<Extras>,
    comm: CommHandle,
    stream: usize,
) -> c_int {
    guard_grouped(name, || {
        on(comm, |comm| {
            let data_type = data_type(arguments.datatype)?;
            let call = Call {
                collective,
                input: arguments.send,
                output: arguments.receive,
                count: arguments.count as u64,
                data_type,
                operator: comm.scalars.resolve(arguments.op, data_type)?,
                root: comm.rank_in_range("root", arguments.root.into())?,
            };
            let _range = range(name, comm, || call.count, data_type);
            comm.collective(call, extras()?, Stream(stream))
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclBcast(
    buffer: Address,
    count: usize,
    datatype: c_int,
    root: c_int,
    comm: CommHandle,
    stream: usize,
) -> c_int {
    let arguments = CallArguments { send: buffer, receive: buffer, count, datatype, op: 0, root };
    let extras = || Ok(Extras::default());
    collective("ncclBcast", Collective::Broadcast, arguments, extras, comm, stream)
}

pub unsafe extern "C" fn ncclAllReduceWithBias(
    send: Address,
    receive: Address,
    count: usize,
    datatype: c_int,
    op: c_int,
    comm: CommHandle,
    stream: usize,
    bias: Address,
) -> c_int {
    let arguments = CallArguments { send, receive, count, datatype, op, root: 0 };
    let extras = || Ok(Extras { bias: Some(bias), ..Extras::default() });
    collective("ncclAllReduceWithBias", Collective::AllReduce, arguments, extras, comm, stream)
}

macro_rules! p2p {
    ($($name:ident = $sending:literal;)*) => {$(
        pub unsafe extern "C" fn $name(
            buffer: Address, count: usize, datatype: c_int, peer: c_int, comm: CommHandle,
            stream: usize,
        ) -> c_int {
            guard_grouped(stringify!($name), || on(comm, |comm| {
                let data_type = data_type(datatype)?;
                let peer = comm.rank_in_range("peer", peer.into())?;
                let _range = range(stringify!($name), comm, || count as u64, data_type);
                comm.p2p($sending, buffer, count as u64, data_type, peer, Stream(stream))
            }))
        }
    )*};
}

p2p! {
    ncclSend = true;
    ncclRecv = false;
}

unsafe fn extents<'a>(
    buffer: Address,
    counts: *const usize,
    offsets: *const usize,
    ranks: usize,
) -> Result<Extents<'a>> {
    // SAFETY: see `ffi`; each array has an item for each rank.
    let (counts, offsets) = unsafe {
        (array("a count array", counts, ranks)?, array("an offset array", offsets, ranks)?)
    };
    Ok(Extents { buffer, counts, offsets })
}

macro_rules! uneven {
    ($($name:ident)*) => {$(
        pub unsafe extern "C" fn $name(
            send: Address, send_counts: *const usize, send_offsets: *const usize,
            receive: Address, receive_counts: *const usize, receive_offsets: *const usize,
            datatype: c_int, comm: CommHandle, stream: usize,
        ) -> c_int {
            guard_grouped(stringify!($name), || on(comm, |comm| {
                // SAFETY: see `ffi`.
                let (send, receive) = unsafe {(
                    extents(send, send_counts, send_offsets, comm.ranks)?,
                    extents(receive, receive_counts, receive_offsets, comm.ranks)?,
                )};
                let data_type = data_type(datatype)?;
                let sent = || send.counts.iter().fold(0, |sum, &it| u64::wrapping_add(sum, it as u64));
                let _range = range(stringify!($name), comm, sent, data_type);
                comm.all_to_all_v(send, receive, data_type, Stream(stream))
            }))
        }
    )*};
}

uneven!(ncclAlltoAllv ncclAllToAllv);

pub unsafe extern "C" fn ncclRedOpCreatePreMulSum(
    op: Out<c_int>,
    scalar: *const c_void,
    datatype: c_int,
    residence: c_int,
    comm: CommHandle,
) -> c_int {
    guard_on("ncclRedOpCreatePreMulSum", comm, |comm| {
        let op = op.required("op")?;
        let data_type = data_type(datatype)?;
        let bytes = data_type.bytes() as usize;
        let scalar = match residence {
            _ if scalar.is_null() => return Err(null("scalar")),
            0 if (scalar as usize).is_multiple_of(bytes) => Scalar::Pointer(scalar as Address),
            0 => return Err(Error::argument("scalar is not aligned for its type")),
            1 => {
                let mut value = [0; 8];
                // SAFETY: see `ffi`; a host scalar is one element.
                value[..bytes].copy_from_slice(unsafe { array("scalar", scalar.cast(), bytes) }?);
                Scalar::Value(u64::from_le_bytes(value))
            }
            _ => {
                return Err(Error::argument(format!("unknown residence {residence}; use 0 or 1")));
            }
        };
        op.set(comm.scalars.create(data_type, scalar));
        Ok(())
    })
}

pub extern "C" fn ncclRedOpDestroy(op: c_int, comm: CommHandle) -> c_int {
    guard_on("ncclRedOpDestroy", comm, |comm| comm.scalars.destroy(op))
}
