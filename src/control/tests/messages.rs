//! Control messages, and the losses that they reveal.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::namespaces::{Host, TestRank, Variables, eventually, signal, start};

pub const QUICK_SILENCE: Variables = &[("OXCCL_HOST_TIMEOUT", "2")];
pub const MOMENT: Duration = Duration::from_millis(300);

/// Runs `test` over Unix sockets, and then over TCP.
fn over_both(test: impl Fn([TestRank; 2])) {
    let host = Host::new("ash");
    test(start([&host, &host], &[]));
    test(start([&host, &host.alias("birch")], &[]));
}

#[track_caller]
pub fn expect_messages(process: &TestRank, count: usize, from: usize) {
    (0..count).for_each(|number| process.expect(&format!("got {number} from {from}")));
}

pub fn send_first_message([first, second]: &[TestRank; 2]) {
    first.tell("send 1 1 0");
    expect_messages(second, 1, 0);
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_death_is_reported_once_at_either_end_despite_a_forked_child() {
    for victim in 0..2 {
        over_both(|ranks| {
            send_first_message(&ranks);
            let child = ranks[victim].ask("fork").parse().unwrap();
            let (began, survivor) = (Instant::now(), &ranks[1 - victim]);
            ranks[victim].signal(Signal::KILL);
            survivor.expect(&format!("lost {victim}: Died"));
            assert!(began.elapsed() < Duration::from_secs(2));
            survivor.tell(&format!("send {victim} 1 0"));
            survivor.expect_nothing_for(MOMENT);
            signal(child, Signal::KILL);
        });
    }
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn flushed_messages_come_in_order_before_the_death() {
    over_both(|[first, second]| {
        first.tell("send-and-exit 1 200 50000");
        expect_messages(&second, 200, 0);
        second.expect("lost 0: Died");
    });
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn an_exit_waits_for_messages_that_have_no_connection_yet() {
    over_both(|[first, second]| {
        second.signal(Signal::STOP);
        first.tell("send-close-and-exit 1 3 10");
        std::thread::sleep(Duration::from_millis(20));
        second.signal(Signal::CONT);
        expect_messages(&second, 3, 0);
        second.expect("lost 0: Closed");
    });
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_dropped_endpoint_is_reported_after_its_messages_and_frees_the_connection() {
    over_both(|ranks| {
        let at_rest = ranks.each_ref().map(TestRank::descriptors);
        ranks[0].tell("send 1 100 50000");
        assert_eq!(ranks[0].ask("close"), "closed");
        expect_messages(&ranks[1], 100, 0);
        ranks[1].expect("lost 0: Closed");
        eventually("the connection closed", || {
            ranks.each_ref().map(TestRank::descriptors) == at_rest
        });
    });
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_first_message_to_a_rank_that_has_gone_is_a_loss() {
    over_both(|[first, second]| {
        assert_eq!(second.ask("close"), "closed");
        assert_eq!(first.ask("send 1 3 0"), "lost 1: Closed");
        first.expect_nothing_for(MOMENT);
    });
    over_both(|[first, second]| {
        let child = second.ask("fork").parse().unwrap();
        drop(second);
        assert_eq!(first.ask("send 1 3 0"), "lost 1: Died");
        signal(child, Signal::KILL);
    });
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_rank_of_the_same_process_needs_no_connection() {
    let [process] = start([&Host::bare("ash")], &[]);
    let at_rest = process.descriptors();
    process.tell("send 0 5 10");
    expect_messages(&process, 5, 0);
    assert!(process.descriptors() <= at_rest);
    assert_eq!(process.ask("send 1 1 0"), r#"lost 1: Unreachable("there is no rank 1")"#);
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn thousands_of_endpoints_share_one_connection_and_leave_none() {
    over_both(|ranks| {
        let count = || ranks.each_ref().map(TestRank::descriptors);
        let churn = |rounds| {
            ranks.iter().for_each(|process| process.tell(&format!("churn {rounds}")));
            ranks.iter().for_each(|process| process.expect("churned"));
        };
        let at_rest = count();
        churn(1000);
        eventually("the connection closed", || count() == at_rest);
        ranks[0].tell("send 1 1 0");
        ranks[1].tell("send 0 1 0");
        ranks.iter().zip([1, 0]).for_each(|(process, from)| expect_messages(process, 1, from));
        churn(100);
        eventually("one connection was left", || count() == at_rest.map(|count| count + 1));
    });
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn idle_endpoints_never_wake() {
    over_both(|ranks| {
        send_first_message(&ranks);
        eventually("a quiet second passed", || {
            let before = ranks.each_ref().map(TestRank::activity);
            std::thread::sleep(Duration::from_millis(1100));
            !before[0].is_empty() && before == ranks.each_ref().map(TestRank::activity)
        });
    });
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_stopped_process_is_not_lost_even_with_its_buffers_full() {
    let hosts = Host::pair(["10.1.0.1/24", "10.1.0.2/24"]);
    let ranks = start([&hosts[0], &hosts[1], &hosts[0], &hosts[0]], QUICK_SILENCE);
    for rank in [0, 2] {
        ranks[rank].tell("send 1 1 0");
        expect_messages(&ranks[1], 1, rank);
    }
    ranks[1].signal(Signal::STOP);
    // Rank 0 fills the buffers, rank 2 stays idle, and rank 3 dials for the first time.
    ranks[0].tell("send 1 200 50000");
    ranks[3].tell("send 1 1 0");
    ranks[0].expect_nothing_for(Duration::from_secs(7));
    ranks[1].signal(Signal::CONT);
    let got: Vec<_> = (0..201).map(|_| ranks[1].answer()).collect();
    assert!(got.contains(&"got 0 from 3".into()) && got.contains(&"got 199 from 0".into()));
    ranks.iter().for_each(|process| process.expect_nothing_for(Duration::ZERO));
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_silent_host_is_lost_whether_the_connection_is_idle_or_busy() {
    for sender in 0..2 {
        let hosts = Host::pair(["10.1.0.1/24", "10.1.0.2/24"]);
        let ranks = start(hosts.each_ref(), QUICK_SILENCE);
        send_first_message(&ranks);
        // Rank 1 loses its route, while rank 0's packets merely vanish.
        hosts[1].run("ip link set wire down");
        let began = Instant::now();
        ranks[sender].tell(&format!("send {} 1 0", 1 - sender));
        ranks[0].expect("lost 1: Silent");
        ranks[1].expect("lost 0: Silent");
        assert!(began.elapsed() < Duration::from_secs(8));
    }
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_short_outage_loses_nothing() {
    let hosts = Host::pair(["10.1.0.1/24", "10.1.0.2/24"]);
    hosts.iter().for_each(|host| host.dead_end("docker0", "172.17.0.1/16"));
    let ranks = start([&hosts[0], &hosts[1], &hosts[1]], &[]);
    ranks[0].tell("send 1 1 0");
    expect_messages(&ranks[1], 1, 0);
    hosts[1].run("ip link set wire down");
    (1..3).for_each(|to| ranks[0].tell(&format!("send {to} 20 100")));
    ranks[0].expect_nothing_for(Duration::from_secs(6));
    hosts[1].run("ip link set wire up");
    ranks[1..].iter().for_each(|process| expect_messages(process, 20, 0));
}
