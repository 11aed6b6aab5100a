//! The judges, on made-up times. `tests/health/slow.rs` runs real jobs.

use super::late_ranks::{LateRank, LateRankJudge};
use super::notices::NoticeBoard;
use super::own_slowdowns;
use super::slow_links::SlowLinkJudge;
use super::timeline::Stretch;
use crate::health::link_meter::{Burst, LinkActivity, MeteredLink};
use crate::health::slowdown::{SlowLink, Slowdown};
use crate::health::snapshot::RankId;

/// The ranks that are ever named in 600 stretches of `work(rank, stretch)` ms, with 5% of jitter.
fn named(ranks: usize, work: impl Fn(usize, usize) -> f64) -> Vec<usize> {
    let (mut judge, mut random) = (LateRankJudge::new(ranks), fastrand::Rng::with_seed(1));
    let mut named = std::collections::BTreeSet::new();
    for at in 0..600 {
        let own =
            (0..ranks).map(|rank| (1e6 * work(rank, at) * (0.95 + 0.1 * random.f64())) as u64);
        let own = Vec::from_iter(own);
        let elapsed_ns = own.iter().max().unwrap() + 100_000;
        let stretch = |own_ns| Stretch { elapsed_ns, own_ns, pattern: Some(0) };
        judge.add(1, &Vec::from_iter(own.into_iter().map(stretch)));
        named.extend(judge.verdict().iter().map(|late| late.rank));
    }
    named.into_iter().collect()
}

#[test]
fn a_delay_in_every_step_is_named_and_one_now_and_then_is_not() {
    let when = |is_so: bool, then: f64| if is_so { then } else { 0.0 };
    for ranks in [2, 3, 8] {
        assert_eq!(named(ranks, |_, _| 10.0), [0_usize; 0]);
        assert_eq!(named(ranks, |rank, _| 10.0 + when(rank == 1, 1.0)), [1]);
        assert_eq!(named(ranks, |rank, _| 10.0 + when(rank == 1, 0.2)), [0_usize; 0], "too little");
        assert_eq!(
            named(ranks, |rank, at| 10.0 + when(rank == 0 && at % 5 == 0, 500.0)),
            [0_usize; 0]
        );
        // A step of six calls, with the wait for data before its first.
        let loads = |rank, at| 2.0 + when(at % 6 == 0, 10.0 + when(rank == 1, 4.0));
        assert_eq!(named(ranks, loads), [1]);
    }
    assert_eq!(named(4, |rank, _| 10.0 + when(rank >= 2, 2.0)), [2, 3], "a slow host");
}

/// Adds a stretch in which two ranks work so many `ms`.
fn add(judge: &mut LateRankJudge, ms: [u64; 2], patterns: [Option<u32>; 2]) -> Vec<LateRank> {
    let elapsed_ns = 1_000_000 * ms[0].max(ms[1]);
    let stretch =
        |it: usize| Stretch { elapsed_ns, own_ns: 1_000_000 * ms[it], pattern: patterns[it] };
    judge.add(1, &[0, 1].map(stretch));
    judge.verdict()
}

const NO_TRANSFERS: [Option<u32>; 2] = [Some(0); 2];
const STAGES: [Option<u32>; 2] = [Some(1), Some(2)];

#[test]
fn stages_are_not_compared_even_where_they_send_nothing() {
    for stage_ms in [3, 200] {
        let judge = &mut LateRankJudge::new(2);
        for _ in 0..200 {
            add(judge, [stage_ms; 2], STAGES);
            assert!(add(judge, [4, 5], NO_TRANSFERS).is_empty());
        }
    }
}

#[test]
fn time_that_is_not_compared_still_counts() {
    // Calls went unseen; or transfers that are alike came in another order once in ten steps.
    for (patterns, every) in [([Some(1), None], 1), (STAGES, 10)] {
        let (judge, mut late) = (&mut LateRankJudge::new(2), Vec::new());
        for step in 0..200 {
            if step % every == 0 {
                add(judge, [5 * every; 2], patterns);
            }
            late = add(judge, [4, 5], [Some(1); 2]);
        }
        assert!((0.09..0.11).contains(&late[0].share), "{late:?}");
    }
}

