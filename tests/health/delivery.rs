//! Data that a call has reported as sent either arrives, or some call fails.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;

use crate::job::{INVALID_USAGE, Job, Layout, PROMPTLY, REMOTE, SETTLE, assert_says};
use crate::rank::{Op, Order};

/// More than the receiver's slots and socket hold, and less than the sender's socket does.
const BURST: (usize, usize) = (32, 8192);

fn exchange(job: &mut Job) {
    job.all_succeed(|rank| Order::Run(vec![Op::Send(1 - rank, 10), Op::Receive(1 - rank, 10)]));
}

fn obeys(job: &mut Job, rank: usize, order: Order) {
    job.order(rank, order);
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
    obeys(&mut job, 0, Order::Run(vec![Op::Send(1, count); messages]));
    obeys(&mut job, 0, Order::Finalize);
    // A full socket would leave the rest with the sender's kernel, which gives up after minutes.
    assert!(unread_bytes(job.pid(1)) < count as u64);
    obeys(&mut job, 0, Order::Destroy);
    job.order(0, Order::Exit);
    assert_eq!(job.exit_code(0), Some(0));
    (0..messages).for_each(|_| obeys(&mut job, 1, Order::run(Op::Receive(0, count))));
    obeys(&mut job, 1, Order::Destroy);
    assert_eq!(job.warnings(), [""; 0]);
}

#[test]
fn a_destroy_that_waits_for_a_paused_receiver_says_so_and_fails_if_that_dies() {
    for signal in [Signal::CONT, Signal::KILL] {
        let mut job = Job::start(2, Layout::Hosts(1), &[("OXCCL_STALL_WARNING", "1")]);
        exchange(&mut job);
        job.signal(1, Signal::STOP);
        obeys(&mut job, 0, Order::run(Op::Send(1, 10)));
        job.order(0, Order::Destroy);
        assert_says(&job.only_warning(), &[&job.name(1), "has yet to take data"]);
        job.signal(1, signal);
        if signal == Signal::CONT {
            job.succeeds(0);
            obeys(&mut job, 1, Order::run(Op::Receive(0, 10)));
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
        job.order(0, Order::run(Op::Send(1, 10)));
        job.fails_by_and_by(0, REMOTE, &[&format!("{} died", job.name(1))]);
        // The failure has been read.
        obeys(&mut job, 0, Order::Destroy);
    }
}

#[test]
fn a_send_that_is_never_received_fails_whichever_rank_ends() {
    for (layout, end) in Layout::BOTH.into_iter().zip([Order::Finalize, Order::Destroy]) {
        let mut job = Job::start(2, layout, &[]);
        obeys(&mut job, 0, Order::run(Op::Send(1, 10)));
        obeys(&mut job, 0, end.clone());
        job.order(1, end.clone());
        job.fails(1, INVALID_USAGE, &["rank 0 sent data that rank 1 finished without receiving"]);

        job.join();
        obeys(&mut job, 0, Order::run(Op::Send(1, 10)));
        obeys(&mut job, 1, Order::Abort);
        job.order(0, end);
        job.fails(0, REMOTE, &[&format!("{} aborted", job.name(1))]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_replayed_send_that_is_never_received_fails_too() {
    let mut job = Job::start(2, Layout::OneHost, &[]);
    job.all_succeed(|rank| Order::Capture([Op::Send(1, 10), Op::Receive(0, 10)][rank]));
    job.all_succeed(|_| Order::Replay(0));
    obeys(&mut job, 0, Order::Replay(0));
    job.order(1, Order::Destroy);
    job.fails(1, INVALID_USAGE, &["finished without receiving"]);
    job.order(0, Order::Destroy);
    job.fails(0, REMOTE, &[&format!("{} destroyed", job.name(1))]);
}

#[test]
fn two_roots_cannot_both_end_well_however_late_one_is() {
    for (end, delay) in [(Order::Finalize, Duration::ZERO), (Order::Destroy, SETTLE)] {
        let mut job = Job::start(2, Layout::Hosts(1), &[]);
        for rank in 0..2 {
            job.order(rank, Order::Enqueue(Op::Broadcast(rank, 10)));
            job.order(rank, end.clone());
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
            Order::Run(vec![Op::Send(next, 10), Op::Receive(previous, 10)])
        });
        job.prove();
        job.kill(1);
        job.order(2, Order::Exit);
        obeys(&mut job, 3, Order::Abort);
        obeys(&mut job, 0, Order::Destroy);
        sleep(SETTLE);
        obeys(&mut job, 4, Order::Finalize);
        assert_eq!(job.warnings(), [""; 0]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_replay_after_destroy_is_reported() {
    let mut job = Job::start(2, Layout::OneHost, &[]);
    job.all_succeed(|_| Order::Capture(Op::Sum(10)));
    job.all_succeed(|_| Order::Destroy);
    job.order(0, Order::Launch(0));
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
        obeys(&mut job, 0, Order::run(Op::Broadcast(0, 10)));
        job.order(0, Order::Destroy);
        sleep(2 * SETTLE);
        if makes_the_call {
            obeys(&mut job, 1, Order::run(Op::Broadcast(0, 10)));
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
    job.order(0, Order::Destroy);
    sleep(3 * SETTLE);
    job.kill(1);
    job.succeeds(0);
}
