//! The host's ports in plain terms, for `oxccl doctor`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use oxccl_net::{GpuDirect, Host};

use crate::discovery::{Gid, LinkLayer};
use crate::fabric::open_ports;
use crate::settings::Settings;

#[derive(Clone, Debug)]
pub struct PortReport {
    /// As `device:port`.
    pub name: String,
    /// "InfiniBand", "RoCE" or "other".
    pub link_layer: &'static str,
    /// As the kernel words it: "ACTIVE", "DOWN"...
    pub state: String,
    pub megabits: Option<u32>,
    pub pci_path: Option<PathBuf>,
    /// The entries that are in use.
    pub gids: Vec<Gid>,
    /// How the transport would use the port, or why it would not, with the remedy.
    pub usable: Result<PortUse, String>,
}

#[derive(Clone, Debug)]
pub struct PortUse {
    pub gid: Gid,
    pub gpu_direct: GpuDirect,
}

/// Every RDMA port of this host, and what [`crate::open`] would make of it.
pub fn describe(host: Arc<dyn Host>, sysfs_root: &Path) -> Vec<PortReport> {
    let ports = open_ports(&Settings::read(&*host), sysfs_root).into_iter();
    let reports = ports.map(|(port, opened)| PortReport {
        name: port.name(),
        link_layer: port.layer.map_or("other", LinkLayer::name),
        gids: port.gids(),
        usable: opened.map(|port| PortUse { gid: port.first_gid, gpu_direct: port.gpu_direct }),
        state: port.state,
        megabits: port.megabits,
        pci_path: port.pci_path,
    });
    reports.collect()
}
