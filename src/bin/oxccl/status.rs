//! `oxccl status`: a running job's ranks and who lags, or the meaning of flight records.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use oxccl::tools::status::Report;

const EXAMPLES: &str = "\
Examples:
  oxccl status                      every job of yours on this host, with its ranks on all hosts
  oxccl status --pid 4711 --json    one process's communicators, for a script
  oxccl status FOLDER               what the flight records in a folder say
  oxccl status a.json b.json        what `oxccl status --json` printed earlier, or on other hosts

The exit status is 3 if a job has failed or is stuck, or if a process does not answer or, with
--pid, is gone. A job that is only slow gives 0.";

/// 1 and 2 say that the command itself went wrong.
const TROUBLE: u8 = 3;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct StatusOptions {
    /// Flight records, folders of them, or saved JSON, to explain instead of the running jobs
    records: Vec<PathBuf>,
    /// Ask only this process; may be repeated
    #[arg(long, conflicts_with = "records")]
    pid: Vec<u32>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// For the exit status, how long a rank must have waited to count as stuck [default: 60, and 0
    /// for flight records]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    stuck_after: Option<Duration>,
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

pub fn run(options: &StatusOptions) -> Result<ExitCode> {
    let report = match &options.records[..] {
        [] => Report::of_running_jobs(&options.pid, false)?,
        records => Report::of_records(records)?,
    };
    let text = if options.json { report.to_json()? + "\n" } else { report.to_string() };
    io::stdout().write_all(text.as_bytes())?;
    Ok(if report.has_trouble(options.stuck_after) { TROUBLE.into() } else { ExitCode::SUCCESS })
}
