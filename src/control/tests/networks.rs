//! Finding a way between hosts.

use super::namespaces::{Host, TestRank, Variables, assert_has, start};

/// Both directions are dialled: rank 1 dials the rendezvous, and rank 0 dials with a message.
#[track_caller]
fn exchange_message([first, second]: [&Host; 2], variables: Variables) {
    let ranks = start([first, second], variables);
    ranks[0].tell("send 1 1 0");
    ranks[1].expect("got 0 from 0");
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn one_host_needs_no_interface_at_all() {
    let host = Host::bare("ash");
    exchange_message([&host, &host], &[]);
    exchange_message([&host, &host], &[("NCCL_SOCKET_IFNAME", "absent0")]);
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn every_kind_of_address_serves() {
    for addresses in [
        ["10.1.0.1/24", "10.1.0.2/24"],
        ["fd00:1::1/64", "fd00:1::2/64"],
        ["fe80::1/64", "fe80::2/64"],
    ] {
        exchange_message(Host::pair(addresses).each_ref(), &[]);
    }
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn hosts_with_ipv6_disabled_connect() {
    let hosts = Host::pair(["10.1.0.1/24", "10.1.0.2/24"]);
    hosts.iter().for_each(|host| host.run("echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6"));
    exchange_message(hosts.each_ref(), &[]);
    exchange_message([&hosts[0], &hosts[0].alias("cedar")], &[]);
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
    exchange_message(hosts.each_ref(), &[]);

    // The dead ends do not hide a death either.
    let [first, second] = start(hosts.each_ref(), &[]);
    drop(second);
    assert_eq!(first.ask("send 1 1 0"), "lost 1: Died");
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn an_interface_that_leads_nowhere_is_an_error_that_lists_what_was_tried() {
    let hosts = Host::pair(["10.1.0.1/24", "10.1.0.2/24"]);
    hosts[0].dead_end("ib0", "10.2.0.1/24");
    let rank = hosts[1].process(&[("OXCCL_HOST_TIMEOUT", "1")]);
    for (interface, cause) in
        [("ib0", "birch tried 10.2.0.1:"), ("lo", "no interface but loopback")]
    {
        let maker = hosts[0].process(&[("NCCL_SOCKET_IFNAME", interface)]);
        let answer = rank.ask(&format!("init {} 0 2", maker.ask("id")));
        assert_has(&answer, &["Remote: cannot reach", cause, "NCCL_SOCKET_IFNAME"]);
    }
}

/// Each makes its own id, and rank 0 comes last.
fn init_at_comm_id(ranks: &[TestRank; 2]) {
    let ids = ranks.each_ref().map(|process| process.ask("id"));
    assert_eq!(ids[0], ids[1]);
    ranks[1].tell(&format!("init {} 1 2", ids[1]));
    ranks[1].warning("for rank 0 at NCCL_COMM_ID");
    assert_eq!(ranks[0].ask(&format!("init {} 0 2", ids[0])), "ready");
    ranks[1].expect("ready");
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn ranks_rendezvous_at_nccl_comm_id_time_after_time() {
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
        let mut ranks = [first, other].map(|host| host.process(&variables));
        init_at_comm_id(&ranks);
        if place.starts_with("localhost") {
            ranks.reverse();
        }
        let id = ranks[0].ask("id");
        super::namespaces::init_all(&id, &ranks);
    }
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_bad_nccl_comm_id_is_an_error_that_names_it() {
    let host = Host::new("ash");
    for text in ["ash", "127.0.0.1:", "127.0.0.1:0", "127.0.0.1:65536", "::1:80", ":80", "[]:80"] {
        let answer = host.process(&[("NCCL_COMM_ID", text)]).ask("id");
        assert_has(&answer, &["InvalidArgument", &format!("NCCL_COMM_ID={text} ")]);
    }
    let taken = [("NCCL_COMM_ID", "127.0.0.1:29500"), ("OXCCL_STALL_WARNING", "0.1")];
    let holder = host.process(&taken);
    holder.tell(&format!("init {} 0 2", holder.ask("id")));
    holder.warning("1 of 2");
    for place in ["127.0.0.1:29500", "10.9.9.9:29500"] {
        let rank = host.process(&[("NCCL_COMM_ID", place)]);
        let answer = rank.ask(&format!("init {} 0 2", rank.ask("id")));
        assert_has(&answer, &["System", place, "NCCL_COMM_ID"]);
    }
}

#[test]
#[ignore = "needs namespaces: make bootstrap-test"]
fn a_host_that_goes_silent_during_init_is_named() {
    let hosts = Host::pair(["10.1.0.1/24", "10.1.0.2/24"]);
    let variables = [("OXCCL_HOST_TIMEOUT", "2"), ("OXCCL_STALL_WARNING", "0.2")];
    let ranks = hosts.each_ref().map(|host| host.process(&variables));
    let id = ranks[0].ask("id");
    for (rank, process) in ranks.iter().enumerate() {
        process.tell(&format!("init {id} {rank} 3"));
        ranks[0].warning(&format!("{} of 3", rank + 1));
    }
    ranks[0].warning("2 of 3");
    hosts[1].run("ip link set wire down");
    assert_has(&ranks[0].answer(), &["Remote", "the host of rank 1 has been silent"]);
    assert_has(&ranks[1].answer(), &["Remote", "has been silent"]);
}
