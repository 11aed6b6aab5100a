//! Questions about a communicator, and about how it would run a call.

use std::ffi::{CStr, c_char, c_int};

use super::collectives::data_type;
use super::handles::CommHandle;
use super::{IN_PROGRESS, Out, SUCCESS, guard, guard_on};
use crate::algo::{ALGORITHMS, Call, Collective, Operator};
use crate::comm::Comm;
use crate::error::{Error, Result};
use crate::health;
use crate::kernel_abi::Protocol;

fn query(name: &str, comm: CommHandle, answer: Out<c_int>, ask: fn(&Comm) -> c_int) -> c_int {
    guard_on(name, comm, |comm| {
        answer.required("the result argument").map(|out| out.set(ask(comm)))
    })
}

pub extern "C" fn ncclCommGetAsyncError(comm: CommHandle, result: Out<c_int>) -> c_int {
    query("ncclCommGetAsyncError", comm, result, |comm| {
        if comm.is_in_progress() {
            return IN_PROGRESS;
        }
        comm.status().map_or_else(|error| health::report(error).kind() as c_int, |()| SUCCESS)
    })
}

pub extern "C" fn ncclCommCount(comm: CommHandle, count: Out<c_int>) -> c_int {
    query("ncclCommCount", comm, count, |comm| comm.ranks as c_int)
}

pub extern "C" fn ncclCommUserRank(comm: CommHandle, rank: Out<c_int>) -> c_int {
    query("ncclCommUserRank", comm, rank, |comm| comm.rank as c_int)
}

pub extern "C" fn ncclCommCuDevice(comm: CommHandle, device: Out<c_int>) -> c_int {
    query("ncclCommCuDevice", comm, device, |comm| comm.init.ordinal)
}

/// RCCL's own algorithms keep their numbers, for callers that list them; ours follow.
const RCCL_ALGORITHMS: [&CStr; 7] =
    [c"TREE", c"RING", c"COLLNET_DIRECT", c"COLLNET_CHAIN", c"NVLS", c"NVLS_TREE", c"PAT"];
const PROTOCOLS: [&CStr; 3] = [c"LL", c"LL128", c"SIMPLE"];

fn collective_of(function: c_int) -> Result<Collective> {
    match function {
        0 => Ok(Collective::Broadcast),
        1 => Ok(Collective::Reduce),
        2 => Ok(Collective::AllGather),
        3 => Ok(Collective::ReduceScatter),
        4 => Ok(Collective::AllReduce),
        8 => Ok(Collective::AllToAll),
        9 => Ok(Collective::Scatter),
        10 => Ok(Collective::Gather),
        _ => Err(Error::argument(format!(
            "function {function} is not a collective; use 0 to 4 or 8 to 10"
        ))),
    }
}

#[unsafe(no_mangle)]
extern "C" fn rcclGetAlgoInfo(
    comm: CommHandle,
    function: c_int,
    count: u64,
    datatype: c_int,
    _collnet: c_int,
    _nvls: c_int,
    _pipelined: c_int,
    algorithm: Out<c_int>,
    protocol: Out<c_int>,
    max_channels: Out<c_int>,
) -> c_int {
    guard_on("rcclGetAlgoInfo", comm, |comm| {
        let (collective, data_type) = (collective_of(function)?, data_type(datatype)?);
        let (operator, root) = (Operator::Sum, 0);
        let call = Call { collective, input: 0, output: 0, count, data_type, operator, root };
        let (selection, channels) = comm.selection(&call)?;
        let protocol_number = if selection.cost.protocol == Protocol::Ll { 0 } else { 2 };
        algorithm.required("algo")?.set(selection.algorithm.number.into());
        protocol.required("protocol")?.set(protocol_number);
        max_channels.required("maxChannels")?.set(channels as c_int);
        Ok(())
    })
}

fn name_of(names: &[&'static CStr], number: c_int, name: Out<*const c_char>) -> Result<()> {
    let unknown =
        || Error::argument(format!("unknown number {number}; use 0 to {}", names.len() - 1));
    let out = name.required("the name argument")?;
    out.set(names.get(number as usize).ok_or_else(unknown)?.as_ptr());
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn rcclGetAlgoName(algorithm: c_int, name: Out<*const c_char>) -> c_int {
    guard("rcclGetAlgoName", || {
        let ours = |number| ALGORITHMS.iter().find(|it| usize::from(it.number) == number);
        let ours = (RCCL_ALGORITHMS.len()..).map_while(ours).map(|it| it.name);
        let names = Vec::from_iter(RCCL_ALGORITHMS.into_iter().chain(ours));
        name_of(&names, algorithm, name)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rcclGetProtocolName(protocol: c_int, name: Out<*const c_char>) -> c_int {
    guard("rcclGetProtocolName", || name_of(&PROTOCOLS, protocol, name))
}
