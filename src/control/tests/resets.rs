//! Connections that are reset while both processes live.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::messages::{MOMENT, QUICK_SILENCE, expect_messages, send_first_message};
use super::namespaces::{Host, TestRank, assert_has, eventually, init_all, start};

const IPS: [&str; 2] = ["10.1.0.1", "10.1.0.2"];

fn hosts() -> [Host; 2] {
    let hosts = Host::pair(["10.1.0.1/24", "10.1.0.2/24"]);
    // Or a host with no route to the other would also ignore what it receives.
    let script = "for it in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 0 > $it; done";
    hosts.iter().for_each(|host| host.run(script));
    hosts
}

/// Resets every connection of the host, once there is one.
fn reset(host: &Host) {
    eventually("a connection was reset", || host.shell("ss -HKt state established | grep -q ."));
}

/// Runs `test` while nothing leaves host `side`.
fn while_mute(hosts: &[Host; 2], side: usize, test: impl FnOnce()) {
    hosts[side].run(&format!("ip route add unreachable {}", IPS[1 - side]));
    test();
    hosts[side].run(&format!("ip route del unreachable {}", IPS[1 - side]));
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn messages_in_flight_arrive_once_and_in_order() {
    let hosts = hosts();
    let ranks = start(hosts.each_ref(), &[]);
    let at_rest = ranks.each_ref().map(TestRank::descriptors);
    send_first_message(&ranks);
    for sender in 0..2 {
        let receiver = &ranks[1 - sender];
        receiver.signal(Signal::STOP);
        ranks[sender].tell(&format!("send {} 200 20000", 1 - sender));
        ranks[sender].expect_nothing_for(MOMENT);
        reset(&hosts[sender]);
        receiver.signal(Signal::CONT);
        expect_messages(receiver, 200, sender);
    }
    for round in 0..20 {
        (0..2).for_each(|rank| ranks[rank].tell(&format!("send {} 100 2000", 1 - rank)));
        reset(&hosts[round % 2]);
        (0..2).for_each(|rank| expect_messages(&ranks[rank], 100, 1 - rank));
    }
    assert_eq!(ranks[0].ask("close"), "closed");
    ranks[1].expect("lost 0: Closed");
    eventually("the connection closed", || {
        ranks.iter().zip(at_rest).all(|(process, before)| process.descriptors() <= before)
    });
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_reset_that_one_end_misses_repeats_nothing() {
    for receiver in 0..2 {
        let hosts = hosts();
        let (ranks, sender) = (start(hosts.each_ref(), &[]), 1 - receiver);
        send_first_message(&ranks);
        while_mute(&hosts, receiver, || {
            ranks[sender].tell(&format!("send {receiver} 1 0"));
            expect_messages(&ranks[receiver], 1, sender);
            reset(&hosts[receiver]);
        });
        ranks[receiver].tell(&format!("send {sender} 3 0"));
        expect_messages(&ranks[sender], 3, receiver);
        ranks[sender].tell(&format!("send {receiver} 3 0"));
        expect_messages(&ranks[receiver], 3, sender);
    }
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn the_last_messages_before_an_exit_survive_a_reset() {
    let hosts = hosts();
    let ranks = start(hosts.each_ref(), &[]);
    send_first_message(&ranks);
    ranks[1].signal(Signal::STOP);
    ranks[0].tell("send-and-exit 1 200 20000");
    ranks[0].expect_nothing_for(MOMENT);
    reset(&hosts[1]);
    ranks[1].signal(Signal::CONT);
    expect_messages(&ranks[1], 200, 0);
    ranks[1].expect("lost 0: Died");
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_death_after_a_reset_is_reported_at_once_despite_dead_ends() {
    for victim in 0..2 {
        let hosts = hosts();
        hosts.iter().zip(1..).for_each(|(it, n)| it.dead_end("ib0", &format!("10.2.0.{n}/24")));
        let ranks = start(hosts.each_ref(), &[]);
        send_first_message(&ranks);
        reset(&hosts[0]);
        send_first_message(&ranks);
        let began = Instant::now();
        ranks[victim].signal(Signal::KILL);
        ranks[1 - victim].expect(&format!("lost {victim}: Died"));
        assert!(began.elapsed() < Duration::from_millis(1500));
    }
}

/// As when a container ends.
#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_process_whose_address_ends_with_it_has_died() {
    let hosts = hosts();
    let ranks = start(hosts.each_ref(), &[]);
    send_first_message(&ranks);
    while_mute(&hosts, 1, || {
        let began = Instant::now();
        ranks[0].signal(Signal::KILL);
        ranks[1].expect("lost 0: Died");
        assert!(began.elapsed() < Duration::from_secs(5));
    });
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_rank_that_was_given_up_as_silent_is_told_so() {
    let hosts = hosts();
    let ranks = [hosts[0].process(QUICK_SILENCE), hosts[1].process(&[])];
    init_all(&ranks[0].ask("id"), &ranks);
    send_first_message(&ranks);
    while_mute(&hosts, 1, || ranks[0].expect("lost 1: Silent"));
    assert_has(&ranks[1].ask("send 0 1 0"), &["lost 0: Unreachable", "OXCCL_HOST_TIMEOUT"]);
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_reset_during_init_is_called_a_reset() {
    // The connection that crosses the cable is the rendezvous's, and then the tree's.
    for first in [1, 0] {
        let hosts = hosts();
        let ranks = hosts.each_ref().map(|it| it.process(&[("OXCCL_STALL_WARNING", "0.1")]));
        let id = ranks[0].ask("id");
        for (rank, count) in [first, 1 - first].into_iter().zip(1..) {
            ranks[rank].tell(&format!("init {id} {rank} 3"));
            ranks[first].warning(&format!("{count} of 3"));
        }
        ranks[first].warning("2 of 3");
        reset(&hosts[0]);
        for process in &ranks {
            assert_has(&process.answer(), &["Remote", "was reset: either the network did that"]);
        }
    }
}
