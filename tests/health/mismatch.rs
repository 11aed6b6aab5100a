//! Ranks whose calls differ.

use std::thread::sleep;
use std::time::Duration;

use crate::job::{INVALID_USAGE, Job, Layout, PROMPTLY, REMOTE, assert_says};
use crate::protocol::{HUGE, LARGE, Op, Request};

#[test]
fn different_collectives_fail_every_rank_with_the_number_and_both_calls() {
    let cases = [
        (Op::Max(100), "allreduce(100 x int32, max)"),
        (Op::Sum(LARGE), "allreduce(300000 x int32, sum)"),
        (Op::Sum(0), "allreduce(0 x int32, sum)"),
        (Op::AllGather(100), "allgather(100 x int32)"),
    ];
    for layout in [Layout::OneHost, Layout::Hosts(2)] {
        let mut job = Job::start(4, layout, &[]);
        for (odd, name) in cases {
            job.join();
            job.check_all_reduce();
            job.request_all(|rank| Request::run(if rank == 3 { odd } else { Op::Sum(100) }));
            let odd = format!("rank 3 made {name}");
            let words =
                ["mismatched calls at collective 2", "made allreduce(100 x int32, sum)", &odd];
            (0..4).for_each(|rank| job.fails_eventually(rank, INVALID_USAGE, &words));
            job.all_succeed(|_| Request::Abort);
        }
    }
}

#[test]
fn ranks_that_each_broadcast_and_so_wait_for_nobody_still_fail() {
    for layout in Layout::BOTH {
        let mut job = Job::start(2, layout, &[]);
        job.request_all(|rank| Request::run(Op::Broadcast(rank, 10)));
        let words = ["at collective 1", "root 0", "root 1"];
        (0..2).for_each(|rank| job.fails_eventually(rank, INVALID_USAGE, &words));
    }
}

#[test]
fn unequal_sizes_fail_the_sender_too() {
    for layout in Layout::BOTH {
        let mut job = Job::start(2, layout, &[]);
        job.request_all(|rank| Request::run([Op::Send(1, 10), Op::Receive(0, 11)][rank]));
        let words = ["transfer 1: rank 1 receives 44 bytes where rank 0 sends 40 bytes"];
        job.fails(1, INVALID_USAGE, &words);
        job.fails_eventually(0, INVALID_USAGE, &words);
    }
}

#[test]
fn a_transfer_against_a_collective_is_a_mismatch() {
    let cases = [
        (Op::Receive(2, 10), "rank 0 waits in a receive of 40 bytes from rank 2"),
        (Op::Send(2, HUGE), "rank 0 waits in a send of 33554432 bytes to rank 2"),
    ];
    for (layout, (transfer, words)) in Layout::BOTH.into_iter().flat_map(|l| cases.map(|c| (l, c)))
    {
        let mut job = Job::start(3, layout, &[]);
        job.check_all_reduce();
        job.request_all(|rank| {
            Request::Run(if rank == 0 { vec![transfer; 16] } else { vec![Op::Sum(10)] })
        });
        job.all_fail(INVALID_USAGE, &[words, "rank 2 waits in collective 2, allreduce(10 x"]);
    }
}

#[test]
fn a_ring_in_which_all_receive_first_is_a_mismatch() {
    for layout in [Layout::OneHost, Layout::Hosts(2)] {
        let mut job = Job::start(5, layout, &[]);
        job.request_all(|rank| Request::run(Op::Receive((rank + 1) % 5, 10)));
        job.all_fail(INVALID_USAGE, &["deadlock", "waits in a receive of 40 bytes", "one group"]);
    }
}

#[test]
fn long_sends_that_face_each_other_are_a_mismatch() {
    for layout in [Layout::OneHost, Layout::Hosts(1)] {
        let mut job = Job::start(2, layout, &[]);
        job.request_all(|rank| Request::run(Op::Send(1 - rank, HUGE)));
        job.all_fail(
            INVALID_USAGE,
            &["deadlock", "waits in a send of 33554432 bytes", "one group"],
        );
    }
}

