//! The back end, its GPUs and the links between them.

use std::path::Path;
use std::sync::Arc;

use rustix::fs::{Access, access};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::Problem;
use crate::device::{self, Device, DeviceInfo, Runtime};
use crate::settings::{Backend, Settings};
use crate::topo::{GpuId, Topology, sysfs};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Gpus {
    /// `None` if jobs could not start.
    pub backend: Option<String>,
    pub runtime_version: Option<String>,
    /// False if the settings rule it out.
    pub peer_memory: bool,
    pub devices: Vec<GpuInfo>,
    /// Why nothing is known of the links, if so.
    pub flat: Option<String>,
    /// The rings that large collectives follow; none where all peers are fed at once.
    pub rings: Vec<Vec<usize>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuInfo {
    pub target: Option<String>,
    pub bus: Option<String>,
    pub compute_units: u32,
    pub numa_node: Option<u32>,
    /// As the kernel words it: `identity` is pass-through, and `DMA...` translates.
    pub iommu: Option<String>,
    /// Whether all its memory shows on the PCI bus.
    pub large_bar: Option<bool>,
    /// The way to each GPU.
    pub links: Vec<Option<String>>,
}

pub type Devices = Vec<Arc<dyn Device>>;

pub fn survey(
    settings: &Settings,
    topology: &Topology,
    problems: &mut Vec<Problem>,
) -> (Gpus, Devices) {
    let opened = device::runtime(settings).and_then(|runtime| {
        let open =
            |ordinal| runtime.open(ordinal).map_err(|error| error.within(format!("GPU {ordinal}")));
        Ok(((0..runtime.device_count()).map(open).collect::<Result<Devices, _>>()?, runtime))
    });
    let (devices, runtime) = match opened {
        Ok(opened) => opened,
        Err(error) => {
            let remedy = "fix that, or hide the GPU with a *_VISIBLE_DEVICES variable";
            problems.push(Problem::error("gpu-runtime", error, remedy));
            return Default::default();
        }
    };
    if runtime.backend() == Backend::Host && settings.backend.is_none() {
        problems.push(no_gpu(&settings.sysfs_root));
    }
    let ids: Vec<_> = devices.iter().map(|device| GpuId::of(device.info())).collect();
    let gpus = Gpus {
        backend: Some(runtime.backend().to_string()),
        runtime_version: runtime.version(),
        peer_memory: !settings.p2p_disable,
        devices: devices.iter().map(|device| describe(device.info(), &ids, topology)).collect(),
        flat: topology.why_flat().map(Into::into),
        rings: topology.rings(&ids),
    };
    if devices.len() > 1 {
        judge(&gpus, &*runtime, &settings.sysfs_root, problems);
    }
    (gpus, devices)
}

fn describe(device: &DeviceInfo, all: &[GpuId], topology: &Topology) -> GpuInfo {
    let own = GpuId::of(device);
    let place = topology.place(&own);
    let folder = place.as_ref().map(|place| &*place.folder);
    GpuInfo {
        target: device.target.clone(),
        bus: device.bus.clone(),
        compute_units: device.resident_blocks,
        numa_node: place.as_ref().and_then(|place| place.numa),
        iommu: folder.and_then(|folder| sysfs::value(&folder.join("iommu_group/type"))),
        large_bar: folder.and_then(has_large_bar),
        links: all.iter().map(|peer| topology.path(&own, peer)).collect(),
    }
}

/// Each line of `resource` has the first and the last address of a BAR.
fn has_large_bar(folder: &Path) -> Option<bool> {
    let memory: u64 = sysfs::value(&folder.join("mem_info_vram_total"))?;
    let span = |line: &str| {
        let mut numbers = line.split(' ').map(|text| u64::from_str_radix(text.get(2..)?, 16).ok());
        let (first, last) = (numbers.next()??, numbers.next()??);
        last.checked_sub(first)?.checked_add(1)
    };
    Some(sysfs::text(&folder.join("resource")).ok()?.lines().filter_map(span).max()? >= memory)
}

/// What matters only between GPUs.
fn judge(gpus: &Gpus, runtime: &dyn Runtime, root: &Path, problems: &mut Vec<Problem>) {
    let those = |test: &dyn Fn(&GpuInfo) -> bool| {
        let found = gpus.devices.iter().enumerate().filter(|gpu| test(gpu.1));
        let numbers: Vec<_> = found.map(|gpu| gpu.0.to_string()).collect();
        (!numbers.is_empty()).then(|| format!("GPU {}", numbers.join(", ")))
    };
    if let Some(those) =
        those(&|gpu| gpu.iommu.as_ref().is_some_and(|mode| mode.starts_with("DMA")))
    {
        problems.push(Problem::warning(
            "iommu",
            format!("the IOMMU translates addresses for {those}, which can lose writes over PCIe"),
            "add iommu=pt to the kernel's command line",
        ));
    }
    let uses_pcie = |gpu: &GpuInfo| {
        gpu.links.iter().any(|link| link.as_deref().is_none_or(|link| link == "PCIe"))
    };
    if let Some(those) = those(&|gpu| gpu.large_bar == Some(false) && uses_pcie(gpu)) {
        problems.push(Problem::warning(
            "small-bar",
            format!("peers cannot reach all the memory of {those}, so links use host memory"),
            "turn on Resizable BAR and Above 4G Decoding in the firmware's set-up",
        ));
    }
    if runtime.backend() != Backend::Hip {
        return;
    }
    if let Some(cause) = &gpus.flat {
        problems.push(Problem::warning(
            "flat-topology",
            format!("the links between the GPUs are unknown, and taken for a mesh: {cause}"),
            "let the process read /sys/class/kfd and /sys/bus/pci",
        ));
    }
    if sysfs::value(&root.join("proc/sys/kernel/numa_balancing")).is_some_and(|mode: u32| mode != 0)
    {
        problems.push(Problem::warning(
            "numa-balancing",
            "automatic NUMA balancing is on, which makes the speed of AMD GPUs uneven",
            "sysctl kernel.numa_balancing=0",
        ));
    }
}

/// An error if the kernel has a GPU driver, since the user surely means to use it.
fn no_gpu(root: &Path) -> Problem {
    let causes = device::absences().join(". ");
    let what = format!("no GPU can be used, so collectives run on the CPU. {causes}");
    let remedy = if root.join("sys/class/kfd/kfd").exists() {
        match access(root.join("dev/kfd"), Access::READ_OK | Access::WRITE_OK) {
            Err(Errno::NOENT) => {
                "/dev/kfd is missing; give a container --device /dev/kfd --device /dev/dri"
            }
            Err(_) => {
                "/dev/kfd is closed to this user; join its group, usually render, and log in again"
            }
            Ok(()) => {
                "install ROCm 6 or 7, put its lib folder in LD_LIBRARY_PATH, and check the \
                 *_VISIBLE_DEVICES variables"
            }
        }
    } else if root.join("sys/module/nvidia").exists() {
        "install the driver's libcuda.so.1, or give a container --gpus all, and check \
         CUDA_VISIBLE_DEVICES"
    } else {
        let remedy = "load the amdgpu or nvidia driver, or set OXCCL_BACKEND=host if that is meant";
        return Problem::warning("no-gpu", what, remedy);
    };
    Problem::error("no-gpu", what, remedy)
}
