//! Data that a call has reported as sent either arrives, or some call fails.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;

use crate::job::{INVALID_USAGE, Job, Layout, PROMPTLY, REMOTE, SETTLE, assert_says};
use crate::protocol::{Op, Request};

/// More than the receiver's slots and socket hold, and less than the sender's socket does.
const BURST: (usize, usize) = (32, 8192);

fn exchange(job: &mut Job) {
    job.all_succeed(|rank| Request::Run(vec![Op::Send(1 - rank, 10), Op::Receive(1 - rank, 10)]));
}

fn completes(job: &mut Job, rank: usize, request: Request) {
    job.request(rank, request);
    job.succeeds(rank);
}

/// What waits in the receive queues of the process's TCP sockets.
fn unread_bytes(pid: u32) -> u64 {
    let links = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let links: Vec<_> = links.filter_map(|entry| fs::read_link(entry.path()).ok()).collect();
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/{pid}/net/{name}")));
    let rows = tables.iter().flatten().flat_map(|table| table.lines().skip(1));
    let unread = |row: &str| {
        let fields: Vec<_> = row.split_whitespace().collect();
        links.contains(&format!("socket:[{}]", fields[9]).into()).then_some(())?;
        u64::from_str_radix(fields[4].split_once(':')?.1, 16).ok()
    };
    rows.filter_map(unread).sum()
}

#[test]
fn a_late_receiver_gets_all_that_a_finished_sender_sent() {
    let (mut job, (messages, count)) = (Job::start(2, Layout::Hosts(1), &[]), BURST);
    completes(&mut job, 0, Request::Run(vec![Op::Send(1, count); messages]));
    completes(&mut job, 0, Request::Finalize);
    // A full socket would leave the rest with the sender's kernel, which gives up after minutes.
    assert!(unread_bytes(job.pid(1)) < count as u64);
    completes(&mut job, 0, Request::Destroy);
    job.request(0, Request::Exit);
    assert_eq!(job.exit_code(0), Some(0));
    (0..messages).for_each(|_| completes(&mut job, 1, Request::run(Op::Receive(0, count))));
    completes(&mut job, 1, Request::Destroy);
    assert_eq!(job.warnings(), [""; 0]);
}

#[test]
fn a_destroy_that_waits_for_a_paused_receiver_says_so_and_fails_if_that_dies() {
    for signal in [Signal::CONT, Signal::KILL] {
        let mut job = Job::start(2, Layout::Hosts(1), &[("OXCCL_STALL_WARNING", "1")]);
        exchange(&mut job);
        job.signal(1, Signal::STOP);
        completes(&mut job, 0, Request::run(Op::Send(1, 10)));
        job.request(0, Request::Destroy);
        assert_says(&job.only_warning(), &[&job.name(1), "has yet to take data"]);
        job.signal(1, signal);
        if signal == Signal::CONT {
            job.succeeds(0);
            completes(&mut job, 1, Request::run(Op::Receive(0, 10)));
        } else {
            job.fails(0, REMOTE, &[&format!("{} died", job.name(1))]);
        }
    }
}

#[test]
fn a_send_to_a_dead_rank_fails() {
    for layout in Layout::BOTH {
        let mut job = Job::start(2, layout, &[]);
        exchange(&mut job);
        job.kill(1);
        sleep(SETTLE);
        job.request(0, Request::run(Op::Send(1, 10)));
        job.fails_eventually(0, REMOTE, &[&format!("{} died", job.name(1))]);
        // The failure has been read.
        completes(&mut job, 0, Request::Destroy);
    }
}

