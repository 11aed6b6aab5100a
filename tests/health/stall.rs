//! Ranks that are late, paused or stuck.

use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;

use crate::job::{Job, Layout, REMOTE, assert_says};
use crate::protocol::{HUGE, LARGE, Op, Request};

const SOON: (&str, &str) = ("OXCCL_STALL_WARNING", "1");

#[test]
fn one_report_names_the_late_rank_and_the_job_goes_on() {
    for layout in [Layout::OneHost, Layout::Hosts(2)] {
        let mut job = Job::start(6, layout, &[SOON]);
        job.all_succeed(|_| Request::run(Op::Max(7)));
        job.exclude(3);
        job.request_all(|_| Request::run(Op::Sum(10)));
        let culprit = format!("for {}, which never made the call", job.name(3));
        let last = "Its last operation was collective 1, allreduce(7 x int32, max)";
        assert_says(&job.only_warning(), &["waits in collective 2", &culprit, last]);
        job.request(3, Request::run(Op::Sum(10)));
        (0..6).for_each(|rank| _ = job.succeeds(rank));
    }
}

#[test]
fn a_long_send_to_a_late_rank_on_another_host_blames_the_rank_and_not_the_network() {
    let mut job = Job::start(2, Layout::Hosts(1), &[SOON]);
    job.request(0, Request::run(Op::Send(1, HUGE)));
    let warning = job.only_warning();
    assert_says(&warning, &[&format!("for {}, which never made the call", job.name(1))]);
    job.request(1, Request::run(Op::Receive(0, HUGE)));
    job.all_finish();
}

#[test]
fn the_report_follows_a_chain_to_a_paused_rank_which_only_delays_the_job() {
    for layout in Layout::BOTH {
        let mut job = Job::start(4, layout, &[SOON]);
        job.all_succeed(|rank| {
            Request::Run(vec![Op::Send((rank + 1) % 4, 10), Op::Receive((rank + 3) % 4, 10)])
        });
        job.signal(0, Signal::STOP);
        sleep(Duration::from_millis(500));
        (1..4).for_each(|rank| job.request(rank, Request::run(Op::Receive(rank - 1, 10))));
        let culprit = format!("from rank 0, for {}, which does not answer", job.name(0));
        assert_says(&job.only_warning(), &["rank 1 waits in a receive of 40 bytes", &culprit]);
        job.signal(0, Signal::CONT);
        (0..3).for_each(|rank| job.request(rank, Request::run(Op::Send(rank + 1, 10))));
        [0, 1, 1, 2, 2, 3].into_iter().for_each(|rank| _ = job.succeeds(rank));
    }
}

#[test]
fn a_rank_that_is_held_up_in_another_communicator_is_said_to_be() {
    let mut job = Job::start(3, Layout::OneHost, &[("OXCCL_TIMEOUT", "1.5")]);
    job.all_succeed(|_| Request::Split);
    job.request(0, Request::Return);
    job.succeeds(0);
    job.request(0, Request::run(Op::Receive(1, 10)));
    sleep(Duration::from_millis(600));
    job.request(1, Request::run(Op::Receive(2, 10)));
    job.fails(0, REMOTE, &[&job.name(1), "Its process is itself waiting in communicator 0x"]);
}

#[test]
fn ranks_that_have_finished_their_work_never_time_out() {
    let jobs = [(1, Layout::OneHost), (3, Layout::Hosts(2))].map(|(ranks, layout)| {
        let mut job = Job::start(ranks, layout, &[("OXCCL_TIMEOUT", "1.5")]);
        job.all_succeed(|_| Request::Run(vec![Op::Sum(0), Op::Sum(LARGE), Op::Broadcast(0, 0)]));
        job.all_succeed(|rank| Request::Run(vec![Op::Send(rank, 5), Op::Receive(rank, 5)]));
        job
    });
    sleep(Duration::from_secs(2));
    for mut job in jobs {
        job.check_all_reduce();
        assert_eq!(job.warnings(), [""; 0]);
    }
}

#[test]
fn a_rank_that_splits_while_the_other_reduces_is_said_to() {
    let mut job = Job::start_with(2, Layout::OneHost, |rank, command| {
        command.envs((rank == 0).then_some(("OXCCL_TIMEOUT", "1")));
    });
    job.request_all(|rank| if rank == 0 { Request::run(Op::Sum(10)) } else { Request::Split });
    job.fails(0, REMOTE, &[&format!("{}, which is in a split", job.name(1))]);
}

#[test]
fn a_timeout_fails_every_rank_with_the_same_culprit() {
    for layout in [Layout::OneHost, Layout::Hosts(2)] {
        let mut job = Job::start(4, layout, &[("OXCCL_TIMEOUT", "1")]);
        job.check_all_reduce();
        job.request(2, Request::Withhold(Op::Sum(10)));
        job.succeeds(2);
        job.exclude(2);
        job.request_all(|_| Request::run(Op::Sum(10)));
        let culprit = format!("{}, which has a group open", job.name(2));
        job.all_fail(REMOTE, &["timed out after", "OXCCL_TIMEOUT", &culprit]);
    }
}

#[test]
fn a_job_that_is_stopped_and_continued_does_not_time_out() {
    let mut job = Job::start(2, Layout::OneHost, &[("OXCCL_TIMEOUT", "2")]);
    job.request(0, Request::run(Op::Sum(10)));
    sleep(Duration::from_millis(200));
    (0..2).for_each(|rank| job.signal(rank, Signal::STOP));
    sleep(Duration::from_millis(2500));
    (0..2).for_each(|rank| job.signal(rank, Signal::CONT));
    sleep(Duration::from_millis(200));
    job.request(1, Request::run(Op::Sum(10)));
    job.all_finish();
}

#[test]
#[ignore = "needs the HIP stand-in"]
fn with_the_runtime_wedged_the_watchdog_reports_and_abort_returns() {
    // The first is asked before a launch is recorded, and the second after.
    let cases = [
        ("hipStreamGetCaptureInfo_v2:2", "is stuck in a call to the GPU runtime"),
        ("hipStreamWaitEvent:1", "has issued work that its GPU has not begun"),
    ];
    for ((call, reason), ranks) in cases.into_iter().zip([2, 1]) {
        let mut job = Job::start_with(ranks, Layout::OneHost, |rank, command| {
            command.env(SOON.0, SOON.1).envs((rank == 0).then_some(("OXCCL_TEST_HIP_HANG", call)));
        });
        if ranks == 2 {
            job.check_all_reduce();
        }
        job.request_all(|_| Request::run(Op::Sum(10)));
        assert_says(&job.only_warning(), &[&job.name(0), reason]);
        job.request(0, Request::Abort);
        assert_eq!(job.reply(0, Duration::from_secs(2)).code, 0);
    }
}
