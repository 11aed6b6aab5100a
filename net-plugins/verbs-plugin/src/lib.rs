//! `libnccl-net-oxccl-verbs.so`: the InfiniBand and RoCE transport as a plugin.

use std::ffi::CStr;
use std::sync::Arc;

use oxccl_net::{Host, Net, Result};

struct Verbs;

impl oxccl_net::export::Transport for Verbs {
    const NAME: &CStr = c"oxccl-verbs";

    fn open(host: Arc<dyn Host>) -> Result<Arc<dyn Net>> {
        let root = host.variable("OXCCL_SYSFS_ROOT").unwrap_or_else(|| "/".into());
        oxccl_net_verbs::open(host, root.as_ref())
    }
}

oxccl_net::export!(Verbs);
