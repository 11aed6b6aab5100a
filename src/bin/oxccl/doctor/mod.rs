//! `oxccl doctor`: describes the machine, tests it, and says how to fix what is wrong.
//!
//! The process that the user starts never calls a GPU runtime or a plugin. Workers do, under a
//! deadline, so that there is a report even if they hang or crash.

mod exercise;
mod privacy;
mod report;
mod text;
mod trials;
mod workers;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum, value_parser};
use oxccl::tools::machine::{self, Problem, Severity};
use oxccl_harness::job::Job;

use self::privacy::Mask;
use self::report::Report;
use self::workers::Workers;
use crate::terminal::show_progress;

const EXAMPLES: &str = "\
The exit status is 0 if there is no error, 1 if there is one, and 2 for a bad command line.

Examples:
  oxccl doctor > report.txt
  oxccl doctor --seconds 60
  oxccl doctor --no-test --strict --json";

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct DoctorOptions {
    /// Print JSON in place of the text
    #[arg(long)]
    json: bool,

    /// Exit with 1 after a warning too
    #[arg(long)]
    strict: bool,

    /// Describe the machine, and leave the self-test out
    #[arg(long)]
    no_test: bool,

    /// Test with this many ranks [default: one a GPU, at least 2]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(2..=1024))]
    ranks: Option<u32>,

    /// How long each trial repeats its calls; 0 makes the briefest test
    #[arg(long, value_name = "N", default_value_t = 1)]
    seconds: u32,

    /// Take a step for hung once it has overrun by this long
    #[arg(short = 'T', long, value_name = "SECONDS", default_value_t = 90)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    timeout: u32,

    /// Show the host's name, its network addresses and the home folder
    #[arg(long)]
    unmasked: bool,

    #[arg(long, hide = true)]
    worker: Option<WorkerKind>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum WorkerKind {
    Survey,
    Exercise,
}

pub fn run(options: &DoctorOptions) -> Result<ExitCode> {
    if let Some(work) = options.worker {
        return work_for_supervisor(work, options);
    }
    let mut workers = Workers::new(Duration::from_secs(options.timeout.into()));
    let mut report = Report::new();
    show_progress("looking at the machine");
    survey(&mut workers, &mut report);
    if !options.no_test {
        trials::run(options.ranks, options.seconds, &mut workers, &mut report);
    }
    show_progress("");
    report.messages = workers.into_messages();
    report.machine.problems.sort_by_key(|problem| problem.severity);
    let limit = if options.strict { Severity::Warning } else { Severity::Error };
    report.passed = report.machine.problems.iter().all(|problem| problem.severity > limit);

    let mask = (!options.unmasked).then(Mask::of_this_host);
    let output = if options.json {
        let mut json = serde_json::to_value(&report)?;
        mask.inspect(|mask| mask.json(&mut json));
        format!("{json:#}\n")
    } else {
        mask.map_or_else(|| report.to_string(), |mask| mask.text(&report.to_string()))
    };
    io::stdout().write_all(output.as_bytes())?;
    Ok(if report.passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn survey(workers: &mut Workers, report: &mut Report) {
    let survey = &mut report.machine;
    let outcome = workers.run(1, Duration::ZERO, &["--worker=survey"], &[], |part| *survey = part);
    if let Err(error) = outcome {
        let (part, remedy) = match (&survey.system, &survey.gpus) {
            (None, _) => ("the system", "check the limits on processes and files"),
            (_, None) => {
                ("the GPUs", "see what dmesg says of the GPU driver; a reboot may be needed")
            }
            _ => ("the network", "try NCCL_NET_PLUGIN=none, and then NCCL_IB_DISABLE=1"),
        };
        let what = format!("while looking at {part}: {error}");
        survey.problems.push(Problem::error("survey", what, remedy));
    }
}

fn work_for_supervisor(work: WorkerKind, options: &DoctorOptions) -> Result<ExitCode> {
    let job = Job::inherited()?.context("--worker is for the command's own use")?;
    let ranks = options.ranks.map_or(job.size(), |ranks| ranks as usize);
    match work {
        // A report fails only once the supervisor has given up.
        WorkerKind::Survey => machine::survey(|survey| _ = job.report(survey)),
        WorkerKind::Exercise => exercise::run(&job, ranks, options.seconds),
    }
    job.finish()?;
    Ok(ExitCode::SUCCESS)
}
