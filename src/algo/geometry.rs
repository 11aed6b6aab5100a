//! How many channels a communicator has, and how large their FIFOs are.

use serde::{Deserialize, Serialize};

use super::chunks::LINE_BYTES;
use super::hardware::BLOCK_BYTES_A_MICROSECOND;
use super::host_tree::HostTree;
use super::{Hardware, Placement};
use crate::kernel_abi::{Geometry, MAX_CHANNELS, RemoteGeometry, SLOTS, Traffic};

const KIB: u64 = 1 << 10;
/// For all of a rank's inboxes; with their rounding to pages they stay within 64 MiB.
const MEMORY_BUDGET: u64 = 59 << 20;
/// The same with that rounding, for large Instinct GPUs on one host.
const LARGE_MEMORY_BUDGET: u64 = 256 << 20;
/// On xGMI, a step ends with a write-back of the L2 cache and a counter.
const WRITE_BACK_MICROSECONDS: f64 = 3.0;
/// A step there should last as long as this many of those.
const WRITE_BACKS_A_STEP: f64 = 40.0;
/// The blocks that fill one xGMI link. Where memory is short, sends get no more channels.
const LEAST_P2P_CHANNELS: u32 = 8;
/// The limit where more channels mean smaller slots.
const MOST_PLAIN_CHANNELS: u32 = 64;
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
const SMALL_SLOT_BYTES: u32 = 32 << 10;
/// Across hosts a few channels with long slots serve any number of blocks.
const CHANNELS_ACROSS_HOSTS: u32 = 8;
/// Of those, collectives use this many, since each is a connection for every remote link.
const BULK_CHANNELS: u32 = 4;
/// Hosts of so many ranks use all, since each rank then moves many times what its NIC does.
const RANKS_FOR_ALL_CHANNELS: u32 = 4;
/// For the FIFOs of large calls with all of a rank's peers on the tree.
const BULK_BUDGET: u64 = 128 << 20;
/// For all of those channels.
const MOST_SCRATCH_BYTES: u32 = 32 << 20;
/// For the FIFOs of an all-to-all with every other rank, until their slots reach the least size.
const P2P_BUDGET: u64 = 128 << 20;
/// The connections of one link for sends. Over TCP each may have a thread.
const P2P_CHANNELS: u32 = 4;
/// An all-to-all has about so many of those each way, until there is one for each rank.
const POOLED_CHANNELS_IN_ALL: u32 = 256;

/// What the ranks have agreed on.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    pub ranks: u32,
    /// The most ranks on any one host.
    pub most_local: u32,
    pub channels: u32,
    /// A core's cache sets the size of a slot there.
    pub on_cpus: bool,
    pub hardware: Hardware,
    /// The size of one FIFO, if the user chose it.
    pub fifo_bytes: Option<u64>,
}

impl Needs {
    fn peers(&self) -> u64 {
        u64::from(self.most_local.max(2) - 1)
    }

    fn spans_hosts(&self) -> bool {
        self.most_local < self.ranks
    }

    fn slot(&self, default: u64, most: u64) -> u32 {
        let wanted = self.fifo_bytes.map_or(default, |bytes| bytes / u64::from(SLOTS));
        1 << wanted.min(most).clamp(KIB, 1024 * KIB).ilog2()
    }
}

/// How many channels a communicator asks for, if it may run `blocks`.
pub fn channels_for(blocks: u32, placement: &Placement) -> u32 {
    if placement.spans_hosts() { blocks.min(CHANNELS_ACROSS_HOSTS) } else { blocks }
}

/// For the rank at `local_rank` among `local` ranks on a host.
///
/// On xGMI the slots follow from the usual number of channels. More channels take nothing from
/// them or from sends, and are had only as far as memory allows.
pub fn geometry(local_rank: u32, local: u32, needs: Needs) -> Geometry {
    let usual = needs.channels.clamp(1, needs.hardware.usual_channels());
    let sizes = if needs.hardware.has_xgmi() {
        let is_large = needs.hardware.is_large() && !needs.spans_hosts();
        let slots = if is_large { large(usual, needs) } else { plain(usual, needs) };
        let small_budget = MEMORY_BUDGET.max(needs.peers() * slots.inbox_bytes());
        let inbox_bytes = if is_large { LARGE_MEMORY_BUDGET } else { small_budget } / needs.peers();
        let usual = widest(slots, usual, LEAST_P2P_CHANNELS, inbox_bytes);
        widest(slots, needs.channels, usual.p2p_fifos(), inbox_bytes)
    } else {
        plain(needs.channels, needs)
    };
    Geometry { rank: local_rank, ranks: local, ..sizes }
}

