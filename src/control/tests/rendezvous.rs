//! The rendezvous as a state machine, in virtual time.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::control::ServerAddress;
use crate::control::rendezvous::{RETRY_GRACE, Rendezvous, Replies, Reply};
use crate::control::requests::{ChildSlot, Hello, InitCaller, InitRefusal};
use crate::error::{Error, ErrorKind};
use crate::os::Token;

const MINUTE: Duration = Duration::from_secs(60);

fn hello(rank: usize, ranks: usize) -> Hello {
    let token = Token::from_bytes((rank as u128).to_le_bytes());
    let (slot, address) =
        (ChildSlot { tree: (token, [0; 2]), rank }, ServerAddress::new(token, 1, 1));
    let origin = InitCaller { process: rank as u64, thread: Some(1) };
    Hello { slot, ranks, address, origin, stall_warning: MINUTE, timeout: None }
}

fn refusals(replies: Replies, kind: ErrorKind) -> Vec<u64> {
    let refused = |reply: &Reply| matches!(reply, Reply::Refused(error) if error.kind() == kind);
    replies.into_iter().filter(|reply| refused(&reply.1)).map(|reply| reply.0).collect()
}

#[test]
fn thousands_of_ranks_in_any_order_form_a_shallow_tree_and_go_together() {
    for (seed, ranks) in [1, 2, 3, 7, 4096, 16_384].into_iter().enumerate() {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        let mut absent: Vec<_> = (0..ranks).collect();
        random.shuffle(&mut absent);
        let (first, mut session) = (absent[ranks - 1], Rendezvous::default());
        let (mut depths, mut children) = (HashMap::new(), vec![0; ranks]);
        let (mut dialling, mut gos) = (Vec::new(), Vec::new());
        while !absent.is_empty() || !dialling.is_empty() {
            assert!(gos.is_empty() && !session.is_done());
            let replies = match absent.pop_if(|_| dialling.is_empty() || random.bool()) {
                Some(rank) => session.arrive(rank as u64, hello(rank, ranks), Instant::now()),
                None => session.linked(dialling.swap_remove(random.usize(..dialling.len()))),
            };
            for (rank, reply) in replies {
                match reply {
                    Reply::Position { parent: None, .. } => _ = depths.insert(rank as usize, 0),
                    Reply::Position { parent: Some((slot, address)), .. } => {
                        assert_eq!(address, hello(slot.rank, ranks).address);
                        depths.insert(rank as usize, depths[&slot.rank] + 1);
                        children[slot.rank] += 1;
                        dialling.push(rank);
                    }
                    other => gos.push((rank, other)),
                }
            }
        }
        assert_eq!(gos, [(first as u64, Reply::Go)]);
        assert_eq!(depths.len(), ranks);
        assert_eq!(depths.into_values().max(), Some(ranks.ilog2()));
        assert!(children.iter().all(|&count| count <= 2));
    }
}

#[test]
fn a_disagreement_is_told_to_early_and_late_ranks() {
    let alias = Hello { slot: ChildSlot { rank: 0, ..hello(1, 3).slot }, ..hello(1, 3) };
    for odd in [alias, hello(1, 4), hello(3, 3)] {
        let (mut session, now) = (Rendezvous::default(), Instant::now());
        session.arrive(10, hello(0, 3), now);
        assert_eq!(refusals(session.arrive(11, odd, now), ErrorKind::InvalidUsage), [10, 11]);
        assert_eq!(refusals(session.arrive(12, hello(2, 3), now), ErrorKind::InvalidUsage), [12]);
    }
}

#[test]
fn a_rank_that_reconnects_after_a_reset_is_not_taken_for_two() {
    let (mut session, now) = (Rendezvous::default(), Instant::now());
    session.arrive(10, hello(0, 3), now);
    let text = format!("{:?}", session.arrive(11, hello(0, 3), now));
    assert!(text.contains("the connection to rank 0 was reset"), "{text}");
}

