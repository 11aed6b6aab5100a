//! `oxccl doctor` with no GPU. tests/hip-stand-in/checks/doctor.cpp gives it GPUs and faults.

#![cfg(feature = "cli")]

mod job;
mod launchers;
mod namespaces;
mod verbs;

use std::path::Path;
use std::process::Command;
use std::{env, fs, mem};

use serde_json::{Value, json};
use tempfile::TempDir;

/// A machine with nothing in its sysfs.
struct Machine(TempDir);

struct Outcome {
    code: Option<i32>,
    stdout: String,
}

impl Machine {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn root(&self) -> &Path {
        self.0.path()
    }

    fn put(&self, path: &str, text: &str) {
        let path = self.root().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// `before` is for the shell, as in `ulimit -n 99;` or `NAME=value`.
    fn command(&self, before: &str, flags: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("{before} exec \"$0\" doctor {flags}")]);
        command.arg(env!("CARGO_BIN_EXE_oxccl")).env_clear();
        command.envs(env::var_os("PATH").map(|path| ("PATH", path)));
        command.envs([("HOME", self.root()), ("OXCCL_SYSFS_ROOT", self.root())]);
        command.envs([("OXCCL_BACKEND", "host"), ("NCCL_SOCKET_IFNAME", "lo")]);
        command.envs([("HIP_VISIBLE_DEVICES", "-1"), ("CUDA_VISIBLE_DEVICES", "-1")]);
        command
    }

    fn doctor(&self, before: &str, flags: &str) -> Outcome {
        let output = self.command(before, flags).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr), "", "a pipe gets no progress");
        Outcome { code: output.status.code(), stdout: String::from_utf8(output.stdout).unwrap() }
    }
}

impl Outcome {
    #[track_caller]
    fn json(&self, code: i32) -> Value {
        assert_eq!(self.code, Some(code), "{}", self.stdout);
        let report: Value = serde_json::from_str(&self.stdout).unwrap();
        assert_eq!(report["passed"], code == 0);
        report
    }
}

/// As "severity: what; remedy".
#[track_caller]
fn problem(report: &Value, id: &str) -> String {
    let found = report["problems"].as_array().unwrap().iter().find(|problem| problem["id"] == id);
    let field =
        |name: &str| found.unwrap_or_else(|| panic!("no {id} in {report:#}"))[name].as_str();
    let [severity, what, remedy] = ["severity", "what", "remedy"].map(|name| field(name).unwrap());
    format!("{severity}: {what}; {remedy}")
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "no {part:?} in:\n{text}"));
}

#[test]
fn the_self_test_passes_apart_from_the_job_that_it_runs_in() {
    let machine = Machine::new();
    machine.put(".nccl.conf", "NCCL_COMM_ID=127.0.0.1:1\nNCCL_COMM_BLOCKING=0\n");
    let report = machine.doctor("RANK=3 WORLD_SIZE=8", "--seconds 0 --ranks 3 --json").json(0);
    assert_eq!((&report["format"], &report["format_version"]), (&json!("oxccl-doctor"), &json!(1)));
    assert_eq!(report["gpus"]["backend"], "host");
    let test = &report["self_test"];
    let verdicts = test["trials"].as_array().unwrap().iter().map(|trial| &trial["verdict"]);
    assert_eq!(Vec::from_iter(verdicts), ["passed"; 5]);
    assert_eq!(test["ranks"], 3);
    assert!(test["all_reduce"][1]["busbw_gb_s"].as_f64().unwrap() > 0.0);
}

/// Every field of `old` is in `new`, with its type.
fn assert_keeps(old: &Value, new: &Value, path: &str) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => old.iter().for_each(|(name, old)| {
            let path = format!("{path}.{name}");
            assert_keeps(old, new.get(name).unwrap_or_else(|| panic!("{path} is gone")), &path);
        }),
        (Value::Array(old), Value::Array(new)) => {
            old.iter().zip(new).for_each(|(old, new)| assert_keeps(old, new, path));
        }
        // Limits are null where there are none.
        (Value::Null, _) | (Value::Number(_), Value::Null) => {}
        _ => assert_eq!(mem::discriminant(old), mem::discriminant(new), "{path}"),
    }
}

