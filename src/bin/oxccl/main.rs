//! The `oxccl` command.

mod bench;
mod completions;
mod doctor;
mod metrics;
mod run;
mod status;
mod terminal;
mod trace;
mod tune;

use std::io;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Tools for oxccl, a collective communication library that replaces RCCL and NCCL.
#[derive(Parser)]
#[command(name = "oxccl", version)]
enum Command {
    /// Run a program on oxccl, even one that bundles its own RCCL or NCCL
    Run(run::RunOptions),
    /// Measure collectives and check their results, with this library or any other
    Bench(Box<bench::BenchOptions>),
    /// Time every way to run each collective here, and write a profile that the library then uses
    Tune(tune::TuneOptions),
    /// Describe this machine, test its GPUs and its network, and say how to fix what is wrong
    Doctor(doctor::DoctorOptions),
    /// Show the ranks of running jobs and who is stuck or slow, or explain flight records
    Status(status::StatusOptions),
    /// Print or serve the counters of running jobs, for Prometheus
    Metrics(metrics::MetricsOptions),
    /// Write the latest calls of all ranks as a timeline for Perfetto
    Trace(trace::TraceOptions),
    /// Print the completion script for a shell
    Completions(completions::CompletionsOptions),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(options) => run::run(&options),
        Command::Bench(options) => bench::run(&options),
        Command::Tune(options) => tune::run(&options),
        Command::Doctor(options) => doctor::run(&options),
        Command::Status(options) => status::run(&options),
        Command::Metrics(options) => metrics::run(&options),
        Command::Trace(options) => trace::run(&options),
        Command::Completions(options) => completions::run(&options, Command::command()),
    };
    outcome.unwrap_or_else(|error| {
        // A reader such as `head` that has seen enough wants no complaint.
        let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
        if kind != Some(io::ErrorKind::BrokenPipe) {
            terminal::complain(format_args!("{error:#}"));
        }
        ExitCode::FAILURE
    })
}
