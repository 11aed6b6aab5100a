//! The log's lines about calls. Each starts with NCCL's fields, which scripts parse, and then says
//! the same in words. The communicator's hash stands where NCCL has its address.

use std::fmt::Arguments;
use std::sync::atomic::Ordering::Relaxed;

use crate::algo::{self, Call, DataType, Operator, Plan, Selection};
use crate::comm::Comm;
use crate::device::Stream;
use crate::kernel_abi::{Address, Protocol};
use crate::{log, profiler};

/// What NCCL logs of any call. A send or a receive has its peer for a root.
pub struct CallFields<'a> {
    pub function: &'a str,
    pub buffers: (Address, Address),
    pub count: u64,
    pub data_type: DataType,
    pub operator: usize,
    pub root: usize,
}

#[inline]
pub fn is_wanted() -> bool {
    log::wants_info(log::Subsystem::Coll)
}

#[cold]
pub fn call(comm: &Comm, fields: CallFields, Stream(stream): Stream, words: Arguments) {
    let CallFields { function, buffers: (input, output), count, data_type, operator, root } =
        fields;
    let (number, hash) = (comm.operations.load(Relaxed) - 1, comm.hash().unwrap_or(0));
    log::info!(
        Coll,
        "{function}: opCount {number:x} sendbuff {input:#x} recvbuff {output:#x} count {count} \
         datatype {} op {operator} root {root} comm {hash:#x} [nranks={}] stream {stream:#x} - rank \
         {}: {words}",
        data_type as usize,
        comm.ranks,
        comm.rank
    );
}

#[cold]
pub fn collective(comm: &Comm, made: &Call, stream: Stream) {
    let known = Operator::BUILT_IN.iter().position(|&other| other == made.operator);
    let fields = CallFields {
        function: &profiler::function_name(made.collective).to_string_lossy(),
        buffers: (made.input, made.output),
        count: made.count,
        data_type: made.data_type,
        operator: known.unwrap_or(Operator::BUILT_IN.len()),
        root: made.root,
    };
    call(comm, fields, stream, format_args!("{}", algo::describe_signature(made.signature())));
}

#[cold]
pub fn choice(comm: &Comm, call: &Call, Selection { algorithm, cost }: &Selection, plan: &Plan) {
    log::info!(
        Tuning,
        "{}: {} Bytes -> Algo {} proto {} channel{{Lo..Hi}}={{0..{}}} comm {:#x} - rank {}: expected \
         to take {:.1} us",
        profiler::function_name(call.collective).to_string_lossy(),
        call.bytes(),
        algorithm.name.to_string_lossy(),
        if cost.protocol == Protocol::Ll { "LL" } else { "SIMPLE" },
        plan.op.channels.saturating_sub(1),
        comm.hash().unwrap_or(0),
        comm.rank,
        cost.total()
    );
}
