//! Wrong results, failing ranks and bad command lines.

use std::io;

use serde_json::json;

use crate::command::{bench, run, stub};

#[test]
fn wrong_results_fail_the_run() {
    // 2.5M spans several periods of the input, and several reads of the output.
    run(stub("", "--ranks 1 --sizes 1K,2.5M")).passes();
    let flipped = run(stub("flip", "--ranks 1 --sizes 2.5M")).fails(1, "rank 0, element 655359 is");
    assert_eq!((flipped.rows()[0][8], flipped.rows()[0][12]), ("1", "1"));
    assert!(flipped.stdout.contains("# Out of bounds values : 2 FAILED"));
    run(stub("short", "--ranks 1 --sizes 1K")).fails(1, "element 255 was not written");
    run(stub("stale", "--ranks 1 --sizes 1K")).fails(1, "out of place: on rank 0, element 0 is");

    let unchecked = run(stub("flip", "--ranks 1 --sizes 1K -c 0")).passes();
    assert_eq!(unchecked.rows()[0][8], "N/A");
}

#[test]
fn a_library_that_does_not_communicate_fails_every_collective() {
    let flags = "--collective all --sizes 1K --json";
    let alone = run(stub("", &format!("--ranks 1 {flags}"))).passes();
    assert_eq!(alone.column("/out_of_place/wrong"), vec![json!(0); 10]);
    let pair = run(stub("", &format!("--ranks 2 {flags}"))).fails(1, "wrong elements");
    let wrong = pair.column("/out_of_place/wrong");
    assert!(wrong.len() == 10 && wrong.iter().all(|count| count.as_u64() > Some(0)), "{wrong:?}");
}

#[test]
fn a_failing_rank_is_named_and_ends_the_run() {
    let flags = "--ranks 3 --sizes 1K";
    run(stub("die", flags)).fails(1, "rank 2 died with signal: 9");
    run(stub("late", flags)).fails(1, "a running call returned ncclSystemError");
    run(stub("hang", "--ranks 3 --sizes 1K -T 2")).fails(1, "took over 2 s");
    let message = "rank 2 failed: all_reduce of 1024 bytes of float, sum: \
        ncclAllReduce returned ncclSystemError: the stub's own words";
    let refused = run(stub("refuse", &format!("{flags} --json"))).fails(1, message);
    assert_eq!(refused.stderr.matches("oxccl:").count(), 1);
    assert!(refused.json()["error"].as_str().unwrap().ends_with(message));
}

#[test]
fn bad_command_lines_are_explained() {
    for (flags, code, message) in [
        ("-b 8X", 2, "the unit must be K, M or G"),
        ("-e 99999999999G", 2, "no machine has that much memory"),
        ("-d float,quad", 2, "'quad' is unknown; use int8,"),
        ("--ranks 0", 2, "--ranks"),
        ("--ranks 2 --hosts 3", 1, "more than the 2 ranks"),
        ("-n 0", 2, "--iters"),
        ("-R 3", 2, "none, local, symmetric"),
        ("-g 0", 2, "--ngpus"),
        ("-g 64 -t 64", 1, "use at most 1024"),
        ("--ranks 6 -g 2 -t 2", 1, "make --ranks a multiple"),
        ("-g 2 --hosts 2", 1, "more than the 1 processes"),
        ("-z 4", 2, "untimed-barrier"),
        ("-z 1 -G 1", 1, "leave -z or -G out"),
        ("-N 0 --json", 1, "give a count"),
        ("--sizes 8 -b 8", 2, "cannot be used with"),
        ("--library ./absent.so", 2, "there is no such file"),
        ("--library libabsent.so", 1, "cannot load libabsent.so"),
        ("--library libc.so.6", 1, "does not export ncclGetVersion"),
        ("-b 2K -e 1K", 1, "more than -e"),
        ("-i 0", 1, "never end"),
        ("-i 1", 1, "raise -i"),
        ("--sizes 2", 1, "too small"),
        ("--sizes 200000G", 1, "measure smaller sizes"),
        ("--ranks 2 -r 2", 1, "the last rank is 1"),
        ("-G 1", 1, "-G needs a GPU"),
        ("--json absent/out.json", 1, "cannot write"),
        ("--rendezvous 127.0.0.1", 1, "needs ranks from a launcher"),
    ] {
        run(bench(flags)).fails(code, message);
    }
}

#[test]
fn a_closed_pipe_ends_the_run_quietly() {
    for flags in ["--sizes 1K", "--sizes 1K --json"] {
        let mut command = bench(flags);
        command.stdout(io::pipe().unwrap().1);
        let outcome = run(command);
        assert_eq!((outcome.code, outcome.stderr.as_str()), (Some(1), ""));
    }
}
