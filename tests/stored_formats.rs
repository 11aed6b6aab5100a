//! Files that earlier releases wrote, read by today's command.
//!
//! `stored_formats/flight-records-1/` holds what the library of commit 277d39f wrote in two jobs of
//! three ranks, and beside each folder what its `oxccl status` printed, as text and as JSON. Only
//! host names and paths were replaced.
//!
//! `stored_formats/tuning-1/` is a folder as the first `oxccl tune` left it, on the host back end.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

/// In one job rank 2 dies. In the other it never makes the fourth collective.
const JOBS: [&str; 2] = ["death", "stall"];

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored_formats/flight-records-1").join(name)
}

fn status(flags: &[&str], path: &Path) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_oxccl"));
    let output = command.arg("status").args(flags).arg(path).output().unwrap();
    // Each of these jobs is in trouble.
    assert_eq!(output.status.code(), Some(3), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Later releases may add fields, but all of `old` must be in `new`, under the same names.
fn assert_kept(old: &Value, new: Option<&Value>, path: &str) {
    match (old, new) {
        (Value::Object(old), Some(Value::Object(new))) => {
            old.iter().for_each(|(key, it)| assert_kept(it, new.get(key), &format!("{path}.{key}")))
        }
        (Value::Array(old), Some(Value::Array(new))) if old.len() == new.len() => (0..old.len())
            .for_each(|at| assert_kept(&old[at], new.get(at), &format!("{path}[{at}]"))),
        _ => assert_eq!(new, Some(old), "{path}"),
    }
}

#[test]
fn a_released_flight_record_opens_whole() {
    for job in JOBS {
        let files = Vec::from_iter(fs::read_dir(stored(job)).unwrap().map(|it| it.unwrap().path()));
        assert!(!files.is_empty());
        for file in files {
            let record: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
            let report: Value = serde_json::from_str(&status(&["--json"], &file)).unwrap();
            let read = &report["communicators"][0];
            for (old, new) in [("communicator", "name"), ("ranks", "size"), ("snapshots", "ranks")]
            {
                assert_kept(&record[old], read.get(new), &format!("{}: {old}", file.display()));
            }
        }
    }
}

/// The text decodes the stored signatures, and names the cause from the stored waits.
#[test]
fn released_flight_records_mean_what_they_meant() {
    for job in JOBS {
        let then = fs::read_to_string(stored(&format!("{job}.txt"))).unwrap();
        let now = status(&[], &stored(job));
        let words = |line: &str| Vec::from_iter(line.split_whitespace().map(String::from));
        // The table has since gained a second column, for which these records have no value.
        let without_job_rank = |line: &str| {
            let mut words = words(line);
            if line.starts_with("  ") {
                assert!(["job-rank", "-"].contains(&words.remove(1).as_str()), "{line}");
            }
            words
        };
        let now = Vec::from_iter(now.lines().map(without_job_rank));
        assert_eq!(now, Vec::from_iter(then.lines().map(words)), "{job}");
    }
}

#[test]
fn released_json_opens_whole() {
    for job in JOBS {
        let file = stored(&format!("{job}.json"));
        let then: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        assert_kept(&then, Some(&serde_json::from_str(&status(&["--json"], &file)).unwrap()), job);
        assert_eq!(status(&[], &file), status(&[], &stored(job)));
    }
}

#[test]
fn released_flight_records_make_a_trace() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_oxccl"));
    let output = command.arg("trace").arg(stored("stall")).output().unwrap();
    let trace: Value = serde_json::from_slice(&output.stdout).unwrap();
    let names =
        Vec::from_iter(trace["traceEvents"].as_array().unwrap().iter().map(|it| &it["name"]));
    assert!(names.iter().any(|name| name.as_str().unwrap().starts_with("collective 4, ")));
    assert!(names.contains(&&Value::from("wait for rank 2")), "{names:?}");
}

/// The file's name is part of the format. Only the release is replaced, or it would be stale.
#[test]
fn a_released_tuning_profile_is_found_and_means_what_it_meant() {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored_formats/tuning-1");
    let (file, root) =
        (fs::read_dir(stored).unwrap().next().unwrap().unwrap(), tempfile::tempdir().unwrap());
    let text = fs::read_to_string(file.path()).unwrap().replace("0.1.0", env!("CARGO_PKG_VERSION"));
    fs::write(root.path().join(file.file_name()), &text).unwrap();
    fs::create_dir(root.path().join("proc")).unwrap();
    fs::write(root.path().join("proc/cpuinfo"), "model name : Example CPU\n").unwrap();

    let profile: Value = serde_json::from_str(&text).unwrap();
    let all = profile["choices"].as_array().unwrap();
    let choices = Vec::from_iter(all.iter().filter(|it| it["collective"] == "allreduce"));
    let size = |choice: &Value| choice["from"].as_u64().unwrap().next_multiple_of(4);
    let sizes = Vec::from_iter(choices.iter().map(|it| size(it).to_string())).join(",");
    let mut command = Command::new(env!("CARGO_BIN_EXE_oxccl"));
    command.args("bench --ranks 2 -n 1 -w 0 --repeats 1 -T 120 --sizes".split(' ')).arg(sizes);
    let variables = "OXCCL_BACKEND=host OXCCL_COSTS_OF=nvlink NCCL_MIN_CTAS=2 NCCL_BUFFSIZE=65536 \
                     NCCL_SOCKET_IFNAME=lo NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,TUNING";
    command.env_clear().envs(variables.split(' ').filter_map(|it| it.split_once('=')));
    let output = command
        .env("OXCCL_SYSFS_ROOT", root.path())
        .env("OXCCL_TUNING", root.path())
        .output()
        .unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    let taken = format!("rank 1 takes {0} of the tuning profile's {0} choices", all.len());
    assert!(output.status.success() && log.contains(&taken) && choices.len() > 1, "{log}");
    for choice in choices {
        let [algorithm, protocol] =
            ["algorithm", "protocol"].map(|it| choice[it].as_str().unwrap());
        let line = format!(
            ": {} Bytes -> Algo {algorithm} proto {} ",
            size(choice),
            protocol.to_uppercase()
        );
        assert!(log.contains(&line), "no '{line}' in:\n{log}");
    }
}
