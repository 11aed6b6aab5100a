//! How a message is put on a rail's queue pairs.

use std::collections::BTreeSet;

use crate::fail_over::goes_over;
use crate::fixture::Fixture;
use crate::traffic::Buffers::{GpuWithScratch, Host};
use crate::traffic::{SLOT, Traffic, connect, open_both, wait_for};

const SPREAD: &str =
    "NCCL_IB_ADAPTIVE_ROUTING=1 NCCL_IB_SPLIT_DATA_ON_QPS=1 NCCL_IB_QPS_PER_CONNECTION=3";

/// The journal's lines that begin with `words`, without them, since it was `from` bytes long.
fn lines(fixture: &Fixture, from: usize, words: &str) -> Vec<String> {
    let journal = fixture.journal().split_off(from);
    journal.lines().filter_map(|line| Some(line.strip_prefix(words)?.to_owned())).collect()
}

/// The lengths of the plain writes and of those with immediate, sorted, in a round of every size.
fn writes(fixture: &Fixture, variables: &str) -> [Vec<usize>; 2] {
    fixture.sysfs().set("rxe0b", "traces", "");
    let before = fixture.journal().len();
    let (from, to) = (fixture.host('a', variables).1, fixture.host('b', variables).1);
    Traffic::new(&*from, &*to, 8, Host).unwrap().run(7);
    ["rxe0b plain ", "rxe0b immediate "].map(|kind| {
        let length = |line: &String| line.split(' ').next().unwrap().parse().unwrap();
        let mut lengths: Vec<_> = lines(fixture, before, kind).iter().map(length).collect();
        lengths.sort();
        lengths
    })
}

pub fn adaptive_routing_sends_plain_writes_and_then_a_notice(fixture: &Fixture) {
    let whole = [vec![], vec![0, 1, 8, 128, 4097, 20_000, SLOT]];
    let adaptive = [vec![19_968, SLOT], vec![0, 0, 1, 8, 32, 128, 4097]];
    assert_eq!(writes(fixture, ""), whole);
    assert_eq!(writes(fixture, "NCCL_IB_ADAPTIVE_ROUTING=1"), adaptive);
    assert_eq!(writes(fixture, "NCCL_IB_ADAPTIVE_ROUTING=1 NCCL_IB_AR_THRESHOLD=20000")[0], [SLOT]);
    fixture.make_infiniband(0);
    assert_eq!(writes(fixture, ""), adaptive);
    assert_eq!(writes(fixture, "NCCL_IB_ADAPTIVE_ROUTING=0"), whole);
}

pub fn a_message_is_split_over_the_pairs(fixture: &Fixture) {
    let [plain, pieces] =
        writes(fixture, "NCCL_IB_SPLIT_DATA_ON_QPS=1 NCCL_IB_QPS_PER_CONNECTION=3");
    assert_eq!(plain, []);
    assert_eq!(pieces, [0, 1, 8, 128, 4097, 6656, 6656, 6688, SLOT / 3, SLOT / 3, SLOT / 3]);
    let pairs = lines(fixture, 0, &format!("rxe0b immediate {} ", SLOT / 3));
    assert_eq!(BTreeSet::from_iter(pairs).len(), 3);
}

pub fn pieces_may_arrive_in_any_order(fixture: &Fixture) {
    ["rxe0a", "rxe0b"].iter().for_each(|device| fixture.sysfs().set(device, "reorders", ""));
    // Only the sender's settings count, but for the number of pairs.
    let from = fixture.host('a', SPREAD).1;
    let to = fixture.host('b', "NCCL_IB_QPS_PER_CONNECTION=3").1;
    for (buffers, depth) in [(Host, 32), (Host, 1), (GpuWithScratch, 8)] {
        Traffic::new(&*from, &*to, depth, buffers).unwrap().run(140);
    }
}

pub fn pieces_survive_a_rail_that_dies(fixture: &Fixture) {
    let (from, to) = (fixture.host('a', SPREAD).1, fixture.host('b', SPREAD).1);
    let mut traffic = Traffic::new(&*from, &*to, 32, Host).unwrap();
    traffic.run_with(140, || fixture.set_link(0, false)).unwrap();
    assert!(goes_over(fixture, &mut traffic, 1));
    fixture.set_link(0, true);
    wait_for("the first rail", || goes_over(fixture, &mut traffic, 0));
}

pub fn sends_and_receives_have_their_own_number_of_pairs(fixture: &Fixture) {
    for (variables, expected) in [("", [2, 2]), ("RCCL_IB_QPS_PER_P2P=3", [2, 3])] {
        let variables = format!("OXCCL_IB_RAILS=1 NCCL_IB_QPS_PER_CONNECTION=2 {variables}");
        let (from, to) = (fixture.host('a', &variables).1, fixture.host('b', &variables).1);
        let pairs = [to.listen(0), to.listen_for_p2p(0)].map(|listening| {
            let (before, (accepting, handle)) = (fixture.journal().len(), listening.unwrap());
            open_both([from.connect(0, &handle).unwrap(), accepting]).unwrap();
            lines(fixture, before, "rxe0a route").len()
        });
        assert_eq!(pairs, expected);
    }
}

pub fn the_ends_use_the_ece_options_that_both_have(fixture: &Fixture) {
    fixture.sysfs().set("rxe0a", "ece", "5555 14");
    for (receivers, variables, expected) in [
        ("5555 7", ["", ""], &["6", "6"][..]),
        ("5555 7", ["NCCL_IB_ECE_ENABLE=0", ""], &[]),
        ("5555 7", ["", "NCCL_IB_ECE_ENABLE=0"], &[]),
        ("4444 7", ["", ""], &[]),
        ("", ["", ""], &[]),
        ("5555 0", ["", ""], &[]),
    ] {
        fixture.sysfs().set("rxe0b", "ece", receivers);
        let before = fixture.journal().len();
        let host = |end, own| fixture.host(end, &format!("NCCL_IB_QPS_PER_CONNECTION=2 {own}")).1;
        let (from, to) = (host('a', variables[0]), host('b', variables[1]));
        assert!(goes_over(fixture, &mut Traffic::new(&*from, &*to, 4, Host).unwrap(), 0));
        for words in ["rxe0a ece=", "rxe0b ece="] {
            assert_eq!(lines(fixture, before, words), expected, "{receivers} {variables:?}");
        }
    }
}

pub fn a_sender_that_cannot_set_ece_offers_none(fixture: &Fixture) {
    fixture.sysfs().set("rxe0a", "ece", "5555 0");
    fixture.sysfs().set("rxe0b", "ece", "5555 7");
    let (from, to) = (fixture.host('a', "").1, fixture.host('b', "").1);
    assert!(goes_over(fixture, &mut Traffic::new(&*from, &*to, 4, Host).unwrap(), 0));
    assert!(!fixture.journal().contains("ece="));
}

pub fn an_ionic_card_uses_both_of_its_pipelines(fixture: &Fixture) {
    ["rxe0a", "rxe0b"].iter().for_each(|device| fixture.sysfs().set(device, "ionic", ""));
    for (variables, expected) in [("", "1 2 1 2"), ("NCCL_IB_QPS_PER_CONNECTION=1", "1 2")] {
        let before = fixture.journal().len();
        let (from, to) = (fixture.host('a', variables).1, fixture.host('b', variables).1);
        (0..2).for_each(|_| drop(connect(&*from, &*to).unwrap()));
        for words in ["rxe0a pipelines=", "rxe0b pipelines="] {
            assert_eq!(lines(fixture, before, words).join(" "), expected);
        }
    }
}