/// With these slots, the most channels that fit in an inbox, and then the most FIFOs for sends.
fn widest(slots: Geometry, channels: u32, least_p2p: u32, inbox_bytes: u64) -> Geometry {
    let p2p = (0..=MAX_CHANNELS.ilog2()).rev().map(|it| 1 << it).filter(|&it| it >= least_p2p);
    let with = |channels| {
        p2p.clone().map(move |p2p_channels| Geometry { channels, p2p_channels, ..slots })
    };
    let mut all = (1..=channels.min(MAX_CHANNELS)).rev().flat_map(with);
    all.find(|it| it.inbox_bytes() <= inbox_bytes).unwrap_or(Geometry { channels: 1, ..slots })
}

/// Slots that hide the write-back. `NCCL_BUFFSIZE` makes them larger only while `channels` fit.
fn large(channels: u32, needs: Needs) -> Geometry {
    let step = (BLOCK_BYTES_A_MICROSECOND * WRITE_BACK_MICROSECONDS * WRITE_BACKS_A_STEP) as u64;
    let usual = (step / needs.peers()).next_power_of_two().clamp(128 * KIB, 512 * KIB);
    // Each channel has a FIFO and LL buffers, but only some have a p2p FIFO.
    let slots = u64::from((SLOTS + 2) * channels + SLOTS * LEAST_P2P_CHANNELS);
    let collective = needs.slot(usual, usual.max(LARGE_MEMORY_BUDGET / needs.peers() / slots));
    let slot_bytes = [collective, collective.min(256 << 10)];
    let ll_buffer_payload = ll_buffer_payload(collective, needs);
    Geometry { ll_buffer_payload, slot_bytes, ..plain(channels, needs) }
}

fn ll_buffer_payload(slot_bytes: u32, needs: Needs) -> u32 {
    let bytes = (LL_BYTES_A_CHANNEL / needs.peers()).next_multiple_of(KIB) as u32;
    // Across hosts the LL buffers carry headers alone.
    if needs.spans_hosts() { 0 } else { bytes.min(slot_bytes / 4) }
}

/// Shares the memory among the channels.
fn plain(channels: u32, needs: Needs) -> Geometry {
    let peers = needs.peers();
    let affordable_channels = MEMORY_BUDGET / (peers * (SLOTS_A_CHANNEL + 2) * 4 * KIB);
    let channels = channels.clamp(1, MOST_PLAIN_CHANNELS).min(affordable_channels as u32);
    // Across hosts many blocks share each slot, and a step must be long enough to hide their meeting.
    let is_large = needs.spans_hosts() && !needs.on_cpus && needs.hardware.has_large_share();
    let budget = if is_large { 2 * MEMORY_BUDGET } else { MEMORY_BUDGET };
    let channel_budget = budget / (peers * u64::from(channels));
    let least = (STEP_BYTES / peers).min(64 * KIB);
    let usual = match (needs.spans_hosts(), needs.on_cpus) {
        (true, true) => (2 * STEP_BYTES / peers).min(REMOTE_SLOT_BYTES),
        (true, false) => REMOTE_SLOT_BYTES,
        (false, true) => least,
        (false, false) => (ALL_STEPS_BYTES / (peers * u64::from(channels))).max(least),
    };
    let collective = needs.slot(usual, channel_budget / SLOTS_A_CHANNEL);
    let ll_buffer_payload = ll_buffer_payload(collective, needs);
    let left = channel_budget - u64::from(SLOTS * collective + 8 * ll_buffer_payload);
    let p2p = needs.slot(64 * KIB, left / u64::from(SLOTS));
    let (slot_bytes, p2p_channels) = ([collective, p2p], MAX_CHANNELS);
    Geometry { rank: 0, ranks: 0, channels, ll_buffer_payload, slot_bytes, p2p_channels }
}

