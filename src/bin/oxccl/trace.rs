//! `oxccl trace`: the latest calls of all ranks, as a timeline.

use std::fs;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use oxccl::tools::status::Report;
use oxccl::tools::trace::Trace;

use crate::terminal::complain;

const EXAMPLES: &str = "\
Examples:
  oxccl trace -o job.json           every job of yours on this host, with its ranks on all hosts
  oxccl trace -o job.json FOLDER    the calls in a folder of flight records

Open the file at https://ui.perfetto.dev.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct TraceOptions {
    /// Flight records, or folders of them, to draw instead of the running jobs
    records: Vec<PathBuf>,
    /// Ask only this process; may be repeated
    #[arg(long, conflicts_with = "records")]
    pid: Vec<u32>,
    /// Write to this file, and not to standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(options: &TraceOptions) -> Result<ExitCode> {
    if options.output.is_none() && io::stdout().is_terminal() {
        bail!("a trace is long; name a file with -o, or redirect the output");
    }
    let report = match &options.records[..] {
        [] => Report::of_running_jobs(&options.pid, true)?,
        records => Report::of_records(records)?,
    };
    let Trace { json, notes } = Trace::new(&report)?;
    notes.iter().for_each(|note| complain(format_args!("{note}")));
    match &options.output {
        Some(path) => {
            fs::write(path, json).with_context(|| format!("cannot write {}", path.display()))?
        }
        None => io::stdout().write_all(json.as_bytes())?,
    }
    Ok(ExitCode::SUCCESS)
}
