//! Long sends and receives with remote ranks. After a first chunk they take their slots from a pool,
//! so their chunks keep their size, and their memory too, however many ranks there are.

use std::ops::Range;

use super::{Class, PlanContext};
use crate::kernel_abi::{Address, MAX_REQUESTS, P2pOp, PoolSlot, SLOTS};

/// Of the chunks for several peers. More would only wait in the NIC's queue, ahead of those for a
/// receiver that has fallen behind.
const SENDS_IN_FLIGHT: u128 = 8;

/// If a remote operation is too long for its FIFO, the part of it that still goes there.
///
/// A message that fits is sent at once, even if its receive comes later. The pool takes all others,
/// and any that would be cut shorter than the pool cuts it.
pub fn first_chunk(op: &P2pOp, context: &PlanContext) -> Option<P2pOp> {
    let [fifo, pooled] = [Class::P2p, Class::Pooled].map(|class| context.remote[class as usize]);
    let capacity = u64::from(SLOTS * fifo.channels * fifo.slot_bytes);
    let is_cut_short = fifo.slot_bytes < pooled.slot_bytes && op.bytes > pooled.slot_bytes.into();
    let (bytes, chunk_bytes) = (fifo.slot_bytes.into(), fifo.slot_bytes);
    (op.bytes > capacity || is_cut_short).then_some(P2pOp {
        bytes,
        chunk_bytes,
        channels: 1,
        ..*op
    })
}

/// One direction of one peer, in a launch.
#[derive(Clone)]
pub struct PooledPort {
    /// The address of its pool, and how many slots that has.
    pub pool: (Address, u32),
    /// From the sender to the receiver: see [`super::Placement::distance`].
    pub distance: usize,
    pub sending: bool,
    pub bytes: u64,
    /// Its operations, in the caller's numbering.
    pub ops: Range<usize>,
}

/// Shares each pool among its ports. `ops` is given the operations in the kernels' order, and
/// `slots` the slots that move them.
///
/// Ports that outnumber the slots take turns, the nearest first. Both ends see the same distance, so
/// the nearest message that is left has a slot at each end.
pub fn share_pool(
    ports: &mut [PooledPort],
    slot_bytes: u32,
    ops: &mut Vec<usize>,
    slots: &mut Vec<PoolSlot>,
) {
    ports.sort_unstable_by_key(|port| (port.pool, port.distance));
    for ports in ports.chunk_by(|a, b| a.pool == b.pool) {
        let (pool, size) = ports[0].pool;
        let groups = ports.len().min(size as usize);
        let most_turns = 1 << (size as usize / groups).min(MAX_REQUESTS).ilog2();
        let all_bytes: u128 = ports.iter().map(|port| u128::from(port.bytes)).sum();
        for group in 0..groups {
            let first_op = ops.len() as u32;
            ops.extend(ports[group..].iter().step_by(groups).flat_map(|port| port.ops.clone()));
            // In proportion to their bytes, so that the sends end together.
            let share = (SENDS_IN_FLIGHT * u128::from(ports[group].bytes)).div_ceil(all_bytes);
            let turns = match ports[0].sending && groups > 1 {
                true => (share as u16).next_power_of_two().min(most_turns),
                false => most_turns,
            };
            slots.extend((0..turns).map(|turn| {
                let offset = (group as u32 * u32::from(most_turns) + u32::from(turn)) * slot_bytes;
                let (address, end_op) = (pool + u64::from(offset), ops.len() as u32);
                PoolSlot { address, offset, first_op, end_op, turn, turns }
            }));
        }
    }
}
