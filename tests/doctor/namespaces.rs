//! TCP between network namespaces, which end with the test. `make network-test` runs this.

use std::process::Command;

use crate::job::{faults, reach};
use crate::{Machine, Outcome};

/// Three hosts with two rails on two bridges. Host 1's second cable leads nowhere, but the routes
/// take its traffic over the first rail, so a test that is not bound to its interfaces would pass.
const SCRIPT: &str = r#"
mount -t tmpfs none /run
ip link add switch0 up type bridge
ip link add switch1 up type bridge
for host in 0 1 2; do
    ip netns add h$host
    ip -n h$host link set lo up
    for rail in 0 1; do
        ip link add to$host-$rail up master switch$rail type veth peer name rail$rail netns h$host
        ip -n h$host address add 198.18.$rail.1$host/24 dev rail$rail
        ip -n h$host link set rail$rail up
    done
    ip netns exec h$host sh -c 'echo 1 > /proc/sys/net/ipv4/conf/all/arp_ignore'
done
ip link set to1-1 nomaster
for host in 0 2; do
    ip -n h$host route add 198.18.1.11 via 198.18.0.11
    ip -n h1 route add 198.18.1.1$host via 198.18.0.1$host
done
export WORLD_SIZE=3 MASTER_ADDR=198.18.0.10 NCCL_SOCKET_IFNAME=rail OXCCL_BACKEND=host
for host in 2 1 0; do
    RANK=$host ip netns exec h$host "$0" doctor --pairs-only --seconds 0 --json &
done
wait $! || status=$?
wait
exit ${status:-0}
"#;

#[test]
#[ignore = "needs iproute2, and the right to make namespaces"]
fn a_test_keeps_to_its_interfaces_whatever_the_routes_say() {
    let (machine, mut command) = (Machine::new(), Command::new("unshare"));
    command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    command.args(["--net", "--mount", "sh", "-ec", SCRIPT, env!("CARGO_BIN_EXE_oxccl")]);
    command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    command.envs([("HOME", machine.root()), ("OXCCL_SYSFS_ROOT", machine.root())]);
    let output = command.output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    let stdout = String::from_utf8(output.stdout).unwrap();
    let report = Outcome { code: output.status.code(), stdout }.json(1);
    assert_eq!([0, 1].map(|rail| reach(&report, rail)), ["-.. .-. ..-", "-X. X-X .X-"]);
    assert_eq!(faults(&report), ["port-isolated 1 [1] []"]);
    assert!(!report.to_string().contains("198.18."), "{report}");
}
