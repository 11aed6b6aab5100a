//! Ranks that die, differ, stall, crawl or are damaged, as real processes behind the C ABI.
//!
//! The ranks run on the back end that `OXCCL_BACKEND` names. `OXCCL_TEST_LIBRARY` names a library to
//! use in place of the linked one, and `OXCCL_TEST_COMMAND` another `oxccl`. Tests that need a GPU,
//! or the HIP stand-in, are ignored by default, and so are those of `mk/monitoring.mk`, whose names
//! start with `by_hand`.

mod damage;
mod death;
mod delivery;
mod faults;
mod job;
mod metrics;
mod mismatch;
mod names;
mod protocol;
mod rank;
mod signals;
mod slow;
mod slow_study;
mod stall;
mod status;
mod trace;
mod training;
mod workspace;

use job::{Job, Layout};
use protocol::{Op, Request};

/// Each rank of every job is this test, started again.
#[test]
fn a_healthy_job_is_silent_and_leaves_no_record() {
    rank::serve_if_asked();
    for layout in Layout::BOTH {
        let mut job = Job::start(3, layout, &[]);
        job.check_all_reduce();
        job.all_succeed(|_| Request::Destroy);
        assert_eq!(job.warnings(), [""; 0]);
        assert!(!job.records().exists());
    }
}

#[test]
fn a_second_destroy_is_refused_and_harms_no_newer_communicator() {
    let mut job = Job::start(2, Layout::OneHost, &[]);
    job.all_succeed(|_| Request::Destroy);
    job.join();
    job.request(0, Request::UseStaleHandles);
    job.succeeds(0);
    job.check_all_reduce();
}

#[test]
fn counters_cross_their_limits_and_a_mismatch_still_has_its_number() {
    for limit in [1 << 31, 1 << 32, 0_u64] {
        for layout in Layout::BOTH {
            let first = limit.wrapping_sub(3).to_string();
            let mut job = Job::start(2, layout, &[("OXCCL_FIRST_SEQUENCE", &first)]);
            for count in [10, protocol::LARGE, 10, 10, protocol::LARGE, 10] {
                job.all_succeed(|_| Request::run(Op::Sum(count)));
                job.all_succeed(|rank| {
                    Request::Run(vec![Op::Send(1 - rank, count), Op::Receive(1 - rank, count)])
                });
            }
            job.request_all(|rank| Request::run(Op::Sum(10 + rank)));
            job.all_fail(job::INVALID_USAGE, &["mismatched calls at collective 7"]);
        }
    }
}
