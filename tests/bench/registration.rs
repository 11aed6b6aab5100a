//! Runs on registered buffers, and which of their calls need no staging.

use serde_json::json;

use crate::command::{bench, build_stub, run, stub};

#[test]
fn registered_buffers_are_checked_and_reported() {
    for (flag, name) in [("1", "local"), ("symmetric", "symmetric")] {
        let flags = format!("--ranks 3 --collective all --sizes 1000,600K -R {flag} --json");
        let outcome = run(bench(&flags)).passes();
        assert_eq!(outcome.column("/out_of_place/wrong"), vec![json!(0); 10 * 2]);
        assert_eq!(outcome.json()["method"]["local_register"], name);
    }
    let heading = |flag| run(bench(&format!("--sizes 1K --local_register {flag}"))).passes().stdout;
    assert!(!heading("0").contains("registered"));
    assert!(heading("local").contains("registered by ncclCommRegister\n"));
    assert!(heading("2").contains("registered by ncclCommWindowRegister\n"));
}

/// How many calls of 256 KiB ran with no staging. Every rank must log the same number.
#[track_caller]
fn direct_calls(flags: &str, variables: &[(&str, &str)]) -> u64 {
    const RANKS: usize = 4;
    let mut command = bench(&format!("--ranks {RANKS} --sizes 256K {flags}"));
    command.env("NCCL_DEBUG", "INFO").envs(variables.iter().copied());
    let outcome = run(command).passes();
    let log = outcome.stdout + &outcome.stderr;
    let count = |line: &str| {
        let (before, _) = line.split_once(" with no staging")?;
        before.rsplit_once(" operations, ")?.1.parse().ok()
    };
    let counts: Vec<u64> = log.lines().filter_map(count).collect();
    assert!(counts.len() == RANKS && counts.iter().all(|&it| it == counts[0]), "{log}");
    counts[0]
}

#[test]
fn every_collective_on_registered_buffers_needs_no_staging() {
    let names = "all_reduce reduce reduce_scatter broadcast all_gather alltoall gather scatter";
    for name in names.split(' ') {
        for way in [1, 2] {
            let flags = format!("--collective {name} -R {way}");
            assert!(direct_calls(&flags, &[]) > 0, "{flags}");
        }
    }
}

#[test]
fn unregistered_or_unaligned_buffers_are_staged() {
    for flags in ["", "-R 1 -u 1", "-R 2 -u 1"] {
        assert_eq!(direct_calls(&format!("--collective all {flags}"), &[]), 0, "{flags}");
    }
}

#[test]
fn local_registration_can_be_switched_off() {
    assert_eq!(direct_calls("--collective all -R 1", &[("NCCL_LOCAL_REGISTER", "0")]), 0);
}

#[test]
fn as_many_calls_are_direct_with_more_threads_and_channels() {
    let flags = "--collective all -R 1";
    let usual = direct_calls(flags, &[]);
    assert!(usual > 0);
    let crowded = [("OXCCL_HOST_THREADS", "5"), ("NCCL_MIN_CTAS", "3")];
    assert_eq!(direct_calls(flags, &crowded), usual);
}

#[test]
fn as_many_calls_are_direct_while_the_ll_buffers_are_cleared() {
    // Enough checked calls that the clearing falls among them, in a call's first or second round.
    let flags = "-R 1 -c 8";
    let usual = direct_calls(flags, &[]);
    assert!(usual > 0);
    for first in [(1u64 << 30) - 15, (1 << 31) - 16].map(|first| first.to_string()) {
        assert_eq!(direct_calls(flags, &[("OXCCL_FIRST_SEQUENCE", &first)]), usual, "{first}");
    }
}

#[test]
fn registered_buffers_are_the_librarys_and_go_back_to_it() {
    let log = run(stub("trace", "--ranks 1 --sizes 5000 -R 1")).passes().stderr;
    let call = log.lines().find_map(|line| line.strip_prefix("call ")).unwrap();
    let buffers = || call.split(' ').take(2);
    let made = buffers().flat_map(|at| [format!("alloc {at} 8192"), format!("register {at} 8192")]);
    let ended = buffers().flat_map(|at| [format!("deregister {at}"), format!("free {at}")]);
    let steps: Vec<_> = log.lines().filter_map(|line| line.strip_prefix("memory ")).collect();
    assert_eq!(steps, made.chain(ended).collect::<Vec<_>>());
}

#[test]
fn registration_is_no_part_of_init() {
    let document = run(stub("slow_register", "--ranks 1 --sizes 1K -R 1 --json")).passes().json();
    assert!(document["runs"][0]["init_ms"].as_f64().unwrap() < 1000.0, "{document}");
}

#[test]
fn a_run_that_gets_no_windows_fails() {
    run(stub("", "--sizes 1K -R 2")).fails(1, "the library has no ncclCommWindowRegister");
    let mut command = bench("--sizes 1K -R 2 --library");
    command.arg(build_stub("libbench_null_windows.so", &["-DNULL_WINDOWS"]));
    run(command).fails(1, "gave no window");
}

#[test]
fn windows_span_hosts() {
    run(bench("--ranks 2 --hosts 2 --sizes 1K,1M -R 2")).passes();
}
