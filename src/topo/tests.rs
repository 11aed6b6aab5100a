mod files;
mod nics;
mod virtual_machine;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::fixtures::{self, Fixture, Machine, mi250x, mi300x, nic_at, put, radeons, settings_at};
use super::*;

const NODES: &str = "sys/class/kfd/kfd/topology/nodes";

fn pick(fixture: &Fixture, indices: &[usize]) -> Vec<GpuId> {
    indices.iter().map(|&index| fixture.gpus[index].clone()).collect()
}

/// How many rings take each directed edge. Each must visit all of `gpus` once.
fn loads(rings: &[Vec<usize>], gpus: usize) -> BTreeMap<(usize, usize), u32> {
    assert!(rings.len() <= 8);
    let mut loads = BTreeMap::new();
    for ring in rings {
        let mut sorted = ring.clone();
        sorted.sort_unstable();
        assert_eq!(sorted, Vec::from_iter(0..gpus));
        for at in 0..gpus {
            *loads.entry((ring[at], ring[(at + 1) % gpus])).or_default() += 1;
        }
    }
    loads
}

/// The fewest edges without a link that any ring of `left` after `path` needs, by trying them all.
fn fewest_gaps(path: &[usize], left: &[usize], is_gap: &impl Fn(usize, usize) -> bool) -> usize {
    let last = path[path.len() - 1];
    let through = |&next: &usize| {
        let rest: Vec<_> = left.iter().copied().filter(|&gpu| gpu != next).collect();
        usize::from(is_gap(last, next)) + fewest_gaps(&[path[0], next], &rest, is_gap)
    };
    left.iter().map(through).min().unwrap_or(usize::from(is_gap(last, path[0])))
}

#[test]
fn every_machine_has_the_links_that_it_was_given() {
    for name in ["mi300x", "partitioned-mi300x", "mi250x", "two-radeons", "four-radeons"] {
        let machine = fixtures::named(name).unwrap();
        let fixture = Fixture::new(&machine);
        assert_eq!(fixture.topology.why_flat(), None);
        let whole = |index: usize| index / machine.partitions;
        for (a, b) in (0..fixture.gpus.len()).flat_map(|a| (0..a).map(move |b| (a, b))) {
            assert_eq!(fixture.links(a, b), machine.width(whole(a), whole(b)), "{name}: {a}, {b}");
        }
        let has_rings = ["mi250x", "four-radeons"].contains(&name);
        assert_eq!(fixture.rings().is_empty(), !has_rings, "{name}");
    }
}

#[test]
fn mi250x_gets_the_most_rings_that_its_links_carry() {
    let fixture = Fixture::new(&mi250x());
    let rings = fixture.rings();
    // One die of each card has only two links to other cards, so no more than four rings fit.
    assert_eq!(rings.len(), 4);
    let loads = loads(&rings, 8);
    for (&(a, b), &load) in &loads {
        assert!(load <= fixture.links(a, b), "{load} rings from {a} to {b}");
        assert_eq!(loads[&(b, a)], load);
    }
    assert_eq!(fixture.topology.path(&fixture.gpus[0], &fixture.gpus[7]).unwrap(), "relay");
}

#[test]
fn rings_leave_links_no_more_often_than_they_must() {
    let fixture = Fixture::new(&mi250x());
    for subset in (0..256_u32).filter(|subset| subset.count_ones() >= 3) {
        let chosen: Vec<usize> = (0..8).rev().filter(|gpu| subset >> gpu & 1 == 1).collect();
        let rings = fixture.topology.rings(&pick(&fixture, &chosen));
        let is_gap = |a: usize, b: usize| fixture.links(chosen[a], chosen[b]) == 0;
        let fewest = fewest_gaps(&[0], &Vec::from_iter(1..chosen.len()), &is_gap);
        let loads = loads(&rings, chosen.len());
        let gaps: u32 =
            loads.iter().filter(|(edge, _)| is_gap(edge.0, edge.1)).map(|edge| edge.1).sum();
        assert!(!rings.is_empty(), "no three dies are a mesh: {chosen:?}");
        assert_eq!(gaps as usize, fewest * rings.len(), "{chosen:?}: {rings:?}");
    }
}

