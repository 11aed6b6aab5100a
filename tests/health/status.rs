//! `oxccl status`, and flight records.

use std::ffi::OsStr;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;
use std::{env, fs};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::job::{Job, Layout, REMOTE, assert_says};
use crate::protocol::{Op, Request};

/// What the command prints if it succeeds, or else its error message.
pub fn status(arguments: &[&dyn AsRef<OsStr>]) -> Result<String, String> {
    let command = env::var_os("OXCCL_TEST_COMMAND").unwrap_or(env!("CARGO_BIN_EXE_oxccl").into());
    let output = Command::new(command).arg("status").args(arguments).output().unwrap();
    let [text, errors] = [output.stdout, output.stderr].map(|b| String::from_utf8(b).unwrap());
    println!("{text}{errors}");
    if output.status.success() { Ok(text) } else { Err(errors) }
}

fn parse(text: Result<String, String>) -> Value {
    serde_json::from_str(&text.unwrap()).unwrap()
}

/// A job in which rank 0 has failed.
fn failed_job(prepare: impl Fn(&Job)) -> Job {
    let mut job = Job::start(2, Layout::OneHost, &[]);
    prepare(&job);
    (1..=3).for_each(|count| job.all_succeed(|_| Request::run(Op::Max(count))));
    job.kill(1);
    job.request(0, Request::run(Op::Sum(10)));
    job.fails(0, REMOTE, &["died"]);
    job
}

#[test]
fn one_process_shows_all_ranks_and_who_lags() {
    // Among twelve, rank 3 asks rank 5 through rank 4.
    for (ranks, layout) in [(5, Layout::OneHost), (12, Layout::Hosts(1))] {
        let mut job = Job::start(ranks, layout, &[]);
        job.check_all_reduce();
        job.exclude(4);
        job.request_all(|_| Request::run(Op::Sum(10)));
        sleep(Duration::from_millis(1000));
        let pid = job.pid(3).to_string();
        let report = parse(status(&[&"--json", &"--pid", &pid]));
        let communicator = &report["communicators"][0];
        assert_eq!([&report["version"], &communicator["lagging"]], [&json!(1), &json!([4])]);
        for rank in 0..ranks {
            assert_eq!(communicator["ranks"][rank]["who"]["pid"], job.pid(rank));
        }
        let late = format!("{}, which never made the call", job.name(4));
        assert_says(&status(&[&"--pid", &pid]).unwrap(), &["Lagging: rank 4", "waiting", &late]);

        job.signal(4, Signal::STOP);
        sleep(Duration::from_millis(1100));
        let paused = format!("{}, which does not answer", job.name(4));
        let text = status(&[&"--pid", &pid]).unwrap();
        assert_says(&text, &["silent", &paused]);
        assert_eq!(text.matches("  waiting  ").count(), ranks - 1, "{text}");
    }
}

#[test]
fn a_paused_process_is_noted_and_holds_up_no_other() {
    let mut job = Job::start(2, Layout::OneHost, &[]);
    job.signal(1, Signal::STOP);
    let paused = format!("process {} does not answer", job.pid(1));
    let [first, second] = [0, 1].map(|rank| format!("--pid={}", job.pid(rank)));
    assert_says(&status(&[&first, &second]).unwrap(), &["of 2 ranks", &paused]);
}

#[test]
fn a_failure_leaves_a_private_record_that_the_command_explains() {
    let job = failed_job(|_| {});
    let warning = job.warnings().remove(0);
    let path = warning.split_once("(flight record: ").unwrap().1.split_once(')').unwrap().0;
    // A loaded machine may take longer than the rank waits.
    let text = (0..100).find_map(|_| {
        fs::read_to_string(path).inspect_err(|_| sleep(Duration::from_millis(50))).ok()
    });
    let record = parse(Ok(text.unwrap()));
    assert_eq!(record["version"], 1);
    let calls = |rank: usize| record["snapshots"][rank]["journal"].as_array().unwrap().clone();
    assert_eq!(calls(0)[3]["call"], "collective 4, allreduce(10 x int32, sum)");
    assert_eq!(calls(1).len(), 3, "the dead rank's calls are there too");
    assert_eq!(fs::metadata(job.records()).unwrap().permissions().mode() & 0o777, 0o700);

    let cause = format!("Cause: {} died", job.name(1));
    assert_says(&status(&[&job.records()]).unwrap(), &["Lagging: rank 1", &cause]);
    fs::write(path, r#"{"version": 2}"#).unwrap();
    assert_says(&status(&[&path]).unwrap_err(), &["has version 2"]);
    fs::write(path, "[").unwrap();
    assert_says(&status(&[&path]).unwrap_err(), &["is not a flight record"]);
}

#[test]
fn old_records_go_and_nothing_else_does() {
    let job = failed_job(|job| {
        for number in 0..70 {
            let folder = job.records().join(format!("comm-{number:016x}"));
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("rank-0.json"), "").unwrap();
        }
        fs::create_dir(job.records().join("mine")).unwrap();
        fs::write(job.records().join("mine/rank-0.json"), "").unwrap();
        symlink("mine", job.records().join("comm-ffffffffffffffff")).unwrap();
    });
    let entries = || fs::read_dir(job.records()).unwrap().count();
    (0..100).take_while(|_| entries() > 66).for_each(|_| sleep(Duration::from_millis(50)));
    assert_eq!(entries(), 64 + 2);
    assert!(job.records().join("mine/rank-0.json").exists());
}

#[test]
fn a_record_that_cannot_be_written_does_not_hide_the_failure() {
    let job = failed_job(|job| fs::write(job.records(), "").unwrap());
    assert_says(&job.warnings().join("\n"), &["cannot write a flight record", "OXCCL_RECORD_DIR"]);
}