/// Each class of traffic has its own remote links, so that a small call connects and pins little.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Class {
    Small,
    Bulk,
    /// Short sends, and the first chunk of long ones.
    P2p,
    /// The rest of those. These links have no slots of their own.
    Pooled,
    /// Small all-to-alls.
    Rail,
}

impl Class {
    pub const ALL: [Self; 5] = [Self::Small, Self::Bulk, Self::P2p, Self::Pooled, Self::Rail];

    pub fn traffic(self) -> Traffic {
        if matches!(self, Self::P2p | Self::Pooled) { Traffic::P2p } else { Traffic::Collectives }
    }
}

pub type ByClass<T> = [T; Class::ALL.len()];

fn bulk_channels(local: &Geometry, most_local: u32) -> u32 {
    let most =
        if most_local < RANKS_FOR_ALL_CHANNELS { BULK_CHANNELS } else { CHANNELS_ACROSS_HOSTS };
    local.channels.min(most)
}

pub fn remote_geometries(
    local: &Geometry,
    needs: Needs,
    tree: &HostTree,
) -> ByClass<RemoteGeometry> {
    let slot_bytes = local.slot_bytes[Traffic::Collectives as usize];
    let slot_within = |budget: u64, channels: u32, peers: u32| {
        let affordable = budget / u64::from(2 * SLOTS * channels * peers);
        needs.slot(REMOTE_SLOT_BYTES, affordable.max(16 * KIB))
    };
    // On one host, rings take their sizes from the bulk class.
    let mut bulk = RemoteGeometry { channels: local.channels, slot_bytes };
    if needs.spans_hosts() {
        bulk.channels = bulk_channels(local, needs.most_local);
        bulk.slot_bytes = slot_within(BULK_BUDGET, bulk.channels, tree.peers() as u32);
    }
    let channels_within =
        |all: u32| 1 << local.channels.min((all / needs.ranks).clamp(1, P2P_CHANNELS)).ilog2();
    // Channels are given up before slots shrink.
    let channels =
        channels_within((P2P_BUDGET / (2 * u64::from(SLOTS) * REMOTE_SLOT_BYTES)) as u32);
    let p2p =
        RemoteGeometry { channels, slot_bytes: slot_within(P2P_BUDGET, channels, needs.ranks) };
    let pooled = RemoteGeometry {
        channels: channels_within(POOLED_CHANNELS_IN_ALL),
        slot_bytes: needs.slot(REMOTE_SLOT_BYTES, REMOTE_SLOT_BYTES),
    };
    let small = RemoteGeometry { channels: 1, slot_bytes: slot_bytes.min(SMALL_SLOT_BYTES) };
    [small, bulk, p2p, pooled, small]
}

/// How many of a channel's chunks are between their first step and their last, on a tree.
pub fn chunks_on_the_way(placement: &Placement) -> usize {
    2 * placement.tree().radices().len() + 2
}

