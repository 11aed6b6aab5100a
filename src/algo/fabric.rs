//! What bytes and trips cost between the ranks of a host.

use serde::{Deserialize, Serialize};

const KIB: u64 = 1 << 10;

/// The kind of link that joins a host's devices, slowest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Fabric {
    Cpu,
    Pcie,
    #[default]
    Xgmi,
    NvLink,
}

/// Latencies, as the bytes that a link would carry in that time.
pub struct Costs {
    /// Whether a device reaches all its peers through one port, and not by a link each.
    pub shares_port: bool,
    /// One more trip with flags in the data, which double the bytes: about 1.5 µs.
    pub trip_bytes: u64,
    /// What a FIFO's fence and counter add to a trip: about 2.5 µs.
    pub fence_bytes: u64,
}

impl Fabric {
    /// The latencies were measured on an H100. The rates are the vendors' published figures, so
    /// every row but the last is **derived, and not measured**.
    pub fn costs(self) -> Costs {
        let (shares_port, trip_bytes, fence_bytes) = match self {
            // Fences are cheap and threads few, so the flag in the data pays only when tiny.
            Self::Cpu => (false, 32 * KIB, 128),
            // Generation 4, 16 channels: 25 GB/s.
            Self::Pcie => (true, 20 * KIB, 64 * KIB),
            // MI300X: 45 GB/s a link.
            Self::Xgmi => (false, 32 * KIB, 128 * KIB),
            // H100: 450 GB/s a port.
            Self::NvLink => (true, 256 * KIB, 1024 * KIB),
        };
        Costs { shares_port, trip_bytes, fence_bytes }
    }
}
