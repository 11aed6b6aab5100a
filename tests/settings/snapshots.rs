//! Machines restored from one snapshot, which have one boot id and one namespace inode.

use std::fs;

use super::child::Child;
use super::jobs;

/// Runs its arguments as four ranks, in turn on two network namespaces that see one made-up /proc.
const TWO_MACHINES: &str = r#"
    PATH=/usr/sbin:/usr/bin:/sbin:/bin
    mount -t tmpfs none /run
    ip netns add m0
    ip netns add m1
    ip link add wire netns m0 type veth peer name wire netns m1
    for m in 0 1; do
        ip -n m$m address add 10.1.0.1$m/24 dev wire
        ip -n m$m link set wire addrgenmode none
        ip -n m$m link set wire up
        ip -n m$m link set lo up
    done
    for m in 0 1; do
        until ip -n m$m link show wire | grep -q 'state UP'; do sleep 0.01; done
    done
    for rank in 0 1 2 3; do
        m=$((rank % 2))
        TEST_RANK=$rank NCCL_HOSTID=${HOST_ID:+$m} timeout 60 nsenter --net=/run/netns/m$m \
            unshare --uts --mount sh -ec \
            "hostname ash${NAMED:+$m}; mount --bind proc /proc; exec \"\$@\"" sh "$@" &
    done
    wait
"#;

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn machines_from_one_snapshot_meet_and_share_memory_only_within_each() {
    for (named, host_id) in [("", ""), ("1", ""), ("", "1"), ("1", "1")] {
        let child = Child::new(jobs::rank);
        for folder in ["proc/thread-self/ns", "proc/sys/kernel/random"] {
            fs::create_dir_all(child.home.path().join(folder)).unwrap();
        }
        child.write("proc/thread-self/ns/net", "");
        child.write("proc/sys/kernel/random/boot_id", "8d0c1b52-7e3a-4f60-9a11-5c2e6b7d4f09\n");
        let mut wrapper = vec!["/usr/bin/unshare", "--net", "--mount"];
        wrapper.extend((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
        wrapper.extend(["/bin/sh", "-ec", TWO_MACHINES, "sh"]);
        let variables = [
            ("TEST_RANKS", "4"),
            ("NAMED", named),
            ("HOST_ID", host_id),
            ("NCCL_SOCKET_IFNAME", ""),
            ("NCCL_DEBUG", "INFO"),
        ];
        let output = child.run_under(&wrapper, &variables);
        for said in ["the sum is 10", "1 by host memory"] {
            let count = output.stdout.matches(said).count();
            assert_eq!(count, 8, "{said}, with {named:?} and {host_id:?}: {}", output.stderr);
        }
    }
}
