//! AMD GPUs and their links, from the topology that the kernel's KFD driver publishes.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::pci::PciAddress;
use super::sysfs;

const NODES: &str = "sys/class/kfd/kfd/topology/nodes";
const TYPE_XGMI: u64 = 11;
/// A link's weight is 15 for each hop. Where GPUs are partitioned, 13 is added at each end.
const ONE_HOP_WEIGHTS: [u64; 2] = [15, 41];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuPath {
    /// Partitions of one GPU, or a GPU and itself.
    Inside,
    Xgmi {
        width: u32,
    },
    /// By way of other GPUs.
    Relayed,
    Pcie,
}

impl fmt::Display for GpuPath {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Inside => write!(formatter, "same"),
            Self::Xgmi { width } => write!(formatter, "xGMI*{width}"),
            Self::Relayed => write!(formatter, "relay"),
            Self::Pcie => write!(formatter, "PCIe"),
        }
    }
}

/// Whole GPUs: partitions share their GPU's links.
pub struct KfdGpus {
    gpus: Vec<PciAddress>,
    paths: BTreeMap<(usize, usize), GpuPath>,
}

impl KfdGpus {
    pub fn read(root: &Path) -> Result<Self, String> {
        let folder = root.join(NODES);
        let mut kfd = Self { gpus: Vec::new(), paths: BTreeMap::new() };
        let (mut gpu_of_node, mut first_nodes) = (BTreeMap::new(), Vec::new());
        let numbers = sysfs::entries(&folder, |name| name.parse::<u64>().ok());
        for number in numbers.map_err(|cause| unreadable(&folder, cause))? {
            let path = folder.join(format!("{number}/properties"));
            let node = match sysfs::text(&path) {
                // A container may not look at the GPUs that it was not given.
                Err(cause) if cause.kind() == ErrorKind::PermissionDenied => continue,
                text => KfdFile::new(path, text)?,
            };
            if node.get("simd_count")? == 0 {
                continue;
            }
            // Some drivers number partitions in the bits above the address.
            let (domain, location) = (node.get("domain")? as u32, node.get("location_id")? as u16);
            let address = PciAddress { domain, location }.of_whole_device(root);
            let gpu = kfd.find(address).unwrap_or_else(|| {
                kfd.gpus.push(address);
                first_nodes.push(node);
                first_nodes.len() - 1
            });
            gpu_of_node.insert(number, gpu);
        }
        for (from, node) in first_nodes.iter().enumerate() {
            for link in node.links()? {
                if let Some(&to) = gpu_of_node.get(&link.get("node_to")?) {
                    kfd.paths.entry((from, to)).or_insert(link.path()?);
                }
            }
            kfd.paths.insert((from, from), GpuPath::Inside);
        }
        if kfd.gpus.is_empty() {
            return Err(format!("{} shows no GPU", folder.display()));
        }
        Ok(kfd)
    }

    pub fn find(&self, address: PciAddress) -> Option<usize> {
        self.gpus.iter().position(|&gpu| gpu == address)
    }

    pub fn path(&self, from: usize, to: usize) -> Option<GpuPath> {
        self.paths.get(&(from, to)).copied()
    }

    /// Of the direct xGMI links that both ends report.
    pub fn width(&self, a: usize, b: usize) -> u32 {
        match (self.path(a, b), self.path(b, a)) {
            (Some(GpuPath::Xgmi { width: out }), Some(GpuPath::Xgmi { width: back })) => {
                out.min(back)
            }
            _ => 0,
        }
    }
}

fn unreadable(path: &Path, cause: io::Error) -> String {
    format!("cannot read {}: {cause}", path.display())
}

/// A file with a name and a number on each line.
struct KfdFile {
    path: PathBuf,
    text: String,
}

impl KfdFile {
    fn new(path: PathBuf, text: io::Result<String>) -> Result<Self, String> {
        Ok(Self { text: text.map_err(|cause| unreadable(&path, cause))?, path })
    }

    fn get(&self, name: &str) -> Result<u64, String> {
        let value = |line: &str| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok();
        let found = self.text.lines().find_map(value);
        found.ok_or_else(|| format!("{} has no {name}", self.path.display()))
    }

    /// A node's direct links, and then those through a CPU, which older kernels do not list.
    fn links(&self) -> Result<Vec<Self>, String> {
        let direct = (0..self.get("io_links_count")?).map(|index| ("io_links", index));
        let indirect = (0..self.get("p2p_links_count").unwrap_or(0)).map(|at| ("p2p_links", at));
        let mut links = Vec::new();
        for (kind, index) in direct.chain(indirect) {
            let path = self.path.with_file_name(format!("{kind}/{index}/properties"));
            let text = sysfs::text(&path);
            links.push(Self::new(path, text)?);
        }
        Ok(links)
    }

    fn path(&self) -> Result<GpuPath, String> {
        if self.get("type")? != TYPE_XGMI {
            return Ok(GpuPath::Pcie);
        }
        if !ONE_HOP_WEIGHTS.contains(&self.get("weight")?) {
            return Ok(GpuPath::Relayed);
        }
        // The least bandwidth is that of one link. Both are 0 where the driver does not know.
        let links = self.get("max_bandwidth")?.checked_div(self.get("min_bandwidth")?);
        Ok(GpuPath::Xgmi { width: links.unwrap_or(1).clamp(1, u32::MAX.into()) as u32 })
    }
}
