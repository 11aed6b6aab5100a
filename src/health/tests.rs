//! The reasoning, on made-up snapshots and with no clock.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use proptest::prelude::*;

use super::call_log::{CallLog, WaitExpiry};
use super::cause;
use super::deadlock::{Probed, Prober};
use super::delivery::{self, Delivery};
use super::page::StatusPage;
use super::recorder::{self, IssuedOp};
use super::remote_ranks::{FlowCounts, PeerStatus, RemoteRanks};
use super::snapshot::{Cause, OpCounts, RankId, RankState, RecordedOp, Snapshot, Waiting};
use super::waits::{WaitSample, WaitTracker};
use super::{Snapshots, diagnose};
use crate::control::Loss;
use crate::error::ErrorKind;
use crate::kernel_abi::{Traffic, Wait, status};

const SUM: u64 = 1 << 60 | 10;
const MOST_RANKS: usize = 16_384;

/// A rank on a host of its own that has begun so many collectives, and waits for nobody.
fn idle(rank: usize, collectives: u64) -> Snapshot {
    let counts = OpCounts { collectives, p2p: 0 };
    Snapshot {
        who: RankId { rank, job_rank: None, host: format!("node{rank}"), pid: 100 },
        first_local: Some(rank),
        issued: counts,
        begun: counts,
        longest_launch: 1,
        recent: (1..=collectives).map(|number| (number, SUM)).collect(),
        ..Snapshot::default()
    }
}

fn waiting(rank: usize, collectives: u64, peer: usize, signature: u64) -> Snapshot {
    let wait = Waiting {
        peer,
        in_collective: signature == SUM,
        sending: false,
        signature,
        lasted_ms: 1000,
        seen_ms_ago: 0,
        in_flight: Some(false),
        is_pooled: false,
    };
    Snapshot { waits: vec![wait], ..idle(rank, collectives) }
}

fn known(ranks: &[Snapshot]) -> Snapshots {
    ranks.iter().map(|snapshot| (snapshot.rank(), snapshot.clone())).collect()
}

/// Runs a round of probes at each of `times`. Gives the first verdict, and the messages sent.
fn probe(ranks: &[Snapshot], times: &[u64]) -> (Option<Cause>, usize) {
    let mut probers: Vec<_> = ranks.iter().map(|_| Prober::default()).collect();
    let mut sent = 0;
    for &now in times {
        let mut queue: VecDeque<_> = ranks.iter().flat_map(|own| Prober::start(own, now)).collect();
        while let Some((to, probe)) = queue.pop_front() {
            sent += 1;
            match probers[to].receive(&ranks[to], probe, now) {
                Probed::Pass(probes) => queue.extend(probes),
                Probed::Deadlock(cause) => return (Some(cause), sent),
            }
        }
    }
    (None, sent)
}

/// All data has been taken, and the monitor has yet to act on the peer's snapshot.
#[test]
fn a_rank_that_finishes_names_a_mismatch_that_has_only_just_arrived() {
    let judge = |peers_call| {
        let mut remote = RemoteRanks::default();
        remote.learn(Snapshot { recent: vec![(1, peers_call)], ..idle(1, 1) }, 1, 0);
        delivery::judge(&idle(0, 1), Default::default(), 1, &remote.get(1), false)
    };
    assert!(matches!(judge(SUM), Delivery::Delivered));
    assert!(matches!(judge(SUM + 1), Delivery::Lost(it) if it.kind == ErrorKind::InvalidUsage));
}

#[test]
fn a_deadlocked_ring_of_the_most_ranks_is_found_with_few_messages() {
    let in_ring = |rank| waiting(rank, 0, (rank + 1) % MOST_RANKS, 8);
    let mut ranks: Vec<_> = (0..MOST_RANKS).map(in_ring).collect();
    let (verdict, sent) = probe(&ranks, &[0, 500]);
    assert!(verdict.unwrap().text.contains("and so on through 16380 more"));
    assert!(sent < 2 * 15 * MOST_RANKS, "{sent}");
    assert_eq!(probe(&ranks, &[0, 100]).0, None, "it takes two rounds well apart");
    for in_flight in [Some(true), None] {
        ranks[77].waits[0].in_flight = in_flight;
        assert_eq!(probe(&ranks, &[0, 500]).0, None);
    }
}

