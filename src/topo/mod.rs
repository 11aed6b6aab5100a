//! The machine as sysfs and a topology file show it: the links between its GPUs, and their NICs.

#![forbid(unsafe_code)]

mod dump;
mod file;
#[cfg(test)]
pub mod fixtures;
mod kfd;
mod load;
mod nics;
mod pci;
mod place;
mod rings;
pub mod sysfs;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::Arc;

use oxccl_net::Properties;
use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};

use self::file::TopologyFile;
use self::kfd::KfdGpus;
use self::nics::NicFacts;
use self::pci::PciAddress;
pub use self::pci::PciDevice;
pub use self::place::Distance;
use self::place::PciPlace;
use crate::device::DeviceInfo;
use crate::log;
use crate::os::PerProcess;
use crate::settings::{Backend, Settings};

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
    topo_file: Option<PathBuf>,
    file: TopologyFile,
    /// The error says why the topology is flat.
    kfd: Result<KfdGpus, String>,
}

static KNOWN: PerProcess<Mutex<Vec<Arc<Topology>>>> = PerProcess::new();

/// A warning, if there is a topology file and it cannot be used.
pub fn file_warning(settings: &Settings) -> Option<String> {
    TopologyFile::read(settings).err()
}

impl Topology {
    /// A process reads each root and file once. It passes over a file that has a [`file_warning`].
    pub fn read(settings: &Settings) -> Arc<Self> {
        let mut known = KNOWN.get().lock();
        let fits =
            |it: &&Arc<Self>| it.root == settings.sysfs_root && it.topo_file == settings.topo_file;
        if let Some(topology) = known.iter().find(fits) {
            return topology.clone();
        }
        let topology = Arc::new(Self::read_afresh(settings));
        known.push(topology.clone());
        topology
    }

    fn read_afresh(settings: &Settings) -> Self {
        let (root, topo_file) = (settings.sysfs_root.clone(), settings.topo_file.clone());
        let kfd = KfdGpus::read(&root);
        if let Err(cause) = &kfd {
            log::info!(Init, "the topology is taken to be flat: {cause}");
        }
        Self { root, topo_file, file: TopologyFile::read(settings).unwrap_or_default(), kfd }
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
        order.sort_by_cached_key(|&index| (self.gpu_place(&gpus[index]), found[index]));
        if pairs().all(|(a, b)| widths[a][b] == 0) {
            return vec![order];
        }
        rings::along(&widths, &order)
    }

    /// The most bytes on any link between `gpus`, over its width, if each sends each `bytes(a, b)`.
    pub fn busiest_link(&self, gpus: &[GpuId], bytes: impl Fn(usize, usize) -> f64) -> f64 {
        let widths: Vec<Vec<_>> =
            gpus.iter().map(|a| gpus.iter().map(|b| self.links(a, b)).collect()).collect();
        let places: Vec<_> =
            gpus.iter().map(|gpu| self.gpu_place(gpu).unwrap_or_default()).collect();
        load::busiest(&widths, &places, bytes)
    }

    /// The bus bandwidth, in xGMI links, of feeding all peers at once and of taking `rings`.
    pub fn mesh_and_rings(&self, gpus: &[GpuId], rings: &[Vec<usize>]) -> [f64; 2] {
        let follows = |ring: &Vec<usize>, a, b| {
            (0..ring.len()).any(|at| [ring[at], ring[(at + 1) % ring.len()]] == [a, b])
        };
        let share = |a, b| {
            rings.iter().filter(|ring| follows(ring, a, b)).count() as f64 / rings.len() as f64
        };
        let mesh = self.busiest_link(gpus, |_, _| 1.0 / (gpus.len() - 1) as f64);
        [mesh, self.busiest_link(gpus, share)].map(f64::recip)
    }

    /// How many times more an all-reduce loads the busiest link in the first way than in the second.
    pub fn mesh_over_rings(&self, gpus: &[GpuId], rings: &[Vec<usize>]) -> f64 {
        let [mesh, on_rings] = self.mesh_and_rings(gpus, rings);
        on_rings / mesh
    }

