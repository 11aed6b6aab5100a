//! `oxccl bench`, run as a user runs it, on the host back end.

#![cfg(feature = "cli")]

use std::collections::HashSet;
use std::io::{self, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::sync::LazyLock;
use std::{env, fs};

use serde_json::{Value, json};

const OXCCL: &str = env!("CARGO_BIN_EXE_oxccl");
/// Few calls, and a limit that turns a hang into a failure. A later flag overrides these.
const BRIEF: &str = "bench -n 2 -w 1 --repeats 1 -T 120";

static STUB: LazyLock<PathBuf> = LazyLock::new(|| {
    let library = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("libbench_stub.so");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/bench/stub_library.c");
    let built = Command::new("cc").args(["-shared", "-fPIC", source, "-o"]).arg(&library).status();
    assert!(built.expect("cc runs").success());
    library
});

/// A command that inherits no launcher's or library's variables.
fn clean(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(env::vars_os().filter(|(name, _)| name == "PATH" || name == "HOME"));
    command.envs([("OXCCL_BACKEND", "host"), ("NCCL_SOCKET_IFNAME", "lo")]);
    command.env("OXCCL_RECORD_DIR", "none");
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn bench(flags: &str) -> Command {
    let mut command = clean(OXCCL);
    command.args(BRIEF.split(' ')).args(flags.split_whitespace());
    command
}

fn stub(fault: &str, flags: &str) -> Command {
    let mut command = bench(flags);
    command.arg("--library").arg(&*STUB).env("STUB_FAULT", fault);
    command
}

struct Outcome {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}

impl Outcome {
    #[track_caller]
    fn passes(self) -> Self {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    fn fails(self, code: i32, message: &str) -> Self {
        assert!(self.stderr.contains(message), "no '{message}' in:\n{}", self.stderr);
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        self
    }

    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).expect("stdout is JSON alone")
    }

    /// One field of every result of the first library, by JSON pointer.
    fn column(&self, field: &str) -> Vec<Value> {
        let rows = self.json()["runs"][0]["results"].as_array().unwrap().clone();
        rows.iter().map(|row| row.pointer(field).cloned().unwrap_or_default()).collect()
    }

    /// The words of each line that is not a comment.
    fn rows(&self) -> Vec<Vec<&str>> {
        let rows = self.stdout.lines().filter(|line| !line.starts_with('#'));
        rows.map(|line| line.split_whitespace().collect()).collect()
    }
}

fn run(mut command: Command) -> Outcome {
    command.output().unwrap().into()
}

/// Starts one process a rank, as a launcher would. `variables` has `{}` where the rank goes.
fn launch(ranks: usize, variables: &str, command: impl Fn(usize) -> Command) -> Vec<Outcome> {
    let start = |rank: usize| {
        let variables = variables.replace("{}", &rank.to_string());
        let pairs = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        command(rank).envs(pairs).spawn().unwrap()
    };
    let children: Vec<_> = (0..ranks).rev().map(start).collect();
    children.into_iter().rev().map(|child| child.wait_with_output().unwrap().into()).collect()
}

/// torchrun's variables for a job that no other test's ranks will join.
fn torchrun(ranks: usize) -> String {
    let id = fastrand::u64(..);
    format!("RANK={{}} WORLD_SIZE={ranks} LOCAL_WORLD_SIZE={ranks} TORCHELASTIC_RUN_ID={id}")
}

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
    // more collectives, and three with neither.
    assert_eq!(outcome.column("/out_of_place/wrong"), vec![json!(0); 12 * (12 + 18 + 9 + 3)]);
    for (name, wrong) in outcome.column("/collective").iter().zip(outcome.column("/in_place/wrong"))
    {
        let has_in_place = name != "alltoall" && name != "sendrecv";
        assert_eq!(wrong, json!(has_in_place.then_some(0)), "{name}");
    }
}

