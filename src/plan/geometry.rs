//! How many lanes a communicator has, and how large their FIFOs are.

use serde::{Deserialize, Serialize};

use crate::wire::{FarGeometry, Geometry, MAX_LANES, SLOTS, Traffic};

const KIB: u64 = 1 << 10;
/// For all of a rank's inboxes; with their rounding to pages they stay within 64 MiB.
const MEMORY_BUDGET: u64 = 59 << 20;
/// A lane holds the collectives' FIFO, mailboxes no larger than two of its slots, and the transfers'
/// FIFO, which may be half as large.
const SLOTS_A_LANE: u64 = SLOTS as u64 + 2 + SLOTS as u64 / 2;
/// What a block should move in one step, over all peers, to hide the step's fence.
const STEP_BYTES: u64 = 256 * KIB;
/// Few blocks must each be fast, so together they move this much in a step if that is more.
const ALL_STEPS_BYTES: u64 = 4096 * KIB;
/// Past this a block needs longer for its flagged words than for a fence, however fast the link.
pub const FLAGGED_BYTES_A_LANE: u64 = 32 * KIB;
/// A chunk is one message on the network, whose cost is hidden only by longer ones.
const FAR_SLOT_BYTES: u64 = 256 * KIB;
pub const SMALL_SLOT_BYTES: u32 = 32 << 10;
/// For the FIFOs of an all-to-all with every other rank, until their slots reach the least size.
const TRANSFER_BUDGET: u64 = 128 << 20;

/// What the ranks have agreed on.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    pub ranks: u32,
    /// The most ranks on any one host.
    pub most_near: u32,
    pub lanes: u32,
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

/// For the rank at `seat` among `near` ranks on a host.
pub fn geometry(seat: u32, near: u32, needs: Needs) -> Geometry {
    let peers = u64::from(needs.most_near.max(2) - 1);
    let affordable_lanes = MEMORY_BUDGET / (peers * (SLOTS_A_LANE + 2) * 4 * KIB);
    let lanes = needs.lanes.clamp(1, MAX_LANES).min(affordable_lanes as u32);
    let lane_budget = MEMORY_BUDGET / (peers * u64::from(lanes));
    let spans_hosts = needs.most_near < needs.ranks;
    let least = (STEP_BYTES / peers).min(64 * KIB);
    let usual = match (spans_hosts, needs.on_cpus) {
        (true, _) => (2 * STEP_BYTES / peers).min(FAR_SLOT_BYTES),
        (false, true) => least,
        (false, false) => (ALL_STEPS_BYTES / (peers * u64::from(lanes))).clamp(least, STEP_BYTES),
    };
    let collective = needs.slot(usual, lane_budget / SLOTS_A_LANE);
    // Across hosts the mailboxes carry headers alone.
    let flagged =
        if spans_hosts { 0 } else { (FLAGGED_BYTES_A_LANE / peers).next_multiple_of(KIB) };
    let mailbox_payload = (flagged as u32).min(collective / 4);
    let left = lane_budget - u64::from(SLOTS * collective + 8 * mailbox_payload);
    let transfer = needs.slot(64 * KIB, left / u64::from(SLOTS));
    Geometry { rank: seat, ranks: near, lanes, mailbox_payload, slot_bytes: [collective, transfer] }
}

/// Each class of traffic has far links of its own, so that a small call connects and pins little.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Class {
    Small,
    Bulk,
    Transfers,
}

/// By `Class`.
pub fn far_geometries(near: &Geometry, needs: Needs) -> [FarGeometry; 3] {
    let slot_bytes = near.slot_bytes[Traffic::Collectives as usize];
    let lanes = near.lanes.min((256 / needs.ranks).clamp(1, 4));
    let affordable = TRANSFER_BUDGET / u64::from(2 * SLOTS * lanes * needs.ranks);
    let transfer = needs.slot(FAR_SLOT_BYTES, affordable.max(16 * KIB));
    [
        FarGeometry { lanes: 1, slot_bytes: slot_bytes.min(SMALL_SLOT_BYTES) },
        FarGeometry { lanes: near.lanes, slot_bytes },
        FarGeometry { lanes, slot_bytes: transfer },
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inboxes_stay_within_64_mib() {
        for ranks in 1..=64 {
            for lanes in 0..=70 {
                for fifo_bytes in [None, Some(0), Some(5000), Some(4 << 20), Some(u64::MAX)] {
                    for all in [ranks, 2 * ranks] {
                        let needs = Needs {
                            ranks: all,
                            most_near: ranks,
                            lanes,
                            on_cpus: false,
                            fifo_bytes,
                        };
                        let geometry = geometry(0, ranks, needs);
                        let total = geometry.inbox_bytes() * u64::from(ranks - 1);
                        assert!(geometry.lanes >= 1 && total <= 64 << 20, "{geometry:?}");
                    }
                }
            }
        }
    }
}
