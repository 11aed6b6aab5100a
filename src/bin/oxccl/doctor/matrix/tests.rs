//! Made-up clusters with planted faults, tested by the real rounds.

use std::collections::BTreeSet;

use fastrand::Rng;
use oxccl::tools::ports::{PortInfo, TransportPorts};

use super::results::{Fault, FaultKind, FaultKind::*};
use super::*;

#[derive(Clone)]
struct FakePort {
    info: PortInfo,
    /// Ports on one switch reach each other. `None` is no cable.
    switch: Option<usize>,
    has_routes: bool,
    /// Of sending, and of receiving.
    rates: [f64; 2],
    misses: Vec<usize>,
}

/// By host and rail.
struct Cluster(Vec<Vec<FakePort>>);

fn info(name: &str) -> PortInfo {
    PortInfo { name: name.into(), megabits: Some(400_000), unusable: None }
}

impl Cluster {
    fn new(hosts: usize, rails: usize, has_routes: bool) -> Self {
        let port = |rail| FakePort {
            info: info(&format!("mlx5_{rail}:1")),
            switch: Some(rail),
            has_routes,
            rates: [390.0; 2],
            misses: Vec::new(),
        };
        Self(vec![(0..rails).map(port).collect(); hosts])
    }

    fn rate(&self, from: Place, to: Place, random: &mut Rng) -> Result<f64, String> {
        let (a, b) = (&self.0[from.host][from.rail], &self.0[to.host][to.rail]);
        let meets =
            a.switch.zip(b.switch).is_some_and(|(x, y)| x == y || a.has_routes && b.has_routes);
        match meets && !(from.rail == to.rail && a.misses.contains(&to.host)) {
            true => Ok(a.rates[0].min(b.rates[1]) * (1.0 - 0.2 * random.f64())),
            false => Err("no answer in 4 s".into()),
        }
    }

    fn test(&self, random: &mut Rng) -> Matrix {
        let (hosts, rails) = (self.0.len(), self.0[0].len());
        let ports = self.0.iter().map(|ports| ports.iter().map(|it| it.info.clone()).collect());
        let mut matrix = Matrix {
            transport: Some("IB".into()),
            rates_judged: true,
            hosts: (0..hosts).map(|it| Host { ranks: vec![8 * it], ..Host::default() }).collect(),
            rails: arrange(ports.collect()),
            ..Matrix::default()
        };
        for [a, b] in [along_rails(hosts, rails), across_rails(hosts, rails)].concat().concat() {
            if matrix.can_test(a) && matrix.can_test(b) {
                matrix.record([a, b], [self.rate(b, a, random), self.rate(a, b, random)]);
            }
        }
        matrix.faults = judge(&matrix);
        matrix
    }

    /// One fault on `rail`, or none. Rail 0 must stay sound.
    fn plant(&mut self, rail: usize, random: &mut Rng) -> Option<Fault> {
        let (size, rails) = (self.0.len(), self.0[0].len());
        let host = random.usize(..size);
        let (port, next) = (&mut self.0[host][rail], (host + 1) % size);
        let (id, hosts, reaches) = match (random.u8(..9), port.has_routes) {
            (0, _) => {
                port.info.unusable = Some("it is DOWN".into());
                (PortDown, vec![host], vec![])
            }
            (1, _) => {
                port.switch = None;
                (PortIsolated, vec![host], vec![])
            }
            (2, false) => {
                let other = (rail + random.usize(1..rails)) % rails;
                port.switch = Some(other);
                (PortMiscabled, vec![host], vec![other])
            }
            (2, true) => {
                port.has_routes = false;
                (PortRoutes, vec![host], vec![])
            }
            (3, _) => {
                port.rates[random.usize(..2)] *= 0.55 * (0.1 + 0.9 * random.f64());
                (PortSlow, vec![host], vec![])
            }
            (4, _) => {
                (port.info.megabits, port.rates) = (Some(200_000), [195.0; 2]);
                (PortSlow, vec![host], vec![])
            }
            (5, _) => {
                port.misses = vec![next, (host + 2) % size];
                (PairsFailed, vec![host], vec![])
            }
            (6, false) => {
                // Not neighbours, so that every host keeps one that is sound.
                let hosts = BTreeSet::from([host, (host + 3) % size]);
                hosts.iter().for_each(|&it| self.0[it][rail].switch = Some(rails + rail));
                (RailSplit, Vec::from_iter(hosts), vec![])
            }
            _ => return None,
        };
        Some(Fault { id, rail, hosts, reaches })
    }
}

