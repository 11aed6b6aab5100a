//! Control messages, and the losses that they reveal.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::stage::{Actor, Host, Variables, eventually, signal, team};

pub const QUICK_SILENCE: Variables = &[("OXCCL_HOST_TIMEOUT", "2")];
pub const MOMENT: Duration = Duration::from_millis(300);

/// Runs `test` over Unix sockets, and then over TCP.
fn over_both(test: impl Fn([Actor; 2])) {
    let host = Host::new("ash");
    test(team([&host, &host], &[]));
    test(team([&host, &host.twin("birch")], &[]));
}

#[track_caller]
pub fn expect_messages(actor: &Actor, count: usize, from: usize) {
    (0..count).for_each(|number| actor.expect(&format!("heard {number} from {from}")));
}

pub fn greet([first, second]: &[Actor; 2]) {
    first.tell("send 1 1 0");
    expect_messages(second, 1, 0);
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_death_is_heard_once_at_either_end_despite_a_forked_child() {
    for victim in 0..2 {
        over_both(|actors| {
            greet(&actors);
            let child = actors[victim].ask("fork").parse().unwrap();
            let (began, survivor) = (Instant::now(), &actors[1 - victim]);
            actors[victim].signal(Signal::KILL);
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
fn a_dropped_post_is_heard_after_its_messages_and_frees_the_connection() {
    over_both(|actors| {
        let at_rest = actors.each_ref().map(Actor::descriptors);
        actors[0].tell("send 1 100 50000");
        assert_eq!(actors[0].ask("close"), "closed");
        expect_messages(&actors[1], 100, 0);
        actors[1].expect("lost 0: Closed");
        eventually("the line closed", || actors.each_ref().map(Actor::descriptors) == at_rest);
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
    let [actor] = team([&Host::bare("ash")], &[]);
    let at_rest = actor.descriptors();
    actor.tell("send 0 5 10");
    expect_messages(&actor, 5, 0);
    assert!(actor.descriptors() <= at_rest);
    assert_eq!(actor.ask("send 1 1 0"), r#"lost 1: Unreachable("there is no rank 1")"#);
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn thousands_of_posts_share_one_connection_and_leave_none() {
    over_both(|actors| {
        let count = || actors.each_ref().map(Actor::descriptors);
        let churn = |rounds| {
            actors.iter().for_each(|actor| actor.tell(&format!("churn {rounds}")));
            actors.iter().for_each(|actor| actor.expect("churned"));
        };
        let at_rest = count();
        churn(1000);
        eventually("the line closed", || count() == at_rest);
        actors[0].tell("send 1 1 0");
        actors[1].tell("send 0 1 0");
        actors.iter().zip([1, 0]).for_each(|(actor, from)| expect_messages(actor, 1, from));
        churn(100);
        eventually("one line was left", || count() == at_rest.map(|count| count + 1));
    });
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn idle_posts_never_wake() {
    over_both(|actors| {
        greet(&actors);
        eventually("a quiet second passed", || {
            let before = actors.each_ref().map(Actor::activity);
            std::thread::sleep(Duration::from_millis(1100));
            !before[0].is_empty() && before == actors.each_ref().map(Actor::activity)
        });
    });
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_stopped_process_is_not_lost_even_with_its_buffers_full() {
    let hosts = Host::pair(["10.1.0.1/24", "10.1.0.2/24"]);
    let actors = team([&hosts[0], &hosts[1], &hosts[0], &hosts[0]], QUICK_SILENCE);
    for rank in [0, 2] {
        actors[rank].tell("send 1 1 0");
        expect_messages(&actors[1], 1, rank);
    }
    actors[1].signal(Signal::STOP);
    // Rank 0 fills the buffers, rank 2 stays idle, and rank 3 makes its first call.
    actors[0].tell("send 1 200 50000");
    actors[3].tell("send 1 1 0");
    actors[0].expect_nothing_for(Duration::from_secs(7));
    actors[1].signal(Signal::CONT);
    let heard: Vec<_> = (0..201).map(|_| actors[1].answer()).collect();
    assert!(heard.contains(&"heard 0 from 3".into()) && heard.contains(&"heard 199 from 0".into()));
    actors.iter().for_each(|actor| actor.expect_nothing_for(Duration::ZERO));
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_silent_host_is_lost_whether_the_line_is_idle_or_busy() {
    for sender in 0..2 {
        let hosts = Host::pair(["10.1.0.1/24", "10.1.0.2/24"]);
        let actors = team(hosts.each_ref(), QUICK_SILENCE);
        greet(&actors);
        // Rank 1 loses its route, while rank 0's packets merely vanish.
        hosts[1].run("ip link set wire down");
        let began = Instant::now();
        actors[sender].tell(&format!("send {} 1 0", 1 - sender));
        actors[0].expect("lost 1: Silent");
        actors[1].expect("lost 0: Silent");
        assert!(began.elapsed() < Duration::from_secs(8));
    }
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_short_outage_loses_nothing() {
    let hosts = Host::pair(["10.1.0.1/24", "10.1.0.2/24"]);
    hosts.iter().for_each(|host| host.dead_end("docker0", "172.17.0.1/16"));
    let actors = team([&hosts[0], &hosts[1], &hosts[1]], &[]);
    actors[0].tell("send 1 1 0");
    expect_messages(&actors[1], 1, 0);
    hosts[1].run("ip link set wire down");
    (1..3).for_each(|to| actors[0].tell(&format!("send {to} 20 100")));
    actors[0].expect_nothing_for(Duration::from_secs(6));
    hosts[1].run("ip link set wire up");
    actors[1..].iter().for_each(|actor| expect_messages(actor, 20, 0));
}
