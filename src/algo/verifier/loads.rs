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
    loads_with(machine, collective, None)
}

/// `rings` is what `NCCL_ALGO` says of them.
fn loads_with(machine: &Machine, collective: Collective, rings: Option<bool>) -> (Fixture, Loads) {
    let (fixture, choice) = (Fixture::new(machine), rings);
    let rings = fixture.rings();
    let ratio = fixture.topology.mesh_over_rings(&fixture.gpus, &rings);
    let placement = Placement::new(std::iter::repeat_n(0, machine.gpus)).with_rings(&rings, ratio);
    let channels = if machine.gpus > 2 { 24 } else { 8 };
    let mut cluster =
        Cluster { placement: Arc::new(placement), fifo_bytes: None, ..Cluster::new([0], channels) };
    cluster.choices.rings.fill(choice);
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
fn sums_keep_rank_order_wherever_that_loads_the_busiest_link_at_most_a_quarter_more() {
    let on_one_node = |gpus, a_switch| Machine {
        numa: vec![0],
        switch: (a_switch, 0),
        ..fixtures::radeons(gpus)
    };
    for (machine, keeps_order) in [
        (fixtures::radeons(3), true),
        (on_one_node(4, 1), true),
        (on_one_node(8, 8), true),
        (on_one_node(4, 2), false),
        (fixtures::radeons(4), false),
        (fixtures::mi250x(), false),
    ] {
        let [by_default, in_order, on_rings] =
            [None, Some(false), Some(true)].map(|rings| loads_with(&machine, AllReduce, rings));
        let busiest = |(fixture, loads): &(Fixture, Loads)| {
            let bytes = |a, b| loads.get(&(a, b)).map_or(0.0, |&bytes| bytes as f64);
            fixture.topology.busiest_link(&fixture.gpus, bytes)
        };
        assert_eq!(busiest(&in_order) <= 1.25 * busiest(&on_rings), keeps_order, "{machine:?}");
        assert_eq!(by_default.1, if keeps_order { in_order.1 } else { on_rings.1 }, "{machine:?}");
    }
}

/// The most that any rank sends or receives over the network, in rails' parts of the whole buffer.
fn busiest_port(hosts: usize, each: usize, collective: Collective) -> f64 {
    let ranks = hosts * each;
    // Short slots and free trips make a call of 1 MiB a large one.
    let mut cluster = Cluster::new((0..ranks).map(|rank| rank / each), 4);
    (cluster.fifo_bytes, cluster.trip_factor) = (Some(64 << 10), 0.0);
    let parts = if collective.has_rank_parts() { ranks } else { 1 };
    let cells = (BYTES / 4 / cluster.cell / parts as u64).next_multiple_of(8);
    let mut loads = cluster.verify(&[Case { root: 1, ..Case::new(collective, cells) }]).unwrap();
    loads.retain(|(a, b), _| a / each != b / each);
    assert!(loads.keys().all(|(a, b)| a % each == b % each), "{loads:?}");
    let received_by = |rank| loads.iter().filter(|it| it.0.1 == rank).map(|it| it.1).sum::<u64>();
    let most = (0..ranks).map(|rank| sent_by(&loads, rank).sum::<u64>().max(received_by(rank)));
    most.max().unwrap() as f64 * each as f64 / (parts as u64 * cells * cluster.cell) as f64
}

#[test]
fn large_calls_across_hosts_stay_on_their_rails_and_send_the_fewest_bytes() {
    for (hosts, each) in [(2, 8), (3, 4), (4, 4), (6, 1), (7, 2), (12, 1), (16, 1), (32, 2)] {
        let lap = (hosts - 1) as f64 / hosts as f64;
        // With a root, the second level adds an owner's piece, which is one of 7 here.
        let rooted = if hosts > 16 { 8.0 / 7.0 } else { 1.0 };
        for (collective, fewest) in [
            (AllReduce, 2.0 * lap),
            (ReduceScatter, lap),
            (AllGather, lap),
            (Broadcast, rooted),
            (Reduce, rooted),
        ] {
            let load = busiest_port(hosts, each, collective);
            assert!(load <= 1.02 * fewest, "{collective:?} on {hosts} x {each}: {load}");
        }
    }
}

#[test]
fn an_extra_host_adds_little_to_an_all_reduce() {
    assert!(busiest_port(37, 1, AllReduce) <= 2.1);
}
