//! `oxccl status`, and flight records.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;
use std::{env, fs};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use serde_json::{Value, json};

use crate::job::{Job, Layout, REMOTE, SETTLE, assert_says};
use crate::protocol::{Op, Request};

/// The exit status for a job that is stuck or has failed.
const TROUBLE: i32 = 3;

pub fn oxccl() -> Command {
    Command::new(env::var_os("OXCCL_TEST_COMMAND").unwrap_or(env!("CARGO_BIN_EXE_oxccl").into()))
}

/// The exit status, and the output or else the error message.
pub fn command(arguments: &[&dyn AsRef<OsStr>]) -> (i32, String) {
    let output = oxccl().args(arguments).output().unwrap();
    let [text, errors] = [output.stdout, output.stderr].map(|b| String::from_utf8(b).unwrap());
    println!("{text}{errors}");
    (output.status.code().unwrap(), if text.is_empty() { errors } else { text })
}

/// The command's report, or else its error message.
pub fn status(arguments: &[&dyn AsRef<OsStr>]) -> Result<String, String> {
    match command(&[&[&"status" as &dyn AsRef<OsStr>], arguments].concat()) {
        (0 | TROUBLE, text) => Ok(text),
        (_, errors) => Err(errors),
    }
}

/// A process that ends with the test.
pub struct Background(pub Child);

impl Drop for Background {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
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

#[test]
fn the_exit_status_tells_of_trouble_and_saved_json_reads_back_the_same() {
    let mut job = Job::start(2, Layout::Hosts(1), &[]);
    job.check_all_reduce();
    let (pid, saved) = (format!("--pid={}", job.pid(0)), job.records().with_extension("json"));
    let check = |expected, words: &[&str]| {
        let (code, json) = command(&[&"status", &"--json", &pid]);
        fs::write(&saved, &json).unwrap();
        assert_eq!(code, expected);
        assert_eq!(command(&[&"status", &"--json", &saved]), (expected, json));
        assert_says(&status(&[&saved]).unwrap(), words);
    };
    check(0, &["of 2 ranks"]);
    job.request(0, Request::run(Op::Sum(10)));
    sleep(3 * SETTLE);
    // So far it may only be slow.
    check(0, &["never made the call"]);
    assert_eq!(command(&[&"status", &"--stuck-after=0.4", &pid]).0, TROUBLE);
    assert_eq!(command(&[&"status", &"--stuck-after=0.4", &saved]).0, TROUBLE);
    job.kill(1);
    job.fails(0, REMOTE, &["died"]);
    check(TROUBLE, &["died"]);
    assert_eq!(command(&[&"status", &"--stuck-after=600", &pid]).0, TROUBLE);
}

#[test]
fn a_pid_that_is_gone_is_trouble() {
    let mut child = Background(Command::new("sleep").arg("60").spawn().unwrap());
    let pid = child.0.id().to_string();
    let ask = || command(&[&"status", &"--pid", &pid]);
    assert_eq!(ask().0, 0, "it may yet make a communicator");
    child.0.kill().unwrap();
    let ended = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    waitid(WaitId::Pid(Pid::from_child(&child.0)), ended).unwrap();
    let unreaped = ask();
    child.0.wait().unwrap();
    for (code, text) in [unreaped, ask()] {
        assert_eq!(code, TROUBLE);
        assert_says(&text, &[&format!("process {pid} has ended")]);
    }
}

/// The ranks are not children of this `oxccl run`, but know it as its children would.
#[test]
fn sigterm_leaves_records_of_a_stuck_job_even_if_its_ranks_go_first() {
    // The ranks say where records go, from a working directory of their own.
    let [plain, none] = ["records", "none"];
    for (is_stuck, ranks_go_first, place) in
        [(true, false, plain), (true, true, plain), (false, false, plain), (true, false, none)]
    {
        let folder = tempfile::tempdir().unwrap();
        let (records, mut run) = (folder.path().join(place), oxccl());
        let unused = folder.path().join("unused");
        run.args(["run", "--quiet", "sh", "-c", "echo $OXCCL_RUN_SOCKET; exec sleep 60"]);
        run.env("OXCCL_RECORD_DIR", &unused).env("XDG_CACHE_HOME", folder.path());
        let (mut run, mut socket) =
            (Background(run.stdout(Stdio::piped()).spawn().unwrap()), String::new());
        BufReader::new(run.0.stdout.take().unwrap()).read_line(&mut socket).unwrap();
        let mut job = Job::start_with(2, Layout::OneHost, |_, command| {
            command.env("OXCCL_RUN_SOCKET", socket.trim()).env("OXCCL_RECORD_DIR", place);
            command.current_dir(folder.path());
        });
        job.check_all_reduce();
        let late = format!("{}, which never made the call", job.name(1));
        if is_stuck {
            job.request(0, Request::run(Op::Sum(10)));
            sleep(4 * SETTLE);
        }
        let _job = (!ranks_go_first).then_some(job);
        kill_process(Pid::from_child(&run.0), Signal::TERM).unwrap();
        assert_eq!(run.0.wait().unwrap().signal(), Some(Signal::TERM.as_raw()));
        assert_eq!([records.exists(), unused.exists()], [is_stuck && place != none, false]);
        if records.exists() {
            assert_says(&status(&[&records]).unwrap(), &[&late]);
            let (code, json) = command(&[&"status", &"--json", &records]);
            let saved = folder.path().join("saved.json");
            fs::write(&saved, json).unwrap();
            assert_eq!([code, command(&[&"status", &saved]).0], [TROUBLE; 2]);
        }
    }
}