#[test]
fn a_send_that_is_never_received_fails_whichever_rank_ends() {
    for (layout, end) in Layout::BOTH.into_iter().zip([Request::Finalize, Request::Destroy]) {
        let mut job = Job::start(2, layout, &[]);
        completes(&mut job, 0, Request::run(Op::Send(1, 10)));
        completes(&mut job, 0, end.clone());
        job.request(1, end.clone());
        job.fails(1, INVALID_USAGE, &["rank 0 sent data that rank 1 finished without receiving"]);

        job.join();
        completes(&mut job, 0, Request::run(Op::Send(1, 10)));
        completes(&mut job, 1, Request::Abort);
        job.request(0, end);
        job.fails(0, REMOTE, &[&format!("{} aborted", job.name(1))]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_replayed_send_that_is_never_received_fails_too() {
    let mut job = Job::start(2, Layout::OneHost, &[]);
    job.all_succeed(|rank| Request::Capture([Op::Send(1, 10), Op::Receive(0, 10)][rank]));
    job.all_succeed(|_| Request::Replay(0));
    completes(&mut job, 0, Request::Replay(0));
    job.request(1, Request::Destroy);
    job.fails(1, INVALID_USAGE, &["finished without receiving"]);
    job.request(0, Request::Destroy);
    job.fails(0, REMOTE, &[&format!("{} destroyed", job.name(1))]);
}

#[test]
fn two_roots_cannot_both_end_well_however_late_one_is() {
    for (end, delay) in [(Request::Finalize, Duration::ZERO), (Request::Destroy, SETTLE)] {
        let mut job = Job::start(2, Layout::Hosts(1), &[]);
        for rank in 0..2 {
            job.request(rank, Request::Enqueue(Op::Broadcast(rank, 10)));
            job.request(rank, end.clone());
            sleep(delay);
        }
        for rank in 0..2 {
            let first = job.reply(rank, 2 * PROMPTLY);
            let failed = if first.code == 0 { job.reply(rank, PROMPTLY) } else { first };
            assert_eq!(failed.code, INVALID_USAGE, "{}", failed.message);
            assert_says(&failed.message, &["at collective 1", "root 0", "root 1"]);
        }
    }
}

#[test]
fn ranks_that_end_in_any_way_after_their_last_call_fail_nobody() {
    for layout in Layout::BOTH {
        let mut job = Job::start(5, layout, &[]);
        job.all_succeed(|rank| {
            let (next, previous) = ((rank + 1) % 5, (rank + 4) % 5);
            Request::Run(vec![Op::Send(next, 10), Op::Receive(previous, 10)])
        });
        job.check_all_reduce();
        job.kill(1);
        job.request(2, Request::Exit);
        completes(&mut job, 3, Request::Abort);
        completes(&mut job, 0, Request::Destroy);
        sleep(SETTLE);
        completes(&mut job, 4, Request::Finalize);
        assert_eq!(job.warnings(), [""; 0]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_replay_after_destroy_is_reported() {
    let mut job = Job::start(2, Layout::OneHost, &[]);
    job.all_succeed(|_| Request::Capture(Op::Sum(10)));
    job.all_succeed(|_| Request::Destroy);
    job.request(0, Request::Launch(0));
    let is_reported = || job.warnings().iter().any(|line| line.contains("a graph ran after"));
    assert!((0..100).any(|_| is_reported() || {
        sleep(SETTLE / 4);
        false
    }));
}

#[test]
fn a_late_rank_that_is_killed_fails_the_root_unless_it_made_the_call() {
    for makes_the_call in [false, true] {
        let mut job = Job::start(2, Layout::Hosts(1), &[]);
        completes(&mut job, 0, Request::run(Op::Broadcast(0, 10)));
        job.request(0, Request::Destroy);
        sleep(2 * SETTLE);
        if makes_the_call {
            completes(&mut job, 1, Request::run(Op::Broadcast(0, 10)));
        }
        job.kill(1);
        match makes_the_call {
            true => _ = job.succeeds(0),
            false => _ = job.fails(0, REMOTE, &[&format!("{} died", job.name(1))]),
        }
    }
}

/// A large process takes seconds to end, during which it is silent.
#[test]
fn a_rank_that_is_slow_to_end_after_its_last_call_fails_nobody() {
    let mut job = Job::start(2, Layout::Hosts(1), &[]);
    exchange(&mut job);
    job.signal(1, Signal::STOP);
    job.request(0, Request::Destroy);
    sleep(3 * SETTLE);
    job.kill(1);
    job.succeeds(0);
}
