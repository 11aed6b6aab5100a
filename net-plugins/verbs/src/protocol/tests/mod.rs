mod job;
mod network;

use std::time::Duration;

use oxccl_net::ErrorKind;

use self::job::{Job, ROOM};
use super::messages::{Arrivals, Route};
use super::{FIRST_SEQUENCE, Grant, LONGEST_SIGNAL, Limits, MAX_RAILS, Signal, WINDOW};

const LIMITS: Limits =
    Limits { first_sequence: FIRST_SEQUENCE, patience: Duration::from_secs(30), attempts: 8 };

fn opened(seed: u64, rails: usize, depth: usize, limits: Limits) -> Job {
    let mut job = Job::new(seed, rails, depth, limits);
    job.run_for(2).unwrap();
    assert!(job.ends.iter().all(|end| end.is_open().unwrap()));
    job
}

/// Cuts and mends rails, reports port faults, and pauses the ends, all at random.
fn storm(job: &mut Job, rails: usize, spared: Option<usize>) {
    job.goal = [400; 2];
    for _ in 0..2000 {
        let (rail, end) = (job.random.usize(..rails), job.random.usize(..2));
        match job.random.u8(..150) {
            0 if Some(rail) != spared => job.network.borrow_mut().cut[rail] = true,
            1 | 2 => job.network.borrow_mut().cut[rail] = false,
            3 if Some(rail) != spared => job.ends[end].suspect(rail, "an event".into()),
            4 => job.paused[end] = true,
            5..15 => job.paused[end] = false,
            _ => {}
        }
        job.step().unwrap();
    }
    job.paused = [false; 2];
}

#[test]
fn every_message_arrives_once_whatever_the_rails_do() {
    let (mut late_writes, mut lost_acknowledgements) = (0, 0);
    for seed in 0..300 {
        let starts = [0, (1 << 31) - 50, (1 << 32) - 50, (7 << 32) - 200, (1 << 62) - 9];
        let limits = Limits { first_sequence: starts[seed as usize % 5], attempts: 99, ..LIMITS };
        let (rails, depth) = (1 + seed as usize % MAX_RAILS, [1, 4, 2 * WINDOW][seed as usize % 3]);
        let mut job = opened(seed, rails, depth, limits);
        storm(&mut job, rails, None);
        job.network.borrow_mut().cut = [false; MAX_RAILS];
        job.finish().unwrap();

        job.run_for(10).unwrap();
        let before = job.network.borrow().writes[0];
        job.goal = [450; 2];
        job.finish().unwrap();
        let network = job.network.borrow();
        assert_eq!(network.writes.iter().sum::<usize>(), 450);
        assert_eq!(network.writes[0] - before, 50, "seed {seed}: the first rail is not back");
        late_writes += network.late_writes;
        lost_acknowledgements += network.lost_acknowledgements;
    }
    assert!(late_writes > 20 && lost_acknowledgements > 20, "the storms were too mild");
}

#[test]
fn fail_over_needs_no_side_channel() {
    for seed in 0..100 {
        let rails = 2 + seed as usize % (MAX_RAILS - 1);
        let mut job = opened(seed, rails, 8, LIMITS);
        job.side_channel_stalled = true;
        storm(&mut job, rails, Some(rails - 1));
        job.finish().unwrap();
    }
}

#[test]
fn a_late_or_paused_receiver_fails_nobody() {
    let mut job = Job::new(1, 2, 4, LIMITS);
    job.paused[1] = true;
    job.run_for(100).unwrap();
    assert_eq!(job.ends[0].is_open(), Ok(false));
    (job.paused[1], job.goal) = (false, [20, 0]);
    job.run_for(100).unwrap();
    job.goal = [20; 2];
    while job.finished[1] < 5 {
        job.step().unwrap();
    }
    job.paused[1] = true;
    job.network.borrow_mut().cut[0] = true;
    job.run_for(100).unwrap();
    job.paused[1] = false;
    job.finish().unwrap();
}

#[test]
fn with_no_rail_left_the_error_names_each_link() {
    let mut job = opened(2, 2, 4, LIMITS);
    job.network.borrow_mut().cut = [true; MAX_RAILS];
    job.goal = [10; 2];
    job.run_for(29).unwrap();
    let error = job.run_for(5).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Remote);
    assert!(["no rail is left", "rail0 (", "rail1 ("].iter().all(|it| error.message.contains(it)));
}

#[test]
fn an_idle_connection_outlasts_any_outage() {
    let mut job = opened(3, 1, 4, LIMITS);
    job.network.borrow_mut().cut[0] = true;
    job.ends[0].suspect(0, "an event".into());
    job.run_for(100).unwrap();
    job.network.borrow_mut().cut[0] = false;
    job.goal = [10; 2];
    job.finish().unwrap();
}

#[test]
fn a_rail_that_passes_only_probes_ends_in_an_error() {
    let mut job = opened(4, 2, 4, LIMITS);
    job.network.borrow_mut().black_hole = Some(50);
    job.goal = [10; 2];
    assert!(job.finish().unwrap_err().message.contains("MTU"));
}

#[test]
fn a_message_that_is_too_long_is_not_written() {
    let mut job = opened(5, 1, 1, LIMITS);
    (job.sizes, job.goal) = (|_| ROOM + 1, [1; 2]);
    assert_eq!(job.finish().unwrap_err().kind, ErrorKind::InvalidUsage);
    job.paused[0] = true;
    assert!(job.finish().unwrap_err().message.contains("101 bytes was sent to a receive of 100"));
    assert_eq!(job.network.borrow().writes[0], 0);
}

#[test]
fn a_farewell_stands_in_for_a_lost_acknowledgement() {
    let mut job = opened(6, 1, 1, LIMITS);
    job.goal = [1; 2];
    while job.network.borrow().writes[0] == 0 {
        job.step().unwrap();
    }
    job.network.borrow_mut().cut[0] = true;
    job.paused[0] = true;
    job.run_for(1).unwrap();
    assert_eq!(job.finished, [0, 1]);
    job.ends[1].say_farewell(None);
    job.paused = [false, true];
    job.finish().unwrap();
}

#[test]
fn the_longest_signals_fit_a_mailbox() {
    let grant = Grant { sequence: !0, address: !0, bytes: !0, keys: [!0; MAX_RAILS] };
    let fenced =
        Signal::Fenced(Route { rail: !0, generation: !0 }, Arrivals { base: !0, bits: !0 });
    for signal in [Signal::Grant(grant), fenced] {
        postcard::to_slice(&signal, &mut [0; LONGEST_SIGNAL]).unwrap();
    }
}
