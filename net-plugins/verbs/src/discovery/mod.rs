//! What this host has: ports, their GIDs, and the means of GPUDirect.

#![forbid(unsafe_code)]

pub mod gid;
pub mod gpu_direct;
mod sysfs;
#[cfg(test)]
mod tests;

pub use sysfs::{DEVICES, Gid, LinkLayer, SysfsPort, ports};

use crate::settings::Settings;

/// The port's kind, or why it is not to be used.
pub fn admit(port: &SysfsPort, settings: &Settings) -> Result<LinkLayer, String> {
    if settings.disabled {
        return Err("NCCL_IB_DISABLE=1".into());
    }
    if !settings.ports.admits(&port.device, port.number) {
        return Err("NCCL_IB_HCA leaves it out".into());
    }
    let layer = port.layer.ok_or("it is neither InfiniBand nor RoCE, and needs a net plugin")?;
    if !port.is_active() {
        return Err(format!("it is {}; check its cable, interface and switch", port.state));
    }
    Ok(layer)
}

/// The ports that a connection on `own` holds: that one, then spares of its kind, nearest first.
/// Identical hosts give identical lists, so both ends' spares lie on the same rail.
pub fn rails(ports: &[&SysfsPort], own: usize, count: usize) -> Vec<usize> {
    let shared_path = |other: &SysfsPort| match (&ports[own].pci_path, &other.pci_path) {
        (Some(a), Some(b)) => a.iter().zip(b).take_while(|(a, b)| a == b).count(),
        _ => 0,
    };
    let mut spares: Vec<usize> = (own + 1..ports.len()).chain(0..own).collect();
    spares.retain(|&spare| ports[spare].layer == ports[own].layer);
    // A slower port is likely to be on another network.
    spares.sort_by_key(|&spare| {
        (ports[spare].megabits != ports[own].megabits, std::cmp::Reverse(shared_path(ports[spare])))
    });
    std::iter::once(own).chain(spares).take(count).collect()
}
