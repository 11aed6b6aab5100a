//! Finding a way between hosts.

use super::stage::{Actor, Host, Variables, assert_has, team};

/// Both directions are dialled: rank 1 calls the meeting, and rank 0 calls with a message.
#[track_caller]
fn talk([first, second]: [&Host; 2], variables: Variables) {
    let actors = team([first, second], variables);
    actors[0].tell("send 1 1 0");
    actors[1].expect("heard 0 from 0");
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn one_host_needs_no_interface_at_all() {
    let host = Host::bare("ash");
    talk([&host, &host], &[]);
    talk([&host, &host], &[("NCCL_SOCKET_IFNAME", "absent0")]);
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn every_kind_of_address_serves() {
    for addresses in [
        ["10.1.0.1/24", "10.1.0.2/24"],
        ["fd00:1::1/64", "fd00:1::2/64"],
        ["fe80::1/64", "fe80::2/64"],
    ] {
        talk(Host::pair(addresses).each_ref(), &[]);
    }
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn hosts_with_ipv6_disabled_meet() {
    let hosts = Host::pair(["10.1.0.1/24", "10.1.0.2/24"]);
    hosts.iter().for_each(|host| host.run("echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6"));
    talk(hosts.each_ref(), &[]);
    talk([&hosts[0], &hosts[0].twin("cedar")], &[]);
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn dead_ends_that_sort_first_are_passed_over() {
    let hosts = Host::pair(["10.1.0.1/24", "10.1.0.2/24"]);
    for (host, number) in hosts.iter().zip(1..) {
        host.address("wire", &format!("fe80::{number}/64"));
        // One swallows packets, one has no route, and one is the same address on both hosts.
        host.dead_end("ib0", &format!("10.2.0.{number}/24"));
        host.dead_end("ib1", &format!("10.3.{number}.1/24"));
        host.dead_end("ib2", "172.17.0.1/16");
    }
    talk(hosts.each_ref(), &[]);

    // The dead ends do not hide a death either.
    let [first, second] = team(hosts.each_ref(), &[]);
    drop(second);
    assert_eq!(first.ask("send 1 1 0"), "lost 1: Died");
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn an_interface_that_leads_nowhere_is_an_error_that_lists_what_was_tried() {
    let hosts = Host::pair(["10.1.0.1/24", "10.1.0.2/24"]);
    hosts[0].dead_end("ib0", "10.2.0.1/24");
    let rank = hosts[1].actor(&[("OXCCL_HOST_TIMEOUT", "1")]);
    for (interface, cause) in
        [("ib0", "birch tried 10.2.0.1:"), ("lo", "no interface but loopback")]
    {
        let maker = hosts[0].actor(&[("NCCL_SOCKET_IFNAME", interface)]);
        let answer = rank.ask(&format!("meet {} 0 2", maker.ask("id")));
        assert_has(&answer, &["Remote: cannot reach", cause, "NCCL_SOCKET_IFNAME"]);
    }
}

/// Each makes its own id, and rank 0 comes last.
fn meet_at_comm_id(actors: &[Actor; 2]) {
    let ids = actors.each_ref().map(|actor| actor.ask("id"));
    assert_eq!(ids[0], ids[1]);
    actors[1].tell(&format!("meet {} 1 2", ids[1]));
    actors[1].warning("for rank 0 at NCCL_COMM_ID");
    assert_eq!(actors[0].ask(&format!("meet {} 0 2", ids[0])), "met");
    actors[1].expect("met");
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn ranks_meet_at_nccl_comm_id_time_after_time() {
    let [first, second] = &Host::pair(["10.1.0.1/24", "10.1.0.2/24"]);
    first.address("wire", "fe80::1/64");
    second.address("wire", "fe80::2/64");
    for (place, other) in [
        ("10.1.0.1:29500", second),
        ("[fe80::1%wire]:29500", second),
        ("[::1]:29500", first),
        ("localhost:29500", first),
    ] {
        let variables = [("NCCL_COMM_ID", place), ("OXCCL_STALL_WARNING", "0.1")];
        let mut actors = [first, other].map(|host| host.actor(&variables));
        meet_at_comm_id(&actors);
        if place.starts_with("localhost") {
            actors.reverse();
        }
        let id = actors[0].ask("id");
        super::stage::meet_at(&id, &actors);
    }
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_bad_nccl_comm_id_is_an_error_that_names_it() {
    let host = Host::new("ash");
    for text in ["ash", "127.0.0.1:", "127.0.0.1:0", "127.0.0.1:65536", "::1:80", ":80", "[]:80"] {
        let answer = host.actor(&[("NCCL_COMM_ID", text)]).ask("id");
        assert_has(&answer, &["InvalidArgument", &format!("NCCL_COMM_ID={text} ")]);
    }
    let taken = [("NCCL_COMM_ID", "127.0.0.1:29500"), ("OXCCL_STALL_WARNING", "0.1")];
    let holder = host.actor(&taken);
    holder.tell(&format!("meet {} 0 2", holder.ask("id")));
    holder.warning("1 of 2");
    for place in ["127.0.0.1:29500", "10.9.9.9:29500"] {
        let rank = host.actor(&[("NCCL_COMM_ID", place)]);
        let answer = rank.ask(&format!("meet {} 0 2", rank.ask("id")));
        assert_has(&answer, &["System", place, "NCCL_COMM_ID"]);
    }
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_host_that_goes_silent_during_init_is_named() {
    let hosts = Host::pair(["10.1.0.1/24", "10.1.0.2/24"]);
    let variables = [("OXCCL_HOST_TIMEOUT", "2"), ("OXCCL_STALL_WARNING", "0.2")];
    let actors = hosts.each_ref().map(|host| host.actor(&variables));
    let id = actors[0].ask("id");
    for (rank, actor) in actors.iter().enumerate() {
        actor.tell(&format!("meet {id} {rank} 3"));
        actors[0].warning(&format!("{} of 3", rank + 1));
    }
    actors[0].warning("2 of 3");
    hosts[1].run("ip link set wire down");
    assert_has(&actors[0].answer(), &["Remote", "the host of rank 1 has been silent"]);
    assert_has(&actors[1].answer(), &["Remote", "has been silent"]);
}