fn kinds(matrix: &Matrix) -> Vec<(FaultKind, usize, Vec<usize>)> {
    matrix.faults.iter().map(|fault| (fault.id, fault.rail, fault.hosts.clone())).collect()
}

#[test]
fn rounds_hold_every_pair_once_and_no_port_twice() {
    for (hosts, rails) in (0..=33).map(|hosts| (hosts, 1 + hosts % 4)).chain([(256, 2)]) {
        let (along, across) = (along_rails(hosts, rails), across_rails(hosts, rails));
        assert!(along.len() <= hosts && across.len() <= 3 * (rails - 1));
        for round in along.iter().chain(&across) {
            assert_eq!(BTreeSet::from_iter(round.iter().flatten()).len(), 2 * round.len());
        }
        let (along, across) = (along.concat(), across.concat());
        assert!(along.iter().all(|[a, b]| a.host < b.host && b.host < hosts && a.rail == b.rail));
        assert!(across.iter().all(|[a, b]| a.host < b.host && b.host < hosts && a.rail != b.rail));
        let pairs = hosts * hosts.saturating_sub(1) / 2;
        let neighbours = pairs.min(hosts);
        for (tests, count) in [(along, pairs * rails), (across, neighbours * rails * (rails - 1))] {
            assert_eq!((tests.len(), BTreeSet::from_iter(&tests).len()), (count, count), "{hosts}");
        }
    }
}

#[test]
fn a_sound_cluster_has_no_fault_however_it_is_cabled() {
    for seed in 0..200 {
        let random = &mut Rng::with_seed(seed);
        let mut cluster = Cluster::new(random.usize(2..12), random.usize(1..=8), random.bool());
        let (rails, oddity) = (cluster.0[0].len(), random.u8(..4));
        for port in cluster.0.iter_mut().map(|ports| &mut ports[rails - 1]) {
            match oddity {
                0 => port.info.unusable = Some("it is DOWN".into()),
                1 => {
                    (port.info.megabits, port.rates, port.has_routes) =
                        (Some(25_000), [23.0; 2], false)
                }
                2 => port.switch = Some(0),
                _ => {}
            }
        }
        assert_eq!(cluster.test(random).faults, [], "seed {seed}");
    }
}

#[test]
fn planted_faults_are_named_and_nothing_else_is() {
    let mut seen = BTreeSet::new();
    for seed in 0..500 {
        let random = &mut Rng::with_seed(seed);
        let (hosts, rails) = (random.usize(6..15), random.usize(2..=6));
        let mut cluster = Cluster::new(hosts, rails, random.bool());
        let mut planted = Vec::from_iter((1..rails).filter_map(|rail| cluster.plant(rail, random)));
        planted.sort_by_key(|fault| fault.id);
        let matrix = cluster.test(random);
        assert_eq!(matrix.faults, planted, "seed {seed}:\n{matrix}");
        for fault in &planted {
            let port = format!("mlx5_{}:1 on host {}", fault.rail, fault.hosts[0]);
            assert!(describe(&matrix, fault).what.starts_with(&port), "seed {seed}");
            seen.insert(fault.id);
        }
    }
    assert_eq!(seen.len(), 7);
}

#[test]
fn of_two_hosts_both_ends_are_named_unless_one_shows_the_fault() {
    let mut cluster = Cluster::new(2, 8, false);
    (cluster.0[1][0].switch, cluster.0[1][1].switch) = (Some(1), Some(0));
    cluster.0[0][2].rates[0] = 100.0;
    (cluster.0[0][3].info.megabits, cluster.0[0][3].rates) = (Some(100_000), [95.0; 2]);
    cluster.0[1][4].info.unusable = Some("it is DOWN".into());
    let mut matrix = cluster.test(&mut Rng::with_seed(0));
    let mut expected = vec![
        (PortDown, 4, vec![1]),
        (RailDead, 0, vec![0, 1]),
        (RailDead, 1, vec![0, 1]),
        (PortSlow, 3, vec![0]),
        (RailSlow, 2, vec![0, 1]),
    ];
    assert_eq!(kinds(&matrix), expected);
    assert_eq!(matrix.faults[1].reaches, [1]);

    matrix.rates_judged = false;
    matrix.faults = judge(&matrix);
    expected.pop();
    assert_eq!(kinds(&matrix), expected);
}

