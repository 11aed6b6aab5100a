//! The choice among NICs that differ in speed and link layer.

use super::virtual_machine::{PAIRED, VirtualMachine};
use super::*;

fn chosen(machine: &VirtualMachine) -> Vec<usize> {
    machine.without_file().choose_nics(&machine.gpus, &machine.nics)
}

fn with_speeds(nics: &[Properties], megabits: impl Fn(usize) -> u32) -> Vec<Properties> {
    let set = |(at, nic): (_, &Properties)| Properties { megabits: megabits(at), ..nic.clone() };
    nics.iter().enumerate().map(set).collect()
}

#[test]
fn no_gpu_takes_management_ethernet_however_fast_or_near() {
    let mut machine = VirtualMachine::new();
    for megabits in [100_000, 400_000, 800_000] {
        machine.nics[0].megabits = megabits;
        assert_eq!(chosen(&machine), [1, 2, 3, 4, 5, 6, 7, 8]);
    }
    machine.nics[0].megabits = 400_000;
    machine.nics = vec![machine.nics[0].clone(), machine.nics[8].clone()];
    assert_eq!(chosen(&machine), [1; 8]);
    assert_eq!(machine.without_file().choose_nics(&[GpuId::default()], &machine.nics), [1]);
}

#[test]
fn a_roce_cluster_leaves_its_infiniband_for_storage_alone() {
    let mut machine = VirtualMachine::new();
    machine.nics.drain(..7);
    for index in 0..8 {
        let bus = format!("020{index}:00:00.0");
        machine.add_port(&format!("roce{index}"), &bus, index / 4, "Ethernet", 400_000);
    }
    assert_eq!(chosen(&machine), [2, 3, 4, 5, 6, 7, 8, 9]);
}

#[test]
fn a_slow_port_beside_a_gpu_gives_way_to_a_fast_one() {
    let fixture = Fixture::new(&Machine { switch: (1, 2), ..mi300x() });
    let nics = with_speeds(&fixture.nics, |at| [200_000, 400_000][at % 2]);
    assert_eq!(choices(&fixture, &fixture.gpus, &nics), [1, 3, 5, 7, 9, 11, 13, 15]);
    let far = with_speeds(&[nics[0].clone(), nics[15].clone()], |at| [25_000, 400_000][at]);
    assert_eq!(choices(&fixture, &fixture.gpus[..1], &far), [1]);
}

#[test]
fn one_fast_port_does_not_draw_the_gpus_off_their_rails() {
    let fixture = Fixture::new(&Machine { switch: (1, 2), ..mi300x() });
    let mut nics = with_speeds(&fixture.nics, |at| if at == 0 { 400_000 } else { 100_000 });
    nics = [0, 1, 3, 5, 7, 9, 11, 13, 15].map(|at| nics[at].clone()).into();
    assert_eq!(choices(&fixture, &fixture.gpus, &nics), [1, 2, 3, 4, 5, 6, 7, 8]);
}

#[test]
fn a_port_at_half_speed_keeps_its_gpu() {
    let mut machine = VirtualMachine::new();
    machine.nics[PAIRED[2]].megabits = 200_000;
    let topology = machine.with_file(VirtualMachine::provider_file());
    assert_eq!(topology.choose_nics(&machine.gpus, &machine.nics), PAIRED);
}

#[test]
fn gpus_take_a_card_each_before_they_share_one() {
    let mut machine = VirtualMachine::new();
    machine.nics.clear();
    for (name, bus) in ["0201:00:00.0", "0201:00:00.1", "0202:00:00.0", "0202:00:00.1"]
        .map(|bus| (bus.replace([':', '.'], "_"), bus))
    {
        machine.add_port(&name, bus, 0, "Ethernet", 200_000);
    }
    assert_eq!(chosen(&machine)[..4], [0, 2, 1, 3]);
}

#[test]
fn rails_line_up_in_whatever_order_hosts_list_their_ports() {
    let machine = VirtualMachine::new();
    let topology = machine.without_file();
    let (cases, rng_seed) = (40, RngSeed::Fixed(6));
    let seeded =
        ProptestConfig { cases, rng_seed, failure_persistence: None, ..Default::default() };
    let ranks = proptest::sample::subsequence(Vec::from_iter(0..8), 1..=8).prop_shuffle();
    proptest!(seeded, |(nics in Just(machine.nics.clone()).prop_shuffle(), ranks in ranks)| {
        let gpus: Vec<_> = ranks.iter().map(|&gpu: &usize| machine.gpus[gpu].clone()).collect();
        for (nic, gpu) in topology.choose_nics(&gpus, &nics).into_iter().zip(ranks) {
            prop_assert_eq!(&nics[nic].name, &format!("mlx5_ib{gpu}"));
        }
    });
}

fn groups(fixture: &Fixture, nics: &[Properties]) -> Vec<Vec<usize>> {
    // One rank is enough to find the machine's other GPUs.
    fixture.topology.nic_groups(&fixture.gpus[3..4], nics)
}

#[test]
fn a_gpu_gets_the_equal_cards_that_are_no_others() {
    for (switch, first_two) in [
        ((1, 2), [&[0, 1][..], &[2, 3]]),
        ((2, 4), [&[0, 2], &[1, 3]]),
        ((2, 5), [&[0, 2], &[1, 3]]),
        ((1, 5), [&[0, 1, 2, 3], &[5, 6, 7, 8]]),
    ] {
        let fixture = Fixture::new(&Machine { switch, ..mi300x() });
        let groups = groups(&fixture, &fixture.nics);
        assert_eq!(groups[..2], first_two, "{switch:?}");
        let firsts = Vec::from_iter(groups.iter().map(|group| group[0]));
        assert_eq!(firsts, choices(&fixture, &fixture.gpus, &fixture.nics), "{switch:?}");
    }
    for switch in [(1, 1), (2, 2), (2, 3), (4, 2)] {
        let fixture = Fixture::new(&Machine { switch, ..mi300x() });
        assert_eq!(groups(&fixture, &fixture.nics).len(), 0, "{switch:?}");
    }
    let flat = VirtualMachine::new();
    assert_eq!(flat.without_file().nic_groups(&flat.gpus[..1], &flat.nics).len(), 0);
    assert_eq!(flat.without_file().nic_groups(&[GpuId::default()], &flat.nics).len(), 0);
}

#[test]
fn a_gpu_with_no_nic_or_a_slow_one_takes_no_others() {
    let fixture = Fixture::new(&mi300x());
    assert_eq!(groups(&fixture, &fixture.nics[1..]).len(), 0);
    let fixture = Fixture::new(&Machine { switch: (1, 2), ..mi300x() });
    let pairs = Vec::from_iter((0..7).map(|gpu| vec![2 * gpu, 2 * gpu + 1]));
    assert_eq!(groups(&fixture, &fixture.nics[2..]), pairs);
    let nics = with_speeds(&fixture.nics, |at| if at == 15 { 200_000 } else { 400_000 });
    assert_eq!(groups(&fixture, &nics), pairs);
}

#[test]
fn a_cards_ports_stay_together() {
    let mut machine = VirtualMachine::new();
    machine.nics.clear();
    for port in 0..32 {
        let bus = format!("02{:02x}:00:00.{}", port / 2, port % 2);
        machine.add_port(&format!("roce{port}"), &bus, port / 16, "Ethernet", 200_000);
    }
    let groups = machine.without_file().nic_groups(&machine.gpus, &machine.nics);
    assert_eq!(groups[..2], [[0, 1, 8, 9], [2, 3, 10, 11]]);
}
