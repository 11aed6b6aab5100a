//! `oxccl bench`: times collectives through the C ABI and checks their results.
//!
//! The process that the user or a launcher starts is a supervisor, and loads no library. For each
//! library it starts fresh workers, and rank 0's supervisor prints what they report. A worker is
//! one rank, unless `-t` or `-g` gives it more. `oxccl tune` uses the public modules too.

pub mod case;
pub mod check;
pub mod collective;
pub mod communicator;
mod comparison;
mod footprint;
pub mod job_options;
pub mod launch;
pub mod layout;
mod library;
mod memory;
pub mod options;
pub mod own_ranks;
pub mod pattern;
pub mod peers;
mod placement;
mod plot;
pub mod process;
mod results;
pub mod sizes;
mod supervisor;
mod table;
pub mod timing;
mod worker;
pub mod workload;

use std::process::ExitCode;

pub use library::Library;
pub use options::BenchOptions;
pub use placement::{Launched, RENDEZVOUS_ADVICE};

pub fn run(options: &BenchOptions) -> anyhow::Result<ExitCode> {
    match options.job.worker {
        Some(library) => worker::run(options, library),
        None => supervisor::run(options),
    }
}
