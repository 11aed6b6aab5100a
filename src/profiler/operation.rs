//! A collective, a send or a receive, and the events that describe it to a plugin.

use std::ffi::{CStr, c_int};

use super::abi::{self, CollApiFields, CollFields, EventHandle, P2pApiFields, P2pFields};
use super::plugin::ProfilerContext;
use crate::algo::{Call, Collective, DataType};
use crate::device::Stream;
use crate::kernel_abi::{Address, Protocol};

/// The kernels time a call as a whole, so it has one channel as far as plugins know.
const CHANNELS: u8 = 1;

#[derive(Clone, Copy)]
pub struct CollectiveInfo {
    pub call: Call,
    pub algorithm: &'static CStr,
    pub protocol: Protocol,
    pub warps: u8,
    /// `userProfilerTag`.
    pub tag: u64,
}

#[derive(Clone, Copy)]
pub struct P2pInfo {
    pub sending: bool,
    pub buffer: Address,
    pub count: u64,
    pub data_type: DataType,
    pub peer: usize,
    pub tag: u64,
}

impl CollectiveInfo {
    /// An all-to-all, a gather or a scatter as sends and receives, which is how plugins know those.
    pub(super) fn as_p2p(&self, rank: usize, ranks: usize) -> impl Iterator<Item = P2pInfo> {
        let Self { call, tag, .. } = *self;
        let (inputs, outputs) = call.collective.extents(ranks as u64, call.root == rank);
        [(true, call.input, inputs), (false, call.output, outputs)].into_iter().flat_map(
            move |(sending, buffer, parts)| {
                (0..parts).map(move |part| {
                    let peer = if parts == ranks as u64 { part as usize } else { call.root };
                    let (buffer, count, data_type) =
                        (buffer + part * call.bytes(), call.count, call.data_type);
                    P2pInfo { sending, buffer, count, data_type, peer, tag }
                })
            },
        )
    }
}

#[derive(Clone, Copy)]
pub enum OperationInfo {
    Collective(CollectiveInfo),
    P2p(P2pInfo),
}

/// As NCCL's events and log lines spell it.
pub fn function_name(collective: Collective) -> &'static CStr {
    match collective {
        Collective::AllReduce => c"AllReduce",
        Collective::Reduce => c"Reduce",
        Collective::ReduceScatter => c"ReduceScatter",
        Collective::Broadcast => c"Broadcast",
        Collective::AllGather => c"AllGather",
        Collective::AllToAll => c"AlltoAll",
        Collective::Gather => c"Gather",
        Collective::Scatter => c"Scatter",
    }
}

fn p2p_name(sending: bool) -> &'static CStr {
    if sending { c"Send" } else { c"Recv" }
}

fn type_name(data_type: DataType) -> &'static CStr {
    match data_type {
        DataType::I8 => c"ncclInt8",
        DataType::U8 => c"ncclUint8",
        DataType::I32 => c"ncclInt32",
        DataType::U32 => c"ncclUint32",
        DataType::I64 => c"ncclInt64",
        DataType::U64 => c"ncclUint64",
        DataType::F16 => c"ncclFloat16",
        DataType::F32 => c"ncclFloat32",
        DataType::F64 => c"ncclFloat64",
        DataType::Bf16 => c"ncclBfloat16",
        DataType::E4m3 => c"ncclFloat8e4m3",
        DataType::E5m2 => c"ncclFloat8e5m2",
    }
}

/// An operation whose call has been reported.
#[derive(Clone, Copy)]
pub struct Operation {
    info: OperationInfo,
    call_event: EventHandle,
}

/// How many collectives of each kind have run.
pub type Sequences = [u64; Collective::ALL.len()];

impl Operation {
    /// Raises the event of the call, as a child of `group_api`.
    pub fn called(
        info: OperationInfo,
        (context, wanted): (&ProfilerContext, u64),
        group_api: EventHandle,
        (Stream(stream), is_captured): (Stream, bool),
    ) -> Self {
        let call_event = match info {
            OperationInfo::Collective(CollectiveInfo { call, tag, .. }) => {
                let function = function_name(call.collective).as_ptr();
                let (count, data_type, root) =
                    (call.count, type_name(call.data_type).as_ptr(), call.root as c_int);
                let fields =
                    CollApiFields { function, count, data_type, root, stream, is_captured, tag };
                context.start(wanted, abi::COLL_API, group_api, |it| it.coll_api = fields)
            }
            OperationInfo::P2p(P2pInfo { sending, count, data_type, tag, .. }) => {
                let (function, data_type) =
                    (p2p_name(sending).as_ptr(), type_name(data_type).as_ptr());
                let fields = P2pApiFields { function, count, data_type, stream, is_captured, tag };
                context.start(wanted, abi::P2P_API, group_api, |it| it.p2p_api = fields)
            }
        };
        context.stop(call_event);
        Self { info, call_event }
    }

    /// Starts the event of one run of it, which is the parent of the kernel's.
    pub fn start(
        &self,
        (context, wanted): (&ProfilerContext, u64),
        group: EventHandle,
        sequences: &mut Sequences,
    ) -> EventHandle {
        let parent = if context.has_api_events() { self.call_event } else { group };
        match self.info {
            OperationInfo::Collective(CollectiveInfo { call, algorithm, protocol, warps, tag }) => {
                let sequence = &mut sequences[call.collective as usize];
                let fields = CollFields {
                    sequence: std::mem::replace(sequence, *sequence + 1),
                    function: function_name(call.collective).as_ptr(),
                    input: call.input,
                    output: call.output,
                    count: call.count,
                    root: call.root as c_int,
                    data_type: type_name(call.data_type).as_ptr(),
                    channels: CHANNELS,
                    warps,
                    algorithm: algorithm.as_ptr(),
                    protocol: if protocol == Protocol::Ll { c"LL" } else { c"SIMPLE" }.as_ptr(),
                    group,
                    kernel_variant: c"".as_ptr(),
                    is_symmetric: false,
                    tag,
                };
                context.start(wanted, abi::COLL, parent, |it| it.coll = fields)
            }
            OperationInfo::P2p(P2pInfo { sending, buffer, count, data_type, peer, tag }) => {
                let (function, data_type) =
                    (p2p_name(sending).as_ptr(), type_name(data_type).as_ptr());
                let (peer, channels) = (peer as c_int, CHANNELS);
                let fields =
                    P2pFields { function, buffer, data_type, count, peer, channels, group, tag };
                context.start(wanted, abi::P2P, parent, |it| it.p2p = fields)
            }
        }
    }
}
