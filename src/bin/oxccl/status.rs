//! `oxccl status`: a running job's ranks and who lags, or the meaning of flight records.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use oxccl::tools::status::Report;

const EXAMPLES: &str = "\
Examples:
  oxccl status                      every job of yours on this host, with its ranks on all hosts
  oxccl status --pid 4711 --json    one process's communicators, for a script
  oxccl status FOLDER               what the flight records in a folder say";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct StatusOptions {
    /// Flight records, or folders of them, to explain instead of the running jobs
    records: Vec<PathBuf>,
    /// Ask only this process; may be repeated
    #[arg(long, conflicts_with = "records")]
    pid: Vec<u32>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &StatusOptions) -> Result<ExitCode> {
    let report = match &options.records[..] {
        [] => Report::of_running_jobs(&options.pid)?,
        records => Report::of_records(records)?,
    };
    let text = if options.json { report.to_json()? + "\n" } else { report.to_string() };
    io::stdout().write_all(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}
