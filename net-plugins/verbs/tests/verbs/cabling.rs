//! Which ports a connection uses, on networks of several shapes.

use std::sync::Arc;

use oxccl_net::{ErrorKind, Level, Net};

use crate::fail_over::goes_over;
use crate::fixture::Fixture;
use crate::traffic::Buffers::{GpuWithScratch, Host};
use crate::traffic::{Traffic, connect, describe, open_both, wait_for};

/// A connection that waited for a rail's retries would not open in time.
const NO_TIME_OUT: &str = "NCCL_IB_TIMEOUT=25";

/// Gives each port an address in the subnet of that number. Subnets do not reach each other.
fn cable(fixture: &Fixture, subnets: [(&str, u8); 4]) {
    for (host, (device, subnet)) in (1..).zip(subnets) {
        fixture.sysfs().add_roce(device, &format!("10.0.{subnet}.{host}"));
        fixture.sysfs().set(device, "ports/1/network", subnet.to_string());
    }
}

const STRAIGHT: [(&str, u8); 4] = [("rxe0a", 0), ("rxe0b", 0), ("rxe1a", 1), ("rxe1b", 1)];

fn between((from, sender): (&dyn Net, usize), (to, receiver): (&dyn Net, usize)) -> Traffic {
    let (accepting, handle) = to.listen(receiver).unwrap();
    let ends = open_both([from.connect(sender, &handle).unwrap(), accepting]).unwrap();
    Traffic::over(ends, 8, Host).unwrap()
}

/// Every device reaches every other, over the receiver's rail.
fn all_to_all(fixture: &Fixture, variables: &str) {
    let variables = format!("{NO_TIME_OUT} {variables}");
    let (from, to) = (fixture.host('a', &variables).1, fixture.host('b', &variables).1);
    for (sender, receiver) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let mut traffic = between((&*from, sender), (&*to, receiver));
        wait_for("the receiver's rail", || goes_over(fixture, &mut traffic, receiver));
    }
}

pub fn rails_on_subnets_of_their_own_need_no_setting(fixture: &Fixture) {
    cable(fixture, STRAIGHT);
    ["", "NCCL_CROSS_NIC=0", "OXCCL_IB_RAILS=1"].iter().for_each(|it| all_to_all(fixture, it));
}

pub fn infiniband_rails_with_one_prefix_need_no_setting(fixture: &Fixture) {
    cable(fixture, STRAIGHT);
    (0..2).for_each(|rail| fixture.make_infiniband(rail));
    ["", "NCCL_CROSS_NIC=0"].iter().for_each(|it| all_to_all(fixture, it));
}

pub fn the_subnet_decides_and_not_the_index(fixture: &Fixture) {
    cable(fixture, [("rxe0a", 0), ("rxe0b", 1), ("rxe1a", 1), ("rxe1b", 0)]);
    ["", "NCCL_CROSS_NIC=0"].iter().for_each(|it| all_to_all(fixture, it));
}

pub fn routed_rails_are_crossed_unless_that_is_forbidden(fixture: &Fixture) {
    cable(fixture, STRAIGHT);
    STRAIGHT.iter().for_each(|(device, _)| fixture.sysfs().set(device, "ports/1/network", ""));
    for (variables, sends_from) in [("", 0), ("NCCL_CROSS_NIC=1", 0), ("NCCL_CROSS_NIC=0", 1)] {
        // One end's setting is enough to forbid it.
        let ((host, from), (_, to)) = (fixture.host('a', variables), fixture.host('b', ""));
        let mut traffic = between((&*from, 0), (&*to, 1));
        wait_for("the sender's port", || {
            let before = fixture.sent(sends_from);
            goes_over(fixture, &mut traffic, 1) && fixture.sent(sends_from) - before > 100_000
        });
        assert_eq!(host.said(Level::Warning), "");
        traffic.run_with(40, || fixture.set_port("rxe1b", false)).unwrap();
        assert!(goes_over(fixture, &mut traffic, 0));
        fixture.set_port("rxe1b", true);
    }
}

pub fn a_crossing_that_fails_is_warned_of_with_the_remedy(fixture: &Fixture) {
    cable(fixture, STRAIGHT);
    let ((host, from), (_, to)) = (fixture.host('a', ""), fixture.host('b', ""));
    let _traffic = between((&*from, 0), (&*to, 1));
    wait_for("the warning", || host.said(Level::Warning).contains("NCCL_CROSS_NIC=0"));
    assert!(host.said(Level::Warning).contains("from rxe0a:1 (10.0.0.1) to rxe1b:1 (10.0.1.4)"));
}

