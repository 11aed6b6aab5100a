//! `oxccl trace`.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::thread::sleep;

use serde_json::Value;

use crate::job::{Job, Layout, REMOTE, SETTLE};
use crate::protocol::{Op, Request};
use crate::status::command;

fn trace(source: &dyn AsRef<OsStr>) -> Vec<Value> {
    let (code, json) = command(&[&"trace", source]);
    assert_eq!(code, 0);
    serde_json::from_str::<Value>(&json).unwrap()["traceEvents"].as_array().unwrap().clone()
}

fn named<'a>(events: &'a [Value], name: &str) -> Vec<&'a Value> {
    events.iter().filter(|event| event["name"] == name).collect()
}

/// In milliseconds.
fn span(event: &Value) -> (f64, f64) {
    let [start, length] = ["ts", "dur"].map(|field| event[field].as_f64().unwrap() / 1e3);
    (start, start + length)
}

fn all_wait_for(job: &mut Job, late: usize) {
    for rank in job.ranks.clone().into_iter().filter(|&rank| rank != late) {
        job.request(rank, Request::run(Op::Sum(10)));
    }
    sleep(SETTLE);
    job.request(late, Request::run(Op::Sum(10)));
    job.all_finish();
}

#[test]
fn a_live_trace_has_all_hosts_and_subgroups_and_marks_the_waits() {
    let mut job = Job::start(4, Layout::Hosts(2), &[]);
    all_wait_for(&mut job, 3);
    job.all_succeed(|rank| Request::run([Op::Send, Op::Receive][rank / 2](rank ^ 2, 5)));
    job.all_succeed(|rank| Request::SplitBy(rank as i32 / 2, 0, "host".into()));
    job.all_succeed(|_| Request::run(Op::AllGather(3)));
    let events = trace(&format!("--pid={}", job.pid(0)));
    let processes =
        |name| BTreeSet::from_iter(named(&events, name).iter().map(|it| it["pid"].as_u64()));
    let counts = ["allreduce", "allgather", "send", "recv"].map(|name| processes(name).len());
    assert_eq!(counts, [4, 4, 2, 2]);
    let late = span(named(&events, "allreduce")[3]).0;
    let waits = named(&events, "wait for job rank 3").into_iter().map(span);
    assert_eq!(waits.filter(|&(start, end)| start < late && (end - late).abs() < 0.01).count(), 3);
}

#[test]
fn a_trace_of_records_has_the_dead_rank_and_needs_no_common_clock() {
    let mut job = Job::start(2, Layout::OneHost, &[]);
    all_wait_for(&mut job, 1);
    job.kill(1);
    job.request(0, Request::run(Op::Max(10)));
    job.fails(0, REMOTE, &["died"]);
    let path = job.record_files().remove(0);
    let spans = || Vec::from_iter(named(&trace(&path), "allreduce").into_iter().map(span));
    let before = spans();
    assert_eq!(before.len(), 3);

    let mut record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let call = &mut record["snapshots"][1]["history"]["collectives"][0];
    for field in ["began_ns", "ended_ns"] {
        call[field] = (call[field].as_u64().unwrap() + 7_000_000_000).into();
    }
    fs::write(&path, record.to_string()).unwrap();
    assert_eq!(spans(), before);
}
