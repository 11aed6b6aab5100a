//! Connections that are reset while both processes live.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::posts::{MOMENT, QUICK_SILENCE, expect_messages, greet};
use super::stage::{Actor, Host, assert_has, eventually, meet_at, team};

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
    let actors = team(hosts.each_ref(), &[]);
    let at_rest = actors.each_ref().map(Actor::descriptors);
    greet(&actors);
    for sender in 0..2 {
        let receiver = &actors[1 - sender];
        receiver.signal(Signal::STOP);
        actors[sender].tell(&format!("send {} 200 20000", 1 - sender));
        actors[sender].expect_nothing_for(MOMENT);
        reset(&hosts[sender]);
        receiver.signal(Signal::CONT);
        expect_messages(receiver, 200, sender);
    }
    for round in 0..20 {
        (0..2).for_each(|rank| actors[rank].tell(&format!("send {} 100 2000", 1 - rank)));
        reset(&hosts[round % 2]);
        (0..2).for_each(|rank| expect_messages(&actors[rank], 100, 1 - rank));
    }
    assert_eq!(actors[0].ask("close"), "closed");
    actors[1].expect("lost 0: Closed");
    eventually("the line closed", || {
        actors.iter().zip(at_rest).all(|(actor, before)| actor.descriptors() <= before)
    });
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_reset_that_one_end_misses_repeats_nothing() {
    for receiver in 0..2 {
        let hosts = hosts();
        let (actors, sender) = (team(hosts.each_ref(), &[]), 1 - receiver);
        greet(&actors);
        while_mute(&hosts, receiver, || {
            actors[sender].tell(&format!("send {receiver} 1 0"));
            expect_messages(&actors[receiver], 1, sender);
            reset(&hosts[receiver]);
        });
        actors[receiver].tell(&format!("send {sender} 3 0"));
        expect_messages(&actors[sender], 3, receiver);
        actors[sender].tell(&format!("send {receiver} 3 0"));
        expect_messages(&actors[receiver], 3, sender);
    }
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn the_last_messages_before_an_exit_survive_a_reset() {
    let hosts = hosts();
    let actors = team(hosts.each_ref(), &[]);
    greet(&actors);
    actors[1].signal(Signal::STOP);
    actors[0].tell("send-and-exit 1 200 20000");
    actors[0].expect_nothing_for(MOMENT);
    reset(&hosts[1]);
    actors[1].signal(Signal::CONT);
    expect_messages(&actors[1], 200, 0);
    actors[1].expect("lost 0: Died");
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_death_after_a_reset_is_heard_at_once_despite_dead_ends() {
    for victim in 0..2 {
        let hosts = hosts();
        hosts.iter().zip(1..).for_each(|(it, n)| it.dead_end("ib0", &format!("10.2.0.{n}/24")));
        let actors = team(hosts.each_ref(), &[]);
        greet(&actors);
        reset(&hosts[0]);
        greet(&actors);
        let began = Instant::now();
        actors[victim].signal(Signal::KILL);
        actors[1 - victim].expect(&format!("lost {victim}: Died"));
        assert!(began.elapsed() < Duration::from_millis(1500));
    }
}

/// As when a container ends.
#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_process_whose_address_ends_with_it_has_died() {
    let hosts = hosts();
    let actors = team(hosts.each_ref(), &[]);
    greet(&actors);
    while_mute(&hosts, 1, || {
        let began = Instant::now();
        actors[0].signal(Signal::KILL);
        actors[1].expect("lost 0: Died");
        assert!(began.elapsed() < Duration::from_secs(5));
    });
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_rank_that_was_given_up_as_silent_is_told_so() {
    let hosts = hosts();
    let actors = [hosts[0].actor(QUICK_SILENCE), hosts[1].actor(&[])];
    meet_at(&actors[0].ask("id"), &actors);
    greet(&actors);
    while_mute(&hosts, 1, || actors[0].expect("lost 1: Silent"));
    assert_has(&actors[1].ask("send 0 1 0"), &["lost 0: Unreachable", "OXCCL_HOST_TIMEOUT"]);
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_reset_during_init_is_called_a_reset() {
    // The connection that crosses the cable is the meeting's, and then the tree's.
    for first in [1, 0] {
        let hosts = hosts();
        let actors = hosts.each_ref().map(|it| it.actor(&[("OXCCL_STALL_WARNING", "0.1")]));
        let id = actors[0].ask("id");
        for (rank, count) in [first, 1 - first].into_iter().zip(1..) {
            actors[rank].tell(&format!("meet {id} {rank} 3"));
            actors[first].warning(&format!("{count} of 3"));
        }
        actors[first].warning("2 of 3");
        reset(&hosts[0]);
        for actor in &actors {
            assert_has(&actor.answer(), &["Remote", "was reset: either the network did that"]);
        }
    }
}
