//! Which machine this process runs on. Different identities prove that machines differ. Equal ones
//! prove nothing, since machines restored from one snapshot have those too.

use std::os::unix::fs::MetadataExt;

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Empty where /proc is hidden.
fn boot_id() -> Vec<u8> {
    std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

fn digest(first: &[u8], second: &[u8]) -> u64 {
    let hash = blake3::hash(&[first, b"\0", second].concat());
    u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
}

/// The same for processes with one host name under one running kernel.
pub fn host_identity() -> u64 {
    digest(host_name().as_bytes(), &boot_id())
}

/// The same for processes that share a loopback interface and abstract Unix sockets.
pub fn network_identity() -> u64 {
    match std::fs::metadata("/proc/thread-self/ns/net") {
        Ok(namespace) => digest(&boot_id(), &namespace.ino().to_le_bytes()),
        Err(_) => host_identity(),
    }
}
