//! Init among real processes: sizes, scanners, absences and deaths.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::namespaces::{
    Host, TestRank, Variables, assert_has, eventually, init_all, signal, start,
};
use crate::control::requests::WIRE_VERSION;

const QUICK_WARNING: Variables = &[("OXCCL_STALL_WARNING", "0.2")];

/// Two host names on one loopback, so that some pairs use Unix sockets and some TCP.
fn two_host_names() -> [Host; 2] {
    let host = Host::new("ash");
    let alias = host.alias("birch");
    [host, alias]
}

/// Ranks 0 to 4 of 6 arrive in that order, and wait for the last. The id's maker is no rank.
fn all_but_one(hosts: &[Host; 2]) -> (TestRank, String, Vec<TestRank>) {
    let maker = hosts[0].process(&[]);
    let id = maker.ask("id");
    let ranks: Vec<_> = (0..5).map(|rank| hosts[rank % 2].process(QUICK_WARNING)).collect();
    for (rank, process) in ranks.iter().enumerate() {
        process.tell(&format!("init {id} {rank} 6"));
        ranks[0].warning(&format!("({} of 6 have)", rank + 1));
    }
    (maker, id, ranks)
}

fn init_many(count: usize, descriptors: usize) {
    let [host, alias] = two_host_names();
    let maker = host.process(&[]);
    assert_eq!(maker.ask(&format!("limit {descriptors}")), "limited");
    let (id, at_rest) = (maker.ask("id"), maker.descriptors());
    let ranks: Vec<_> = (0..count).step_by(200).map(|first| (first, alias.process(&[]))).collect();
    for (first, process) in &ranks {
        process.tell(&format!("init-many {id} {first} {} {count}", count.min(first + 200)));
    }
    ranks.iter().for_each(|(_, process)| process.expect("ready"));
    eventually("the maker closed all", || maker.descriptors() == at_rest);
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_maker_serves_many_more_ranks_than_it_has_descriptors() {
    init_many(1200, 1024);
    init_many(300, 32);
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn scanners_and_ranks_of_an_old_job_delay_nobody() {
    let [host, alias] = two_host_names();
    let ranks = [host.process(&[]), alias.process(&[]), host.process(&[])];
    let (id, at_rest, scanner) = (ranks[0].ask("id"), ranks[0].descriptors(), alias.process(&[]));
    ranks[0].tell(&format!("init {id} 0 3"));
    assert_eq!(scanner.ask(&format!("scan {id} 300")), "scanned");
    assert_has(&scanner.ask(&format!("stale {id}")), &["Remote", "an old job's"]);
    let began = Instant::now();
    (1..3).for_each(|rank| ranks[rank].tell(&format!("init {id} {rank} 3")));
    ranks.iter().for_each(|process| process.expect("ready"));
    assert!(began.elapsed() < Duration::from_secs(5), "they waited for the scanners' deadline");
    assert!(ranks[0].descriptors() <= at_rest + 260);

    assert_eq!(scanner.ask(&format!("scan {id} 10")), "scanned");
    ranks[1].tell("send 0 1 0");
    ranks[0].expect("got 0 from 1");
    eventually("the scanners were dropped", || ranks[0].descriptors() == at_rest + 1);
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn another_wire_version_is_refused_with_both_sides_named_to_all() {
    let [host, alias] = two_host_names();
    let ranks = [host.process(QUICK_WARNING), alias.process(&[]), host.process(&[])];
    assert_eq!(ranks[1].ask("version 999 /opt/odd/librccl.so.1"), "set");
    let id = ranks[0].ask("id");
    ranks[0].tell(&format!("init {id} 0 3"));
    ranks[0].warning("1 of 3");
    let odd = format!("version 999 (/opt/odd/librccl.so.1, pid {} on host birch)", ranks[1].pid());
    let own = std::env::current_exe().unwrap();
    let own =
        format!("version {WIRE_VERSION} ({}, pid {} on host ash)", own.display(), ranks[0].pid());
    for answer in [1, 2].map(|rank| ranks[rank].ask(&format!("init {id} {rank} 3"))) {
        assert_has(&answer, &["InvalidUsage", &odd, &own]);
    }
    assert_has(&ranks[0].answer(), &["InvalidUsage", &odd, &own]);
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_missing_rank_is_named_again_and_again_and_may_still_come() {
    let hosts = two_host_names();
    let (_maker, id, mut ranks) = all_but_one(&hosts);
    for _ in 0..2 {
        assert_has(&ranks[0].warning("5 of 6"), &["for rank 5 to join"]);
    }
    ranks.push(hosts[1].process(&[]));
    ranks[5].tell(&format!("init {id} 5 6"));
    ranks.iter().for_each(|process| process.expect("ready"));
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn the_timeout_makes_a_missing_rank_an_error_on_every_rank() {
    let [host, alias] = two_host_names();
    let ranks = [&host, &alias, &host].map(|host| host.process(&[("OXCCL_TIMEOUT", "2")]));
    init_all(&ranks[0].ask("id"), &ranks);
    let id = ranks[1].ask("id");
    ranks.iter().zip([0, 1, 3]).for_each(|(it, rank)| it.tell(&format!("init {id} {rank} 4")));
    for process in &ranks {
        assert_has(&process.answer(), &["Remote", "OXCCL_TIMEOUT", "for rank 2 to join"]);
    }
    // As in a split that rank 1 never calls.
    ranks[0].tell("gather 1 1");
    ranks[2].tell("gather 1 1");
    for process in [&ranks[0], &ranks[2]] {
        assert_has(&process.answer(), &["OXCCL_TIMEOUT", "for rank 1 to make the same call"]);
    }
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_death_while_ranks_wait_reaches_all_of_them_despite_a_forked_child() {
    let hosts = two_host_names();
    for victim in [Some(0), Some(1), Some(4), None] {
        let (maker, id, mut ranks) = all_but_one(&hosts);
        let (dying, _maker) = match victim {
            Some(rank) => (ranks.remove(rank), Some(maker)),
            None => (maker, None),
        };
        let child = dying.ask("fork").parse().unwrap();
        drop(dying);
        let cause =
            victim.map_or("made the unique id has exited".into(), |it| format!("rank {it} died"));
        ranks.iter().for_each(|process| assert_has(&process.answer(), &["Remote", &cause]));
        assert_has(&hosts[1].process(&[]).ask(&format!("init {id} 5 6")), &["Remote", &cause]);
        signal(child, Signal::KILL);
    }
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_rank_that_stops_in_a_later_step_is_named_and_so_is_its_death() {
    let hosts = two_host_names();
    for step in 0..2 {
        let (_maker, id, ranks) = all_but_one(&hosts);
        let last = hosts[1].process(&[]);
        assert_eq!(last.ask(&format!("init {id} 5 6 {step}")), "stopping");
        ranks[2].warning("for rank 5, or");
        drop(last);
        ranks.iter().for_each(|process| assert_has(&process.answer(), &["Remote", "rank 5 died"]));
    }
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn an_abort_ends_any_wait_within_a_second_and_tells_the_others() {
    let abort = |process: &TestRank| {
        let began = Instant::now();
        assert_eq!(process.ask("abort"), "InvalidUsage: it was aborted");
        assert!(began.elapsed() < Duration::from_secs(1));
    };
    let hosts = two_host_names();
    let (maker, _, mut ranks) = all_but_one(&hosts);
    abort(&ranks.remove(1));
    for process in ranks {
        assert_has(&process.answer(), &["Remote", "rank 1 failed: it was aborted"]);
    }
    let id = maker.ask("id");
    maker.signal(Signal::STOP);
    for process in hosts.each_ref().map(|host| host.process(QUICK_WARNING)) {
        process.tell(&format!("init {id} 0 2"));
        process.warning("made the unique id, which does not answer");
        abort(&process);
    }
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn running_out_of_descriptors_is_an_error_that_says_so() {
    let [host, alias] = two_host_names();
    let (maker, rank) = (host.process(&[]), alias.process(&[]));
    let id = maker.ask("id");
    assert_eq!(maker.ask("exhaust 0"), "exhausted");
    let process = format!("process {} on host ash", maker.pid());
    assert_has(&rank.ask(&format!("init {id} 0 2")), &["System", &process, "ulimit -n"]);

    let maker = host.process(&[]);
    let outcomes = (0..10).map(|spare| {
        let rank = alias.process(&[]);
        assert_eq!(rank.ask(&format!("exhaust {spare}")), "exhausted");
        rank.ask(&format!("init {} 0 1", maker.ask("id")))
    });
    let failures: Vec<_> = outcomes.take_while(|outcome| outcome != "ready").collect();
    assert!((5..10).contains(&failures.len()), "{failures:#?}");
    failures.iter().for_each(|failure| assert_has(failure, &["System", "ulimit -n"]));
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn tables_larger_than_a_socket_holds_arrive_whole() {
    let [host, alias] = two_host_names();
    let ranks = start([&host, &alias, &host, &alias], &[]);
    ranks.iter().for_each(|process| process.tell("gather 1 2000000"));
    ranks.iter().for_each(|process| process.expect("gathered"));
}