#[test]
fn transfers_and_collectives_that_wait_for_a_late_rank_are_no_mismatch() {
    for layout in Layout::BOTH {
        let mut job = Job::start(4, layout, &[]);
        let sum = || Request::run(Op::Sum(10));
        job.request(0, Request::run(Op::Receive(1, 10)));
        job.request(1, Request::run(Op::Receive(2, 10)));
        job.request(1, Request::run(Op::Send(0, 10)));
        [0, 1, 3].into_iter().for_each(|rank| job.request(rank, sum()));
        sleep(Duration::from_millis(2200));
        job.request(2, Request::run(Op::Send(1, 10)));
        job.request(2, sum());
        [0, 0, 1, 1, 1, 2, 2, 3].into_iter().for_each(|rank| _ = job.succeeds(rank));
        assert_eq!(job.warnings(), [""; 0]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn replays_count_and_a_rank_that_skips_one_is_caught() {
    for layout in Layout::BOTH {
        let first = ((1_u64 << 32) - 5).to_string();
        let mut job = Job::start(2, layout, &[("OXCCL_FIRST_SEQUENCE", &first)]);
        job.all_succeed(|_| Request::Capture(Op::Sum(100)));
        job.all_succeed(|_| Request::Capture(Op::AllGather(100)));
        (0..10).for_each(|step| job.all_succeed(|_| Request::Replay(step % 2)));
        job.request_all(Request::Replay);
        let calls = "rank 0 made allreduce(100 x int32, sum) where rank 1 made allgather(100 x";
        job.all_fail(INVALID_USAGE, &["at collective 11", calls]);
    }
}

#[test]
fn a_split_against_a_collective_fails_every_rank() {
    for layout in [Layout::OneHost, Layout::Hosts(1)] {
        let mut job = Job::start(4, layout, &[]);
        job.check_all_reduce();
        job.request_all(
            |rank| if rank % 2 == 0 { Request::run(Op::Sum(10)) } else { Request::Split },
        );
        for rank in 0..4 {
            let reply = job.reply(rank, 2 * PROMPTLY);
            assert!([INVALID_USAGE, REMOTE].contains(&reply.code), "{reply:?}");
            assert!(rank % 2 == 1 || reply.code == INVALID_USAGE, "{reply:?}");
            assert_says(&reply.message, &["waits in collective 2", "waits for it in a split"]);
        }
    }
}

#[test]
fn a_send_that_holds_up_a_suspend_is_a_mismatch() {
    let mut job = Job::start(2, Layout::OneHost, &[]);
    job.request(0, Request::Enqueue(Op::Send(1, HUGE)));
    job.request_all(|_| Request::Suspend);
    let first = job.reply(0, 2 * PROMPTLY);
    // On a GPU the send returns, and the suspend waits for it.
    let sender = if first.code == 0 { job.reply(0, 2 * PROMPTLY) } else { first };
    for reply in [sender, job.reply(1, 2 * PROMPTLY)] {
        assert_eq!(reply.code, INVALID_USAGE, "{reply:?}");
        assert_says(&reply.message, &["rank 0 waits in a send", "rank 1 waits for it"]);
    }
}

#[test]
fn a_split_against_a_suspend_is_a_mismatch() {
    let mut job = Job::start(2, Layout::OneHost, &[]);
    job.request_all(|rank| if rank == 0 { Request::Split } else { Request::Suspend });
    job.fails(0, INVALID_USAGE, &[&format!("made a split where {} made a suspend", job.name(1))]);
    job.fails(1, INVALID_USAGE, &[&format!("made a suspend where {} made a split", job.name(0))]);
    job.check_all_reduce();
}

#[test]
#[ignore = "needs a GPU"]
fn a_split_against_a_replay_is_a_mismatch() {
    let mut job = Job::start(2, Layout::OneHost, &[]);
    job.all_succeed(|_| Request::Capture(Op::Sum(10)));
    job.request_all(|rank| if rank == 0 { Request::Replay(0) } else { Request::Split });
    for rank in 0..2 {
        let reply = job.reply(rank, 2 * PROMPTLY);
        assert_eq!(reply.code, INVALID_USAGE, "{reply:?}");
    }
}
