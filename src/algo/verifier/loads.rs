//! What large calls put on each link, counted from the plans.

use std::sync::Arc;

use super::fixture::{Case, Cluster};
use super::simulator::Loads;
use crate::algo::Collective::{self, *};
use crate::algo::Placement;
use crate::topo::fixtures::{self, Fixture, Machine};

const BYTES: u64 = 4 << 20;

/// With the default FIFOs.
fn loads(machine: &Machine, collective: Collective) -> (Fixture, Loads) {
    let fixture = Fixture::new(machine);
    let placement =
        Placement::new(std::iter::repeat_n(0, machine.gpus)).with_rings(&fixture.rings());
    let channels = if machine.gpus > 2 { 24 } else { 8 };
    let cluster =
        Cluster { placement: Arc::new(placement), fifo_bytes: None, ..Cluster::new([0], channels) };
    let parts = if matches!(collective, AllGather | ReduceScatter) { machine.gpus } else { 1 };
    let case = Case { root: 1, ..Case::new(collective, 3 * BYTES / parts as u64 / cluster.cell) };
    (fixture, cluster.verify(&[case]).unwrap())
}

fn sent_by(loads: &Loads, rank: usize) -> impl Iterator<Item = u64> + Clone {
    loads.iter().filter(move |(pair, _)| pair.0 == rank).map(|(_, &bytes)| bytes)
}

fn are_within_5_percent(loads: impl Iterator<Item = u64> + Clone) -> bool {
    100 * loads.clone().max().unwrap() <= 105 * loads.min().unwrap()
}

#[test]
fn an_all_reduce_on_8_mi300x_loads_all_7_links_alike_with_the_fewest_bytes() {
    let (_, loads) = loads(&fixtures::mi300x(), AllReduce);
    for sent in (0..8).map(|rank| sent_by(&loads, rank)) {
        assert_eq!(sent.clone().count(), 7);
        assert!(are_within_5_percent(sent.clone()), "{loads:?}");
        assert!(sent.sum::<u64>() <= 2 * 3 * BYTES * 7 / 8, "{loads:?}");
    }
}

#[test]
fn large_calls_on_4_mi250x_use_real_links_alone() {
    for collective in [AllReduce, Reduce, Broadcast, ReduceScatter, AllGather] {
        let (fixture, loads) = loads(&fixtures::mi250x(), collective);
        assert!(loads.keys().all(|&(a, b)| fixture.links(a, b) > 0), "{collective:?}: {loads:?}");
        if collective == AllReduce {
            let totals = (0..8).map(|rank| sent_by(&loads, rank).sum::<u64>());
            assert!(totals.clone().all(|total| total <= 2 * 3 * BYTES * 7 / 8), "{loads:?}");
            assert!((0..8).all(|rank| sent_by(&loads, rank).count() > 1), "{loads:?}");
        }
    }
}

#[test]
fn radeons_send_the_fewest_bytes_to_one_neighbour() {
    for gpus in [2, 4] {
        let (_, loads) = loads(&fixtures::radeons(gpus), AllReduce);
        let fewest = 2 * 3 * BYTES * (gpus as u64 - 1) / gpus as u64;
        assert!((0..gpus).all(|rank| sent_by(&loads, rank).eq([fewest])), "{loads:?}");
    }
}

#[test]
fn an_all_reduce_across_hosts_stays_on_its_rails_and_sends_twice_its_part_at_most() {
    for hosts in [2, 3, 4, 7, 16] {
        let cluster =
            Cluster { fifo_bytes: None, ..Cluster::new((0..4 * hosts).map(|rank| rank / 4), 8) };
        let mut loads = cluster.verify(&[Case::new(AllReduce, BYTES / cluster.cell)]).unwrap();
        loads.retain(|(a, b), _| a / 4 != b / 4);
        assert!(loads.keys().all(|(a, b)| a % 4 == b % 4), "{loads:?}");
        let most = (0..4 * hosts).map(|rank| sent_by(&loads, rank).sum::<u64>()).max().unwrap();
        assert!(most <= if hosts == 2 { BYTES / 4 } else { 2 * BYTES / 4 }, "{hosts}: {loads:?}");
    }
}
