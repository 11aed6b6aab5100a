//! Two rails, rxe0a to rxe0b and rxe1a to rxe1b, on the stand-in or in `scripts/rxe-vm`.

use std::ffi::{CString, c_char};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use libloading::os::unix::Library;
use oxccl_net::Net;

use crate::fake_host::{NO_GID, Sysfs, TestHost};

pub enum Fixture {
    StandIn(Sysfs),
    SoftRoce,
}

/// The stand-in's functions for tests.
fn stand_in<T: Copy>(name: &str) -> T {
    // SAFETY: it is never unloaded, and the callers name each function's type.
    unsafe { *Library::new("libibverbs.so.1").unwrap().get::<T>(name).unwrap() }
}

fn shell(command: &str) {
    assert!(Command::new("sh").args(["-ec", command]).status().unwrap().success(), "{command}");
}

fn address(rail: usize, end: usize) -> String {
    format!("198.51.100.{}", 4 * rail + end + 1)
}

impl Fixture {
    pub fn stand_in() -> Self {
        let sysfs = Sysfs::new();
        for (rail, end) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            sysfs.add_roce(&format!("rxe{rail}{}", ["a", "b"][end]), &address(rail, end));
        }
        // SAFETY: tests run one at a time, and the stand-in's thread does not read the environment.
        unsafe { std::env::set_var("OXCCL_SYSFS_ROOT", sysfs.root()) };
        Self::StandIn(sysfs)
    }

    pub fn sysfs(&self) -> &Sysfs {
        let Self::StandIn(sysfs) = self else { panic!("this test needs the stand-in") };
        sysfs
    }

    pub fn root(&self) -> &Path {
        if let Self::StandIn(sysfs) = self { sysfs.root() } else { Path::new("/") }
    }

    /// A host with the ports of one end, `a` or `b`, whose rails give up in about a second.
    pub fn host(&self, end: char, variables: &str) -> (Arc<TestHost>, Arc<dyn Net>) {
        // Soft-RoCE takes 7 retries to mean no limit.
        let quick = "NCCL_IB_TIMEOUT=15 NCCL_IB_RETRY_CNT=6";
        let host = TestHost::new(&format!("NCCL_IB_HCA=rxe0{end},rxe1{end} {quick} {variables}"));
        (host.clone(), oxccl_net_verbs::open(host, self.root()).unwrap())
    }

    /// With the default subnet prefix, and the LIDs 11 and 12.
    pub fn make_infiniband(&self, rail: usize) {
        for (end, lid) in [('a', "11"), ('b', "12")] {
            let device = format!("rxe{rail}{end}");
            self.sysfs().add(&device, "InfiniBand");
            self.sysfs().set(&device, "lid", lid);
        }
    }

    pub fn set_port(&self, device: &str, up: bool) {
        self.sysfs().set(device, "ports/1/state", if up { "4: ACTIVE" } else { "1: DOWN" });
    }

    pub fn set_link(&self, rail: usize, up: bool) {
        match self {
            Self::StandIn(_) => {
                ["a", "b"].iter().for_each(|end| self.set_port(&format!("rxe{rail}{end}"), up));
            }
            Self::SoftRoce => {
                shell(&format!("ip link set rail{rail}b {}", if up { "up" } else { "down" }));
            }
        }
    }

    /// Drops whatever leaves one end, such as `0b`, with no event.
    pub fn silence(&self, end: &str) {
        match self {
            Self::StandIn(sysfs) => sysfs.set(&format!("rxe{end}"), "ports/1/loss", "all"),
            Self::SoftRoce => shell(&format!("tc qdisc add dev rail{end} root netem loss 100%")),
        }
    }

    /// Puts rxe0a's address at another index, and one that is worse in its old place.
    pub fn move_gid(&self) {
        let own = address(0, 0);
        match self {
            Self::StandIn(sysfs) => {
                sysfs.set_gid("rxe0a", 2, NO_GID, 1);
                sysfs.set_gid("rxe0a", 3, "::ffff:169.254.0.1", 2);
                sysfs.set_gid("rxe0a", 4, &format!("::ffff:{own}"), 2);
            }
            Self::SoftRoce => shell(&format!(
                "ip address del {own}/30 dev rail0a; sleep 1
                 ip address add 169.254.0.1/32 dev rail0a; ip address add {own}/30 dev rail0a"
            )),
        }
    }

    /// Bytes that have reached the `b` end.
    pub fn carried(&self, rail: usize) -> u64 {
        if let Self::SoftRoce = self {
            let file = format!("/sys/class/net/rail{rail}b/statistics/rx_bytes");
            return std::fs::read_to_string(file).unwrap().trim().parse().unwrap();
        }
        let name = CString::new(format!("rxe{rail}b")).unwrap();
        stand_in::<extern "C" fn(*const c_char) -> u64>("stand_in_bytes_written")(name.as_ptr())
    }

    /// Bytes that have left the `a` end, on the stand-in.
    pub fn sent(&self, rail: usize) -> u64 {
        let name = CString::new(format!("rxe{rail}a")).unwrap();
        stand_in::<extern "C" fn(*const c_char) -> u64>("stand_in_bytes_read")(name.as_ptr())
    }

    /// Queue pairs and the like that exist now.
    pub fn objects(&self) -> usize {
        if let Self::SoftRoce = self {
            let list = |kind| Command::new("rdma").args(["resource", "show", kind]).output();
            let lists = ["qp", "cq", "mr"].map(|kind| list(kind).unwrap().stdout).concat();
            return lists.iter().filter(|&&byte| byte == b'\n').count();
        }
        stand_in::<extern "C" fn() -> usize>("stand_in_objects")()
    }

    pub fn journal(&self) -> String {
        std::fs::read_to_string(self.root().join("journal")).unwrap_or_default()
    }

    pub fn restore(&self) {
        match self {
            Self::StandIn(sysfs) => sysfs.set("rxe0b", "ports/1/loss", ""),
            Self::SoftRoce => shell(
                "for end in 0a 0b 1a 1b; do tc qdisc del dev rail$end root 2>/dev/null || :; done",
            ),
        }
        (0..2).for_each(|rail| self.set_link(rail, true));
        let active = |end| {
            let file = self.root().join(format!("sys/class/infiniband/rxe{end}/ports/1/state"));
            std::fs::read_to_string(file).unwrap().contains("ACTIVE")
        };
        crate::traffic::wait_for("the ports", || ["0a", "0b", "1a", "1b"].into_iter().all(active));
    }
}
