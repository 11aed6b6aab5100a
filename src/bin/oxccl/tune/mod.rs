//! `oxccl tune`: times every way to run each collective, and stores the fastest as a profile.
//!
//! It runs as `oxccl bench` does, with a supervisor and workers, but on the linked library alone:
//! the workers force each choice on their one communicator.

mod options;
mod ranges;
mod results;
mod samples;
mod search;
mod stopwatch;
mod supervisor;
mod table;
mod worker;

use std::process::ExitCode;

pub use options::TuneOptions;

pub fn run(options: &TuneOptions) -> anyhow::Result<ExitCode> {
    match options.job.worker {
        Some(_) => worker::run(options),
        None => supervisor::run(options),
    }
}
