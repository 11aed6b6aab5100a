//! Clusters whose hosts are no full meshes.

use fastrand::Rng;

use super::fixture::{Case, Cluster};
use crate::algo::Collective::{self, *};
use crate::algo::HostRings;
use crate::topo::fixtures::{self, Fixture};

const SCHEDULED: [Collective; 5] = [AllReduce, Reduce, Broadcast, ReduceScatter, AllGather];

/// Of a little over `bytes`.
fn case(cluster: &Cluster, collective: Collective, bytes: u64) -> Case {
    let parts = if collective.has_rank_parts() { cluster.placement.ranks() } else { 1 };
    Case::new(collective, bytes / parts as u64 / cluster.cell + 1)
}

#[test]
fn calls_are_right_whichever_hosts_take_rings() {
    for seed in 0..60 {
        let mut random = Rng::with_seed(seed);
        let (hosts, each) = (random.choice([2, 2, 3, 5, 18]).unwrap(), random.usize(3..=8));
        let each = if hosts > 5 { 3 } else { each };
        let mut cluster = Cluster::new((0..hosts * each).map(|it| it / each), random.u32(1..=4));
        cluster.fifo_bytes = random.choice([Some(32 << 10), Some(256 << 10), None]).unwrap();
        (cluster.seed, cluster.trip_factor) = (seed, random.choice([1.0, 0.0]).unwrap());
        for _ in 0..random.usize(1..=hosts) {
            let mut rings = vec![Vec::from_iter(0..each); random.usize(1..=4)];
            rings.iter_mut().for_each(|ring| random.shuffle(ring));
            cluster.host_rings.push(HostRings::new(rings, [1.0, 2.0, random.f64() * 5.0]));
        }
        let cases = [0, 1].map(|at| Case {
            root: random.usize(..hosts * each),
            in_place: random.bool(),
            ..case(
                &cluster,
                SCHEDULED[(seed as usize + at) % 5],
                (each as u64 + random.u64(..4)) << 17,
            )
        });
        assert_eq!(cluster.verify(&cases).err(), None, "seed {seed}: {cases:?}");
    }
}

/// Two hosts of 4 MI250X, whose NICs together carry as much as so many xGMI links.
fn mi250x(nics: f64) -> (Fixture, Cluster) {
    let fixture = Fixture::new(&fixtures::mi250x());
    let [mesh, on_rings] = fixture.topology.mesh_and_rings(&fixture.gpus, &fixture.rings());
    let host_rings = vec![HostRings::new(fixture.rings(), [mesh, on_rings, nics]); 2];
    let cluster = Cluster::new((0..16).map(|rank| rank / 8), 4);
    (fixture, Cluster { host_rings, fifo_bytes: None, ..cluster })
}

#[test]
fn large_calls_on_hosts_of_4_mi250x_use_real_links_alone() {
    let (fixture, cluster) = mi250x(2.0);
    for collective in SCHEDULED {
        let loads = cluster.verify(&[Case { root: 3, ..case(&cluster, collective, 8 << 20) }]);
        let is_real = |&(a, b): &(usize, usize)| a / 8 != b / 8 || fixture.links(a % 8, b % 8) > 0;
        assert_eq!(loads.map(|loads| loads.keys().all(is_real)), Ok(true), "{collective:?}");
    }
}

/// The verifier demands the tree's bits unless some host's sums take rings.
#[test]
fn sums_keep_their_order_behind_a_slow_nic_or_if_rings_are_ruled_out() {
    let (slow, mut ruled_out) = (mi250x(0.5).1, mi250x(2.0).1);
    ruled_out.choices.rings.fill(Some(false));
    assert!(!slow.host_rings[0].reduces() && ruled_out.host_rings[0].reduces());
    for collective in [AllReduce, Reduce, ReduceScatter] {
        assert_eq!(slow.verify(&[case(&slow, collective, 4 << 20)]).err(), None);
        let loads = ruled_out.verify(&[case(&ruled_out, collective, 4 << 20)]).unwrap();
        assert!((1..8).all(|peer| loads.contains_key(&(0, peer))), "{collective:?}");
    }
}
