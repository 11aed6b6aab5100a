//! A rough model of how long a launch takes, for callers that schedule by it.

use crate::kernel_abi::{Collective, P2pOp, Peers, Protocol, TemplateStep};

const LAUNCH_MICROSECONDS: f64 = 4.0;
const LL_TRIP_MICROSECONDS: f64 = 1.5;
const FIFO_TRIP_MICROSECONDS: f64 = 4.0;
/// A tree over a few hosts, and a 400 Gb/s port.
const ROUTE_MICROSECONDS: f64 = 25.0;
const PORT_BYTES_A_MICROSECOND: f64 = 50e3;
/// One xGMI link of an MI300X, by AMD's published figure.
const LINK_BYTES_A_MICROSECOND: f64 = 45e3;

/// A template takes one trip or two, and each puts one part on every link.
pub fn microseconds(collectives: &[Collective], transfers: &[P2pOp], remote: &[P2pOp]) -> f64 {
    let collective = |op: &Collective| {
        if op.step_count == 0 {
            return ROUTE_MICROSECONDS + 2.0 * op.total_bytes as f64 / PORT_BYTES_A_MICROSECOND;
        }
        let relays = |step: &TemplateStep| step.stage == 1 && step.to != Peers::Nobody;
        let trips = if op.steps.iter().any(relays) { 2.0 } else { 1.0 };
        let bytes = op.part_bytes as f64 / LINK_BYTES_A_MICROSECOND;
        match op.protocol {
            Protocol::Ll => trips * (LL_TRIP_MICROSECONDS + 2.0 * bytes),
            Protocol::Simple => trips * (FIFO_TRIP_MICROSECONDS + bytes),
        }
    };
    // Transfers on different ports overlap, and the list is sorted by port.
    let port = |list: &[P2pOp]| {
        FIFO_TRIP_MICROSECONDS
            + list.iter().map(|transfer| transfer.bytes as f64).sum::<f64>()
                / LINK_BYTES_A_MICROSECOND
    };
    let busiest_port = transfers.chunk_by(|a, b| a.port == b.port).map(port).fold(0.0, f64::max);
    let remote_bytes = remote.iter().map(|transfer| transfer.bytes as f64).sum::<f64>();
    let transfers = busiest_port.max(remote_bytes / PORT_BYTES_A_MICROSECOND);
    LAUNCH_MICROSECONDS + collectives.iter().map(collective).sum::<f64>().max(transfers)
}
