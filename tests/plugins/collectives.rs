//! Collectives over plugins. `NCCL_NET` leaves no other transport to fall back on.

use std::thread::sleep;
use std::time::Duration;

use oxccl::Buffer;

use crate::job;
use crate::kit::{Kit, VERSIONS};

fn over<'a>(name: &'a str, file: &'a str) -> [(&'static str, &'a str); 2] {
    [("NCCL_NET", name), ("NCCL_NET_PLUGIN", file)]
}

#[test]
fn run_over_each_version_of_a_plugin_that_retries() {
    job::enter();
    let kit = Kit::new();
    for version in VERSIONS {
        let file = kit.plugin(version, "retry");
        for log in job::run([&over("test", &file); 3].map(|variables| &variables[..])) {
            log.assert_right();
            log.only_line_with(&format!("(Test, v{version}) has test0, test1"));
            log.only_line_with("the test plugin is ready");
        }
    }
}

#[test]
fn run_over_each_version_of_our_socket_plugin() {
    job::enter();
    let kit = Kit::new();
    for version in VERSIONS {
        let file = kit.socket_plugin(version);
        let variables = over("oxccl-socket", &file);
        for log in job::run([&variables, &variables]) {
            log.assert_right();
            log.only_line_with(&format!("(oxccl-socket, v{version}) has lo"));
        }
    }
}

#[test]
fn the_log_names_the_network_and_its_links_in_nccls_words() {
    job::enter();
    let [log, _] = job::run([&[], &[]]);
    log.only_line_with("INFO NET/Socket : Using [0]lo");
    // Each of the two communicators has these.
    for line in [
        "INFO Using network Socket",
        "rank 0: large messages [send] via NET/Socket",
        "0[0] -> 1[0] [send] via NET/Socket/0 for sends and receives",
        "1[0] -> 0[0] [receive] via NET/Socket/0 for sends and receives",
        "rank 0 nRanks 2 nNodes 2 localRanks 1 localRank 0",
    ] {
        assert_eq!(log.lines_with(line).len(), 2, "{line} in:\n{}", log.0);
    }
    log.only_line_with("INFO ncclCommSplit comm 0x");
}

#[test]
fn run_over_a_plugin_whose_connect_and_accept_block() {
    job::enter();
    let kit = Kit::new();
    let file = kit.plugin(6, "block");
    let variables = over("Test", &file);
    job::run([&variables, &variables]).iter().for_each(job::Log::assert_right);
}

#[test]
fn a_slow_connect_brings_no_second_thread() {
    job::enter_with(|mut comm| job::check(&mut comm));
    let kit = Kit::new();
    let file = kit.plugin(12, "slow");
    job::run([&over("Test", &file)[..]; 3]).iter().for_each(job::Log::assert_right);
}

#[test]
fn closing_some_links_does_not_break_the_others() {
    job::enter_with(|mut first| {
        // Long enough for the links to be closed, which happens in the background.
        let linger = || sleep(Duration::from_millis(1500));
        let mut second = first.split(Some(0), first.rank() as i32)?.unwrap();
        job::check(&mut first)?;
        job::check(&mut second)?;
        drop(first);
        linger();
        job::check(&mut second)?;
        let rank = second.rank();
        if rank > 0 {
            linger();
            let own = Buffer::from_slice(&second, &[rank as u32])?;
            let mut other = Buffer::from_slice(&second, &[0])?;
            second.exchange(&[(3 - rank, &own)], &mut [(3 - rank, &mut other)])?;
            assert_eq!(other.download()?, [3 - rank as u32]);
        }
        Ok(())
    });
    let kit = Kit::new();
    let file = kit.plugin(12, "fragile");
    job::run([&over("Test", &file)[..]; 3]).iter().for_each(job::Log::assert_right);
}

#[test]
fn a_failure_in_one_plugin_ends_in_a_named_error_on_both_ranks() {
    job::enter();
    let kit = Kit::new();
    let faults = ["listen@1", "connect@1", "accept@1", "regMr@2", "isend@2", "irecv@9", "test@20"];
    for (version, fault) in VERSIONS.zip(faults) {
        let [sound, faulty] = ["plain", &format!("fail={fault}")].map(|it| kit.plugin(version, it));
        let [other, victim] = job::run([&over("Test", &sound), &over("Test", &faulty)]);
        let member = fault.split('@').next().unwrap();
        let cause = format!("net plugin Test: {member} failed with ncclSystemError: injected");
        assert!(victim.error().contains(&cause), "{}", victim.0);
        assert!(victim.error().contains("rank 0"), "{}", victim.0);
        assert!(
            other.error().contains("Remote: ") && other.error().contains("rank 1"),
            "{}",
            other.0
        );
    }
}

#[test]
fn a_late_receiver_gets_more_than_its_slots_hold_from_a_rank_that_has_left() {
    job::enter_with(|mut comm| {
        let mut buffer = Buffer::from_slice(&comm, &[0_u32])?;
        if comm.rank() == 1 {
            // Longer than a link waits in silence for a rank that has left.
            sleep(Duration::from_secs(2));
        }
        for number in 1..=6_u32 {
            if comm.rank() == 0 {
                let own = Buffer::from_slice(&comm, &[number])?;
                comm.exchange(&[(1, &own)], &mut [])?;
            } else {
                comm.exchange(&[], &mut [(0, &mut buffer)])?;
                assert_eq!(buffer.download()?, [number]);
            }
        }
        Ok(())
    });
    let kit = Kit::new();
    let file = kit.socket_plugin(12);
    // With several channels, those that carry nothing must wait for the sender too.
    for channels in ["1", "4"] {
        let variables = [&over("oxccl-socket", &file)[..], &[("NCCL_MIN_CTAS", channels)]].concat();
        for log in job::run([&variables[..]; 2]) {
            log.assert_right();
            // A drop only prints its failure.
            assert_eq!(log.lines_with("failed"), [""; 0]);
        }
    }
}
