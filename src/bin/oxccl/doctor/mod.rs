//! `oxccl doctor`: describes the machine, tests it, and says how to fix what is wrong.
//!
//! The process that the user starts never calls a GPU runtime or a plugin. Workers do, under a
//! deadline, so that there is a report even if they hang or crash.

mod exercise;
mod host;
mod job;
mod matrix;
mod options;
mod privacy;
mod report;
mod text;
mod trials;
mod workers;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use oxccl::tools::machine::{self, Severity};
use oxccl_harness::job::Job;

pub use self::options::DoctorOptions;
use self::options::WorkerKind;
use self::privacy::Mask;
use self::report::Report;
use crate::bench::Launched;

pub fn run(options: &DoctorOptions) -> Result<ExitCode> {
    if let Some(work) = options.worker {
        return work_for_supervisor(work, options).map(|()| ExitCode::SUCCESS);
    }
    let launched = if options.is_for_one_host() { None } else { Launched::detect()? };
    let passed = match launched {
        Some(launched) => {
            job::run(options, &launched, |report, mask| present(options, report, mask))?
        }
        None => {
            ensure!(
                options.rendezvous.is_none() && !options.pairs_only,
                "--rendezvous and --pairs-only need two or more ranks from a launcher; without \
                 one, set RANK and WORLD_SIZE"
            );
            present(options, host::examine(options), Mask::of_this_host())?
        }
    };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Prints the report, and says whether it passes.
fn present(options: &DoctorOptions, mut report: Report, mask: Mask) -> Result<bool> {
    report.machine.problems.sort_by_key(|problem| problem.severity);
    let limit = if options.strict { Severity::Warning } else { Severity::Error };
    report.passed = report.machine.problems.iter().all(|problem| problem.severity > limit);

    let mask = (!options.unmasked).then_some(mask);
    let output = if options.json {
        let mut json = serde_json::to_value(&report)?;
        mask.inspect(|mask| mask.json(&mut json));
        format!("{json:#}\n")
    } else {
        mask.map_or_else(|| report.to_string(), |mask| mask.text(&report.to_string()))
    };
    io::stdout().write_all(output.as_bytes())?;
    Ok(report.passed)
}

fn work_for_supervisor(work: WorkerKind, options: &DoctorOptions) -> Result<()> {
    let join = || Job::inherited()?.context("--worker is for the command's own use");
    match work {
        WorkerKind::Survey => {
            let job = join()?;
            // A report fails only once the supervisor has given up.
            machine::survey(|survey| _ = job.report(survey));
            Ok(job.finish()?)
        }
        WorkerKind::Exercise => {
            let job = join()?;
            let ranks = options.ranks.map_or(job.size(), |ranks| ranks as usize);
            exercise::run(&job, ranks, options.seconds);
            Ok(job.finish()?)
        }
        WorkerKind::Ports => job::serve_ports(),
    }
}
