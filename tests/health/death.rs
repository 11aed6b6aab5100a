//! Ranks that die, leave or abort.

use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;

use crate::job::{Job, Layout, REMOTE, SETTLE, assert_says};
use crate::protocol::{LARGE, Op, Request};

#[test]
fn survivors_name_a_killed_rank_whose_child_lives_on_and_then_shrink() {
    for layout in [Layout::OneHost, Layout::Hosts(2)] {
        let mut job = Job::start(4, layout, &[]);
        job.check_all_reduce();
        job.request(2, Request::Fork);
        job.succeeds(2);
        job.exclude(2);
        job.request_all(|_| Request::run(Op::Sum(LARGE)));
        sleep(SETTLE);
        job.kill(2);
        let cause = format!("cannot finish: {} died", job.name(2));
        job.all_fail(REMOTE, &["collective 2, allreduce(300000 x int32, sum)", &cause]);
        job.all_succeed(|_| Request::Shrink(vec![2]));
        job.check_all_reduce();
    }
}

#[test]
fn a_late_rank_does_not_hide_a_dead_one() {
    let mut job = Job::start(3, Layout::OneHost, &[]);
    job.request(0, Request::run(Op::Sum(10)));
    sleep(SETTLE);
    job.kill(2);
    job.fails(0, REMOTE, &[&format!("{} died", job.name(2))]);
}

#[test]
fn the_root_cause_runs_down_a_chain_of_receives() {
    for layout in [Layout::OneHost, Layout::Hosts(2)] {
        let mut job = Job::start(6, layout, &[]);
        job.exclude(0);
        job.request_all(|rank| Request::run(Op::Receive(rank - 1, 10)));
        sleep(SETTLE);
        job.kill(0);
        for rank in 1..6 {
            let message = job.fails(rank, REMOTE, &[&format!("{} died", job.name(0))]);
            assert_eq!(message.matches("cannot finish").count(), 1, "{message}");
        }
    }
}

#[test]
fn a_rank_that_leaves_fails_only_those_that_need_it_and_says_how_it_left() {
    let ways =
        [(Request::Exit, "exited"), (Request::Destroy, "destroyed"), (Request::Abort, "aborted")];
    for (layout, (leave, how)) in
        Layout::BOTH.into_iter().flat_map(|l| ways.clone().map(|w| (l, w)))
    {
        let mut job = Job::start(3, layout, &[]);
        job.all_succeed(|rank| {
            Request::Run(vec![Op::Send((rank + 1) % 3, 10), Op::Receive((rank + 2) % 3, 10)])
        });
        job.request(2, leave);
        job.exclude(2);
        sleep(SETTLE);
        job.all_succeed(|rank| Request::run([Op::Send(1, 10), Op::Receive(0, 10)][rank]));
        job.request(0, Request::run(Op::Receive(2, 10)));
        job.fails(0, REMOTE, &[&format!("{} {how}", job.name(2))]);
    }
}

#[test]
fn a_split_names_a_dead_rank_even_to_ranks_that_come_late() {
    for layout in Layout::BOTH {
        let mut job = Job::start(5, layout, &[]);
        job.kill(4);
        let cause = format!("{} died", job.name(4));
        // Across hosts, each hears of it from the one before.
        for rank in [1, 0, 2, 3] {
            job.request(rank, Request::Split);
            job.fails(rank, REMOTE, &[&cause]);
        }
    }
}

#[test]
fn abort_ends_a_waiting_call_while_the_peer_is_paused() {
    for layout in Layout::BOTH {
        let mut job = Job::start(2, layout, &[]);
        job.check_all_reduce();
        job.signal(1, Signal::STOP);
        job.request(0, Request::run(Op::Sum(LARGE)));
        sleep(SETTLE);
        job.request(0, Request::Abort);
        // The abort and the call return in either order.
        let codes = [(); 2].map(|()| job.reply(0, Duration::from_secs(2)).code);
        assert_eq!(codes.iter().filter(|&&code| code == 0).count(), 1, "{codes:?}");
        job.signal(1, Signal::CONT);
        job.request(1, Request::run(Op::Receive(0, 10)));
        job.fails(1, REMOTE, &[&format!("{} aborted", job.name(0))]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn abort_returns_while_a_replay_waits_and_its_graph_lives() {
    let mut job = Job::start(2, Layout::OneHost, &[]);
    job.all_succeed(|_| Request::Capture(Op::Sum(LARGE)));
    job.all_succeed(|_| Request::Replay(0));
    job.request(0, Request::Replay(0));
    sleep(SETTLE);
    job.request(0, Request::Abort);
    let codes = [(); 2].map(|()| job.reply(0, Duration::from_secs(2)).code);
    assert_eq!(codes.iter().filter(|&&code| code == 0).count(), 1, "{codes:?}");
    job.request(1, Request::run(Op::Receive(0, 10)));
    job.fails(1, REMOTE, &[&format!("{} aborted", job.name(0))]);
}

#[test]
fn a_process_can_be_told_to_exit_on_a_failure() {
    let mut job = Job::start(2, Layout::OneHost, &[("OXCCL_ON_ERROR", "exit")]);
    job.request(0, Request::run(Op::Sum(10)));
    job.kill(1);
    assert_eq!(job.exit_code(0), Some(REMOTE));
    assert!(job.warnings()[0].contains("died"));
}

#[test]
fn a_wait_for_a_rank_that_has_finalized_is_an_error() {
    for layout in Layout::BOTH {
        for call in [Op::Sum(10), Op::Receive(1, 10)] {
            let mut job = Job::start(2, layout, &[]);
            job.check_all_reduce();
            job.all_succeed(|rank| Request::run([Op::Receive(1, 10), Op::Send(0, 10)][rank]));
            job.request(1, Request::Finalize);
            job.succeeds(1);
            job.request(0, Request::run(call));
            job.fails(0, REMOTE, &[&format!("{} finalized", job.name(1))]);
        }
    }
}

/// Rank 0 fails after its last call has returned.
fn unread_failure(variables: &[(&str, &str)]) -> Job {
    let mut job = Job::start(2, Layout::OneHost, variables);
    job.request(0, Request::run(Op::Send(1, 10)));
    job.succeeds(0);
    job.kill(1);
    job
}

#[test]
fn a_failure_that_no_call_reads_ends_the_process_after_its_grace() {
    let grace = ("OXCCL_ERROR_GRACE", "1.5");
    let mut unread = unread_failure(&[grace]);
    let mut read = unread_failure(&[grace]);
    read.request(0, Request::AwaitError);
    read.fails(0, REMOTE, &["died"]);
    let mut spared = unread_failure(&[grace, ("OXCCL_ON_ERROR", "return")]);
    let by_default = unread_failure(&[]);

    assert_says(&by_default.only_warning(), &["died", "The process will exit in 600 s"]);
    assert_eq!(unread.exit_code(0), Some(REMOTE));
    assert_says(&unread.warnings()[0], &["died", "The process will exit in 1.5 s"]);
    assert!(!spared.warnings()[0].contains("will exit"));
    for job in [&mut read, &mut spared] {
        job.request(0, Request::Abort);
        job.succeeds(0);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_program_that_only_synchronizes_ends_after_its_grace() {
    let mut job = Job::start(2, Layout::OneHost, &[("OXCCL_ERROR_GRACE", "1")]);
    job.request(0, Request::Synchronize(Op::Sum(10)));
    sleep(SETTLE);
    job.kill(1);
    assert_eq!(job.exit_code(0), Some(REMOTE));
}
