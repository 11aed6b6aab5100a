mod network;
mod simulation;

use std::time::Duration;

use oxccl_net::ErrorKind;

use self::simulation::{ROOM, Simulation};
use super::messages::{Arrivals, RailId};
use super::{FIRST_SEQUENCE, Grant, LONGEST_SIGNAL, Limits, MAX_RAILS, Signal, WINDOW};

const LIMITS: Limits =
    Limits { first_sequence: FIRST_SEQUENCE, patience: Duration::from_secs(30), attempts: 8 };

fn opened(seed: u64, rails: usize, depth: usize, limits: Limits) -> Simulation {
    let mut run = Simulation::new(seed, rails, depth, limits);
    run.run_for(2).unwrap();
    assert!(run.ends.iter().all(|end| end.is_open().unwrap()));
    run
}

/// Cuts and restores rails, reports port faults, and pauses the ends, all at random.
fn inject_faults(run: &mut Simulation, rails: usize, spared: Option<usize>) {
    run.goal = [400; 2];
    for _ in 0..2000 {
        let (rail, end) = (run.random.usize(..rails), run.random.usize(..2));
        match run.random.u8(..150) {
            0 if Some(rail) != spared => run.network.borrow_mut().cut[rail] = true,
            1 | 2 => run.network.borrow_mut().cut[rail] = false,
            3 if Some(rail) != spared => run.ends[end].suspect(rail, "an event".into()),
            4 => run.paused[end] = true,
            5..15 => run.paused[end] = false,
            _ => {}
        }
        run.step().unwrap();
    }
    run.paused = [false; 2];
}

#[test]
fn every_message_arrives_once_whatever_the_rails_do() {
    let (mut late_writes, mut lost_acknowledgements, mut retries, mut failovers) = (0, 0, 0, 0);
    for seed in 0..300 {
        let starts = [0, (1 << 31) - 50, (1 << 32) - 50, (7 << 32) - 200, (1 << 62) - 9];
        let limits = Limits { first_sequence: starts[seed as usize % 5], attempts: 99, ..LIMITS };
        let (rails, depth) = (1 + seed as usize % MAX_RAILS, [1, 4, 2 * WINDOW][seed as usize % 3]);
        let mut run = opened(seed, rails, depth, limits);
        inject_faults(&mut run, rails, None);
        run.network.borrow_mut().cut = [false; MAX_RAILS];
        run.finish().unwrap();

        run.run_for(10).unwrap();
        let (before, recovered) = (run.network.borrow().writes[0], run.ends[0].recoveries());
        run.goal = [450; 2];
        run.finish().unwrap();
        assert_eq!(run.ends[0].recoveries(), recovered);
        (retries, failovers) = (retries + recovered.retries, failovers + recovered.failovers);
        let network = run.network.borrow();
        assert_eq!(network.writes.iter().sum::<usize>(), 450);
        assert_eq!(network.writes[0] - before, 50, "seed {seed}: the first rail is not back");
        late_writes += network.late_writes;
        lost_acknowledgements += network.lost_acknowledgements;
    }
    assert!(late_writes > 20 && lost_acknowledgements > 20, "too few faults hit traffic");
    assert!(retries > 20 && failovers > 20, "they are not counted");
}

#[test]
fn merged_rails_lose_nothing_and_share_again_after_faults() {
    for seed in 0..100 {
        let (rails, merged) = [(2, 2), (4, 2), (3, 3), (4, 4)][seed as usize % 4];
        let (depth, limits) =
            ([1, 4, WINDOW][seed as usize % 3], Limits { attempts: 99, ..LIMITS });
        let mut run = Simulation::merged(seed, rails, merged, depth, limits);
        run.run_for(2).unwrap();
        inject_faults(&mut run, rails, None);
        run.network.borrow_mut().cut = [false; MAX_RAILS];
        run.finish().unwrap();

        run.run_for(10).unwrap();
        let before = run.network.borrow().writes;
        (run.sizes, run.goal) = (|_| ROOM, [460; 2]);
        run.finish().unwrap();
        for (rail, after) in run.network.borrow().writes.into_iter().enumerate() {
            let share = if rail < merged { 60 / merged } else { 0 };
            assert!((after - before[rail]).abs_diff(share) <= 1, "seed {seed}, rail {rail}");
        }
    }
}