    /// An index in `nics` for each of a host's ranks, which have `gpus`. It is 0 if there are none.
    pub fn choose_nics(&self, gpus: &[GpuId], nics: &[Properties]) -> Vec<usize> {
        if nics.len() < 2 {
            return vec![0; gpus.len()];
        }
        let ranks: Vec<_> = gpus.iter().map(|gpu| self.gpu_place(gpu)).collect();
        nics::assign(&ranks, &self.all_gpus(gpus), &self.nic_facts(nics))
    }

    /// Indices in `nics` of those that one GPU has to itself, for each such GPU of the machine that
    /// has several cards.
    pub fn nic_groups(&self, gpus: &[GpuId], nics: &[Properties]) -> Vec<Vec<usize>> {
        if nics.len() < 2 {
            return Vec::new();
        }
        nics::groups(&self.all_gpus(gpus), &self.nic_facts(nics))
    }

    fn nic_facts(&self, nics: &[Properties]) -> Vec<NicFacts> {
        let facts = |nic: &Properties| {
            let port = format!("sys/class/infiniband/{}/ports/{}", nic.name, nic.port);
            let layer = sysfs::value::<String>(&self.root.join(port).join("link_layer"));
            NicFacts {
                place: self.nic_place(nic),
                megabits: self.file.net(nic).and_then(|net| net.megabits).unwrap_or(nic.megabits),
                is_infiniband: layer.is_some_and(|layer| layer == "InfiniBand"),
            }
        };
        nics.iter().map(facts).collect()
    }

    /// `Sys` where either device is unknown.
    pub fn distance(&self, gpu: &GpuId, nic: &Properties) -> Distance {
        Distance::between(self.gpu_place(gpu).as_ref(), self.nic_place(nic).as_ref())
    }

    /// A topology file with `nics`, and with `gpus` and the machine's others of their kind.
    pub fn to_xml(&self, backend: Backend, gpus: &[GpuId], nics: &[Properties]) -> String {
        let nics: Vec<_> = nics.iter().filter_map(|it| Some((self.nic_place(it)?, it))).collect();
        dump::xml(if backend == Backend::Hip { 2 } else { 1 }, &self.all_gpus(gpus), &nics)
    }

    /// The GPU in sysfs, on the NUMA node that the file gives it.
    pub fn place(&self, gpu: &GpuId) -> Option<PciDevice> {
        let mut device = PciDevice::of_gpu(&self.root, self.address(gpu)?)?;
        device.numa = self.file.correct(device.place()).numa;
        Some(device)
    }

    /// `gpus` and all others of their driver, in the order of the bus.
    fn all_gpus(&self, gpus: &[GpuId]) -> Vec<PciPlace> {
        let first = gpus.iter().find_map(|gpu| self.place(gpu));
        let mut all = first.map(|gpu| gpu.all_of_driver()).unwrap_or_default();
        all.extend(gpus.iter().filter_map(|gpu| self.address(gpu)));
        all.sort();
        all.dedup();
        all.into_iter().filter_map(|address| self.place_at(address)).collect()
    }

    fn gpu_place(&self, gpu: &GpuId) -> Option<PciPlace> {
        self.place_at(self.address(gpu)?)
    }

    fn place_at(&self, gpu: PciAddress) -> Option<PciPlace> {
        let seen = || Some(self.file.correct(PciDevice::of_gpu(&self.root, gpu)?.place()));
        self.file.device(gpu).cloned().or_else(seen)
    }

    /// As in NCCL, a file's `<net>` of the same name counts before its bus id.
    fn nic_place(&self, nic: &Properties) -> Option<PciPlace> {
        let seen = || Some(self.file.correct(PciDevice::at(nic.pci_path.as_deref()?)?.place()));
        self.file.net(nic).map(|net| net.place.clone()).or_else(seen)
    }

    fn address(&self, gpu: &GpuId) -> Option<PciAddress> {
        Some(PciAddress::parse(gpu.bus.as_deref()?)?.of_whole_device(&self.root))
    }
}
