//! Links that something has overwritten. These run on the host, where a test can reach them.

use std::thread::sleep;

use rustix::process::Signal;

use crate::job::{INTERNAL, Job, Layout, SETTLE};
use crate::protocol::{Op, Request};

const DAMAGED: &str = "damaged state between rank 0 and rank 1";

fn start() -> Job {
    Job::start(2, Layout::OneHost, &[("OXCCL_BACKEND", "host")])
}

#[test]
fn a_control_word_that_no_peer_would_write_is_reported() {
    let mut job = start();
    job.request(1, Request::Overwrite(0x11));
    job.succeeds(1);
    job.request(0, Request::run(Op::Receive(1, 10)));
    job.fails(0, INTERNAL, &[DAMAGED, "0x1111111111111111"]);
}

#[test]
fn a_receive_whose_send_was_wiped_is_reported() {
    let mut job = start();
    for request in [Request::run(Op::Send(0, 10)), Request::Overwrite(0)] {
        job.request(1, request);
        job.succeeds(1);
    }
    job.request(0, Request::run(Op::Receive(1, 10)));
    job.fails(0, INTERNAL, &[DAMAGED, "a receive of 40 bytes from rank 1", "has finished"]);
}

#[test]
fn one_rank_that_spins_in_an_all_gather_which_the_other_has_finished_is_reported() {
    let mut job = start();
    job.request(0, Request::run(Op::AllGather(10)));
    sleep(2 * SETTLE);
    job.signal(0, Signal::STOP);
    sleep(SETTLE / 4);
    for request in [Request::run(Op::AllGather(10)), Request::Overwrite(0)] {
        job.request(1, request);
        job.succeeds(1);
    }
    job.signal(0, Signal::CONT);
    let finished = format!("collective 1, allgather(10 x int32), which {} has", job.name(1));
    job.fails(0, INTERNAL, &[DAMAGED, &finished]);
}
