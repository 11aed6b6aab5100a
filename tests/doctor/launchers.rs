//! Jobs whose hosts are made up by `NCCL_HOSTID`, and meet over loopback.

use std::env;
use std::net::TcpListener;

use serde_json::json;

use crate::job::{BRIEF, faults, finish, launch, reach, start};
use crate::{Machine, assert_has, problem};

#[test]
fn every_pair_of_hosts_is_tested_however_many_ranks_they_have() {
    let machine = Machine::new();
    let rank = |host| machine.command(&format!("NCCL_HOSTID={host}"), &format!("{BRIEF} --json"));
    let report = launch(["a", "b", "a", "c", "b"].map(rank)).json(0);
    let ranks = report["pairs"]["hosts"].as_array().unwrap().iter().map(|host| &host["ranks"]);
    assert_eq!(json!(Vec::from_iter(ranks)), json!([[0, 2], [1, 4], [3]]));
    assert_eq!(report["pairs"]["transport"], "Socket");
    assert_eq!(reach(&report, 0), "-.. .-. ..-");
    assert!(faults(&report).is_empty() && report["self_test"].is_null());
    assert_eq!(
        (&report["format_version"], &report["gpus"]["backend"]),
        (&json!(1), &json!("host"))
    );
}

#[test]
fn a_job_on_one_host_runs_one_self_test_and_no_pair() {
    let machine = Machine::new();
    let outcome = launch([(); 3].map(|()| machine.command("", "--seconds 0")));
    assert_eq!(outcome.code, Some(0));
    assert_has(&outcome.stdout, &["Self-test, with 2 ranks", "the job has only this host"]);
}

#[test]
fn some_flags_keep_a_rank_to_its_own_host() {
    let (machine, before) = (Machine::new(), "RANK=1 WORLD_SIZE=2");
    for flags in ["--no-test --json", "--local --seconds 0 --json"] {
        assert!(machine.doctor(before, flags).json(0)["pairs"].is_null());
    }
    let refusal = |before, flags| {
        let output = machine.command(before, flags).output().unwrap();
        (output.status.code(), String::from_utf8(output.stderr).unwrap())
    };
    assert_has(&refusal(before, "").1, &["--rendezvous HOST", "--local"]);
    assert_has(&refusal("", "--pairs-only").1, &["from a launcher"]);
    assert_eq!(refusal(before, "--pairs-only --local").0, Some(2));
}

#[test]
fn other_hosts_problems_come_without_their_names() {
    let (first, second) = (Machine::new(), Machine::new());
    second.put(".nccl.conf", "NCCL_P2P_DISABEL=1\n");
    let run = |flags: &str| {
        let flags = format!("{BRIEF} --strict {flags}");
        let hosts = [(&first, "NCCL_HOSTID=alder"), (&second, "NCCL_HOSTID=birch")];
        launch(hosts.map(|(machine, before)| machine.command(before, &flags)))
    };
    let (report, home) = (run("--json").json(1), second.root().to_str().unwrap());
    assert_has(&problem(&report, "ignored-setting"), &["on host 1: ", "~/.nccl.conf"]);
    for shown in [report.to_string(), run("").stdout] {
        assert!(!["alder", "birch", home].iter().any(|secret| shown.contains(secret)), "{shown}");
    }
    assert_has(&run("--unmasked").stdout, &["/alder", "/birch): ", home]);
}

#[test]
fn a_plugins_ports_are_tested_and_its_crash_loses_only_one_host() {
    let machine = Machine::new();
    machine.put("crash.c", "__attribute__((constructor)) void load(void) { __builtin_trap(); }");
    let plugin = env::current_exe().unwrap().with_file_name("liboxccl_socket_plugin.so");
    let sound = format!("NCCL_NET_PLUGIN={}", plugin.display());
    let crash = "ulimit -c 0; cd && cc -shared -fPIC -o c.so crash.c && NCCL_NET_PLUGIN=$HOME/c.so";
    let rank = |(host, before)| {
        machine.command(&format!("{before} NCCL_HOSTID={host}"), &format!("{BRIEF} --json"))
    };
    let report = launch([&*sound, crash, &sound].into_iter().enumerate().map(rank)).json(1);
    assert_eq!(report["pairs"]["transport"], "oxccl-socket");
    assert_eq!(reach(&report, 0), "--. --- .--");
    assert_has(&problem(&report, "host-lost"), &["error: on host 1: ", "signal"]);
    assert!(faults(&report).is_empty());
}

#[test]
fn a_rank_that_never_comes_is_named_in_the_report() {
    let machine = Machine::new();
    let report = finish(start(2, [machine.command("", "-T 1 --json")])).json(1);
    assert_has(&problem(&report, "job"), &["did not join", "--rendezvous"]);
}

#[test]
fn ranks_meet_at_a_named_address() {
    let machine = Machine::new();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let flags = format!("{BRIEF} --rendezvous {address} --json");
    let rank = |host| machine.command(&format!("NCCL_HOSTID={host}"), &flags);
    assert_eq!(reach(&launch(["a", "b"].map(rank)).json(0), 0), "-. .-");
}
