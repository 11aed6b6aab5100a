//! Shares a host's NICs among its ranks.

use super::pci::{Distance, PciDevice};

/// A NIC for each of `ranks`: one of its nearest, and of those the least used. `machine` has every
/// GPU, so that communicators with one rank a host do not all crowd onto the first NIC.
pub fn assign(
    ranks: &[Option<PciDevice>],
    machine: &[PciDevice],
    nics: &[Option<PciDevice>],
) -> Vec<usize> {
    let nearest = |gpu: Option<&PciDevice>| -> Vec<usize> {
        let distance = |nic: usize| Distance::between(gpu, nics[nic].as_ref());
        let least = (0..nics.len()).map(distance).min();
        (0..nics.len()).filter(|&nic| Some(distance(nic)) == least).collect()
    };
    let machine: Vec<_> = machine.iter().map(|gpu| (gpu, nearest(Some(gpu)))).collect();
    let mut choices: Vec<_> = ranks.iter().map(|gpu| nearest(gpu.as_ref())).enumerate().collect();
    // Those with the least choice go first.
    choices.sort_by_key(|(rank, nearest_nics)| (nearest_nics.len(), *rank));

    let (mut users, mut chosen) = (vec![0; nics.len()], vec![0; ranks.len()]);
    for (rank, nearest_nics) in choices {
        let mut sharers = machine.iter().filter(|gpu| gpu.1 == nearest_nics);
        let turn = sharers.position(|gpu| Some(gpu.0) == ranks[rank].as_ref()).unwrap_or(0);
        let in_turn = nearest_nics.iter().cycle().skip(turn).take(nearest_nics.len());
        if let Some(&nic) = in_turn.min_by_key(|&&nic| users[nic]) {
            users[nic] += 1;
            chosen[rank] = nic;
        }
    }
    chosen
}