#[test]
fn a_launch_that_may_yet_begin_the_collective_is_no_deadlock() {
    let mut ranks = [waiting(0, 1, 1, 8), waiting(1, 2, 0, SUM), idle(2, 0)];
    assert!(probe(&ranks, &[0, 500]).0.is_some());
    ranks[0].waits.extend(waiting(0, 1, 2, SUM).waits);
    assert_eq!(probe(&ranks, &[0, 500]).0, None);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// Each rank is idle, in a receive or in its latest collective. The model frees ranks until no
    /// more can be: a receive needs its peer, and a collective all the ranks that are behind.
    #[test]
    fn probes_find_a_deadlock_exactly_when_there_is_one(
        choices in prop::collection::vec((0..5_u8, 1..7_usize, 1..4_u64), 7),
    ) {
        let snapshot = |(rank, &(kind, step, count)): (usize, &(u8, usize, u64))| match kind {
            0 => idle(rank, count),
            1 => waiting(rank, count, (rank + step) % 7, SUM),
            _ => waiting(rank, count, (rank + step) % 7, 8),
        };
        let ranks: Vec<_> = choices.iter().enumerate().map(snapshot).collect();
        let mut free = [false; 7];
        for own in ranks.iter().cycle().take(7 * 7) {
            let is_behind = |other: &&Snapshot| other.begun.collectives < own.begun.collectives;
            free[own.rank()] = own.waits.iter().all(|wait| match wait.in_collective {
                true => ranks.iter().filter(is_behind).all(|other| free[other.rank()]),
                false => free[wait.peer],
            });
        }
        prop_assert_eq!(probe(&ranks, &[0, 500]).0.is_some(), free.contains(&false));
    }

    #[test]
    fn the_page_reads_the_same_calls_wherever_its_counters_start(
        limit in prop::sample::select(vec![1 << 31, 1 << 32, 0_u64]),
        below in 0..80_u64,
        calls in 0..150_u64,
    ) {
        let first = limit.wrapping_sub(below);
        let mapping = blank_page();
        let page = StatusPage::create(mapping.clone(), first);
        let set = |at: usize, value| mapping.words()[at].store(value, super::Relaxed);
        for number in 1..=calls {
            let sequence = first.wrapping_add(number);
            let at = status::RECENT + status::ENTRY_WORDS * (sequence as usize % status::RECENT_CALLS);
            set(at, SUM + number);
            set(at + 1, (SUM + number) ^ sequence);
            set(status::COLLECTIVES_BEGUN, sequence);
        }
        let want: Vec<_> = (calls.max(64) - 63..=calls).map(|n| (n, SUM + n)).collect();
        prop_assert_eq!(page.snapshot(&[0], false, 1).recent, want);
    }
}

#[test]
fn the_flight_recorder_keeps_the_latest_calls_and_counts_replays() {
    let page = StatusPage::create(blank_page(), 0);
    let launch = |captured, begun| {
        let call = [IssuedOp::Collective { signature: SUM }].into_iter();
        let begun = || OpCounts { collectives: begun, p2p: 0 };
        page.recorder().note_launch(call, captured, &[0], begun);
    };
    (0..1000).for_each(|_| launch(false, 0));
    launch(true, 1000);
    launch(false, 1500);
    let calls: Vec<_> =
        page.snapshot(&[0], false, 9999).journal.into_iter().map(|entry| entry.call).collect();
    assert_eq!(calls.len(), recorder::ENTRIES);
    let sum = "allreduce(10 x int8, sum)";
    let want = ["collective 1000,", "the capture of", "collective 1501,"];
    assert_eq!(calls[calls.len() - 3..], want.map(|start| format!("{start} {sum}")));
}

#[test]
fn only_a_word_that_comes_again_makes_a_wait_last() {
    let lasted = |word: fn(u64) -> u64| {
        let mut waits = WaitTracker::default();
        for tick in 0..3000 {
            let wait = Wait(word(tick) << 32);
            let sample = WaitSample { wait, peer: 1, in_collective: true, signature: SUM };
            waits.note(10 * tick, (OpCounts::default(), 0), &[Some(sample)]);
        }
        assert!(waits.list(33_000).is_empty(), "kernels have stopped telling of it");
        waits.list(30_000)[0].lasted_ms
    };
    assert_eq!(lasted(|tick| tick), 0, "slow, but moving");
    assert!(lasted(|tick| tick * 7 % 224) > 27_000, "many threads overwrite each other");
    assert!(lasted(|tick| if tick % 9 == 0 { 0 } else { tick }) > 29_000, "one stuck among many");
}

