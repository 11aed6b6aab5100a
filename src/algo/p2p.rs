//! Sends and receives.

use std::ops::Range;

use super::chunks::{P2P_GRAIN, split};
use super::{Class, PlanContext};
use crate::kernel_abi::{self, Address, Geometry, P2pOp, Traffic};

const SHORT_BYTES_A_THREAD: u32 = 32;
/// So many blocks may wait for a peer.
const FEW_BLOCKS: u32 = 2;
/// A pipeline's transfers overlap with its compute, so they take only the blocks to end in this time.
const LONE_SEND_MICROSECONDS: f64 = 80.0;
const LATE_RECEIVE_MICROSECONDS: f64 = 300.0;

/// A send to `peer` or a receive from it.
#[derive(Clone, Copy, Debug)]
pub struct P2pCall {
    pub peer: usize,
    pub sending: bool,
    pub buffer: Address,
    pub bytes: u64,
    /// What the peer's side must match: the size, or the collective that this is a part of.
    pub signature: u64,
}

/// A collective's sends, or its receives: one like `first` for each of `peers`.
pub struct P2pSide {
    /// That of rank 0.
    pub first: P2pCall,
    pub peers: Range<usize>,
    /// From one peer's part of the buffer to the next.
    pub stride: u64,
}

impl P2pSide {
    pub fn calls(&self) -> impl Iterator<Item = P2pCall> {
        let buffer = |peer| self.first.buffer + peer as u64 * self.stride;
        self.peers.clone().map(move |peer| P2pCall { peer, buffer: buffer(peer), ..self.first })
    }
}

/// A local operation's port counts local ranks, and a remote one's counts ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Local,
    Remote,
}

pub fn p2p_op(call: P2pCall, context: &PlanContext) -> (Reach, P2pOp) {
    let P2pCall { peer, sending, buffer, bytes, signature } = call;
    let (local, remote) = (&context.local, &context.remote[Class::P2p as usize]);
    let (reach, peer, first_channel, (chunk_bytes, channels)) = match context.local_rank_of(peer) {
        Some(local_rank) => {
            // Small messages with different peers fall to different blocks.
            let (own, other) = (local.rank, local_rank as u32);
            let (from, to) = if sending { (own, other) } else { (other, own) };
            let distance = (to + local.ranks - from) % local.ranks;
            // A copy within the rank needs no FIFO.
            let most = if distance == 0 { local.channels } else { local.p2p_fifos() };
            let first = match most == local.channels {
                true => distance * local.channels / local.ranks,
                false => (distance - 1) % (local.channels / most) * most,
            };
            let chunks = split(bytes, most, P2P_GRAIN, local.slot_bytes[Traffic::P2p as usize]);
            (Reach::Local, local_rank, first as u8, chunks)
        }
        None => {
            let chunks = split(bytes, remote.channels, 4 * P2P_GRAIN, remote.slot_bytes);
            (Reach::Remote, peer, 0, chunks)
        }
    };
    let (source, target) = if sending { (buffer, 0) } else { (0, buffer) };
    let port = kernel_abi::port(peer, sending);
    (reach, P2pOp { source, target, bytes, signature, chunk_bytes, port, first_channel, channels })
}

/// Of a remote operation, from its sender to its receiver.
pub fn distance(op: &P2pOp, context: &PlanContext) -> usize {
    let (own, peer) = (context.rank, op.peer());
    let (from, to) = if op.is_send() { (own, peer) } else { (peer, own) };
    context.placement.distance(from, to)
}

/// The blocks that pay for these local operations, sorted by port. Each takes a compute unit from the
/// application for as long as it waits.
pub fn p2p_blocks(ops: &[P2pOp], context: &PlanContext) -> u32 {
    let local = &context.local;
    let (Some(first), Some(last)) = (ops.first(), ops.last()) else { return 0 };
    let is_short = short_p2p_threads(ops, local, local.channels).is_some();
    if is_short || first.peer() != last.peer() || first.peer() == local.rank as usize {
        return local.channels;
    }
    let rate = 1e-3 / context.costs.link_microseconds_a_byte;
    let for_link = context.choices.hardware.blocks_for(rate).max(FEW_BLOCKS).next_power_of_two();
    let only_sends = first.is_send();
    let for_bytes =
        if only_sends { blocks_within(LONE_SEND_MICROSECONDS, ops, context) } else { u32::MAX };
    for_link.min(for_bytes).min(local.channels)
}

/// How many blocks stay for these local operations, sorted by port, if the peer is late. Only receives
/// from one peer can tell that before they begin.
pub fn waiting_blocks(ops: &[P2pOp], context: &PlanContext) -> u32 {
    let is_lone_receive = ops.iter().all(|op| !op.is_send() && op.port == ops[0].port);
    if !is_lone_receive || ops.iter().all(|op| u32::from(op.channels) <= 2 * FEW_BLOCKS) {
        return u32::MAX;
    }
    blocks_within(LATE_RECEIVE_MICROSECONDS, ops, context)
}

/// So many blocks move the operations' bytes in about that time.
fn blocks_within(microseconds: f64, ops: &[P2pOp], context: &PlanContext) -> u32 {
    let bytes: f64 = ops.iter().map(|op| op.bytes as f64).sum();
    // They move in one direction alone.
    let blocks = context.choices.hardware.blocks_for(bytes / microseconds / 2e3);
    blocks.clamp(FEW_BLOCKS, kernel_abi::MAX_CHANNELS).next_power_of_two()
}

/// A rank's send to itself, paired with its receive.
pub fn local_copy(buffer: Address, to: Address, bytes: u64, context: &PlanContext) -> P2pOp {
    let send = P2pCall { peer: context.rank, sending: true, buffer, bytes, signature: bytes };
    P2pOp { target: to, ..p2p_op(send, context).1 }
}

/// The threads with which `kernels-hip/exec/short_p2p.h` can run these local operations, sorted by
/// port, if it can with no more than `blocks` blocks.
pub fn short_p2p_threads(ops: &[P2pOp], local: &Geometry, blocks: u32) -> Option<u32> {
    let is_short = |op: &P2pOp| {
        op.peer() != local.rank as usize
            && op.bytes <= u64::from(op.channels) * u64::from(op.chunk_bytes)
    };
    let suits = ops.len() <= kernel_abi::MAX_SHORT_OPS
        && ops.iter().all(is_short)
        && ops.is_sorted_by(|a, b| a.port < b.port)
        && ops.iter().map(|op| u32::from(op.channels)).sum::<u32>() <= blocks;
    let longest = ops.iter().map(|op| op.bytes.min(op.chunk_bytes.into()) as u32);
    let threads = longest.max()?.div_ceil(SHORT_BYTES_A_THREAD).next_multiple_of(64);
    // One more wave counts the launch, so that the others need not wait for that.
    suits.then(|| (threads + 64).min(kernel_abi::BLOCK_THREADS))
}