#[test]
fn fail_over_needs_no_side_channel() {
    for seed in 0..100 {
        let rails = 2 + seed as usize % (MAX_RAILS - 1);
        let mut run = opened(seed, rails, 8, LIMITS);
        run.side_channel_stalled = true;
        inject_faults(&mut run, rails, Some(rails - 1));
        run.finish().unwrap();
    }
}

#[test]
fn a_late_or_paused_receiver_fails_nobody() {
    let mut run = Simulation::new(1, 2, 4, LIMITS);
    run.paused[1] = true;
    run.run_for(100).unwrap();
    assert_eq!(run.ends[0].is_open(), Ok(false));
    (run.paused[1], run.goal) = (false, [20, 0]);
    run.run_for(100).unwrap();
    run.goal = [20; 2];
    while run.finished[1] < 5 {
        run.step().unwrap();
    }
    run.paused[1] = true;
    run.network.borrow_mut().cut[0] = true;
    run.run_for(100).unwrap();
    run.paused[1] = false;
    run.finish().unwrap();
}

#[test]
fn with_no_rail_left_the_error_names_each_link() {
    let mut run = opened(2, 2, 4, LIMITS);
    run.network.borrow_mut().cut = [true; MAX_RAILS];
    run.goal = [10; 2];
    run.run_for(29).unwrap();
    let error = run.run_for(5).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Remote);
    assert!(["no rail is left", "rail0 (", "rail1 ("].iter().all(|it| error.message.contains(it)));
}

#[test]
fn an_idle_connection_outlasts_any_outage() {
    let mut run = opened(3, 1, 4, LIMITS);
    run.network.borrow_mut().cut[0] = true;
    run.ends[0].suspect(0, "an event".into());
    run.run_for(100).unwrap();
    run.network.borrow_mut().cut[0] = false;
    run.goal = [10; 2];
    run.finish().unwrap();
}

#[test]
fn a_rail_that_passes_only_probes_ends_in_an_error() {
    let mut run = opened(4, 2, 4, LIMITS);
    run.network.borrow_mut().black_hole = Some(50);
    run.goal = [10; 2];
    assert!(run.finish().unwrap_err().message.contains("MTU"));
}

#[test]
fn a_message_that_is_too_long_is_not_written() {
    let mut run = opened(5, 1, 1, LIMITS);
    (run.sizes, run.goal) = (|_| ROOM + 1, [1; 2]);
    assert_eq!(run.finish().unwrap_err().kind, ErrorKind::InvalidUsage);
    run.paused[0] = true;
    assert!(run.finish().unwrap_err().message.contains("101 bytes was sent to a receive of 100"));
    assert_eq!(run.network.borrow().writes[0], 0);
}

#[test]
fn a_disconnect_stands_in_for_a_lost_acknowledgement() {
    let mut run = opened(6, 1, 1, LIMITS);
    run.goal = [1; 2];
    while run.network.borrow().writes[0] == 0 {
        run.step().unwrap();
    }
    run.network.borrow_mut().cut[0] = true;
    run.paused[0] = true;
    run.run_for(1).unwrap();
    assert_eq!(run.finished, [0, 1]);
    run.ends[1].send_disconnect(None);
    run.paused = [false, true];
    run.finish().unwrap();
}

#[test]
fn the_longest_signals_fit_their_buffer() {
    let grant = Grant { sequence: !0, address: !0, bytes: !0, keys: [!0; MAX_RAILS] };
    let fenced =
        Signal::Fenced(RailId { rail: !0, generation: !0 }, Arrivals { base: !0, bits: !0 });
    for signal in [Signal::Grant(grant), fenced] {
        postcard::to_slice(&signal, &mut [0; LONGEST_SIGNAL]).unwrap();
    }
}
