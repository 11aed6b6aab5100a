//! What this host has: ports, their GIDs, and the means of GPUDirect.

#![forbid(unsafe_code)]

pub mod gid;
pub mod gpu_direct;
mod sysfs;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;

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

/// Every port, as a connection on `own` prefers them: that one, then those of its kind and speed,
/// nearest first.
pub fn preference(ports: &[&SysfsPort], own: usize) -> Vec<usize> {
    let shared_path = |other: &SysfsPort| match (&ports[own].pci_path, &other.pci_path) {
        (Some(a), Some(b)) => a.iter().zip(b).take_while(|(a, b)| a == b).count(),
        _ => 0,
    };
    let mut others: Vec<usize> = (own + 1..ports.len()).chain(0..own).collect();
    // A slower port is likely to be on another network.
    others.sort_by_key(|&other| {
        let (own, other) = (ports[own], ports[other]);
        (other.layer != own.layer, other.megabits != own.megabits, Reverse(shared_path(other)))
    });
    std::iter::once(own).chain(others).collect()
}

/// Whether they are of one PCI function, or of functions of one device.
pub fn are_on_one_card(a: &SysfsPort, b: &SysfsPort) -> bool {
    // The folder is named as 0000:3b:00.1, with the function last.
    let card = |port: &SysfsPort| {
        let path = port.pci_path.as_ref()?;
        path.extension().map(|_| path.with_extension(""))
    };
    card(a).is_some_and(|it| Some(it) == card(b))
}