#[test]
fn two_hives_are_joined_by_two_edges() {
    let links = mi300x().links.into_iter().filter(|link| link.0 % 2 == link.1 % 2).collect();
    let rings = Fixture::new(&Machine { links, ..mi300x() }).rings();
    let across = loads(&rings, 8).into_iter().filter(|(edge, _)| edge.0 % 2 != edge.1 % 2);
    assert!(!rings.is_empty());
    assert_eq!(across.map(|edge| edge.1 as usize).sum::<usize>(), 2 * rings.len());
}

#[test]
fn a_torus_of_64_gets_the_same_rings_along_its_links_each_time() {
    let apart = |a: usize, b: usize| a.abs_diff(b).min(8 - a.abs_diff(b));
    let width = |a: usize, b: usize| u32::from(apart(a / 8, b / 8) + apart(a % 8, b % 8) == 1);
    let widths: Vec<Vec<_>> = (0..64).map(|a| (0..64).map(|b| width(a, b)).collect()).collect();
    let start = Vec::from_iter(0..64);
    let rings = rings::along(&widths, &start);
    assert!(rings.len() >= 2);
    assert!(loads(&rings, 64).keys().all(|&(a, b)| width(a, b) == 1));
    assert_eq!(rings, rings::along(&widths, &start));
}

#[test]
fn a_pcie_ring_visits_each_numa_node_once() {
    let fixture = Fixture::new(&radeons(4));
    assert_eq!(fixture.rings(), [[0, 2, 1, 3]]);
    assert_eq!(fixture.topology.path(&fixture.gpus[0], &fixture.gpus[3]).unwrap(), "PCIe");
}

#[test]
fn shared_unknown_and_missing_gpus_get_no_rings() {
    let fixture = Fixture::new(&mi250x());
    assert!(fixture.topology.rings(&pick(&fixture, &[0, 3, 5, 3])).is_empty());
    for bus in [None, Some("0000:01:00.0"), Some("no address")] {
        let gpus = [pick(&fixture, &[0, 3, 5]), vec![GpuId { bus: bus.map(Into::into) }]].concat();
        assert!(fixture.topology.rings(&gpus).is_empty());
    }
}

#[test]
fn a_missing_link_file_makes_the_topology_flat_and_says_which() {
    let fixture = Fixture::new(&mi250x());
    fs::remove_file(fixture.root.path().join(NODES).join("6/io_links/3/properties")).unwrap();
    let topology = Topology::read(&settings_at(fixture.root.path()));
    assert!(topology.why_flat().unwrap().contains("6/io_links/3/properties"));
    assert!(topology.rings(&fixture.gpus).is_empty());
    assert!(Arc::ptr_eq(&topology, &Topology::read(&settings_at(fixture.root.path()))));
}

fn choices(fixture: &Fixture, gpus: &[GpuId], nics: &[Properties]) -> Vec<usize> {
    fixture.topology.choose_nics(gpus, nics)
}

#[test]
fn each_gpu_gets_the_nic_on_its_switch() {
    let fixture = Fixture::new(&mi300x());
    assert_eq!(choices(&fixture, &pick(&fixture, &[5, 0, 7]), &fixture.nics), [5, 0, 7]);
    let distance = |nic: &Properties| fixture.topology.distance(&fixture.gpus[0], nic);
    let unknown = Properties::default();
    let distances = [&fixture.nics[0], &fixture.nics[3], &fixture.nics[4], &unknown].map(distance);
    assert_eq!(distances, [Distance::Pix, Distance::Phb, Distance::Sys, Distance::Sys]);

    let cascaded =
        fixture.nics[0].pci_path.as_ref().unwrap().join("f000:11:00.0/f000:12:00.0/net/eth0");
    fs::create_dir_all(&cascaded).unwrap();
    assert_eq!(distance(&nic_at(cascaded)), Distance::Pxb);
}

