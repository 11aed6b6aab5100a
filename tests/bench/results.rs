//! What the flags select, and the table, the JSON and the plot that come of it.

use std::collections::HashSet;
use std::fs;

use serde_json::{Value, json};

use crate::command::{STUB, bench, run, stub};

#[test]
fn the_table_has_the_columns_and_footer_of_nccl_tests() {
    let outcome = run(bench("--ranks 4 -b 8 -e 2M -f 64 -g 1")).passes();
    let rows = outcome.rows();
    assert_eq!(rows.iter().map(|row| row[0]).collect::<Vec<_>>(), ["8", "512", "32768", "2097152"]);
    assert_eq!(rows[1][..5], ["512", "128", "float", "sum", "-1"]);
    assert!(rows.iter().all(|row| row.len() == 13 && row[8] == "0" && row[12] == "0"));
    assert!(outcome.stdout.contains("# Out of bounds values : 0 OK\n# Avg bus bandwidth"));
}

#[test]
fn every_collective_type_operator_and_root_is_checked() {
    let flags = "--ranks 3 --collective all -d all -o all -r all --sizes 1000 -n 1 --json";
    let outcome = run(bench(flags)).passes();
    // For each type: 6 operators for two collectives, 6 x 3 roots for reduce, 3 roots for three
    // more collectives, and four with neither.
    assert_eq!(outcome.column("/out_of_place/wrong"), vec![json!(0); 12 * (12 + 18 + 9 + 4)]);
    for (name, wrong) in outcome.column("/collective").iter().zip(outcome.column("/in_place/wrong"))
    {
        let has_in_place = name != "alltoall" && name != "alltoallv" && name != "sendrecv";
        assert_eq!(wrong, json!(has_in_place.then_some(0)), "{name}");
    }
}

#[test]
fn large_grouped_and_unaligned_calls_are_checked() {
    let flags = "--ranks 2 --collective all -d half --sizes 0,300002,3M -m 3 -u 1 -c 2 -r 1 --json";
    assert_eq!(run(bench(flags)).passes().column("/out_of_place/wrong"), vec![json!(0); 10 * 3]);
}

#[test]
fn json_names_the_setup_and_the_method() {
    let mut command = bench("--ranks 4 --sizes 64K --repeats 3 -a 3 --split --json");
    command.env("NCCL_MAX_CTAS", "4");
    let document = run(command).passes().json();
    assert_eq!(
        (&document["format"], &document["format_version"]),
        (&json!("oxccl-bench"), &json!(1))
    );
    assert_eq!(document["ranks"], 4);
    assert_eq!(document["method"]["average"], "max");
    assert_eq!(document["environment"]["NCCL_MAX_CTAS"], "4");
    let library = &document["runs"][0];
    assert_eq!([&library["library"], &library["version"]], ["builtin", "2.32.7"]);
    assert_eq!(library["backend"], "host");
    assert_eq!(library["devices"][3]["rank"], 3);
    for cost in ["resident_bytes", "descriptors", "threads", "cpu_us"] {
        assert!(library["init_costs"][3][cost].as_u64() > Some(0), "{}", library["init_costs"]);
    }

    let result = &library["results"][0]["in_place"];
    let number = |value: &Value| value.as_f64().unwrap();
    assert!(number(&library["split_ms"]) > 0.0 && library["init_gpu_bytes"].is_null());
    assert!(
        0.0 < number(&result["host_us"])
            && number(&result["host_us"]) <= number(&result["time_us"])
    );
    let mut samples: Vec<_> = result["samples_us"].as_array().unwrap().iter().map(number).collect();
    samples.sort_by(f64::total_cmp);
    assert_eq!((samples.len(), samples[1]), (3, number(&result["time_us"])));
    let algbw = 65.536 / samples[1];
    assert!((number(&result["algbw_gb_s"]) / algbw - 1.0).abs() < 1e-9);
    assert!((number(&result["busbw_gb_s"]) / algbw - 1.5).abs() < 1e-9);
}

#[test]
fn sizes_follow_the_flags() {
    let sizes = |flags| run(stub("", &format!("-c 0 --json {flags}"))).passes().column("/bytes");
    assert_eq!(sizes("-b 1k -e 4K"), [1024, 2048, 4096]);
    assert_eq!(sizes("--minbytes 1K --maxbytes 2.5K --stepbytes 768"), [1024, 1792, 2560]);
    assert_eq!(sizes("-b 0 -e 8"), [0, 4, 8]);
    assert_eq!(sizes("--sizes 1MiB,6"), [1 << 20, 4]);
    assert_eq!(sizes("--ranks 3 --collective all_gather -b 32 -e 128"), [48, 96]);
    assert_eq!(sizes("--ranks 3 --collective all_gather --sizes 64"), [60]);
}

