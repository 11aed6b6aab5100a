//! What the hosts of a cluster conclude from the links between their own GPUs.

use crate::algo::{HostRings, MAX_HOST_RINGS, Placement};
use crate::control::Tree;
use crate::error::Result;
use crate::log;
use crate::topo::{GpuId, Topology};

/// The peak of one xGMI link, in which the topology counts, as a NIC's rate is its peak.
const LINK_GIGABYTES_A_SECOND: f64 = 50.0;

/// Collective. The first rank of each host chooses for it, since the others may see another sysfs.
/// `nic_rate` is what the NICs of the host's `gpus` carry, in GB/s.
pub fn agree_on_rings(
    tree: &mut Tree,
    placement: &Placement,
    topology: &Topology,
    (gpus, nic_rate): (&[GpuId], u32),
) -> Result<HostRings> {
    let first = usize::from(placement.members(placement.local_rank_of(tree.rank).0)[0]);
    let mut rings = if tree.rank == first { topology.rings(gpus) } else { Vec::new() };
    rings.truncate(MAX_HOST_RINGS);
    let own = (!rings.is_empty()).then(|| {
        let [mesh, on_rings] = topology.mesh_and_rings(gpus, &rings);
        HostRings::new(rings, [mesh, on_rings, f64::from(nic_rate) / LINK_GIGABYTES_A_SECOND])
    });
    let chosen = tree.all_gather(own)?.swap_remove(first).unwrap_or_default();
    if tree.rank == first && !chosen.rings().is_empty() {
        let calls = if chosen.reduces() { "calls" } else { "copies" };
        let rings = name_rings(chosen.rings());
        log::info!(
            Init,
            "rank {first}: this host's GPUs are no full mesh, so large {calls} take the rings {rings}"
        );
    }
    Ok(chosen)
}

/// As the log shows them: `0 -> 1 -> 2, 0 -> 2 -> 1`.
pub fn name_rings(rings: &[Vec<usize>]) -> String {
    let name = |ring: &Vec<_>| Vec::from_iter(ring.iter().map(ToString::to_string)).join(" -> ");
    Vec::from_iter(rings.iter().map(name)).join(", ")
}