#[test]
fn equally_near_nics_are_shared_evenly() {
    let fixture = Fixture::new(&Machine { switch: (2, 2), ..mi300x() });
    assert_eq!(choices(&fixture, &fixture.gpus, &fixture.nics), [0, 1, 2, 3, 4, 5, 6, 7]);
    // Alone in its communicator, a GPU still keeps to its own rail.
    assert_eq!(choices(&fixture, &pick(&fixture, &[3]), &fixture.nics), [3]);
    assert_eq!(choices(&fixture, &pick(&fixture, &[3, 3]), &fixture.nics), [3, 2]);
    let one_a_node = [fixture.nics[7].clone(), Properties::default(), fixture.nics[0].clone()];
    assert_eq!(choices(&fixture, &fixture.gpus, &one_a_node), [2, 2, 2, 2, 0, 0, 0, 0]);
    assert_eq!(choices(&fixture, &vec![GpuId::default(); 5], &one_a_node), [0, 1, 2, 0, 1]);
    assert_eq!(choices(&fixture, &fixture.gpus[..1], &[]), [0]);
}

fn files_under(folder: &Path, files: &mut Vec<PathBuf>) {
    for name in sysfs::entries(folder, |name| Some(name.to_owned())).unwrap() {
        let path = folder.join(name);
        match path.symlink_metadata().unwrap().file_type() {
            kind if kind.is_dir() => files_under(&path, files),
            kind if kind.is_file() => files.push(path),
            _ => {}
        }
    }
}

fn damage(file: &Path, kind: u8, noise: &[u8]) {
    let text = sysfs::text(file).unwrap_or_default();
    let number = noise.iter().fold(0_u64, |number, &byte| number << 8 | u64::from(byte));
    let renumber = |line: &str| format!("{} {number}\n", line.split(' ').next().unwrap());
    match kind {
        0 => drop(fs::remove_file(file)),
        1 => put(file, ""),
        2 => put(file, vec![b'7'; 1 << 20]),
        3 => put(file, [&[0xff], noise].concat()),
        4 => put(file, &text[..noise.len() * text.len() / 10]),
        _ => put(file, text.lines().map(renumber).collect::<String>()),
    }
}

#[test]
fn damaged_files_never_give_a_wrong_link_or_a_broken_ring() {
    let (machine, mut files) = (mi250x(), Vec::new());
    let fixture = Fixture::new(&machine);
    files_under(fixture.root.path(), &mut files);
    let fault = (0..files.len(), 0..6_u8, proptest::collection::vec(any::<u8>(), 0..9));
    let (cases, rng_seed) = (150, RngSeed::Fixed(4));
    let seeded =
        ProptestConfig { cases, rng_seed, failure_persistence: None, ..Default::default() };
    proptest!(seeded, |(faults in proptest::collection::vec(fault, 1..4))| {
        let saved: Vec<_> = faults.iter().map(|fault| fs::read(&files[fault.0]).unwrap()).collect();
        faults.iter().for_each(|(file, kind, noise)| damage(&files[*file], *kind, noise));
        let topology = Topology::read_afresh(&settings_at(fixture.root.path()));
        let rings = topology.rings(&fixture.gpus);
        let nic = topology.choose_nics(&fixture.gpus, &fixture.nics)[5];
        faults.iter().zip(saved).for_each(|(fault, text)| put(&files[fault.0], text));

        loads(&rings, 8);
        prop_assert!(nic < fixture.nics.len());
        prop_assert!(topology.why_flat().is_none() || rings.is_empty());
        for (a, b) in (0..8).flat_map(|a| (0..8).map(move |b| (a, b))) {
            prop_assert!(topology.links(&fixture.gpus[a], &fixture.gpus[b]) <= machine.width(a, b));
        }
    });
}
