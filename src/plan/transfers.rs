//! Sends and receives, and the collectives that are nothing else across hosts.

use super::chunks::{TRANSFER_GRAIN, deal};
use super::{Call, Class, Collective, Outlook};
use crate::wire::{self, Address, Geometry, Traffic};

const LONE_BYTES_A_THREAD: u32 = 32;

/// A send to `peer` or a receive from it.
#[derive(Clone, Copy, Debug)]
pub struct Exchange {
    pub peer: usize,
    pub sending: bool,
    pub buffer: Address,
    pub bytes: u64,
    /// What the peer's side must match: the size, or the collective that this is a part of.
    pub signature: u64,
}

/// A near transfer's port counts seats, and a far one's counts ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Near,
    Far,
}

pub fn transfer(exchange: Exchange, outlook: &Outlook) -> (Reach, wire::Transfer) {
    let Exchange { peer, sending, buffer, bytes, signature } = exchange;
    let (near, far) = (&outlook.near, &outlook.far[Class::Transfers as usize]);
    let (reach, peer, first_lane, (chunk_bytes, lanes)) = match outlook.seat_of(peer) {
        Some(seat) => {
            // Small transfers with different peers fall to different blocks.
            let (from, to) =
                if sending { (near.rank, seat as u32) } else { (seat as u32, near.rank) };
            let distance = (to + near.ranks - from) % near.ranks;
            let longest = near.slot_bytes[Traffic::Transfers as usize];
            let dealt = deal(bytes, near.lanes, TRANSFER_GRAIN, longest);
            (Reach::Near, seat, (distance * near.lanes / near.ranks) as u8, dealt)
        }
        None => (Reach::Far, peer, 0, deal(bytes, far.lanes, 4 * TRANSFER_GRAIN, far.slot_bytes)),
    };
    let (source, target) = if sending { (buffer, 0) } else { (0, buffer) };
    let port = wire::port(peer, sending);
    (
        reach,
        wire::Transfer { source, target, bytes, signature, chunk_bytes, port, first_lane, lanes },
    )
}

/// A rank's send to itself, paired with its receive.
pub fn local_copy(buffer: Address, to: Address, bytes: u64, outlook: &Outlook) -> wire::Transfer {
    let send = Exchange { peer: outlook.rank, sending: true, buffer, bytes, signature: bytes };
    wire::Transfer { target: to, ..transfer(send, outlook).1 }
}

/// The threads with which `kernels-hip/lone_transfer.h` can run these near transfers, sorted by
/// port, if it can with no more than `blocks` blocks.
pub fn lone_threads(transfers: &[wire::Transfer], near: &Geometry, blocks: u32) -> Option<u32> {
    let is_short = |each: &wire::Transfer| {
        each.peer() != near.rank as usize
            && each.bytes <= u64::from(each.lanes) * u64::from(each.chunk_bytes)
    };
    let suits = transfers.len() <= wire::LONE_TRANSFERS
        && transfers.iter().all(is_short)
        && transfers.is_sorted_by(|a, b| a.port < b.port)
        && transfers.iter().map(|each| u32::from(each.lanes)).sum::<u32>() <= blocks;
    let longest = transfers.iter().map(|each| each.bytes.min(each.chunk_bytes.into()) as u32);
    let threads = longest.max()?.div_ceil(LONE_BYTES_A_THREAD).next_multiple_of(64);
    // A wave more keeps the count of launches out of the data's way.
    suits.then(|| (threads + 64).min(wire::BLOCK_THREADS))
}

/// What this rank sends and receives in an all-to-all, a gather or a scatter.
pub fn exchanges(call: &Call, outlook: &Outlook) -> impl Iterator<Item = Exchange> {
    let (call, bytes, signature) = (*call, call.bytes(), call.signature());
    let (all, root) = (0..outlook.placement.ranks(), call.root..call.root + 1);
    let all_at_root = if call.root == outlook.rank { all.clone() } else { 0..0 };
    // Each side's peers, and how far apart their parts lie in its buffer.
    let (sends, receives) = match call.collective {
        Collective::Gather => ((root, 0), (all_at_root, bytes)),
        Collective::Scatter => ((all_at_root, bytes), (root, 0)),
        _ => ((all.clone(), bytes), (all, bytes)),
    };
    let sides = [(true, call.input, sends), (false, call.output, receives)];
    sides.into_iter().flat_map(move |(sending, start, (peers, stride))| {
        peers.map(move |peer| Exchange {
            peer,
            sending,
            buffer: start + peer as u64 * stride,
            bytes,
            signature,
        })
    })
}