#[test]
fn the_diagnosis_finds_the_end_of_the_longest_chain() {
    let last = MOST_RANKS - 1;
    let mut ranks: Vec<_> = (0..last).map(|rank| waiting(rank, 3, rank + 1, 8)).collect();
    assert!(!diagnose(&ranks[0], &known(&ranks)).is_complete);
    ranks.push(idle(last, 3));
    let found = diagnose(&ranks[0], &known(&ranks));
    assert_eq!(found.culprit, Some(last));
    assert!(found.text.starts_with("rank 16382 waits in a receive"), "{}", found.text);
}

#[test]
fn the_diagnosis_says_what_holds_the_culprit_up() {
    let queued = OpCounts { collectives: 2, p2p: 0 };
    let cases = [
        (idle(1, 1), "which never made the call"),
        (Snapshot { issued: queued, ..idle(1, 1) }, "that its GPU has not begun"),
        (Snapshot { silent: true, ..waiting(1, 2, 0, SUM) }, "does not answer"),
        (Snapshot { waits_elsewhere: Some(0xab), ..idle(1, 1) }, "in communicator 0xab"),
        (idle(1, 2), "the state between the two is damaged"),
        (waiting(1, 2, 0, SUM), "ranks 0-1 wait only for each other"),
    ];
    let mut own = waiting(0, 2, 1, SUM);
    for (peer, words) in cases {
        let text = diagnose(&own, &known(&[own.clone(), peer])).text;
        assert!(text.contains(words), "{text}");
    }
    own.waits[0].in_flight = Some(true);
    assert!(diagnose(&own, &known(&[idle(1, 2)])).text.contains("network between the two"));
}

#[test]
fn a_rank_that_has_done_its_part_is_not_blamed_while_others_are_late() {
    let ranks = [waiting(0, 2, 1, SUM), idle(1, 2), idle(2, 1), idle(3, 1), idle(4, 0)];
    let found = diagnose(&ranks[0], &known(&ranks));
    assert_eq!(found.culprit, Some(2));
    assert!(found.text.ends_with("Also late: ranks 3-4"), "{}", found.text);
}

#[test]
fn a_departure_fails_only_the_ranks_whose_collective_it_breaks() {
    let left = |state, begun| Snapshot { state, ..idle(9, begun) };
    let failed_in = |number| {
        let cause = Cause { collective: Some(number), ..Cause::remote(7, "rank 7 died".into()) };
        Snapshot { cause: Some(cause), ..left(RankState::Failed, 5) }
    };
    let text = |own, other| cause::consequence(&own, &other).map(|cause| cause.text);
    let own = || waiting(0, 5, 1, SUM);
    assert_eq!(text(own(), failed_in(5)).as_deref(), Some("rank 7 died"));
    assert_eq!(text(idle(0, 5), failed_in(5)), None, "it has finished");
    assert_eq!(text(waiting(0, 4, 1, SUM), failed_in(5)), None, "it is in an earlier one");
    assert!(text(own(), left(RankState::Destroyed, 4)).is_some());
    assert_eq!(text(own(), left(RankState::Destroyed, 5)), None);
    assert_eq!(text(own(), left(RankState::Died, 4)), None, "its count may be old");

    let mut odd = idle(9, 7);
    (odd.recent[2].1, odd.recent[3].1) = (SUM + 1, SUM + 1);
    let mismatch = cause::consequence(&idle(0, 5), &odd).unwrap();
    assert_eq!((mismatch.kind, mismatch.collective), (ErrorKind::InvalidUsage, Some(3)));
}

#[test]
fn a_wait_is_damage_only_if_the_peer_is_past_it_and_nothing_is_on_its_way() {
    let past = Snapshot { finished: OpCounts { collectives: 5, p2p: 0 }, ..idle(1, 6) };
    let judge = |change: fn(&mut Snapshot)| {
        let mut own = waiting(0, 5, 1, SUM);
        change(&mut own);
        cause::is_overtaken(&own, &own.waits[0], &past)
    };
    assert!(judge(|_| {}));
    assert!(!judge(|own| own.waits[0].in_flight = Some(true)));
    assert!(!judge(|own| own.waits[0].sending = true));
    assert!(!judge(|own| (own.longest_launch, own.issued.collectives) = (2, 6)));

    let open = FlowCounts { receiving: true, ..FlowCounts::default() };
    let flow = |sent, arrived, taken| FlowCounts { sent, arrived, landed: arrived, taken, ..open };
    assert!(flow(0, 3, 3).is_held_up(flow(4, 0, 0), false));
    assert!(!flow(0, 4, 4).is_held_up(flow(4, 0, 0), false));
    assert!(flow(4, 0, 0).is_held_up(flow(0, 0, 0), true), "the two are still connecting");
    assert!(!flow(8, 0, 0).is_held_up(flow(0, 4, 0), true));

    // The first chunk has been taken, and the rest waits for a connection or for its turn.
    let (sender, receiver) = (flow(1, 0, 0), flow(0, 1, 1));
    assert_eq!(receiver.is_rest_held_up(sender, false), None);
    assert_eq!(sender.is_rest_held_up(receiver, true), None);
    let asking = FlowCounts { has_requests: true, ..flow(0, 2, 1) };
    assert_eq!(sender.is_rest_held_up(asking, true), Some(true));
}

