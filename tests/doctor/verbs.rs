//! Hosts with RoCE ports, on the verbs stand-in. `make verbs-test` runs these.

use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use crate::job::{faults, finish, launch, reach, start};
use crate::{Machine, Outcome, assert_has, problem};

/// The stand-in joins the ports of processes whose sysfs roots have one name. So that name is
/// relative, and each host works in a folder of its own.
struct Cluster {
    hosts: Vec<Machine>,
    root: String,
}

impl Cluster {
    /// Each rail has a subnet and an isolated switch of its own.
    fn new(hosts: usize, rails: usize) -> Self {
        let (hosts, root) = ((0..hosts).map(|_| Machine::new()), fastrand::u64(..).to_string());
        let cluster = Self { hosts: hosts.collect(), root };
        for port in (0..cluster.hosts.len()).flat_map(|host| (0..rails).map(move |it| (host, it))) {
            cluster.set(port, "state", "4: ACTIVE");
            cluster.set(port, "link_layer", "Ethernet");
            cluster.set(port, "rate", "400 Gb/sec (4X NDR)");
            cluster.set(port, "gids/0", &format!("::ffff:198.18.{}.{}", port.1, port.0 + 1));
            cluster.set(port, "gid_attrs/types/0", "RoCE v2");
            cluster.set(port, "network", &port.1.to_string());
        }
        cluster
    }

    fn set(&self, (host, rail): (usize, usize), file: &str, text: &str) {
        let path = format!("{}/sys/class/infiniband/mlx5_{rail}/ports/1/{file}", self.root);
        self.hosts[host].put(&path, &format!("{text}\n"));
    }

    fn doctor(&self, before: &str, flags: &str) -> Outcome {
        launch(self.commands(before, flags))
    }

    fn commands(&self, before: &str, flags: &str) -> Vec<Command> {
        let rank = |(host, machine): (usize, &Machine)| -> Command {
            let before = format!("{before} NCCL_HOSTID={host} OXCCL_SYSFS_ROOT={}", self.root);
            let mut command =
                machine.command(&before, &format!("--pairs-only --seconds 0 {flags}"));
            command.env("LD_LIBRARY_PATH", env::var_os("LD_LIBRARY_PATH").unwrap());
            command.current_dir(machine.root());
            command
        };
        self.hosts.iter().enumerate().map(rank).collect()
    }
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn isolated_rails_and_unused_ports_are_no_fault() {
    let cluster = Cluster::new(3, 4);
    (0..3).for_each(|host| cluster.set((host, 2), "state", "1: DOWN"));
    cluster.set((1, 3), "state", "1: DOWN");
    let outcome = cluster.doctor("NCCL_IB_HCA=^mlx5_3", "--pair-timeout 8");
    assert_eq!(outcome.code, Some(0));
    assert_has(&outcome.stdout, &["3 hosts, over IB", "are isolated", "Rail mlx5_1:1, from"]);
    assert!(!outcome.stdout.contains("FAILED") && !outcome.stdout.contains("\n  mlx5_3:1"));
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn each_odd_port_is_named_though_a_job_would_fall_to_another() {
    let cluster = Cluster::new(4, 3);
    cluster.set((1, 0), "network", "1");
    cluster.set((3, 1), "rate", "100 Gb/sec (4X EDR)");
    cluster.set((0, 2), "state", "1: DOWN");
    cluster.set((2, 2), "loss", "all");
    // With a timeout of 31, the transport alone would retry for hours.
    let report = cluster.doctor("NCCL_IB_TIMEOUT=31", "--pair-timeout 8 --json").json(1);
    let rails = ["-X.. X-XX .X-. .X.-", "-... .-.. ..-. ...-", "---- --X. -X-X -.X-"];
    assert_eq!([0, 1, 2].map(|rail| reach(&report, rail)), rails);
    let odd = [
        "port-down 2 [0] []",
        "port-isolated 2 [2] []",
        "port-miscabled 0 [1] [1]",
        "port-slow 1 [3] []",
    ];
    assert_eq!(faults(&report), odd);
    assert_has(&problem(&report, "port-down"), &["error: mlx5_2:1 on host 0", "DOWN"]);
    assert_has(&problem(&report, "port-miscabled"), &["mlx5_0:1 on host 1", "rail mlx5_1:1"]);
    assert_has(&problem(&report, "port-slow"), &["warning: mlx5_1:1 on host 3", "100 Gb/s"]);
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn a_port_that_blocks_or_cannot_meet_stops_no_other() {
    let cluster = Cluster::new(3, 2);
    cluster.set((0, 0), "loss", "neighbours");
    cluster.set((2, 1), "gids/0", "2001:db8::3");
    let report = cluster.doctor("", "--pair-timeout 6 --json").json(1);
    assert_eq!([0, 1].map(|rail| reach(&report, rail)), ["-XX X-. X.-", "-.X .-X XX-"]);
    assert_eq!(faults(&report), ["port-isolated 0 [0] []", "port-isolated 1 [2] []"]);
    let cause = report["pairs"]["rails"][1]["ports"][2]["failure"].as_str().unwrap();
    assert_has(cause, &["(<IPv6>) has an IPv6 address"]);
    assert!(!["198.18.", "2001:db8"].iter().any(|address| report.to_string().contains(address)));
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn a_rank_that_dies_in_a_round_is_named_and_no_port_is() {
    let cluster = Cluster::new(3, 1);
    (0..3).for_each(|host| cluster.set((host, 0), "loss", "neighbours"));
    let mut ranks = start(3, cluster.commands("", "--json"));
    let journals = || cluster.hosts.iter().map(|it| it.root().join(&cluster.root).join("journal"));
    while !journals().flat_map(fs::read_to_string).any(|text| text.contains("awaits a neighbour")) {
        assert!(ranks[0].try_wait().unwrap().is_none(), "it ended before any round");
        thread::sleep(Duration::from_millis(10));
    }
    let mut victim = ranks.remove(2);
    victim.kill().and_then(|()| victim.wait()).unwrap();
    let report = finish(ranks).json(1);
    assert_has(&problem(&report, "job"), &["rank 2 died"]);
    assert!(faults(&report).is_empty() && report["pairs"]["transport"] == "IB");
}