pub fn a_connection_opens_before_an_unknown_route_is_tried(fixture: &Fixture) {
    cable(fixture, STRAIGHT);
    fixture.sysfs().set("rxe0a", "ports/1/loss", "neighbours");
    let [from, to] = ['a', 'b'].map(|end| fixture.host(end, "OXCCL_IB_RAILS=1").1);
    let mut traffic = between((&*from, 0), (&*to, 1));
    wait_for("the look-up", || fixture.journal().contains("rxe0a awaits a neighbour"));
    assert!(goes_over(fixture, &mut traffic, 1));
    assert!(!fixture.journal().contains("gives up"), "the opening waited for the look-up");
    fixture.sysfs().set("rxe0a", "ports/1/loss", "");
}

pub fn an_unknown_route_is_tried_though_the_known_one_is_silent(fixture: &Fixture) {
    cable(fixture, STRAIGHT);
    fixture.sysfs().set("rxe1b", "ports/1/network", "0");
    let variables = format!("{NO_TIME_OUT} OXCCL_IB_RAILS=1");
    let [from, to] = ['a', 'b'].map(|end| fixture.host(end, &variables).1);
    assert!(goes_over(fixture, &mut between((&*from, 0), (&*to, 1)), 1));
}

pub fn another_rails_port_that_refuses_gpu_memory_is_passed_over(fixture: &Fixture) {
    cable(fixture, STRAIGHT);
    fixture.sysfs().set("rxe1a", "refuses_gpu", "");
    let [from, to] = ['a', 'b'].map(|end| fixture.host(end, "NCCL_CROSS_NIC=0").1);
    let (accepting, handle) = to.listen(1).unwrap();
    let ends = open_both([from.connect(0, &handle).unwrap(), accepting]).unwrap();
    assert!(goes_over(fixture, &mut Traffic::over(ends, 8, GpuWithScratch).unwrap(), 0));
}

pub fn the_other_rails_ports_are_checked_for_gpu_memory(fixture: &Fixture) {
    let mut bytes = [0; 64];
    let (memory, _file) = describe(&mut bytes, GpuWithScratch);
    let refusal = |variables| {
        let net = fixture.host('a', variables).1;
        // SAFETY: the bytes outlive the call.
        let checked = unsafe { net.check_other_rails(0, memory) };
        checked.err().map(|error| error.message).unwrap_or_default()
    };
    assert_eq!(refusal(""), "");
    fixture.sysfs().set("rxe1a", "refuses_gpu", "");
    assert!(refusal("").contains("rxe1a:1 refuses GPU memory"));
    assert_eq!(refusal("NCCL_CROSS_NIC=1"), "");
    fixture.sysfs().set("rxe1a", "ports/1/rate", "2.5 Gb/sec (1X SDR)");
    assert_eq!(refusal(""), "");
}

pub fn ports_of_another_kind_are_passed_over(fixture: &Fixture) {
    fixture.make_infiniband(0);
    let ((host, from), (_, to)) = (fixture.host('a', ""), fixture.host('b', "NCCL_IB_HCA=rxe1b"));
    assert!(goes_over(fixture, &mut between((&*from, 0), (&*to, 0)), 1));
    let warning = host.said(Level::Warning);
    assert!(
        warning.contains("is InfiniBand, but") && warning.contains("from rxe1a:1"),
        "{warning}"
    );
}

pub fn ports_that_cannot_meet_are_named(fixture: &Fixture) {
    cable(fixture, STRAIGHT);
    let refusal = |senders: &str| {
        let from = fixture.host('a', &format!("NCCL_IB_HCA=rxe0a OXCCL_IB_PATIENCE=0 {senders}")).1;
        let to = fixture.host('b', "NCCL_IB_HCA=rxe1b").1;
        let error = connect(&*from, &*to).err().unwrap();
        assert!(["rxe0a:1 (", "rxe1b:1 ("].iter().all(|it| error.message.contains(it)), "{error}");
        error
    };
    assert_eq!(refusal("").kind, ErrorKind::Remote);
    assert!(refusal("NCCL_IB_ROCE_VERSION_NUM=1").message.contains("RoCE v1, but"));
    assert!(refusal("NCCL_IB_GID_INDEX=1").message.contains("IPv6 address, but"));
    (0..2).for_each(|rail| fixture.make_infiniband(rail));
    fixture.sysfs().set_gid("rxe1b", 0, "fe80:0:0:2::1", 1);
    let error = refusal("");
    assert!(error.kind == ErrorKind::InvalidUsage && error.message.contains("subnet"), "{error}");
}

