//! What the sizes of memory and of launches follow from, for each kind of device.
//!
//! The figures for AMD are **derived from published ones, and not measured**.

use serde::{Deserialize, Serialize};

use crate::kernel_abi::BLOCK_THREADS;

/// By default a communicator takes a quarter of its share of the GPU, so that several fit at once.
const COMMUNICATORS_AT_ONCE: u32 = 4;
/// The default, unless the links need more. Calls of middling size need these whatever the links.
const USUAL_CHANNELS: u32 = 32;
/// The same across hosts.
const USUAL_REMOTE_BLOCKS: u32 = 8;
/// The fewest compute units of a whole Instinct GPU, or of half an MI300X.
const LARGE_SHARE: u32 = 96;

/// A thread keeps eight packs of 16 bytes in flight.
const BLOCK_BYTES_IN_FLIGHT: f64 = BLOCK_THREADS as f64 * 128.0;
/// To load those, store them at a peer and hear back: a whole small all-reduce on 8 MI300X.
const ROUND_TRIP_MICROSECONDS: f64 = 5.4;
/// What one block sends, while it receives as much.
pub const BLOCK_BYTES_A_MICROSECOND: f64 = BLOCK_BYTES_IN_FLIGHT / ROUND_TRIP_MICROSECONDS / 2.0;

/// The bus bandwidth of one block in an all-reduce, if four share a channel. It was measured.
const NVIDIA_BLOCK_GIGABYTES_A_SECOND: u32 = 14;

/// Of all the ranks' devices together. The default is that of NVIDIA's GPUs and of the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hardware {
    /// The most threads in a wave.
    pub wave: u32,
    /// The fewest blocks that a rank may run.
    pub share: u32,
    /// What a GPU can send to all the others by xGMI; 0 if the ranks do not use it.
    pub xgmi_gigabytes_a_second: u32,
    pub block_gigabytes_a_second: u32,
    /// Whether LL is slower than Simple through host memory, as RCCL found on gfx12.
    pub has_slow_host_lines: bool,
}

impl Default for Hardware {
    fn default() -> Self {
        Self::of(None, u32::MAX, 0)
    }
}

impl Hardware {
    /// Of one rank, whose GPU has `xgmi_links` to the other ranks' GPUs.
    pub fn of(target: Option<&str>, share: u32, xgmi_links: u32) -> Self {
        let target = target.unwrap_or_default();
        let is_instinct = target.starts_with("gfx9");
        // Three quarters of the peak, which is what an MI300X reaches.
        let link_gigabytes_a_second = match target {
            "gfx950" => 57,
            "gfx942" => 48,
            "gfx90a" => 37,
            _ if is_instinct => 34,
            _ => 0,
        };
        Self {
            // As in `kernels-hip/platform_amd.h`.
            wave: if is_instinct { 64 } else { 32 },
            share,
            xgmi_gigabytes_a_second: xgmi_links.saturating_mul(link_gigabytes_a_second),
            block_gigabytes_a_second: match target.starts_with("gfx") {
                true => (BLOCK_BYTES_A_MICROSECOND / 1e3) as u32,
                false => NVIDIA_BLOCK_GIGABYTES_A_SECOND,
            },
            has_slow_host_lines: target.starts_with("gfx12"),
        }
    }

    /// What suits both.
    pub fn and(self, other: Self) -> Self {
        let [ours, theirs] = [self, other].map(|it| it.xgmi_gigabytes_a_second);
        Self {
            wave: self.wave.max(other.wave),
            share: self.share.min(other.share),
            xgmi_gigabytes_a_second: ours.min(theirs),
            block_gigabytes_a_second: self
                .block_gigabytes_a_second
                .min(other.block_gigabytes_a_second),
            has_slow_host_lines: self.has_slow_host_lines || other.has_slow_host_lines,
        }
    }

    pub fn has_xgmi(self) -> bool {
        self.xgmi_gigabytes_a_second > 0
    }

    /// Whether the GPUs are worth large inboxes, which small partitions are not.
    pub fn is_large(self) -> bool {
        self.has_xgmi() && self.has_large_share()
    }

    pub fn has_large_share(self) -> bool {
        self.share >= LARGE_SHARE
    }

    /// How many channels a communicator of GPUs on one host would like, if nothing is set.
    pub fn usual_channels(self) -> u32 {
        let rate = 1e3 * f64::from(self.xgmi_gigabytes_a_second);
        let for_links = (rate / BLOCK_BYTES_A_MICROSECOND).ceil() as u32;
        self.within_share(for_links.max(USUAL_CHANNELS))
    }

    /// The same for the first communicator of so many `ranks` that share a GPU: it takes what the later
    /// ones leave. Kernels wait for good only if those of all ranks but one can fill the GPU.
    pub fn channels_of_first(self, ranks: u32) -> u32 {
        let usual = self.usual_channels();
        let Some(room) = (self.share.saturating_mul(ranks) - 1).checked_div(ranks - 1) else {
            return usual;
        };
        let left = room.saturating_sub((COMMUNICATORS_AT_ONCE - 1) * usual).min(self.share);
        usual.max(1 << left.max(1).ilog2())
    }

    /// The same across hosts, where the NICs of a host's ranks together carry so much. The bus
    /// bandwidth can be as high as that, and every rank must move it.
    pub fn usual_blocks_across_hosts(self, gigabytes_a_second: u32) -> u32 {
        let for_nics = gigabytes_a_second / self.block_gigabytes_a_second + 1;
        self.within_share(for_nics.next_multiple_of(USUAL_REMOTE_BLOCKS))
    }

    /// How many blocks fill a link of this rate, in both directions.
    pub fn blocks_for(self, gigabytes_a_second: f64) -> u32 {
        (gigabytes_a_second / f64::from(self.block_gigabytes_a_second)).ceil() as u32
    }

    fn within_share(self, blocks: u32) -> u32 {
        (self.share / COMMUNICATORS_AT_ONCE).clamp(1, blocks)
    }
}

#[test]
fn on_a_shared_gpu_the_first_communicator_leaves_room_for_three_more() {
    for (ranks, channels) in [(1, 32), (2, 64), (3, 32), (4, 16), (8, 4), (16, 2)] {
        let hardware = Hardware::of(Some("sm_90"), 132 / ranks, 0);
        assert_eq!(hardware.channels_of_first(ranks), channels, "{ranks} ranks");
        assert!((ranks - 1) * (channels + 3 * hardware.usual_channels()) < 132);
    }
}

#[test]
fn the_blocks_outrun_the_nics() {
    for (target, units, nics, blocks) in [
        ("sm_90", 132, 400, 32),
        ("sm_90", 132, 50, 8),
        ("gfx942", 304, 400, 72),
        ("gfx942", 304, 50, 16),
        ("gfx90a", 110, 100, 24),
    ] {
        let hardware = Hardware::of(Some(target), units, 7);
        assert_eq!(hardware.usual_blocks_across_hosts(nics), blocks, "{target}, {nics} GB/s");
        assert!(blocks * hardware.block_gigabytes_a_second > nics);
    }
}
