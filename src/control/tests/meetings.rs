//! Init among real processes: sizes, strangers, absences and deaths.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::stage::{Actor, Host, Variables, assert_has, eventually, meet_at, signal, team};
use crate::control::handshake::WIRE_VERSION;

const QUICK_WARNING: Variables = &[("OXCCL_STALL_WARNING", "0.2")];

/// Two host names on one loopback, so that some pairs use Unix sockets and some TCP.
fn twins() -> [Host; 2] {
    let host = Host::new("ash");
    let twin = host.twin("birch");
    [host, twin]
}

/// Ranks 0 to 4 of 6 take the seats in that order, and wait for the last. The id's maker is no rank.
fn all_but_one(hosts: &[Host; 2]) -> (Actor, String, Vec<Actor>) {
    let maker = hosts[0].actor(&[]);
    let id = maker.ask("id");
    let actors: Vec<_> = (0..5).map(|rank| hosts[rank % 2].actor(QUICK_WARNING)).collect();
    for (rank, actor) in actors.iter().enumerate() {
        actor.tell(&format!("meet {id} {rank} 6"));
        actors[0].warning(&format!("({} of 6 have)", rank + 1));
    }
    (maker, id, actors)
}

fn crowd(ranks: usize, descriptors: usize) {
    let [host, twin] = twins();
    let maker = host.actor(&[]);
    assert_eq!(maker.ask(&format!("limit {descriptors}")), "limited");
    let (id, at_rest) = (maker.ask("id"), maker.descriptors());
    let actors: Vec<_> = (0..ranks).step_by(200).map(|first| (first, twin.actor(&[]))).collect();
    for (first, actor) in &actors {
        actor.tell(&format!("crowd {id} {first} {} {ranks}", ranks.min(first + 200)));
    }
    actors.iter().for_each(|(_, actor)| actor.expect("met"));
    eventually("the maker closed all", || maker.descriptors() == at_rest);
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_maker_serves_many_more_ranks_than_it_has_descriptors() {
    crowd(1200, 1024);
    crowd(300, 32);
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn strangers_and_ranks_of_an_old_job_delay_nobody() {
    let [host, twin] = twins();
    let actors = [host.actor(&[]), twin.actor(&[]), host.actor(&[])];
    let (id, at_rest, stranger) = (actors[0].ask("id"), actors[0].descriptors(), twin.actor(&[]));
    actors[0].tell(&format!("meet {id} 0 3"));
    assert_eq!(stranger.ask(&format!("pester {id} 300")), "pestered");
    assert_has(&stranger.ask(&format!("stale {id}")), &["Remote", "an old job's"]);
    let began = Instant::now();
    (1..3).for_each(|rank| actors[rank].tell(&format!("meet {id} {rank} 3")));
    actors.iter().for_each(|actor| actor.expect("met"));
    assert!(began.elapsed() < Duration::from_secs(5), "they waited for the strangers' deadline");
    assert!(actors[0].descriptors() <= at_rest + 260);

    assert_eq!(stranger.ask(&format!("pester {id} 10")), "pestered");
    actors[1].tell("send 0 1 0");
    actors[0].expect("heard 0 from 1");
    eventually("the strangers were dropped", || actors[0].descriptors() == at_rest + 1);
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn another_wire_version_is_refused_with_both_sides_named_to_all() {
    let [host, twin] = twins();
    let actors = [host.actor(QUICK_WARNING), twin.actor(&[]), host.actor(&[])];
    assert_eq!(actors[1].ask("version 999 /opt/odd/librccl.so.1"), "set");
    let id = actors[0].ask("id");
    actors[0].tell(&format!("meet {id} 0 3"));
    actors[0].warning("1 of 3");
    let odd = format!("version 999 (/opt/odd/librccl.so.1, pid {} on host birch)", actors[1].pid());
    let own = std::env::current_exe().unwrap();
    let own =
        format!("version {WIRE_VERSION} ({}, pid {} on host ash)", own.display(), actors[0].pid());
    for answer in [1, 2].map(|rank| actors[rank].ask(&format!("meet {id} {rank} 3"))) {
        assert_has(&answer, &["InvalidUsage", &odd, &own]);
    }
    assert_has(&actors[0].answer(), &["InvalidUsage", &odd, &own]);
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_missing_rank_is_named_again_and_again_and_may_still_come() {
    let hosts = twins();
    let (_maker, id, mut actors) = all_but_one(&hosts);
    for _ in 0..2 {
        assert_has(&actors[0].warning("5 of 6"), &["for rank 5 to join"]);
    }
    actors.push(hosts[1].actor(&[]));
    actors[5].tell(&format!("meet {id} 5 6"));
    actors.iter().for_each(|actor| actor.expect("met"));
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn the_timeout_makes_a_missing_rank_an_error_on_every_rank() {
    let [host, twin] = twins();
    let actors = [&host, &twin, &host].map(|host| host.actor(&[("OXCCL_TIMEOUT", "2")]));
    meet_at(&actors[0].ask("id"), &actors);
    let id = actors[1].ask("id");
    actors.iter().zip([0, 1, 3]).for_each(|(it, rank)| it.tell(&format!("meet {id} {rank} 4")));
    for actor in &actors {
        assert_has(&actor.answer(), &["Remote", "OXCCL_TIMEOUT", "for rank 2 to join"]);
    }
    // As in a split that rank 1 never calls.
    actors[0].tell("gather 1 1");
    actors[2].tell("gather 1 1");
    for actor in [&actors[0], &actors[2]] {
        assert_has(&actor.answer(), &["OXCCL_TIMEOUT", "for rank 1 to make the same call"]);
    }
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_death_while_ranks_wait_reaches_all_of_them_despite_a_forked_child() {
    let hosts = twins();
    for victim in [Some(0), Some(1), Some(4), None] {
        let (maker, id, mut actors) = all_but_one(&hosts);
        let (dying, _maker) = match victim {
            Some(rank) => (actors.remove(rank), Some(maker)),
            None => (maker, None),
        };
        let child = dying.ask("fork").parse().unwrap();
        drop(dying);
        let cause =
            victim.map_or("made the unique id has exited".into(), |it| format!("rank {it} died"));
        actors.iter().for_each(|actor| assert_has(&actor.answer(), &["Remote", &cause]));
        assert_has(&hosts[1].actor(&[]).ask(&format!("meet {id} 5 6")), &["Remote", &cause]);
        signal(child, Signal::KILL);
    }
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_rank_that_stops_in_a_later_step_is_named_and_so_is_its_death() {
    let hosts = twins();
    for step in 0..2 {
        let (_maker, id, actors) = all_but_one(&hosts);
        let last = hosts[1].actor(&[]);
        assert_eq!(last.ask(&format!("meet {id} 5 6 {step}")), "stopping");
        actors[2].warning("for rank 5, or");
        drop(last);
        actors.iter().for_each(|actor| assert_has(&actor.answer(), &["Remote", "rank 5 died"]));
    }
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn an_abort_ends_any_wait_within_a_second_and_tells_the_others() {
    let abort = |actor: &Actor| {
        let began = Instant::now();
        assert_eq!(actor.ask("abort"), "InvalidUsage: it was aborted");
        assert!(began.elapsed() < Duration::from_secs(1));
    };
    let hosts = twins();
    let (maker, _, mut actors) = all_but_one(&hosts);
    abort(&actors.remove(1));
    for actor in actors {
        assert_has(&actor.answer(), &["Remote", "rank 1 failed: it was aborted"]);
    }
    let id = maker.ask("id");
    maker.signal(Signal::STOP);
    for actor in hosts.each_ref().map(|host| host.actor(QUICK_WARNING)) {
        actor.tell(&format!("meet {id} 0 2"));
        actor.warning("made the unique id, which does not answer");
        abort(&actor);
    }
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn running_out_of_descriptors_is_an_error_that_says_so() {
    let [host, twin] = twins();
    let (maker, rank) = (host.actor(&[]), twin.actor(&[]));
    let id = maker.ask("id");
    assert_eq!(maker.ask("exhaust 0"), "exhausted");
    let process = format!("process {} on host ash", maker.pid());
    assert_has(&rank.ask(&format!("meet {id} 0 2")), &["System", &process, "ulimit -n"]);

    let maker = host.actor(&[]);
    let outcomes = (0..10).map(|spare| {
        let rank = twin.actor(&[]);
        assert_eq!(rank.ask(&format!("exhaust {spare}")), "exhausted");
        rank.ask(&format!("meet {} 0 1", maker.ask("id")))
    });
    let failures: Vec<_> = outcomes.take_while(|outcome| outcome != "met").collect();
    assert!((5..10).contains(&failures.len()), "{failures:#?}");
    failures.iter().for_each(|failure| assert_has(failure, &["System", "ulimit -n"]));
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn tables_larger_than_a_socket_holds_arrive_whole() {
    let [host, twin] = twins();
    let actors = team([&host, &twin, &host, &twin], &[]);
    actors.iter().for_each(|actor| actor.tell("gather 1 2000000"));
    actors.iter().for_each(|actor| actor.expect("gathered"));
}