#[test]
fn a_long_pause_neither_hides_a_late_rank_nor_changes_its_cost() {
    for (pause, patterns) in
        [([30_000, 22], NO_TRANSFERS), ([20, 30_000], NO_TRANSFERS), ([30_000, 22], STAGES)]
    {
        let judge = &mut LateRankJudge::new(2);
        for at in 0..300 {
            if at == 100 {
                add(judge, pause, patterns);
            }
            let late = add(judge, [20, 22], NO_TRANSFERS);
            let is_right = matches!(late[..], [it] if (0.08..0.1).contains(&it.share));
            assert!(at < 30 || is_right, "{at}: {late:?}");
        }
    }
}

#[test]
fn a_send_that_waits_for_its_receiver_is_no_slow_link() {
    let verdict = |slow: Burst, blockages| {
        let link = |peer, sending| MeteredLink { peer, class: 1, sending, port: "p".into() };
        let sent = |fastest: Burst| {
            let (bytes, elapsed_ns) = (30 * fastest.bytes, 100_000_000);
            LinkActivity { bursts: 30, bytes, elapsed_ns, fastest, blockages: 0 }
        };
        let received = LinkActivity { blockages, ..LinkActivity::default() };
        let usual = sent(Burst { bytes: 1 << 20, time_ns: 1_000_000 });
        let mut judge = SlowLinkJudge::default();
        let second = [(link(0, true), usual), (link(0, false), received)];
        judge.add(&[&[(link(1, true), sent(slow))], &second], 0);
        Vec::from_iter(judge.verdict().iter().map(|link| (link.sender, link.receiver)))
    };
    let half_speed = Burst { bytes: 1 << 20, time_ns: 2_000_000 };
    assert_eq!(verdict(half_speed, 3), [(0, 1)]);
    assert_eq!(verdict(half_speed, 30), []);
    assert_eq!(verdict(Burst { bytes: 1 << 18, time_ns: 500_000 }, 0), [], "it sends less at once");
}

#[test]
fn a_link_near_the_limit_does_not_come_and_go() {
    let mut judge = SlowLinkJudge::default();
    let is_named = [75, 50, 75, 95, 75].map(|percent| {
        let report = |peer, time_ns| {
            let (bytes, fastest) = (64 << 20, Burst { bytes: 1 << 20, time_ns });
            let link = MeteredLink { peer, class: 1, sending: true, port: "p".into() };
            [(link, LinkActivity { bursts: 64, bytes, elapsed_ns: 1 << 28, fastest, blockages: 0 })]
        };
        judge.add(&[&report(1, 100_000_000 / percent), &report(0, 1_000_000)], 0);
        !judge.verdict().is_empty()
    });
    assert_eq!(is_named, [false, true, true, false, false]);
}

fn slowdown(pid: u32, to: Option<u32>) -> Slowdown {
    let who = |pid| RankId { pid, host: format!("host{pid}"), ..RankId::default() };
    let link = to.map(|peer| SlowLink {
        port: "p".into(),
        peer: who(peer),
        peer_port: "p".into(),
        bytes_per_second: 1.0,
        usual_bytes_per_second: 2.0,
    });
    let communicator = String::new();
    Slowdown { who: who(pid), link, communicator, excess: 0.1, share: 0.1, observed_ms: 0 }
}

#[test]
fn a_process_that_waits_for_a_late_one_is_not_blamed_for_passing_that_on() {
    let [first, second] = [1, 2].map(|pid| slowdown(pid, None));
    // Both are late for their data-parallel peers, and the second waits for the first.
    let (data, tensor) = ([first.clone(), second.clone()], [first.clone()]);
    assert_eq!(own_slowdowns(&first.who.process(), &[&data, &tensor]), tensor);
    assert_eq!(own_slowdowns(&second.who.process(), &[&data, &tensor]), []);
    assert_eq!(own_slowdowns(&second.who.process(), &[&data, &[]]), [second]);
}

#[test]
fn one_slow_port_is_logged_once_though_three_processes_find_it() {
    let found = [slowdown(1, Some(2)), slowdown(2, Some(3)), slowdown(3, Some(2))].map(|it| [it]);
    let (mut boards, mut lines) = (<[NoticeBoard; 3]>::default(), 0);
    for now in (0..60_000).step_by(250) {
        for (at, own) in found.iter().enumerate() {
            lines += boards[at].take_lasting(own, now, 10_000).len();
            if let Some(notice) = boards[at].post(own[0].who.process(), own, now) {
                boards.iter_mut().for_each(|board| _ = board.receive(&notice, now));
            }
        }
        assert!(lines == 0 || now >= 10_000);
    }
    assert_eq!((lines, boards[0].known().len()), (1, 2));
}
