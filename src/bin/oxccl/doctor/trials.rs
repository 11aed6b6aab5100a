//! The self-test: which trials run, and what their pattern of failures points to.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use oxccl::tools::machine::Problem;
use serde_json::Value;

use super::exercise::Calls;
use super::report::{Report, SelfTest, Speed, Trial, Verdict};
use super::workers::Workers;
use crate::terminal::show_progress;

/// Keeps the ranks on this host, and out of any job that this command runs in. An empty value also
/// hides that of a configuration file.
const ALONE: [(&str, &str); 10] = [
    ("NCCL_SOCKET_IFNAME", "lo"),
    ("NCCL_NET", "Socket"),
    ("NCCL_NET_PLUGIN", "none"),
    ("NCCL_COMM_ID", ""),
    ("NCCL_COMM_BLOCKING", ""),
    ("OXCCL_RECORD_DIR", "none"),
    ("RANK", ""),
    ("OMPI_COMM_WORLD_RANK", ""),
    ("PMI_RANK", ""),
    ("SLURM_PROCID", ""),
];

/// The library's warning of a fallback to host memory names this remedy.
const FALLBACK_SIGN: &str = "NCCL_P2P_DISABLE=1";
const PEER_MEMORY: &str = "peer memory";
const HOST_MEMORY: &str = "host memory";

#[derive(Clone, Copy)]
struct Mode {
    processes: usize,
    memory: &'static str,
    protocol: &'static str,
}

pub fn run(ranks: Option<u32>, seconds: u32, workers: &mut Workers, report: &mut Report) {
    let Some(gpus) = report.machine.gpus.as_ref().filter(|gpus| gpus.backend.is_some()) else {
        return;
    };
    let ranks = ranks.map_or(gpus.devices.len().max(2), |ranks| ranks as usize);
    let on_gpus = !gpus.devices.is_empty();
    let memories = [PEER_MEMORY, HOST_MEMORY];
    let memories = &memories[usize::from(!on_gpus || !gpus.peer_memory)..];
    let mut modes = Vec::new();
    for &memory in memories {
        for processes in [ranks, 1] {
            modes.extend(["LL", "Simple"].map(|protocol| Mode { processes, memory, protocol }));
        }
    }

    let mut trials = Vec::new();
    let mut fallback = None;
    for mode in &modes {
        let place = if mode.processes == 1 { "one process" } else { "a process a rank" };
        let name = format!("{place}, {}, {}", mode.memory, mode.protocol);
        show_progress(&format!("trial {} of {}: {name}", trials.len() + 1, modes.len() + 1));
        let mut trial = Trial::new(name, exercise(*mode, ranks, seconds, workers));
        let sign = workers.latest.iter().find(|line| line.contains(FALLBACK_SIGN));
        if sign.is_some() && trial.verdict == Verdict::Passed {
            (trial.verdict, fallback) = (Verdict::FellBack, sign.cloned());
        }
        trials.push(trial);
    }
    let remedy = remedy(&modes, &trials);
    show_progress("last trial: every collective, and the speed");
    let speeds = bench(ranks, on_gpus && seconds > 0, workers);
    let summary =
        speeds.as_ref().map(|_| "two sizes of each".into()).map_err(|error| anyhow!("{error}"));
    trials.push(Trial::new("every collective".into(), summary));

    let problems = &mut report.machine.problems;
    if let Some(cause) = fallback {
        let remedy = "fix any other problem here, let every process see all the GPUs, and \
            in a container use --ipc host; or set NCCL_P2P_DISABLE=1 to accept it";
        problems.push(Problem::warning("no-peer-memory", cause, remedy));
    }
    if let Some(first) = trials.iter().find(|trial| trial.verdict == Verdict::Failed) {
        let what = format!("the self-test failed, first with {}: {}", first.name, first.detail);
        problems.push(Problem::error("self-test", what, remedy));
    }
    report.self_test = Some(SelfTest { ranks, trials, all_reduce: speeds.unwrap_or_default() });
}

fn exercise(mode: Mode, ranks: usize, seconds: u32, workers: &mut Workers) -> Result<String> {
    let flags = ["--worker=exercise", &format!("--ranks={ranks}"), &format!("--seconds={seconds}")];
    let p2p_disable = if mode.memory == HOST_MEMORY { "1" } else { "0" };
    let own = [
        ("NCCL_PROTO", mode.protocol),
        ("NCCL_P2P_DISABLE", p2p_disable),
        ("NCCL_SHM_DISABLE", ""),
    ];
    let (variables, length) = ([&ALONE[..], &own].concat(), Duration::from_secs(seconds.into()));
    let mut calls = None;
    workers.run(mode.processes, length, &flags, &variables, |sent: Calls| calls = Some(sent))?;
    Ok(match calls.context("the workers reported nothing")? {
        Calls { eager, replayed: 0 } => format!("{eager} all-reduces"),
        Calls { eager, replayed } => {
            format!("{eager} all-reduces, and {replayed} in graph replays")
        }
    })
}

/// Names a setting if the trials that it would rule out are the only ones that failed.
fn remedy(modes: &[Mode], trials: &[Trial]) -> String {
    let failed = || modes.iter().zip(trials).filter(|pair| pair.1.verdict == Verdict::Failed);
    let explains = |suspect: &dyn Fn(&Mode) -> bool| {
        failed().next().is_some() && failed().all(|pair| suspect(pair.0))
    };
    let workaround = if explains(&|mode| mode.memory == PEER_MEMORY) {
        "set NCCL_P2P_DISABLE=1, with which the trials passed"
    } else if explains(&|mode| mode.protocol == "LL") {
        "set NCCL_PROTO=Simple, with which the trials passed"
    } else if explains(&|mode| mode.protocol == "Simple") {
        "set NCCL_PROTO=LL, with which the trials passed"
    } else {
        "fix any other problem here, see what dmesg says, and raise --timeout on a busy machine"
    };
    format!("{workaround}; and please send us this report")
}

/// The benchmark checks every collective as it times them, with the user's own settings.
fn bench(ranks: usize, in_full: bool, workers: &mut Workers) -> Result<Vec<Speed>> {
    let (sizes, iterations) = if in_full { ("8K,64M", 10) } else { ("8K,1M", 2) };
    let line = format!(
        "bench --ranks {ranks} --collective all --sizes {sizes} -n {iterations} -w 1 --repeats 1 --json"
    );
    let (outcome, json) = workers.run_command(&Vec::from_iter(line.split(' ')), &ALONE)?;
    if let Err(error) = outcome {
        let complaint = workers.latest.iter().rev().find_map(|line| line.strip_prefix("oxccl: "));
        return Err(complaint.map_or(error, |complaint| anyhow!("{complaint}")));
    }
    let json: Value = serde_json::from_str(&json)?;
    let rows = json["runs"][0]["results"].as_array().into_iter().flatten();
    let speed = |row: &Value| {
        let figure = |name: &str| row["out_of_place"][name].as_f64();
        Some(Speed {
            bytes: row["bytes"].as_u64()?,
            time_us: figure("time_us")?,
            busbw_gb_s: figure("busbw_gb_s")?,
        })
    };
    let speeds: Option<Vec<_>> =
        rows.filter(|row| row["collective"] == "all_reduce").map(speed).collect();
    speeds.filter(|speeds| !speeds.is_empty()).context("the benchmark gave no figures")
}