/// A reduce-scatter holds about two slots for each member of a group. On irregular hosts it holds
/// every rail's chunks instead, and takes all that it can get.
pub fn scratch_bytes(local: &Geometry, placement: &Placement) -> u32 {
    let members: usize = placement.tree().radices().iter().sum();
    let slots = if placement.is_regular() { (2 * members as u32).max(16) } else { 64 };
    let least = chunks_on_the_way(placement) * placement.rails() * LINE_BYTES as usize;
    let most =
        MOST_SCRATCH_BYTES / bulk_channels(local, placement.most_local() as u32).max(BULK_CHANNELS);
    (slots * local.slot_bytes[Traffic::Collectives as usize]).clamp(least as u32, most)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIFO_BYTES: [Option<u64>; 5] = [None, Some(0), Some(5000), Some(4 << 20), Some(u64::MAX)];

    /// Of GPUs that have a link to each other.
    fn needs(target: &str, units: u32, ranks: u32, channels: Option<u32>) -> Needs {
        let hardware = Hardware::of(Some(target), units, ranks - 1);
        let channels = channels.unwrap_or(hardware.usual_channels()).min(units);
        Needs { ranks, most_local: ranks, channels, on_cpus: false, hardware, fifo_bytes: None }
    }

    /// The channels, those of them that one send may use, the two slots in KiB, and all in MiB.
    fn sizes(needs: Needs) -> [u32; 5] {
        let it = geometry(0, needs.most_local, needs);
        let total = (needs.peers() * it.inbox_bytes()).div_ceil(1 << 20) as u32;
        [it.channels, it.p2p_fifos(), it.slot_bytes[0] >> 10, it.slot_bytes[1] >> 10, total]
    }

    #[test]
    fn inboxes_stay_within_64_mib_or_256_on_large_instinct_gpus_or_128_across_hosts() {
        for (target, units, mib) in [("sm_90", 132, 64), ("gfx942", 76, 64), ("gfx942", 304, 256)] {
            for (ranks, channels) in (1..=64).flat_map(|n| (0..=132).map(move |it| (n, it))) {
                for fifo_bytes in FIFO_BYTES {
                    for (all, mib) in [(ranks, mib), (2 * ranks, if units < 96 { 64 } else { 128 })]
                    {
                        let needs = needs(target, units, ranks, Some(channels));
                        let geometry =
                            geometry(0, ranks, Needs { ranks: all, fifo_bytes, ..needs });
                        let total = geometry.inbox_bytes() * u64::from(ranks - 1);
                        assert!(geometry.channels >= 1 && total <= mib << 20, "{geometry:?}");
                    }
                }
            }
        }
    }

    #[test]
    fn each_kind_of_gpu_gets_the_documented_sizes() {
        for (target, units, ranks, channels, wanted) in [
            ("gfx942", 304, 8, None, [56, 8, 128, 128, 240]),
            ("gfx942", 304, 8, Some(112), [60, 8, 128, 128, 256]),
            ("gfx942", 304, 4, None, [32, 32, 256, 256, 201]),
            ("gfx942", 304, 4, Some(112), [49, 32, 256, 256, 256]),
            ("gfx942", 304, 2, None, [32, 32, 512, 256, 105]),
            ("gfx942", 304, 2, Some(112), [99, 32, 512, 256, 255]),
            ("gfx950", 256, 8, None, [60, 8, 128, 128, 256]),
            ("gfx90a", 110, 8, None, [27, 27, 128, 128, 197]),
            ("gfx942", 38, 8, None, [9, 9, 64, 64, 35]),
            ("gfx942", 38, 8, Some(112), [15, 15, 64, 64, 57]),
            ("gfx942", 38, 64, None, [9, 9, 4, 16, 52]),
            ("gfx942", 8, 2, None, [2, 2, 1024, 64, 10]),
            ("gfx1100", 48, 4, None, [12, 12, 64, 64, 22]),
            ("sm_90", 132, 8, None, [32, 32, 32, 16, 52]),
            ("sm_90", 132, 8, Some(112), [64, 64, 16, 8, 57]),
        ] {
            let needs = needs(target, units, ranks, channels);
            assert_eq!(sizes(needs), wanted, "{needs:?}");
        }
    }

    #[test]
    fn more_channels_never_shrink_the_slots_on_xgmi() {
        for (units, ranks) in
            [8, 38, 110, 304].into_iter().flat_map(|n| (2..=64).map(move |it| (n, it)))
        {
            for (all, fifo_bytes) in
                [ranks, 2 * ranks].into_iter().flat_map(|n| FIFO_BYTES.map(|it| (n, it)))
            {
                let needs = Needs { ranks: all, fifo_bytes, ..needs("gfx942", units, ranks, None) };
                let placement = Placement::new((0..all).map(|rank| rank / ranks));
                let blocks = match needs.spans_hosts() {
                    true => needs.hardware.usual_blocks_across_hosts(400),
                    false => needs.hardware.usual_channels(),
                };
                let [usual, more] = [blocks, 112].map(|blocks| {
                    sizes(Needs { channels: channels_for(blocks, &placement), ..needs })
                });
                assert!(
                    more[0] >= usual[0] && more[1] >= usual[1] && more[2..4] == usual[2..4],
                    "{needs:?}"
                );
            }
        }
    }
}
