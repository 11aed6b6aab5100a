//! Made-up hosts: their variables, their log and their sysfs. The unit tests use this too.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use oxccl_net::{Host, Level};

pub struct TestHost {
    variables: Vec<(String, String)>,
    lines: Mutex<Vec<(Level, String)>>,
}

impl TestHost {
    /// From words such as `NAME=value`. The last of a name counts.
    pub fn new(variables: &str) -> Arc<Self> {
        let words = ["NCCL_SOCKET_IFNAME=lo"].into_iter().chain(variables.split_whitespace());
        let pairs = words.map(|word| word.split_once('=').unwrap());
        let variables = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        Arc::new(Self { variables, lines: Mutex::default() })
    }

    pub fn said(&self, wanted: Level) -> String {
        let lines = self.lines.lock().unwrap();
        let lines = lines.iter().filter(|(level, _)| *level == wanted);
        lines.map(|(_, line)| line.as_str()).collect::<Vec<_>>().join("\n")
    }
}

impl Host for TestHost {
    fn variable(&self, name: &str) -> Option<String> {
        self.variables.iter().rfind(|(key, _)| key == name).map(|(_, value)| value.clone())
    }

    fn log(&self, level: Level, message: &str) {
        self.lines.lock().unwrap().push((level, message.into()));
    }
}

pub const NO_GID: &str = "0000:0000:0000:0000:0000:0000:0000:0000";

pub struct Sysfs(tempfile::TempDir);

impl Sysfs {
    pub fn new() -> Self {
        // Thousands of small files are far quicker to make in memory.
        Self(tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap())
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn device(&self, name: &str) -> PathBuf {
        self.root().join("sys/class/infiniband").join(name)
    }

    /// In one step, as a reader may be watching.
    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        let (path, draft) = (self.root().join(path), self.root().join("draft"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&draft, [content.as_ref(), b"\n"].concat()).unwrap();
        fs::rename(draft, path).unwrap();
    }

    pub fn set(&self, device: &str, file: &str, content: impl AsRef<[u8]>) {
        self.write(self.device(device).join(file), content);
    }

    /// With one active port, and no GID yet.
    pub fn add(&self, device: &str, link_layer: &str) {
        self.set(device, "node_guid", "0c42:a103:0065:ac02");
        self.set(device, "node_type", "1: CA");
        self.set(device, "ports/1/state", "4: ACTIVE");
        self.set(device, "ports/1/rate", "100 Gb/sec (4X EDR)");
        self.set(device, "ports/1/link_layer", link_layer);
    }

    /// `place` is a folder under /sys/devices.
    pub fn plug(&self, device: &str, place: &str) {
        self.write(format!("sys/devices/{place}/vendor"), "0x15b3");
        let folder = self.root().join("sys/devices").join(place);
        std::os::unix::fs::symlink(folder, self.device(device).join("device")).unwrap();
    }

    pub fn set_gid(&self, device: &str, index: u16, address: &str, version: u8) {
        let kind = if version == 2 { "RoCE v2" } else { "IB/RoCE v1" };
        self.set(device, &format!("ports/1/gid_attrs/types/{index}"), kind);
        self.set(device, &format!("ports/1/gids/{index}"), address);
    }

    /// As mlx5 fills a table: each address for both versions, link-local first.
    pub fn add_roce(&self, device: &str, ipv4: &str) {
        self.add(device, "Ethernet");
        let routable = format!("::ffff:{ipv4}");
        let table = ["fe80::1", "fe80::1", &routable, &routable, NO_GID];
        for (index, address) in (0..).zip(table) {
            self.set_gid(device, index, address, 1 + index as u8 % 2);
        }
    }
}