#[test]
fn the_loop_makes_the_calls_that_the_flags_ask_for() {
    // Each call of 256 bytes, as its input's address, its output's, and whether it is in a group.
    let calls = |flags: &str| -> Vec<(u64, u64, bool)> {
        let outcome =
            run(stub("trace", &format!("--ranks 1 --sizes 256,1K -c 0 {flags}"))).passes();
        let address = |word: &str| u64::from_str_radix(&word[2..], 16).unwrap();
        let lines = outcome.stderr.lines().map(|line| line.split(' ').collect::<Vec<_>>());
        let calls = lines.filter(|words| words[0] == "call" && words[3] == "64");
        calls.map(|words| (address(words[1]), address(words[2]), words[4] == "1")).collect()
    };
    let grouped = calls("-w 2 -n 5 --repeats 3 -m 2 -u 1");
    let each_form = (2 + 5 * 3) * 2;
    assert_eq!(grouped.len(), 2 * each_form);
    assert_eq!(grouped.iter().filter(|(from, to, _)| from == to).count(), each_form);
    assert!(grouped.iter().all(|&(from, to, group)| group && from % 256 == 4 && to % 256 == 4));
    assert_eq!(grouped.iter().map(|call| call.1).collect::<HashSet<_>>().len(), 4);

    let fixed = calls("--fixed-buffers");
    assert!(fixed.iter().all(|&(_, to, group)| !group && to == fixed[0].1 && to % 256 == 0));
}

#[test]
fn an_uneven_all_to_all_sends_more_to_more_distant_ranks() {
    let outcome =
        run(stub("trace", "--ranks 4 --collective alltoallv --sizes 1000 -d int8 -c 0 -w 0 -n 1"));
    let outcome = outcome.passes();
    // The last rank's: 1/6, 2/6 and 3/6 of 1,000 bytes, each rounded down to 16.
    let sends = Vec::from_iter(outcome.stderr.lines().filter(|line| line.starts_with("send ")));
    assert_eq!(sends, ["send 160 to 0", "send 320 to 1", "send 496 to 2"]);
    assert_eq!(outcome.rows()[0][..2], ["976", "250"]);
}

#[test]
fn blocking_modes_wait_and_meet_after_each_iteration() {
    let barriers = |mode: &str| {
        let flags = format!("--ranks 1 --collective sendrecv --sizes 1K -c 0 -n 7 -z {mode}");
        run(stub("trace", &flags)).passes().stderr.matches("barrier\n").count()
    };
    // One ends init, and one starts the loop.
    assert_eq!(["0", "1", "2", "3"].map(barriers), [2, 9, 2, 9]);
    let time = |mode: &str| {
        let flags = format!("--ranks 1 --sizes 1K -c 0 --json -z {mode}");
        run(stub("slow_barrier", &flags)).passes().column("/in_place/time_us")[0].as_f64().unwrap()
    };
    assert!(time("barrier") >= 100_000.0 && time("untimed-barrier") < 100_000.0);
}

#[test]
fn cycles_repeat_the_table_and_an_endless_run_stops_at_a_wrong_result() {
    let thrice = run(bench("--ranks 2 --sizes 8,1K -N 3 --json")).passes();
    assert_eq!(thrice.column("/bytes"), [8, 1024, 8, 1024, 8, 1024]);
    let endless = run(stub("flip_later", "--ranks 1 --sizes 8,1K -N 0")).fails(1, "wrong elements");
    let rows = endless.rows();
    let (earlier, last) = rows.split_at(rows.len() - 2);
    assert!(earlier.len() >= 4 && earlier.iter().all(|row| row[8] == "0" && row[12] == "0"));
    assert!(last.iter().any(|row| row[12] == "1"), "{}", endless.stdout);
}

#[test]
fn the_plot_shows_each_sweep_and_library_and_their_ratio() {
    let folder = tempfile::tempdir().unwrap();
    let draw = |fault, flags: &str| {
        let mut command = stub(fault, &format!("--ranks 1 --json --svg plot.svg {flags}"));
        command.current_dir(&folder);
        (run(command), fs::read_to_string(folder.path().join("plot.svg")).unwrap())
    };
    let flags = "--collective all_reduce,broadcast --sizes 1M,0,1K --library builtin";
    let (outcome, svg) = draw("", flags);
    let runs = &outcome.passes().json()["runs"];
    let time = |run: usize| runs[run]["results"][5]["out_of_place"]["time_us"].as_f64().unwrap();
    let ratio = format!("{:.2}×", time(1) / time(0));
    for words in ["all_reduce of float, sum", "broadcast of float, root 0", "1 KiB", &ratio] {
        assert!(svg.contains(words), "no '{words}' in:\n{svg}");
    }
    // Two sweeps of two charts, each with two libraries at the two sizes that are not 0.
    assert_eq!(svg.matches("libbench_stub.so 2.21.5").count(), 2 * 2);
    assert_eq!(svg.matches("<circle").count(), 2 * 2 * 2 * 2);

    assert!(draw("flip", "--sizes 1K").1.contains("WITH WRONG RESULTS"));
    assert!(draw("refuse", "--ranks 3 --sizes 1K").1.contains("The run failed"));
    run(bench("--svg /no/such/folder")).fails(1, "cannot write \"/no/such/folder\"");
}

#[test]
fn two_libraries_are_compared_in_one_run() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = stub("", "--ranks 1 --sizes 1K,1M --library builtin --json out.json");
    command.current_dir(&folder);
    let outcome = run(command).passes();
    let document: Value =
        serde_json::from_slice(&fs::read(folder.path().join("out.json")).unwrap()).unwrap();
    assert_eq!(document["runs"][1]["version"], "2.21.5");
    assert_eq!(document["runs"][1]["path"], json!(fs::canonicalize(&*STUB).unwrap()));

    let time = |run: usize| document["runs"][run]["results"][1]["in_place"]["time_us"].as_f64();
    let ratio: f64 = outcome.rows()[5][10].parse().unwrap();
    assert!((ratio - time(1).unwrap() / time(0).unwrap()).abs() < 0.006, "{}", outcome.stdout);
}
