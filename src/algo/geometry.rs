//! How many channels a communicator has, and how large their FIFOs are.

use serde::{Deserialize, Serialize};

use crate::kernel_abi::{Geometry, MAX_CHANNELS, RemoteGeometry, SLOTS, Traffic};

const KIB: u64 = 1 << 10;
/// For all of a rank's inboxes; with their rounding to pages they stay within 64 MiB.
const MEMORY_BUDGET: u64 = 59 << 20;
/// A channel holds the collectives' FIFO, LL buffers no larger than two of its slots, and the
/// p2p FIFO, which may be half as large.
const SLOTS_A_CHANNEL: u64 = SLOTS as u64 + 2 + SLOTS as u64 / 2;
/// What a block should move in one step, over all peers, to hide the step's fence.
const STEP_BYTES: u64 = 256 * KIB;
/// What all blocks together should move in one step. With few blocks, each must move more.
const ALL_STEPS_BYTES: u64 = 4096 * KIB;
/// Past this a block needs longer for its LL words than for a fence, however fast the link.
pub const LL_BYTES_A_CHANNEL: u64 = 32 * KIB;
/// A chunk is one message on the network, whose cost is hidden only by longer ones.
const REMOTE_SLOT_BYTES: u64 = 256 * KIB;
pub const SMALL_SLOT_BYTES: u32 = 32 << 10;
/// For the FIFOs of an all-to-all with every other rank, until their slots reach the least size.
const P2P_BUDGET: u64 = 128 << 20;

/// What the ranks have agreed on.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    pub ranks: u32,
    /// The most ranks on any one host.
    pub most_local: u32,
    pub channels: u32,
    /// A core's cache sets the size of a slot there.
    pub on_cpus: bool,
    /// The size of one FIFO, if the user chose it.
    pub fifo_bytes: Option<u64>,
}

impl Needs {
    fn slot(&self, default: u64, most: u64) -> u32 {
        let wanted = self.fifo_bytes.map_or(default, |bytes| bytes / u64::from(SLOTS));
        1 << wanted.min(most).clamp(KIB, 1024 * KIB).ilog2()
    }
}

/// For the rank at `local_rank` among `local` ranks on a host.
pub fn geometry(local_rank: u32, local: u32, needs: Needs) -> Geometry {
    let peers = u64::from(needs.most_local.max(2) - 1);
    let affordable_channels = MEMORY_BUDGET / (peers * (SLOTS_A_CHANNEL + 2) * 4 * KIB);
    let channels = needs.channels.clamp(1, MAX_CHANNELS).min(affordable_channels as u32);
    let channel_budget = MEMORY_BUDGET / (peers * u64::from(channels));
    let spans_hosts = needs.most_local < needs.ranks;
    let least = (STEP_BYTES / peers).min(64 * KIB);
    let usual = match (spans_hosts, needs.on_cpus) {
        (true, _) => (2 * STEP_BYTES / peers).min(REMOTE_SLOT_BYTES),
        (false, true) => least,
        (false, false) => {
            (ALL_STEPS_BYTES / (peers * u64::from(channels))).clamp(least, STEP_BYTES)
        }
    };
    let collective = needs.slot(usual, channel_budget / SLOTS_A_CHANNEL);
    // Across hosts the LL buffers carry headers alone.
    let ll = if spans_hosts { 0 } else { (LL_BYTES_A_CHANNEL / peers).next_multiple_of(KIB) };
    let ll_buffer_payload = (ll as u32).min(collective / 4);
    let left = channel_budget - u64::from(SLOTS * collective + 8 * ll_buffer_payload);
    let p2p = needs.slot(64 * KIB, left / u64::from(SLOTS));
    let slot_bytes = [collective, p2p];
    Geometry { rank: local_rank, ranks: local, channels, ll_buffer_payload, slot_bytes }
}

/// Each class of traffic has its own remote links, so that a small call connects and pins little.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Class {
    Small,
    Bulk,
    P2p,
}

/// By `Class`.
pub fn remote_geometries(local: &Geometry, needs: Needs) -> [RemoteGeometry; 3] {
    let slot_bytes = local.slot_bytes[Traffic::Collectives as usize];
    let channels = local.channels.min((256 / needs.ranks).clamp(1, 4));
    let affordable = P2P_BUDGET / u64::from(2 * SLOTS * channels * needs.ranks);
    let p2p = needs.slot(REMOTE_SLOT_BYTES, affordable.max(16 * KIB));
    [
        RemoteGeometry { channels: 1, slot_bytes: slot_bytes.min(SMALL_SLOT_BYTES) },
        RemoteGeometry { channels: local.channels, slot_bytes },
        RemoteGeometry { channels, slot_bytes: p2p },
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inboxes_stay_within_64_mib() {
        for ranks in 1..=64 {
            for channels in 0..=70 {
                for fifo_bytes in [None, Some(0), Some(5000), Some(4 << 20), Some(u64::MAX)] {
                    for all in [ranks, 2 * ranks] {
                        let (most_local, on_cpus) = (ranks, false);
                        let needs = Needs { ranks: all, most_local, channels, on_cpus, fifo_bytes };
                        let geometry = geometry(0, ranks, needs);
                        let total = geometry.inbox_bytes() * u64::from(ranks - 1);
                        assert!(geometry.channels >= 1 && total <= 64 << 20, "{geometry:?}");
                    }
                }
            }
        }
    }
}
