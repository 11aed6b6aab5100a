//! Jobs that torchrun, mpirun or srun start, and jobs that span hosts.

use std::io::{self, Write};
use std::net::TcpListener;
use std::process::Command;

use serde_json::json;

use crate::command::{BRIEF, OXCCL, Outcome, bench, clean, run, stub};

/// Starts one process a rank, as a launcher would. `variables` has `{}` where the rank goes.
pub fn launch(ranks: usize, variables: &str, command: impl Fn(usize) -> Command) -> Vec<Outcome> {
    let start = |rank: usize| {
        let variables = variables.replace("{}", &rank.to_string());
        let pairs = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        command(rank).envs(pairs).spawn().unwrap()
    };
    let children: Vec<_> = (0..ranks).rev().map(start).collect();
    children.into_iter().rev().map(|child| child.wait_with_output().unwrap().into()).collect()
}

/// torchrun's variables for a job that no other test's ranks will join.
pub fn torchrun(ranks: usize) -> String {
    let id = fastrand::u64(..);
    format!("RANK={{}} WORLD_SIZE={ranks} LOCAL_WORLD_SIZE={ranks} TORCHELASTIC_RUN_ID={id}")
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
        assert_eq!(ranks[0].column("/out_of_place/wrong"), vec![json!(0); 10 * 2], "{variables}");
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