#[test]
fn one_surprise_between_rails_blames_neither_end() {
    let mut cluster = Cluster::new(2, 2, true);
    cluster.0[0][1].has_routes = false;
    assert_eq!(cluster.test(&mut Rng::with_seed(0)).faults, []);
}

#[test]
fn a_rail_that_few_hosts_have_blames_none_of_the_others() {
    let mut cluster = Cluster::new(5, 2, false);
    (1..5).for_each(|host| cluster.0[host][1].info.unusable = Some("it is DOWN".into()));
    assert_eq!(kinds(&cluster.test(&mut Rng::with_seed(0))), [(RailPartial, 1, vec![0])]);
}

#[test]
fn a_host_that_was_lost_early_is_not_judged() {
    let mut matrix = Cluster::new(4, 1, false).test(&mut Rng::with_seed(0));
    let rates = &mut matrix.rails[0].gigabits;
    for (host, rate) in [(0, Some(0.0)), (1, None), (2, None)] {
        (rates[host][3], rates[3][host]) = (rate, rate);
    }
    assert_eq!(judge(&matrix)[0].id, PortIsolated);
    matrix.hosts[3].lost = Some("it gave no answer".into());
    assert_eq!(judge(&matrix), []);
}

#[test]
fn ports_form_rails_by_name_and_else_by_position() {
    let hosts = ["a c", "a b c", "x y z", "", "a b c", "c b a d"];
    let rails = arrange(hosts.map(|names| names.split_whitespace().map(info).collect()).into());
    let name =
        |port: &Option<results::Port>| port.as_ref().map_or("-".into(), |it| it.info.name.clone());
    let rails = rails.iter().map(|rail| String::from_iter(rail.ports.iter().map(name)));
    assert_eq!(Vec::from_iter(rails), ["aax-aa", "-by-bb", "ccz-cc", "-----d"]);
}

#[test]
fn one_host_without_rdma_does_not_turn_the_tests_to_tcp() {
    let transport = |name: &&str| TransportPorts { name: (*name).into(), ports: vec![info("a")] };
    let [both, tcp] =
        [&["IB", "Socket"][..], &["Socket"]].map(|it| Vec::from_iter(it.iter().map(transport)));
    assert_eq!(choose_transport(&[tcp.clone(), both.clone()]).unwrap(), "IB");
    assert_eq!(choose_transport(&[both, tcp.clone(), tcp]).unwrap(), "Socket");
    assert_eq!(choose_transport(&[vec![], vec![]]), None);
}

#[test]
fn a_large_cluster_fits_a_few_screens() {
    let mut cluster = Cluster::new(256, 8, false);
    cluster.0[77][2].switch = Some(5);
    cluster.0[200][6].rates[1] = 200.0;
    (32..64).for_each(|host| cluster.0[host][6].switch = Some(99));
    let matrix = cluster.test(&mut Rng::with_seed(0));
    let problems = matrix.faults.iter().map(|fault| describe(&matrix, fault).what + "\n");
    let (text, problems) = (matrix.to_string(), String::from_iter(problems));
    println!("{text}{problems}");
    assert!(text.lines().count() < 120 && text.lines().all(|line| line.len() <= 100));
    assert!(text.contains("Rail mlx5_2:1: ") && !text.contains("Rail mlx5_3:1"));
    assert!(text.contains(&format!("  72 {}\n", ["X"; 32].join(" "))));
    for odd in
        ["mlx5_2:1 on host 77: reached rail mlx5_5:1", "and 26 more: cut off", "host 200 sends"]
    {
        assert!(problems.contains(odd), "{odd}");
    }
}
