//! Whether a port may be able to reach GPU memory. The caller's trial registration decides in the
//! end, so the kernel's configuration file, which many systems lack, is never needed.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use oxccl_net::GpuDirect;

use super::sysfs::entries;
use crate::settings::Settings;

const CLIENT_FOLDERS: [&str; 3] =
    ["sys/kernel/mm/memory_peers", "sys/kernel/memory_peers", "sys/memory_peers"];

/// Why a way may work, or why it cannot.
pub type Finding = Result<String, String>;

pub fn peer_memory(root: &Path, settings: &Settings) -> Finding {
    match settings.force_peer_memory {
        Some(true) => return Ok("RCCL_FORCE_ENABLE_GDRDMA=1".into()),
        Some(false) => return Err("RCCL_FORCE_ENABLE_GDRDMA=0".into()),
        None => {}
    }
    let clients = CLIENT_FOLDERS.iter().flat_map(|folder| entries(&root.join(folder)));
    if let Some((name, _)) = clients.filter(|(_, path)| path.is_dir()).min() {
        return Ok(format!("the kernel has the client {name}"));
    }
    let loaded = |module: &str| root.join("sys/module").join(module).is_dir();
    if loaded("nvidia_peermem") {
        return Ok("nvidia_peermem is loaded".into());
    }
    // Some kernels take clients without listing them in sysfs.
    if loaded("amdgpu") && has_symbol(root, b"ib_register_peer_memory_client") {
        return Ok("amdgpu is loaded, and the kernel takes peer memory clients".into());
    }
    Err("the kernel has no peer memory client, such as amdkfd or nvidia_peermem".into())
}

fn has_symbol(root: &Path, name: &[u8]) -> bool {
    let Ok(file) = File::open(root.join("proc/kallsyms")) else { return false };
    let mut lines = BufReader::new(file).split(b'\n').map_while(Result::ok);
    lines.any(|line| {
        let mut words = line.split(u8::is_ascii_whitespace).skip(1);
        words.next() == Some(b"T") && words.next() == Some(name)
    })
}

/// `ask_driver` is called only if the settings allow dma-buf.
pub fn conclude(
    peer_memory: &Finding,
    settings: &Settings,
    ask_driver: impl FnOnce() -> Finding,
) -> GpuDirect {
    let dma_buf = if settings.dma_buf { ask_driver() } else { Err("NCCL_DMABUF_ENABLE=0".into()) };
    let words = |finding: &Finding| match finding {
        Ok(why) => format!("possible ({why})"),
        Err(why) => format!("not possible ({why})"),
    };
    GpuDirect {
        peer_memory: peer_memory.is_ok(),
        dma_buf: dma_buf.is_ok(),
        reason: format!("dma-buf is {}; peer memory is {}", words(&dma_buf), words(peer_memory)),
    }
}