/// Makes each host's two ports the functions of one card.
fn plug_cards(fixture: &Fixture) {
    cable(fixture, STRAIGHT);
    for (rail, end) in [(0, 'a'), (1, 'a'), (0, 'b'), (1, 'b')] {
        fixture
            .sysfs()
            .plug(&format!("rxe{rail}{end}"), &format!("pci0000:00/0000:0{end}:00.{rail}"));
    }
}

/// Whether each rail carries about half.
fn is_shared(fixture: &Fixture, traffic: &mut Traffic) -> bool {
    let before = [0, 1].map(|rail| fixture.carried(rail));
    traffic.run(70);
    let [first, second] = [0, 1].map(|rail| fixture.carried(rail) - before[rail]);
    first.abs_diff(second) < (first + second) / 8
}

pub fn a_cards_ports_share_the_traffic_and_one_may_die(fixture: &Fixture) {
    plug_cards(fixture);
    share_and_survive(fixture, ['a', 'b'].map(|end| fixture.host(end, NO_TIME_OUT).1));
}

fn with_both_merged(fixture: &Fixture, end: char, variables: &str) -> Arc<dyn Net> {
    fixture.host(end, variables).1.with_merged(&[vec![0, 1]]).unwrap()
}

pub fn a_groups_cards_share_the_traffic_and_one_may_die(fixture: &Fixture) {
    cable(fixture, STRAIGHT);
    share_and_survive(fixture, ['a', 'b'].map(|end| with_both_merged(fixture, end, NO_TIME_OUT)));
    let merged = |variables| with_both_merged(fixture, 'a', variables).merged_with(1);
    assert_eq!(merged(""), [1, 0]);
    assert_eq!(merged("NCCL_IB_MERGE_NICS=0"), [1]);
    assert_eq!(fixture.host('a', "").1.merged_with(1), [1]);
    fixture.sysfs().set("rxe1a", "ports/1/rate", "25 Gb/sec (1X EDR)");
    assert_eq!(merged(""), [1]);
}

fn share_and_survive(fixture: &Fixture, [from, to]: [Arc<dyn Net>; 2]) {
    let mut crossed = between((&*from, 1), (&*to, 0));
    wait_for("both ports", || is_shared(fixture, &mut crossed));
    drop(crossed);
    let mut traffic = Traffic::new(&*from, &*to, 8, GpuWithScratch).unwrap();
    for dead in [0, 1] {
        wait_for("both ports", || is_shared(fixture, &mut traffic));
        traffic.run_with(100, || fixture.set_link(dead, false)).unwrap();
        assert!(goes_over(fixture, &mut traffic, 1 - dead));
        fixture.set_link(dead, true);
    }
}

pub fn ports_are_merged_only_if_equal_and_allowed(fixture: &Fixture) {
    plug_cards(fixture);
    let start = |variables| {
        let (from, to) = (fixture.host('a', variables).1, fixture.host('b', variables).1);
        let before = fixture.journal().matches("rxe1a route").count();
        let traffic = between((&*from, 0), (&*to, 0));
        wait_for("the second rail", || fixture.journal().matches("rxe1a route").count() > before);
        traffic
    };
    let is_one_port = |mut traffic| (0..10).all(|_| goes_over(fixture, &mut traffic, 0));
    assert!(is_one_port(start("NCCL_IB_MERGE_NICS=0")));
    STRAIGHT.iter().for_each(|(device, _)| fixture.sysfs().set(device, "ionic", ""));
    assert!(is_one_port(start("")));
    assert!(!is_one_port(start("NCCL_IB_MERGE_NICS=1")));
    fixture.sysfs().set("rxe1a", "ports/1/rate", "25 Gb/sec (1X EDR)");
    assert!(is_one_port(start("NCCL_IB_MERGE_NICS=1")));
}
