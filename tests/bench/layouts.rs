//! Several ranks in a process, and groups of ranks that run side by side.

use serde_json::{Value, json};

use crate::command::{Outcome, bench, run, stub};

#[test]
fn threads_and_ranks_of_one_thread_run_every_collective() {
    for (flags, ranks) in [("-g 3 -R 2 -m 2", 3), ("-t 2 -o mulsum", 2), ("--ranks 8 -g 2 -t 2", 8)]
    {
        let flags = format!("{flags} --collective all --sizes 20K -n 1 --split --json");
        let outcome = run(bench(&flags)).passes();
        assert_eq!(outcome.column("/out_of_place/wrong"), vec![json!(0); 10], "{flags}");
        let document = outcome.json();
        assert_eq!(document["ranks"], ranks);
        assert_eq!(document["runs"][0]["devices"][ranks - 1]["rank"], ranks - 1);
    }
}

#[test]
fn every_rank_of_a_process_is_checked_and_its_failure_is_named() {
    // No rank gets its sum, though a few elements are right by chance.
    let wrong = run(stub("", "-g 2 -t 2 --sizes 4000 --json")).fails(1, "wrong elements");
    assert!(wrong.column("/out_of_place/wrong")[0].as_u64() > Some(3900));
    run(stub("refuse", "--ranks 4 -g 2 --sizes 1K")).fails(1, "the process of ranks 2 to 3 failed");
}

fn split(variable: &str, value: &str, flags: &str) -> Outcome {
    let mut command = bench(&format!("--sizes 1K --json {flags}"));
    command.env(variable, value).env("NCCL_DEBUG", "INFO");
    run(command)
}

#[test]
fn a_split_runs_a_communicator_for_each_colour_of_process() {
    for (variable, value, flags, groups) in [
        ("NCCL_TESTS_SPLIT_MASK", "0x1", "--ranks 4", [0, 1, 0, 1]),
        ("NCCL_TESTS_SPLIT_MASK", "a", "--ranks 4", [0, 0, 1, 1]),
        ("NCCL_TESTS_SPLIT", "MOD 2", "--ranks 4 -g 2", [0, 0, 1, 1]),
        ("NCCL_TESTS_SPLIT", "|0b10", "--ranks 4", [0, 1, 0, 1]),
    ] {
        let outcome = split(variable, value, flags).passes();
        let document = outcome.json();
        let devices = document["runs"][0]["devices"].as_array().unwrap();
        assert_eq!(Vec::from_iter(devices.iter().map(|it| it["group"].clone())), groups, "{value}");
        // Bus bandwidth is that of two ranks, and so is each communicator.
        let row: &Value = &document["runs"][0]["results"][0]["in_place"];
        assert_eq!((&row["wrong"], &row["busbw_gb_s"]), (&json!(0), &row["algbw_gb_s"]));
        assert_eq!(outcome.stderr.matches("rank 1 carried").count(), 2, "{}", outcome.stderr);
    }
}

#[test]
fn a_split_that_cannot_be_run_is_explained() {
    split("NCCL_TESTS_SPLIT_MASK", "1", "--ranks 3").fails(1, "groups of 2 and of 1 processes");
    split("NCCL_TESTS_SPLIT_MASK", "x", "").fails(1, "use one like 0x7");
    split("NCCL_TESTS_SPLIT", "XOR 1", "").fails(1, "use AND, OR, MOD or DIV");
    split("NCCL_TESTS_SPLIT", "%0", "").fails(1, "divides by zero");
    split("NCCL_TESTS_ALLTOALLV_SPREAD", "0", "--collective alltoallv").fails(1, "one pattern");
}
