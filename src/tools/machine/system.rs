//! The kernel, and the limits that it sets.

use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use super::Problem;
use crate::settings::Settings;
use crate::topo::sysfs;

/// The usual default. GPU runtimes, shared memory and network links all take descriptors.
const FEWEST_DESCRIPTORS: u64 = 1024;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct System {
    pub kernel: String,
    /// The version of an `amdgpu` or `nvidia` module that is not the kernel's own.
    pub driver: Option<String>,
    /// `None` is no limit.
    pub locked_bytes: Option<u64>,
    pub descriptors: Option<u64>,
}

pub fn survey(settings: &Settings, problems: &mut Vec<Problem>) -> System {
    let (root, names) = (&settings.sysfs_root, rustix::system::uname());
    let driver = |module: &str| {
        let version: String = sysfs::value(&root.join(format!("sys/module/{module}/version")))?;
        Some(format!("{module} {version}"))
    };
    let system = System {
        kernel: [names.release(), names.machine()].map(|name| name.to_string_lossy()).join(" "),
        driver: driver("amdgpu").or_else(|| driver("nvidia")),
        locked_bytes: getrlimit(Resource::Memlock).current,
        descriptors: getrlimit(Resource::Nofile).maximum,
    };
    if let Some(limit) = system.descriptors.filter(|&limit| limit < FEWEST_DESCRIPTORS) {
        problems.push(Problem::warning(
            "descriptors",
            format!("a process may open only {limit} files"),
            "raise the limit: ulimit -n 65536",
        ));
    }
    let has_rdma = !oxccl_net_verbs::rdma_ports(root).is_empty();
    if let Some(limit) = system.locked_bytes.filter(|_| has_rdma) {
        problems.push(Problem::warning(
            "memlock",
            format!("a process may lock only {} KiB, and RDMA locks its buffers", limit >> 10),
            "ulimit -l unlimited; for Docker, --ulimit memlock=-1",
        ));
    }
    system
}