/// Of thread 1 in process 1.
fn refusal(rank: i64) -> InitRefusal {
    InitRefusal { rank, origin: hello(1, 3).origin, message: "refused".into() }
}

#[test]
fn a_refusal_fails_waiting_and_later_ranks_once_one_has_waited_for_the_retry() {
    for (noted, arrived) in [(0, 1), (1, 0)] {
        let (mut session, start) = (Rendezvous::default(), Instant::now());
        session.note_refusal(refusal(1), start + MINUTE / 2 * noted);
        assert_eq!(session.due(), None);
        session.arrive(10, hello(0, 3), start + MINUTE / 2 * arrived);
        let end = start + MINUTE / 2 + RETRY_GRACE;
        session.note_refusal(refusal(1), end - RETRY_GRACE / 2);
        assert_eq!(session.due(), Some(end));
        let refused = Reply::Refused(Error::remote("refused"));
        assert_eq!(session.tick(end), [(10, refused.clone())]);
        assert_eq!(session.arrive(12, hello(2, 3), end), [(12, refused)]);
    }
}

#[test]
fn only_a_retry_makes_up_for_a_refusal() {
    // The rank that was refused; the process and thread that then join as rank 1.
    for (rank, process, thread, is_retry) in [
        (1, 7, Some(7), true),
        (2, 1, Some(1), true),
        (-1, 1, Some(1), true),
        (3, 1, None, true),
        (3, 1, Some(2), false),
        (2, 1, None, false),
        (3, 7, None, false),
    ] {
        let (mut session, now) = (Rendezvous::default(), Instant::now());
        session.note_refusal(refusal(rank), now);
        session.arrive(11, Hello { origin: InitCaller { process, thread }, ..hello(1, 3) }, now);
        session.tick(now + RETRY_GRACE);
        assert_eq!(session.has_failed(), !is_retry, "{rank} {process} {thread:?}");
    }
}

#[test]
fn a_failure_goes_to_the_ranks_that_have_no_parent_to_tell_them() {
    let mut session = Rendezvous::default();
    for rank in 0..3 {
        session.arrive(rank as u64, hello(rank, 4), Instant::now());
    }
    session.linked(1);
    assert_eq!(refusals(session.fail(Error::remote("gone")), ErrorKind::Remote), [0, 2]);
}

#[test]
fn missing_ranks_are_named_each_period_and_at_the_earliest_deadline() {
    let (mut session, start) = (Rendezvous::default(), Instant::now());
    for rank in (1..4096).filter(|rank| ![7, 8, 9, 4095].contains(rank)) {
        let timeout = Some(MINUTE * if rank == 50 { 3 } else { 9 });
        session.arrive(rank as u64, Hello { timeout, ..hello(rank, 4096) }, start);
        session.linked(rank as u64);
    }
    assert!(session.tick(start + MINUTE / 2).is_empty());
    for minutes in 1..=3 {
        assert_eq!(session.due(), Some(start + MINUTE * minutes));
        let text = match &session.tick(start + MINUTE * minutes)[..] {
            [(1, Reply::Stalled(text))] if minutes < 3 => text.clone(),
            [(1, Reply::Refused(error))] if minutes == 3 => error.to_string(),
            other => panic!("{other:?}"),
        };
        assert!(text.contains("for ranks 0, 7-9, 4095 to join (4091 of 4096 have)"), "{text}");
    }
    assert_eq!(session.due(), None);
}

#[test]
fn a_long_list_of_missing_ranks_is_cut_short_and_counted() {
    let (mut session, start) = (Rendezvous::default(), Instant::now());
    for rank in (0..16_384).step_by(2) {
        session.arrive(rank as u64, hello(rank, 16_384), start);
    }
    let text = format!("{:?}", session.tick(start + MINUTE));
    assert!(text.contains("61, 63 and 8160 more to join"), "{text}");
}
