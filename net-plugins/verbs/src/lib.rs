//! The InfiniBand and RoCE transport. docs/rdma.md describes it.
//!
//! `sysfs_root` is always the folder that holds `sys` and `proc`: `/`, or a copy of it.

mod discovery;
mod fabric;
mod fork;
mod ibv;
mod link;
mod net;
mod pairing;
mod protocol;
mod report;
mod settings;

use std::path::Path;
use std::sync::Arc;

use oxccl_net::{Host, Net, Result};

pub use discovery::Gid;
pub use report::{PortReport, PortUse, describe};

/// Opens every usable port. With none, the error says why.
pub fn open(host: Arc<dyn Host>, sysfs_root: &Path) -> Result<Arc<dyn Net>> {
    Ok(Arc::new(net::VerbsNet::open(host, sysfs_root)?))
}

/// Every RDMA port of this host, usable or not, as `device:port`.
pub fn rdma_ports(sysfs_root: &Path) -> Vec<String> {
    discovery::ports(sysfs_root).iter().map(discovery::SysfsPort::name).collect()
}
