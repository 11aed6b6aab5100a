//! Which transport is taken, and what is said about the others.

use std::fs;

use crate::job::{self, Log, Variables};
use crate::kit::Kit;

/// Rank 1's log of a job that must succeed.
fn succeed(variables: Variables) -> Log {
    let [first, second] = job::run([variables; 2]);
    first.assert_right();
    second.assert_right();
    second
}

#[test]
fn an_absent_plugin_is_one_line_of_info() {
    job::enter();
    let log = succeed(&[]);
    let line = log.only_line_with("NET/plugin");
    assert!(line.contains("INFO") && line.contains("librccl-net.so, libnccl-net.so"), "{line}");
    assert_eq!(log.lines_with("WARN"), [""; 0]);
}

#[test]
fn a_named_plugin_that_is_missing_is_one_warning_for_the_job() {
    job::enter_with(|mut first| {
        let reversed = -(first.rank() as i32);
        job::check(&mut first.split(Some(0), reversed)?.unwrap())
    });
    let warnings = |named| {
        let logs = job::run([&[("NCCL_NET_PLUGIN", named), ("NCCL_DEBUG", "")][..]; 2]);
        logs.iter().for_each(Log::assert_right);
        Log(logs.map(|log| log.0).concat())
    };
    let log = warnings("absent");
    let line = log.only_line_with("NCCL_NET_PLUGIN=absent");
    assert!(line.contains("WARN") && line.contains("the network is Socket"), "{line}");
    assert!(line.contains("absent, librccl-net-absent.so, libnccl-net-absent.so"), "{line}");
    assert_eq!(warnings("none").lines_with("WARN"), [""; 0]);
}

#[test]
fn plugins_are_found_by_both_libraries_names() {
    job::enter();
    let kit = Kit::new();
    let plugin = kit.plugin(8, "plain");
    for (file, setting, found) in [
        ("librccl-net.so", "", true),
        ("libnccl-net.so", "", true),
        ("librccl-net-x.so", "x", true),
        ("libnccl-net-x.so", "missing,x", true),
        ("libnccl-net.so", "none", false),
    ] {
        let folder = tempfile::tempdir().unwrap();
        fs::copy(&plugin, folder.path().join(file)).unwrap();
        let path = ("LD_LIBRARY_PATH", folder.path().to_str().unwrap());
        let log = succeed(&[path, ("NCCL_NET_PLUGIN", setting)]);
        let lines = log.lines_with(&format!("plugin {file} (Test, v8) has"));
        assert_eq!(lines.len(), usize::from(found), "{}", log.0);
    }
}

#[test]
fn the_newest_table_is_taken() {
    job::enter();
    let plugin = crate::kit::exported("socket");
    succeed(&[("NCCL_NET_PLUGIN", plugin.to_str().unwrap())]).only_line_with("(oxccl-socket, v12)");
}

#[test]
fn broken_plugins_get_a_warning_whatever_nccl_debug_says() {
    job::enter();
    let kit = Kit::new();
    let list = ["fail=init@1", "absurd=speed"].map(|options| kit.plugin(10, options)).join(",");
    let log = succeed(&[("NCCL_NET_PLUGIN", &list), ("NCCL_DEBUG", "")]);
    assert!(log.only_line_with("init failed with ncclSystemError: injected").contains("WARN"));
    assert!(log.only_line_with("reports a speed of").contains("WARN"));
}

#[test]
fn the_first_plugin_that_works_is_used_unless_nccl_net_names_another() {
    job::enter();
    let kit = Kit::new();
    let list = ["empty", "plain", "anp"].map(|options| kit.plugin(10, options)).join(",");
    let log = succeed(&[("NCCL_NET_PLUGIN", &list)]);
    log.only_line_with("plain+.so (Test, v10) has");
    assert_eq!([log.lines_with("RCCL-ANP"), log.lines_with("going on")].concat(), [""; 0]);
    let log = succeed(&[("NCCL_NET_PLUGIN", &list), ("NCCL_NET", "rccl-anp")]);
    log.only_line_with("(RCCL-ANP, v10) has");
    log.only_line_with("the test plugin is ready");
}

#[test]
fn nccl_net_does_not_fall_back() {
    job::enter();
    let kit = Kit::new();
    let broken = kit.plugin(12, "fail=devices@1");
    for (name, variable, why) in [
        ("Test", ("NCCL_NET_PLUGIN", &*broken), "devices failed"),
        ("IB", ("NCCL_IB_DISABLE", "1"), "NCCL_IB_DISABLE=1 turns it off"),
        ("Sockets", ("NCCL_NET_PLUGIN", "none"), "rules out \"Socket\""),
    ] {
        let variables = [("NCCL_NET", name), variable];
        for log in job::run([&variables, &variables]) {
            let error = log.error();
            assert!(error.contains(&format!("NCCL_NET={name} cannot be used")), "{error}");
            assert!(error.contains(why), "{error}");
        }
    }
}

#[test]
fn tcp_on_a_host_with_rdma_ports_is_one_warning_with_the_reason() {
    job::enter();
    let root = tempfile::tempdir().unwrap();
    let port = root.path().join("sys/class/infiniband/mlx5_0/ports/1");
    fs::create_dir_all(&port).unwrap();
    fs::write(port.join("state"), "1: DOWN\n").unwrap();
    fs::write(port.join("link_layer"), "InfiniBand\n").unwrap();
    let root = ("OXCCL_SYSFS_ROOT", root.path().to_str().unwrap());
    for (variable, why) in [
        (("NCCL_IB_DISABLE", "0"), "DOWN"),
        (("NCCL_IB_DISABLE", "1"), "NCCL_IB_DISABLE=1"),
        (("NCCL_NET", "socket"), "NCCL_NET=socket"),
    ] {
        let log = succeed(&[root, variable, ("NCCL_DEBUG", "")]);
        let line = log.only_line_with("using TCP");
        assert!(line.contains("(mlx5_0:1)") && line.contains(why), "{line}");
    }
    let kit = Kit::new();
    let log = succeed(&[root, ("NCCL_NET_PLUGIN", &kit.plugin(12, "plain"))]);
    assert_eq!(log.lines_with("using TCP"), [""; 0]);
}
