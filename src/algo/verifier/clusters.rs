//! Every algorithm on hosts of any sizes.

use std::collections::HashSet;

use fastrand::Rng;

use super::fixture::{Case, Cluster, Planner};
use crate::algo::Collective::{self, *};
use crate::algo::{ALGORITHMS, select};
use crate::kernel_abi::{MAX_SCHEDULE_STEPS, Protocol};

const SCHEDULED: [Collective; 5] = [AllReduce, Reduce, Broadcast, ReduceScatter, AllGather];

fn blocks(hosts: usize, each: usize) -> impl Iterator<Item = usize> {
    (0..hosts * each).map(move |rank| rank / each)
}

/// Even or uneven, in blocks or interleaved, or all on one host.
fn random_hosts(random: &mut Rng) -> Vec<usize> {
    // The last two have one extra host, and two.
    let hosts = [random.usize(1..=5), random.usize(1..=24), 37, 74];
    let hosts = hosts[[0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 2, 3][random.usize(..14)]];
    let mut labels: Vec<_> = blocks(hosts, random.usize(1..=4)).collect();
    let extra = if labels.len() == 1 { 2 } else { random.usize(..3) * random.usize(..2) };
    labels.extend((0..extra).map(|_| random.usize(..hosts)));
    if random.bool() {
        random.shuffle(&mut labels);
    }
    labels
}

fn random_case(random: &mut Rng, ranks: usize) -> Case {
    let collective = random.choice(SCHEDULED).unwrap();
    let most = if matches!(collective, ReduceScatter | AllGather) { 200 / ranks + 20 } else { 400 };
    let cells = if random.bool() { random.u64(..4) } else { random.u64(..most as u64) };
    let (root, wide) = (random.usize(..ranks), cells % 3 == 0);
    Case { root, wide, in_place: random.bool(), ..Case::new(collective, cells) }
}

#[test]
fn any_calls_are_right_back_to_back_in_any_placement() {
    let mut tried = vec![false; ALGORITHMS.len()];
    for seed in 0..400 {
        let mut random = Rng::with_seed(seed);
        let hosts = random_hosts(&mut random);
        let mut cluster = Cluster { seed, ..Cluster::new(hosts.clone(), random.u32(1..=3)) };
        // Larger slots bring the small trees within reach of many ranks.
        cluster.fifo_bytes = Some(random.choice([0, 0, 128 << 10]).unwrap());
        cluster.trip_factor = random.choice([1.0, 1e-2, 1e-3, 0.0]).unwrap();
        cluster.choices.reproducible = random.u8(..4) == 0;
        cluster.choices.rings = [(); 8].map(|()| (random.u8(..4) == 0).then_some(true));
        let mut cases: Vec<_> = (0..4).map(|_| random_case(&mut random, hosts.len())).collect();
        // Selection may never pick an algorithm here, so each is also forced in turn.
        let context = cluster.context(0);
        for (index, &it) in ALGORITHMS.iter().enumerate() {
            let collective = random.choice(Collective::ALL).unwrap();
            // Sends that receives overwrite are copied first, which is not the plan's job.
            let in_place = cases[0].in_place && (collective != AllToAll || it.name == c"by-rail");
            // One that no small call has suited by then may have a least size.
            let cells = if tried[index] || seed < 300 { random.u64(1..20) } else { 8192 };
            let case = Case { collective, cells, in_place, ..cases[0] };
            let call = case.call(0, cluster.cell);
            let is_due = index == seed as usize % ALGORITHMS.len() || !tried[index];
            if is_due && (it.applies)(&call, &context) {
                let planner = Planner::Forced(it, (it.cost)(&call, &context).protocol);
                cases.push(Case { planner, ..case });
                tried[index] = true;
            }
        }
        assert_eq!(cluster.verify(&cases).err(), None, "seed {seed}: {hosts:?}, {cases:?}");
    }
    let untried = ALGORITHMS.iter().zip(tried).filter(|it| !it.1).map(|it| it.0.name);
    assert_eq!(Vec::from_iter(untried), [c"local"], "no call here suited these; add one that does");
}

#[test]
fn the_first_host_sends_nothing_in_its_reduce_of_a_wide_type_and_the_bits_stay() {
    for (hosts, wide, root) in
        [(3, true, 0), (8, true, 0), (13, true, 0), (8, false, 0), (8, true, 1)]
    {
        let cluster = Cluster { trip_factor: 0.0, ..Cluster::new(0..hosts, 2) };
        for (cells, in_place) in [(2, false), (301, true)] {
            let case = Case { wide, root, in_place, ..Case::new(Reduce, cells) };
            let loads = cluster.verify(&[case, case]).unwrap();
            let sends = loads.keys().any(|&(from, _)| from == root);
            assert_eq!(sends, !wide || root != 0, "{hosts} hosts, {case:?}");
        }
    }
}

#[test]
fn the_first_host_sends_nothing_in_a_reduce_of_a_mebibyte_at_real_costs() {
    for (hosts, channels) in [(6, 4), (8, 4), (12, 2), (16, 2), (16, 4)] {
        let cluster = Cluster { fifo_bytes: None, ..Cluster::new(0..hosts, channels) };
        let loads = cluster.verify(&[Case { wide: true, ..Case::new(Reduce, 8192) }]).unwrap();
        assert!(loads.keys().all(|&(from, _)| from != 0), "{hosts} hosts, {channels} channels");
    }
}