#[test]
fn the_json_keeps_every_field_of_the_first_release() {
    let old = serde_json::from_str(include_str!("report-1.json")).unwrap();
    let machine = Machine::new();
    machine.put("sys/class/infiniband/mlx5_0/ports/1/state", "1: DOWN\n");
    let new = machine.doctor("", "--seconds 0 --json").json(0);
    assert_keeps(&old, &new, "");
    assert_eq!(old["format_version"], new["format_version"]);
}

#[test]
fn warnings_have_remedies_and_fail_only_a_strict_run() {
    let (machine, before) = (Machine::new(), "ulimit -n 200; NCCL_P2P_DISABEL=1");
    let outcome = machine.doctor(before, "--no-test");
    assert_eq!(outcome.code, Some(0));
    let parts = ["did you mean NCCL_P2P_DISABLE?", "only 200 files", "remedy: raise", "not run"];
    assert_has(&outcome.stdout, &parts);
    assert!(machine.doctor(before, "--no-test --strict --json").json(1)["self_test"].is_null());
}

#[test]
fn a_bad_setting_is_an_error() {
    let report = Machine::new().doctor("OXCCL_BACKEND=rocm", "--json").json(1);
    assert_has(&problem(&report, "bad-setting"), &["error: ", "OXCCL_BACKEND"]);
    assert!(report["self_test"].is_null());
}

#[test]
fn a_gpu_that_only_the_kernel_sees_is_an_error() {
    let machine = Machine::new();
    let no_gpu =
        |code| problem(&machine.doctor("OXCCL_BACKEND=", "--no-test --json").json(code), "no-gpu");
    assert_has(&no_gpu(0), &["warning: ", "hip: ", "cuda: "]);
    machine.put("sys/class/kfd/kfd/dev", "235:0\n");
    assert_has(&no_gpu(1), &["error: ", "--device /dev/kfd"]);
    machine.put("dev/kfd", "");
    assert_has(&no_gpu(1), &["error: ", "install ROCm"]);
}

#[test]
fn an_unused_rdma_port_is_shown_without_its_address() {
    let machine = Machine::new();
    for (file, text) in [
        ("state", "4: ACTIVE\n"),
        ("link_layer", "Ethernet\n"),
        ("gids/0", "0000:0000:0000:0000:0000:ffff:c000:0207\n"),
        ("gid_attrs/types/0", "RoCE v2\n"),
    ] {
        machine.put(&format!("sys/class/infiniband/mlx5_0/ports/1/{file}"), text);
    }
    machine.put(".nccl.conf", "NCCL_API_TOKEN=sesame\n");
    let before = "ulimit -l 64; NCCL_IB_DISABLE=1 OXCCL_PASSWORD=sesame";
    let report = machine.doctor(before, "--no-test --json").json(0);
    assert_has(&problem(&report, "rdma-unused"), &["TCP", "NCCL_IB_DISABLE=1"]);
    assert_has(&problem(&report, "memlock"), &["64 KiB", "ulimit -l"]);

    let home = machine.root().to_str().unwrap();
    for shown in [report.to_string(), machine.doctor(before, "--no-test").stdout] {
        assert_has(&shown, &["mlx5_0:1", "<IPv4>, RoCE v2", "~/.nccl.conf"]);
        assert!(
            !["192.0.2.7", "sesame", home].iter().any(|secret| shown.contains(secret)),
            "{shown}"
        );
    }
    assert_has(&machine.doctor(before, "--no-test --unmasked").stdout, &["192.0.2.7", home]);
}

#[test]
fn a_plugin_that_crashes_is_reported_with_the_rest() {
    let machine = Machine::new();
    machine.put(
        "plugin.c",
        "__attribute__((constructor)) static void load(void) { __builtin_trap(); }",
    );
    let before = "ulimit -c 0; cd && cc -shared -fPIC -o plugin.so plugin.c && NCCL_NET_PLUGIN=$HOME/plugin.so";
    let report = machine.doctor(before, "--seconds 0 --json").json(1);
    assert_has(&problem(&report, "survey"), &["the network", "signal", "NCCL_NET_PLUGIN=none"]);
    assert_eq!(report["self_test"]["trials"][0]["verdict"], "passed");
}