#[test]
fn a_silent_peer_gets_one_question_and_an_idle_one_none() {
    let mut peers = RemoteRanks::default();
    (1..MOST_RANKS).for_each(|rank| _ = peers.follow(rank));
    assert_eq!(peers.questions(0, &[], None).len(), MOST_RANKS - 1);
    assert!(peers.questions(9000, &[1, 2], Some(5)).is_empty());
    assert!(peers.current(idle(1, 0).who, 9000).unwrap().silent);
    for rank in 1..MOST_RANKS {
        peers.note_answer(rank, 9000);
        peers.learn(idle(rank, 5), 5, 9000);
    }
    assert!(peers.questions(10_000, &[], Some(5)).is_empty());
    let entry = |ms_ago| vec![RecordedOp { call: "a call".into(), ms_ago }];
    peers.learn(Snapshot { journal: entry(5), ..idle(1, 5) }, 5, 9000);
    assert_eq!(peers.current(idle(1, 0).who, 9100).unwrap().journal, entry(105));
    assert_eq!(peers.questions(11_000, &[], Some(6)).len(), 16);
}

#[test]
fn a_final_update_counts_even_if_the_loss_is_heard_first() {
    let mut peers = RemoteRanks::default();
    peers.note_exit(3);
    (1..=3).for_each(|rank| peers.lose(idle(rank, 0).who, &Loss::Died, 0));
    assert!(!peers.settle(100));
    peers.learn(Snapshot { state: RankState::Destroyed, ..idle(1, 0) }, 0, 100);
    assert!(peers.settle(400));
    let want = [PeerStatus::Destroyed, PeerStatus::Died, PeerStatus::Destroyed, PeerStatus::Live];
    assert_eq!([1, 2, 3, 4].map(|rank| peers.peer_status(rank)), want);
}

fn blank_page() -> std::sync::Arc<crate::os::Mapping> {
    let bytes = super::SignalShape::default().page_bytes(8);
    let file = crate::os::SharedFile::new("oxccl-status", bytes).unwrap();
    file.map(0, bytes).unwrap().into()
}

#[test]
fn an_old_wait_does_not_come_back_when_its_time_wraps() {
    const HOUR_NS: u64 = 3_600_000_000_000;
    // The watchdog looks every hour, or the process is paused for 40.
    for (traffic, step) in [(Traffic::Collectives, 1), (Traffic::P2p, 1), (Traffic::P2p, 40)] {
        let words = Vec::from_iter((0..status::KERNEL_WORDS).map(|_| AtomicU64::new(0)));
        let (log, mut expiry) =
            (CallLog { words: &words, first_sequence: 0 }, WaitExpiry::default());
        let index = traffic as usize * status::RECENT_CALLS + 1;
        let begin = |number, began: u64| {
            let entry = &words[status::RECENT + status::ENTRY_WORDS * index..];
            let values = [SUM, SUM ^ number ^ began, began];
            entry.iter().zip(values).for_each(|(word, value)| word.store(value, Relaxed));
        };
        let wait = |number| log.call(traffic, number, 1_000_000, |_| Some(1)).unwrap().waited;
        expiry.poll(log, 0);
        begin(1, 1000);
        words[status::WAITED + index].store(2000 << 16 | 1, Relaxed);
        for hour in (step..=40).step_by(step as usize) {
            expiry.poll(log, hour * HOUR_NS / 1_000_000);
            assert!(hour > 8 || wait(1) == Some((1, 2000)), "it is kept at first");
        }
        let later = 1 + status::RECENT_CALLS as u64;
        begin(later, 40 * HOUR_NS);
        assert_eq!(wait(later), None);
    }
}