/// With trips at full cost these calls cut on no level, and with free trips on all.
fn verify_at_scale(hosts: Vec<usize>, cells: u64, trip_factor: f64) {
    let cluster = Cluster { trip_factor, ..Cluster::new(hosts, 2) };
    for collective in [AllReduce, Reduce, Broadcast] {
        let case = Case { root: 2741, in_place: true, ..Case::new(collective, cells) };
        assert_eq!(cluster.verify(&[case]).err(), None, "{case:?}");
    }
}

#[test]
fn trees_are_right_on_4096_ranks() {
    verify_at_scale(blocks(512, 8).collect(), 8 * 25, 1.0);
    verify_at_scale(blocks(512, 8).collect(), 8 * 130, 0.0);
    verify_at_scale((0..4096).map(|rank| rank % 515).collect(), 8 * 9, 0.0);
    verify_at_scale(blocks(4096, 1).collect(), 9, 1.0);
    verify_at_scale(blocks(4093, 1).collect(), 130, 0.0);
}

#[test]
fn small_calls_are_right_on_4096_ranks() {
    let cluster = Cluster { cell: 8, fifo_bytes: None, ..Cluster::new(blocks(512, 8), 2) };
    for collective in SCHEDULED {
        let case = Case { root: 2741, in_place: true, ..Case::new(collective, 1) };
        assert_eq!(cluster.verify(&[case]).err(), None, "{case:?}");
    }
}

fn verify_parts_at_scale(collective: Collective) {
    let by_parts = ALGORITHMS.iter().find(|it| it.name == c"TREE").unwrap();
    let planner = Planner::Forced(by_parts, Protocol::Simple);
    let case = Case { planner, in_place: true, ..Case::new(collective, 1) };
    assert_eq!(Cluster::new(blocks(512, 8), 2).verify(&[case]).err(), None, "{case:?}");
}

#[test]
fn parts_go_up_the_tree_on_4096_ranks() {
    verify_parts_at_scale(ReduceScatter);
}

#[test]
fn parts_go_down_the_tree_on_4096_ranks() {
    verify_parts_at_scale(AllGather);
}

#[test]
fn the_reproducible_chain_keeps_rank_order_on_4096_ranks() {
    let mut cluster = Cluster::new((0..4096).map(|rank| rank % 515), 1);
    cluster.choices.reproducible = true;
    let cases = [Case::new(AllReduce, 3), Case { root: 9, ..Case::new(Reduce, 3) }];
    assert_eq!(cluster.verify(&cases).err(), None);
}

#[test]
fn a_rank_has_few_remote_peers_whatever_the_roots_and_sizes() {
    let cluster = Cluster { fifo_bytes: None, ..Cluster::new(blocks(2048, 8), 8) };
    for rank in [0, 8, 9, 4000, 16383] {
        let (context, mut peers) = (cluster.context(rank), HashSet::new());
        for (collective, root) in
            SCHEDULED.into_iter().flat_map(|c| (0..99).map(move |r| (c, 163 * r)))
        {
            for call in
                [1, 1 << 24].map(|n| Case { root, ..Case::new(collective, n) }.call(rank, 1))
            {
                let plan = select(&call, &context).unwrap().plan(&call, &context);
                let schedule = plan.schedule.expect("a cluster got a template");
                peers.extend(schedule.remote.iter().map(|link| link.0));
                assert!(schedule.steps.len() <= MAX_SCHEDULE_STEPS, "{call:?}");
            }
        }
        assert!(peers.len() <= 32, "rank {rank} has {peers:?}");
    }
}

#[test]
fn sends_and_receives_pair_up_and_put_every_part_in_its_place() {
    let cluster = Cluster::new([0, 1, 0, 2, 1], 1);
    for (collective, root) in [(AllToAll, 0), (Gather, 3), (Scatter, 4)] {
        let case = Case { root, ..Case::new(collective, 10) };
        let selection = select(&case.call(0, cluster.cell), &cluster.context(0)).unwrap();
        assert_eq!(selection.algorithm.name, c"transfers");
        let pairs = if collective == AllToAll { 25 } else { 5 };
        let loads = cluster.verify(&[case]).map(|loads| Vec::from_iter(loads.into_values()));
        assert_eq!(loads, Ok(vec![10 * cluster.cell; pairs]), "{collective:?}");
    }
}

#[test]
fn a_small_all_to_all_sends_one_message_to_each_host_along_its_rail() {
    for seed in 0..40 {
        let mut random = Rng::with_seed(seed);
        let (hosts, each) = (random.usize(2..=20), random.usize(2..=5));
        let mut labels: Vec<_> = blocks(hosts, each).collect();
        random.shuffle(&mut labels[..random.clone().usize(..2) * hosts * each]);
        let cluster =
            Cluster { seed, cell: 8, fifo_bytes: None, ..Cluster::new(labels, random.u32(1..=8)) };
        let case = Case { in_place: random.bool(), ..Case::new(AllToAll, random.u64(..6)) };
        let loads = cluster.verify(&[case, Case::new(AllReduce, 9), case]);
        let place = |rank| cluster.placement.local_rank_of(rank);
        let stays = |&(a, b): &(usize, usize)| place(a).0 == place(b).0 || place(a).1 == place(b).1;
        assert_eq!(loads.map(|loads| loads.keys().all(stays)), Ok(true), "seed {seed}");
    }
}

#[test]
#[ignore = "it has 16 million parts; make scale-bench runs it"]
fn a_small_all_to_all_is_right_on_4096_ranks() {
    let cluster = Cluster { cell: 16, fifo_bytes: None, ..Cluster::new(blocks(512, 8), 8) };
    let loads = cluster.verify(&[Case { in_place: true, ..Case::new(AllToAll, 1) }]);
    assert_eq!(loads.map(|loads| loads.len()), Ok(4096 * (7 + 511)));
}
