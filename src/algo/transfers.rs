//! Sends and receives, and the collectives that are nothing else across hosts.

use super::chunks::{TRANSFER_GRAIN, deal};
use super::{Call, Class, Collective, PlanContext};
use crate::kernel_abi::{self, Address, Geometry, Traffic};

const LONE_BYTES_A_THREAD: u32 = 32;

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

/// A local transfer's port counts local ranks, and a remote one's counts ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Local,
    Remote,
}

pub fn transfer(exchange: P2pCall, context: &PlanContext) -> (Reach, kernel_abi::P2pOp) {
    let P2pCall { peer, sending, buffer, bytes, signature } = exchange;
    let (local, remote) = (&context.local, &context.remote[Class::P2p as usize]);
    let (reach, peer, first_channel, (chunk_bytes, channels)) = match context.local_rank_of(peer) {
        Some(local_rank) => {
            // Small transfers with different peers fall to different blocks.
            let (from, to) = if sending {
                (local.rank, local_rank as u32)
            } else {
                (local_rank as u32, local.rank)
            };
            let distance = (to + local.ranks - from) % local.ranks;
            let longest = local.slot_bytes[Traffic::P2p as usize];
            let dealt = deal(bytes, local.channels, TRANSFER_GRAIN, longest);
            (Reach::Local, local_rank, (distance * local.channels / local.ranks) as u8, dealt)
        }
        None => (
            Reach::Remote,
            peer,
            0,
            deal(bytes, remote.channels, 4 * TRANSFER_GRAIN, remote.slot_bytes),
        ),
    };
    let (source, target) = if sending { (buffer, 0) } else { (0, buffer) };
    let port = kernel_abi::port(peer, sending);
    (
        reach,
        kernel_abi::P2pOp {
            source,
            target,
            bytes,
            signature,
            chunk_bytes,
            port,
            first_channel,
            channels,
        },
    )
}

/// A rank's send to itself, paired with its receive.
pub fn local_copy(
    buffer: Address,
    to: Address,
    bytes: u64,
    context: &PlanContext,
) -> kernel_abi::P2pOp {
    let send = P2pCall { peer: context.rank, sending: true, buffer, bytes, signature: bytes };
    kernel_abi::P2pOp { target: to, ..transfer(send, context).1 }
}

/// The threads with which `kernels-hip/exec/short_p2p.h` can run these local transfers, sorted by
/// port, if it can with no more than `blocks` blocks.
pub fn lone_threads(transfers: &[kernel_abi::P2pOp], local: &Geometry, blocks: u32) -> Option<u32> {
    let is_short = |each: &kernel_abi::P2pOp| {
        each.peer() != local.rank as usize
            && each.bytes <= u64::from(each.channels) * u64::from(each.chunk_bytes)
    };
    let suits = transfers.len() <= kernel_abi::LONE_TRANSFERS
        && transfers.iter().all(is_short)
        && transfers.is_sorted_by(|a, b| a.port < b.port)
        && transfers.iter().map(|each| u32::from(each.channels)).sum::<u32>() <= blocks;
    let longest = transfers.iter().map(|each| each.bytes.min(each.chunk_bytes.into()) as u32);
    let threads = longest.max()?.div_ceil(LONE_BYTES_A_THREAD).next_multiple_of(64);
    // A wave more keeps the count of launches out of the data's way.
    suits.then(|| (threads + 64).min(kernel_abi::BLOCK_THREADS))
}

/// What this rank sends and receives in an all-to-all, a gather or a scatter.
pub fn exchanges(call: &Call, context: &PlanContext) -> impl Iterator<Item = P2pCall> {
    let (call, bytes, signature) = (*call, call.bytes(), call.signature());
    let (all, root) = (0..context.placement.ranks(), call.root..call.root + 1);
    let all_at_root = if call.root == context.rank { all.clone() } else { 0..0 };
    // Each side's peers, and how far apart their parts lie in its buffer.
    let (sends, receives) = match call.collective {
        Collective::Gather => ((root, 0), (all_at_root, bytes)),
        Collective::Scatter => ((all_at_root, bytes), (root, 0)),
        _ => ((all.clone(), bytes), (all, bytes)),
    };
    let sides = [(true, call.input, sends), (false, call.output, receives)];
    sides.into_iter().flat_map(move |(sending, start, (peers, stride))| {
        peers.map(move |peer| P2pCall {
            peer,
            sending,
            buffer: start + peer as u64 * stride,
            bytes,
            signature,
        })
    })
}
