//! What calls cost. Selection and `ncclGroupSimulateEnd` both use this one model.

use serde::{Deserialize, Serialize};

use super::geometry::{ByClass, Class, LL_BYTES_A_CHANNEL};
use crate::kernel_abi::{P2pOp, Protocol};

const KIB: f64 = 1024.0;

/// The kind of link that joins a host's devices, slowest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Fabric {
    Cpu,
    Pcie,
    #[default]
    Xgmi,
    NvLink,
}

/// How long one call takes, in microseconds.
#[derive(Clone, Copy, Debug)]
pub struct Cost {
    /// For its trips, and for the bytes on its busiest link. Algorithms are compared by this.
    pub transfer: f64,
    /// The protocol that suits it, and what that adds to tell the receiver that data has arrived.
    pub protocol: Protocol,
    pub signalling: f64,
}

/// Every figure that the choice of an algorithm and a protocol rests on. All ranks have the same.
#[derive(Clone, Copy, Debug)]
pub struct Costs {
    pub launch_microseconds: f64,
    /// Of a link within a host.
    pub link_microseconds_a_byte: f64,
    /// Whether a device reaches all its peers through one port, and not by a link each.
    pub shares_port: bool,
    /// One more trip is worth it if it takes more than this many bytes off the busiest link.
    pub trip_bytes: f64,
    /// What Simple's fence and counter add to a trip, as the bytes that a link carries meanwhile.
    pub fence_bytes: f64,
    /// The most that one channel should send by LL in a trip.
    pub ll_bytes_a_channel: u64,
    /// Of a call's count, past which the direct shortcut is faster than LL: a word for each thread
    /// that has no other duty.
    pub short_direct_bytes_a_channel: u64,
    /// On two ranks both all-reduces load the link alike, but one-shot reads and stages more
    /// memory. Past this size that makes it the slower.
    pub one_shot_all_reduce_bytes: u64,
    /// How much longer a short call's byte takes to stage than to cross a link. It is not measured,
    /// but set so that calls are direct from 64 KiB.
    pub staging_factor: f64,
    pub network_microseconds_a_byte: f64,
    /// A trip takes longer on several channels than on one.
    pub network_trip_microseconds: ByClass<f64>,
    /// What the proxy spends on a message.
    pub message_microseconds: f64,
    /// The least that a step of a schedule takes, however short its chunk.
    pub step_microseconds: f64,
}

impl Costs {
    /// The latencies were measured on an H100. The rates are the vendors' published figures, so
    /// every fabric but NVLink is **derived, and not measured**, and so is the network.
    pub fn of(fabric: Fabric) -> Self {
        let (gigabytes_a_second, shares_port, trip_bytes, fence_bytes) = match fabric {
            // Fences are cheap and threads few, so LL pays only for tiny calls.
            Fabric::Cpu => (10.0, false, 32.0 * KIB, 128.0),
            // Generation 4, 16 lanes.
            Fabric::Pcie => (25.0, true, 20.0 * KIB, 64.0 * KIB),
            // MI300X.
            Fabric::Xgmi => (45.0, false, 32.0 * KIB, 128.0 * KIB),
            // H100.
            Fabric::NvLink => (450.0, true, 448.0 * KIB, 1344.0 * KIB),
        };
        Self {
            launch_microseconds: 4.0,
            link_microseconds_a_byte: 1e-3 / gigabytes_a_second,
            shares_port,
            trip_bytes,
            fence_bytes,
            ll_bytes_a_channel: LL_BYTES_A_CHANNEL,
            short_direct_bytes_a_channel: 3584,
            one_shot_all_reduce_bytes: 4 << 20,
            staging_factor: if fabric == Fabric::NvLink { 14.0 } else { 1.0 },
            // 400 Gb/s.
            network_microseconds_a_byte: 1e-3 / 50.0,
            network_trip_microseconds: [8.0, 10.0, 10.0, 10.0, 8.0],
            message_microseconds: 0.4,
            step_microseconds: 2.5,
        }
    }

    /// Trips within a host, which together put `bytes` on the busiest link.
    pub fn local(&self, trips: usize, bytes: f64, protocol: Protocol) -> Cost {
        let signalling_bytes = match protocol {
            // Its flags double the bytes.
            Protocol::Ll => bytes,
            Protocol::Simple => trips as f64 * self.fence_bytes,
        };
        let transfer = (trips as f64 * self.trip_bytes + bytes) * self.link_microseconds_a_byte;
        Cost { transfer, protocol, signalling: signalling_bytes * self.link_microseconds_a_byte }
    }

    /// Whether to stage `bytes` costs as much as a direct call's two more trips: the request for
    /// each read, and the last round.
    pub fn favours_direct(&self, bytes: u64) -> bool {
        bytes as f64 * self.staging_factor >= 2.0 * self.trip_bytes
    }

    /// Trips between hosts, which together put `bytes` on the busiest port.
    pub fn remote(&self, trips: usize, bytes: f64, class: Class) -> Cost {
        let latency = trips as f64 * self.network_trip_microseconds[class as usize];
        let transfer = latency + bytes * self.network_microseconds_a_byte;
        Cost { transfer, protocol: Protocol::Simple, signalling: 0.0 }
    }

    /// One trip, with a message of `bytes` to each of `peers`.
    pub fn fan_out(&self, peers: usize, bytes: f64, class: Class) -> Cost {
        let least = self.message_microseconds / self.network_microseconds_a_byte;
        self.remote(1, peers as f64 * bytes.max(least), class)
    }

    /// The same as `remote`, where a channel takes `steps` more while the bytes travel.
    pub fn pipelined(&self, trips: usize, bytes: f64, class: Class, steps: usize) -> Cost {
        let least = steps as f64 * self.step_microseconds / self.network_microseconds_a_byte;
        self.remote(trips, bytes.max(least), class)
    }

    /// The microseconds of a launch. Its collectives, which take `collectives` together, overlap
    /// with its sends and receives, and so do those on different ports. `local` is sorted by port.
    pub fn launch(&self, collectives: f64, local: &[P2pOp], remote: &[P2pOp]) -> f64 {
        let bytes = |ops: &[P2pOp]| ops.iter().map(|op| op.bytes as f64).sum();
        let ports = local.chunk_by(|a, b| a.port == b.port);
        let local = ports.map(|ops| self.local(1, bytes(ops), Protocol::Simple));
        let remote = self.remote(remote.len().min(1), bytes(remote), Class::P2p);
        let longest = local.chain([remote]).map(Cost::total).fold(collectives, f64::max);
        self.launch_microseconds + longest
    }
}

impl Cost {
    pub fn total(self) -> f64 {
        self.transfer + self.signalling
    }
}
