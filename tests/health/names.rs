//! Reports name a process alike in all its communicators, and carry the first cause across them.

use std::fs;
use std::thread::sleep;

use crate::job::{Job, Layout, PROMPTLY, REMOTE, SETTLE, assert_says};
use crate::protocol::{Op, Request};
use crate::status::{command, status};

const TENSOR: usize = 1;
const DATA: usize = 2;

/// Job rank 0 waits for job rank 2 in one pair, which waits for job rank 3 in another.
fn chain_of_subgroups(layout: Layout, variables: &[(&str, &str)]) -> Job {
    let mut job = Job::start(4, layout, variables);
    job.all_succeed(|rank| Request::SplitBy(rank as i32 / 2, 0, "tensor \"1\"\n".into()));
    job.check_all_reduce();
    job.all_succeed(|_| Request::Use(0));
    job.all_succeed(|rank| Request::SplitBy(rank as i32 % 2, 0, "data".into()));
    job.check_all_reduce();
    job.all_succeed(|rank| Request::Use(if rank == 2 { TENSOR } else { DATA }));
    [2, 0].into_iter().for_each(|rank| job.request(rank, Request::run(Op::Sum(10))));
    job
}

#[test]
fn a_rank_that_leaves_on_a_failure_is_not_blamed_for_it() {
    for (layout, is_killed) in Layout::BOTH.into_iter().flat_map(|l| [(l, false), (l, true)]) {
        let mut job = chain_of_subgroups(layout, &[]);
        job.kill(3);
        let death = format!("{} died", job.name_as(3, 1));
        job.fails(2, REMOTE, &[&death, &job.name_as(2, 0), r#""tensor \"1\"\n""#]);
        match is_killed {
            true => job.kill(2),
            false => job.request(2, Request::Exit),
        }
        let innocent = format!("After that failure, {}", job.name_as(2, 1));
        job.fails(0, REMOTE, &[&death, &innocent, &job.name_as(0, 0), r#""data""#]);
    }
}

#[test]
fn a_stall_names_its_first_cause_in_every_communicator() {
    for layout in Layout::BOTH {
        let mut job = chain_of_subgroups(layout, &[("OXCCL_TIMEOUT", "3")]);
        sleep(3 * SETTLE);
        let late = format!("{}, which never made the call", job.name_as(3, 1));
        let report = status(&[&"--pid", &job.pid(2).to_string()]).unwrap();
        assert_says(
            &report,
            &["job-rank", "Lagging: rank 1 (job rank 3)", &late, r#""data" of 2"#],
        );
        // Starts the test's own clock anew.
        job.request(1, Request::Use(0));
        [0, 2].into_iter().for_each(|rank| _ = job.fails(rank, REMOTE, &[&late]));
    }
}

#[test]
fn the_launchers_number_is_the_job_rank_if_it_started_every_rank() {
    for (tasks, job_rank) in [("8", 7), ("1", 1)] {
        let mut job = Job::start_with(2, Layout::OneHost, |rank, command| {
            let task = if tasks == "1" { 0 } else { 6 + rank };
            command.env("RANK", task.to_string()).env("WORLD_SIZE", tasks);
        });
        job.kill(1);
        job.request(0, Request::run(Op::Sum(10)));
        job.fails(0, REMOTE, &[&format!("rank 1 (job rank {job_rank}, pid {} on", job.pid(1))]);
    }
}

#[test]
#[ignore = "needs the HIP stand-in"]
fn a_rank_that_dies_inside_a_split_that_reverses_the_ranks_keeps_its_name() {
    // With two ranks, the second export is that of the new communicator's inboxes.
    let mut job = Job::start_with(2, Layout::OneHost, |rank, command| {
        command.envs((rank == 1).then_some(("OXCCL_TEST_HIP_HANG", "hsa_amd_ipc_memory_create:2")));
    });
    job.request_all(|rank| Request::SplitBy(0, -(rank as i32), "reversed".into()));
    sleep(2 * SETTLE);
    job.kill(1);
    job.fails(0, REMOTE, &[&format!("rank 0: {} died or aborted during", job.name(1))]);
}

#[test]
fn a_communicators_hash_is_spelled_one_way_everywhere() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("log");
    let mut job = Job::start_with(2, Layout::OneHost, |rank, command| {
        if rank == 0 {
            command.env("NCCL_DEBUG", "INFO").env("NCCL_DEBUG_SUBSYS", "ALL");
            command.env("NCCL_DEBUG_FILE", &log);
        }
    });
    job.check_all_reduce();
    let ask = |what: &str| command(&[&what, &format!("--pid={}", job.pid(0))]).1;
    let [table, metrics, trace] = ["status", "metrics", "trace"].map(ask);
    job.kill(1);
    job.request(0, Request::run(Op::Sum(10)));
    let message = job.reply(0, PROMPTLY).message;
    let record = job.record_files().remove(0);
    let [json, log] = [&record, &log].map(|path| fs::read_to_string(path).unwrap());

    let hash = table.split(' ').nth(1).unwrap();
    let digits = format!("{:x}", u64::from_str_radix(&hash[2..], 16).unwrap());
    assert_says(&log, &[&format!("commId {hash} "), &format!("comm {hash} [nranks=2]")]);
    for text in [&table, &metrics, &trace, &message, &record.display().to_string(), &json, &log] {
        let [all, alike] = [&digits, &format!("0x{digits}")].map(|it| text.matches(it).count());
        assert!(all > 0 && all == alike, "{hash} in {text}");
    }
}