#[test]
fn large_grouped_and_unaligned_calls_are_checked() {
    let flags = "--ranks 2 --collective all -d half --sizes 0,300002,3M -m 3 -u 1 -c 2 -r 1 --json";
    assert_eq!(run(bench(flags)).passes().column("/out_of_place/wrong"), vec![json!(0); 9 * 3]);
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
    assert_eq!([&library["library"], &library["version"]], ["builtin", "2.30.4"]);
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
fn registered_buffers_are_checked_and_reported() {
    for (flag, name) in [("1", "local"), ("symmetric", "symmetric")] {
        let flags = format!("--ranks 3 --collective all --sizes 1000,600K -R {flag} --json");
        let outcome = run(bench(&flags)).passes();
        assert_eq!(outcome.column("/out_of_place/wrong"), vec![json!(0); 9 * 2]);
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
fn as_many_calls_are_direct_with_more_threads_and_lanes() {
    let flags = "--collective all -R 1";
    let usual = direct_calls(flags, &[]);
    assert!(usual > 0);
    let crowded = [("OXCCL_HOST_THREADS", "5"), ("NCCL_MIN_CTAS", "3")];
    assert_eq!(direct_calls(flags, &crowded), usual);
}

#[test]
fn as_many_calls_are_direct_while_the_mailboxes_are_scrubbed() {
    // Enough checked calls that the scrub falls among them, in a call's first round or its second.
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
    run(bench("--ranks 2 --hosts 2 --sizes 1K -R 2")).fails(1, "gave no window");
}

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
    assert_eq!(alone.column("/out_of_place/wrong"), vec![json!(0); 9]);
    let pair = run(stub("", &format!("--ranks 2 {flags}"))).fails(1, "wrong elements");
    let wrong = pair.column("/out_of_place/wrong");
    assert!(wrong.len() == 9 && wrong.iter().all(|count| count.as_u64() > Some(0)), "{wrong:?}");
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
        ("-g 8", 2, "use --ranks N"),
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

#[test]
fn each_launchers_variables_are_understood() {
    let id = fastrand::u64(..);
    let open_mpi = "OMPI_COMM_WORLD_RANK={} OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=3";
    let one_daemon = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1";
    let slurm = "SLURM_PROCID={} SLURM_STEP_NUM_TASKS=3 SLURM_STEP_TASKS_PER_NODE=3";
    for (launcher, variables) in [
        ("torchrun", torchrun(3)),
        ("mpirun", format!("{open_mpi} {one_daemon} PMIX_NAMESPACE={id}")),
        ("pmi", format!("PMI_RANK={{}} PMI_SIZE=3 MPI_LOCALNRANKS=3 PMI_JOBID={id}")),
        ("srun", format!("{slurm} SLURM_JOB_ID={id}")),
    ] {
        let flags = "--sizes 1K --json --library builtin --library builtin";
        let ranks: Vec<_> =
            launch(3, &variables, |_| bench(flags)).into_iter().map(Outcome::passes).collect();
        let document = ranks[0].json();
        assert_eq!((&document["launcher"], &document["ranks"]), (&json!(launcher), &json!(3)));
        assert_eq!(document["runs"][1]["results"][0]["in_place"]["wrong"], 0);
        assert!(ranks[1].stdout.is_empty() && ranks[2].stdout.is_empty());
    }
}

#[test]
fn hosts_gives_any_library_its_ranks_in_blocks() {
    let mut command = stub("", "--ranks 5 --hosts 2 --sizes 1K -c 0 --json");
    command.env_remove("NCCL_SOCKET_IFNAME");
    let outcome = run(command).passes();
    let mut lines: Vec<_> =
        outcome.stderr.lines().filter_map(|line| line.strip_prefix("rank ")).collect();
    lines.sort_unstable();
    assert_eq!(lines, ["0 host0 lo", "1 host0 lo", "2 host0 lo", "3 host1 lo", "4 host1 lo"]);
    assert_eq!(outcome.json()["simulated_hosts"], 2);
}

#[test]
fn each_launchers_job_spans_hosts() {
    let open_mpi = "OMPI_COMM_WORLD_RANK={} OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2";
    let slurm = "SLURM_PROCID={} SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=2(x2)";
    let torchrun = "RANK={} WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1";
    for (variables, flags) in [
        (format!("{torchrun} TORCHELASTIC_RUN_ID="), ""),
        (format!("{open_mpi} PMIX_NAMESPACE="), "--rendezvous 127.0.0.1"),
        (format!("{slurm} SLURM_STEP_NODELIST=127.0.0.[1-2] SLURM_JOB_ID="), ""),
    ] {
        let ranks = launch(4, &format!("{variables}{}", fastrand::u64(..)), |rank| {
            let mut command = bench(&format!("--collective all --sizes 1K,300K --json {flags}"));
            command.env("NCCL_HOSTID", format!("node{}", rank / 2));
            command
        });
        let ranks: Vec<_> = ranks.into_iter().map(Outcome::passes).collect();
        assert_eq!(ranks[0].column("/out_of_place/wrong"), vec![json!(0); 9 * 2], "{variables}");
    }
}

#[test]
fn ranks_meet_at_the_rendezvous_address() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let flags = format!("--sizes 1K --rendezvous {}", listener.local_addr().unwrap());
    launch(1, "RANK=0 WORLD_SIZE=2", |_| bench(&flags)).remove(0).fails(1, "rank 0 cannot listen");
    drop(listener);
    let mut ranks = launch(2, "RANK={} WORLD_SIZE=2", |_| bench(&flags)).into_iter();
    assert_eq!(ranks.next().unwrap().passes().rows().len(), 1);
    ranks.next().unwrap().passes();
}

#[test]
fn mistakes_under_a_launcher_are_explained() {
    let alone = |variables: &str, flags| launch(1, variables, |_| bench(flags)).remove(0);
    alone("RANK=x WORLD_SIZE=2", "").fails(1, "RANK is 'x'");
    alone("RANK=2 WORLD_SIZE=2", "").fails(1, "no place in a job");
    alone("PMI_RANK=0 PMI_SIZE=2", "").fails(1, "name it with --rendezvous");
    alone(&torchrun(2), "--ranks 2").fails(1, "leave --ranks out");
    alone(&torchrun(2), "-T 1").fails(1, " 1 s");
    alone(&torchrun(2).replace("{}", "1"), "-T 1").fails(1, "rank 1 cannot reach");

    let mut ranks = launch(2, &torchrun(2), |rank| bench(&format!("-n {}", rank + 1)));
    ranks.remove(0).fails(1, "rank 1 failed: its flags differ");
    let mut ranks = launch(3, &torchrun(3), |_| stub("die", "--sizes 1K"));
    ranks.remove(2).fails(1, "rank 2 died with signal: 9");
    ranks.remove(0).fails(1, "rank 2 died");
    assert_eq!(ranks[0].code, Some(1));
}

#[test]
fn a_real_mpirun_starts_the_job() {
    if Command::new("ompi_info").arg("--version").output().is_err() {
        // Written directly, since the test runner hides what a passing test prints.
        return writeln!(io::stderr(), "skipped: Open MPI is not installed").unwrap();
    }
    let mut mpirun = clean("mpirun");
    mpirun.args("--allow-run-as-root --oversubscribe --bind-to none -np 3".split(' '));
    mpirun.arg(OXCCL).args(BRIEF.split(' ')).args(["--sizes", "1K", "--json"]);
    let outcome = run(mpirun).passes();
    assert_eq!(
        (&outcome.json()["launcher"], &outcome.json()["ranks"]),
        (&json!("mpirun"), &json!(3))
    );
    assert_eq!(outcome.column("/in_place/wrong"), [0]);
}
