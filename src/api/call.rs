//! Checks an operation's buffers, and adds it to the open group.

use std::sync::Arc;

use super::element::{Element, Op};
use crate::algo::{Call, Collective};
use crate::comm::Comm;
use crate::device::Stream;
use crate::enqueue::Extras;
use crate::error::{Error, Result};
use crate::kernel_abi::Address;

pub struct UserBuffer {
    /// An error if the buffer is on another device. That matters only if the call uses it.
    pub address: Result<Address>,
    pub len: u64,
}

pub fn add_collective<T: Element>(
    comm: &Arc<Comm>,
    collective: Collective,
    [input, output]: [Option<&UserBuffer>; 2],
    op: Op,
    root: usize,
    stream: Stream,
) -> Result<()> {
    let root = comm.rank_in_range("root", signed(root))?;
    let (inputs, outputs) = collective.extents(comm.ranks as u64, root == comm.rank);
    let count = match output {
        Some(output) if outputs == 1 => output.len,
        _ => input.map_or(0, |input| input.len) / inputs.max(1),
    };
    let address = |name, buffer: Option<&UserBuffer>, parts: u64| match buffer {
        _ if parts == 0 => Ok(0),
        None => Err(Error::argument(format!("the root has no {name}; pass it one"))),
        Some(buffer) if count.checked_mul(parts) == Some(buffer.len) => buffer.address.clone(),
        Some(buffer) => Err(Error::argument(format!(
            "the {name} has {} elements, and this {} needs {parts} x {count}",
            buffer.len,
            collective.name()
        ))),
    };
    let (input, output) = (address("input", input, inputs)?, address("output", output, outputs)?);
    let (data_type, operator) = (T::DATA_TYPE, op.operator());
    let call = Call { collective, input, output, count, data_type, operator, root };
    comm.collective(call, Extras::default(), stream).map(drop)
}

pub fn add_p2p<T: Element>(
    comm: &Arc<Comm>,
    sending: bool,
    peer: usize,
    buffer: &UserBuffer,
    stream: Stream,
) -> Result<()> {
    let peer = comm.rank_in_range("peer", signed(peer))?;
    comm.p2p(sending, buffer.address.clone()?, buffer.len, T::DATA_TYPE, peer, stream).map(drop)
}

fn signed(rank: usize) -> i64 {
    rank.try_into().unwrap_or(i64::MAX)
}
