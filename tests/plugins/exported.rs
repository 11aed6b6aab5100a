//! Our transports as plugins.

use std::process::{Command, Output};

use crate::kit::{Kit, VERSIONS, exported};

fn call(kit: &Kit, version: u32, plugin: &str, variables: &[(&str, &str)]) -> (Output, String) {
    let mut caller = Command::new("timeout");
    caller.arg("120").arg(kit.compile("caller.c", version, &["-O1"])).arg(exported(plugin));
    let output = caller.envs(variables.iter().copied()).output().unwrap();
    let text = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
    (output, text)
}

#[test]
fn the_socket_plugin_serves_every_version_as_nccl_calls_it() {
    let kit = Kit::new();
    for version in VERSIONS {
        let (output, text) = call(&kit, version, "socket", &[("NCCL_SOCKET_IFNAME", "lo")]);
        assert!(output.status.success() && text.ends_with("all checked\n"), "v{version}: {text}");
        assert!(text.contains("device lo of oxccl-socket takes memory 1\n"), "{text}");
    }
}

#[test]
fn an_init_that_fails_logs_why() {
    let kit = Kit::new();
    let no_rdma = ("OXCCL_SYSFS_ROOT", kit.0.path().to_str().unwrap());
    let no_interface = ("NCCL_SOCKET_IFNAME", "=%s%n");
    for (plugin, variable, why) in [("verbs", no_rdma, "RDMA"), ("socket", no_interface, "%s%n")] {
        let (output, text) = call(&kit, 12, plugin, &[variable]);
        assert_eq!(output.status.code(), Some(3), "{text}");
        assert!(text.contains(&format!("NET/oxccl-{plugin}: ")) && text.contains(why), "{text}");
    }
}

#[test]
fn the_plugins_export_the_tables_alone_and_stay_loaded() {
    for plugin in ["socket", "verbs"].map(exported) {
        let read = |tool: &str, flags: [&str; 3]| {
            let output = Command::new(tool).args(flags).arg(&plugin).output().unwrap();
            String::from_utf8(output.stdout).unwrap()
        };
        let names = read("nm", ["--dynamic", "--defined-only", "--format=just-symbols"]);
        let mut tables: Vec<_> = VERSIONS.map(|n| format!("ncclNetPlugin_v{n}")).collect();
        tables.sort();
        assert_eq!(names.lines().collect::<Vec<_>>(), tables);
        assert!(read("readelf", ["--dynamic", "--wide", "--"]).contains("NODELETE"));
    }
}
