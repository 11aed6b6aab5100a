//! The machine as sysfs shows it: the links between its GPUs, and how near its NICs are.

#![forbid(unsafe_code)]

#[cfg(test)]
pub mod fixtures;
mod kfd;
mod nics;
mod pci;
mod rings;
pub mod sysfs;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};

use self::kfd::KfdGpus;
pub use self::pci::{Distance, PciDevice};
use crate::device::DeviceInfo;
use crate::log;
use crate::os::PerProcess;

/// A rank's GPU, the same in every process of a host. Ranks on the host back end have the default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuId {
    bus: Option<String>,
}

impl GpuId {
    pub fn of(device: &DeviceInfo) -> Self {
        Self { bus: device.bus.clone() }
    }
}

pub struct Topology {
    root: PathBuf,
    /// The error says why the topology is flat.
    kfd: Result<KfdGpus, String>,
}

static KNOWN: PerProcess<Mutex<Vec<Arc<Topology>>>> = PerProcess::new();

impl Topology {
    /// `root` holds `sys`. A process reads each root once.
    pub fn read(root: &Path) -> Arc<Self> {
        let mut known = KNOWN.get().lock();
        if let Some(topology) = known.iter().find(|topology| topology.root == root) {
            return topology.clone();
        }
        let topology = Arc::new(Self::read_afresh(root));
        known.push(topology.clone());
        topology
    }

    fn read_afresh(root: &Path) -> Self {
        let kfd = KfdGpus::read(root);
        if let Err(cause) = &kfd {
            log::info!(Init, "the topology is taken to be flat: {cause}");
        }
        Self { root: root.into(), kfd }
    }

    /// Why nothing is known of the links between GPUs, if so.
    pub fn why_flat(&self) -> Option<&str> {
        self.kfd.as_ref().err().map(String::as_str)
    }

    /// How many xGMI links join two GPUs directly.
    pub fn links(&self, a: &GpuId, b: &GpuId) -> u32 {
        self.pair(a, b).map_or(0, |(kfd, a, b)| kfd.width(a, b))
    }

    /// How `a` reaches `b`, in the driver's words; `None` if it knows no way.
    pub fn path(&self, a: &GpuId, b: &GpuId) -> Option<String> {
        self.pair(a, b).and_then(|(kfd, a, b)| kfd.path(a, b)).map(|path| path.to_string())
    }

    fn pair(&self, a: &GpuId, b: &GpuId) -> Option<(&KfdGpus, usize, usize)> {
        let kfd = self.kfd.as_ref().ok()?;
        Some((kfd, kfd.find(self.address(a)?)?, kfd.find(self.address(b)?)?))
    }

    /// Directed rings for one host's ranks, each a permutation of the indices of `gpus`, to be
    /// given equal shares of the data. None means that feeding all peers at once is better.
    ///
    /// Containers may show ranks different parts of sysfs, so ranks must compare their answers.
    pub fn rings(&self, gpus: &[GpuId]) -> Vec<Vec<usize>> {
        let Ok(kfd) = &self.kfd else { return Vec::new() };
        let found: Option<Vec<_>> = gpus.iter().map(|gpu| kfd.find(self.address(gpu)?)).collect();
        let Some(found) = found.filter(|found| found.len() >= 3) else { return Vec::new() };
        let widths: Vec<Vec<u32>> =
            found.iter().map(|&a| found.iter().map(|&b| kfd.width(a, b)).collect()).collect();
        let pairs = || (0..found.len()).flat_map(|a| (0..a).map(move |b| (a, b)));
        if pairs().any(|(a, b)| found[a] == found[b]) || pairs().all(|(a, b)| widths[a][b] > 0) {
            return Vec::new();
        }
        // In this order a ring enters each switch and each NUMA node once.
        let mut order: Vec<_> = (0..gpus.len()).collect();
        order.sort_by_cached_key(|&index| (self.place(&gpus[index]), found[index]));
        if pairs().all(|(a, b)| widths[a][b] == 0) {
            return vec![order];
        }
        rings::along(&widths, &order)
    }

    /// The index in `nics`, which are sysfs paths, for rank `own` of a host whose ranks have
    /// `gpus`. It is 0 if there are none.
    pub fn nearest_nic(&self, gpus: &[GpuId], own: usize, nics: &[Option<PathBuf>]) -> usize {
        if nics.len() < 2 {
            return 0;
        }
        let nics: Vec<_> = nics.iter().map(|nic| nic.as_deref().and_then(PciDevice::at)).collect();
        let gpus: Vec<_> = gpus.iter().map(|gpu| self.place(gpu)).collect();
        let all = gpus.iter().flatten().next().map(|gpu| gpu.all_of_driver(&self.root));
        nics::assign(&gpus, &all.unwrap_or_default(), &nics).get(own).copied().unwrap_or(0)
    }

    /// `Sys` where either device is unknown.
    pub fn distance(&self, gpu: &GpuId, nic: Option<&Path>) -> Distance {
        Distance::between(self.place(gpu).as_ref(), nic.and_then(PciDevice::at).as_ref())
    }

    pub fn place(&self, gpu: &GpuId) -> Option<PciDevice> {
        PciDevice::of_gpu(&self.root, self.address(gpu)?)
    }

    fn address(&self, gpu: &GpuId) -> Option<pci::PciAddress> {
        Some(pci::PciAddress::parse(gpu.bus.as_deref()?)?.of_whole_device(&self.root))
    }
}
