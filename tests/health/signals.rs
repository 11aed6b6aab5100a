//! Waits for the signals of ranks that are late or dead.

use std::thread::sleep;

use rustix::process::Signal;

use crate::job::{Job, Layout, REMOTE, SETTLE, assert_says};
use crate::protocol::{Op, Request};

#[test]
fn the_report_follows_waits_to_the_rank_that_never_signalled() {
    for layout in Layout::BOTH {
        let mut job = Job::start(3, layout, &[("OXCCL_STALL_WARNING", "1")]);
        job.request(0, Request::run(Op::Signal(2)));
        job.succeeds(0);
        (1..3).for_each(|rank| job.request(rank, Request::run(Op::Wait(rank - 1))));
        let culprit = format!("for {}, which never made the call", job.name(0));
        let wait = "rank 1 waits in a wait for a signal from rank 0";
        assert_says(
            &job.only_warning(),
            &[wait, &culprit, "last operation was a signal to rank 2"],
        );
        (0..2).for_each(|rank| job.request(rank, Request::run(Op::Signal(rank + 1))));
        [0, 1, 1, 2].into_iter().for_each(|rank| _ = job.succeeds(rank));
    }
}

#[test]
fn a_wait_for_a_killed_rank_fails_and_so_does_a_signal_to_it() {
    for layout in Layout::BOTH {
        let mut job = Job::start(4, layout, &[]);
        job.all_succeed(|rank| {
            Request::Run(if rank == 0 { vec![Op::Signal(1)] } else { vec![Op::Signal(0)] })
        });
        job.request(1, Request::Run(vec![Op::Wait(0), Op::Wait(0)]));
        job.request(2, Request::run(Op::Wait(0)));
        sleep(SETTLE);
        job.kill(0);
        let cause = format!("cannot finish: {} died", job.name(0));
        job.fails(1, REMOTE, &["a wait for 2 signals from rank 0", &cause]);
        job.fails(2, REMOTE, &["a wait for a signal from rank 0", &cause]);
        sleep(SETTLE);
        job.request(3, Request::run(Op::Signal(0)));
        job.fails(3, REMOTE, &["a signal to rank 0", &cause]);
    }
}

#[test]
fn a_destroy_waits_until_its_signals_have_reached_a_paused_rank() {
    let mut job = Job::start(2, Layout::Hosts(1), &[("OXCCL_STALL_WARNING", "1")]);
    job.all_succeed(|rank| Request::Run(vec![Op::Signal(1 - rank), Op::Wait(1 - rank)]));
    job.signal(1, Signal::STOP);
    sleep(SETTLE);
    job.request(0, Request::run(Op::Signal(1)));
    job.succeeds(0);
    job.request(0, Request::Destroy);
    assert_says(&job.only_warning(), &["rank 0 cannot end the communicator", &job.name(1)]);
    job.signal(1, Signal::CONT);
    job.request(1, Request::run(Op::Wait(0)));
    job.all_finish();
}
