//! `oxccl bench`: times collectives through the C ABI and checks their results.
//!
//! The process that the user or a launcher starts is a supervisor, and loads no library. For each
//! library it starts fresh workers, and rank 0's supervisor prints what they report. A worker is
//! one rank, unless `-t` or `-g` gives it more.

mod case;
mod check;
mod collective;
mod communicator;
mod comparison;
mod footprint;
mod layout;
mod library;
mod memory;
mod options;
mod own_ranks;
mod pattern;
mod peers;
mod placement;
mod plot;
mod results;
mod sizes;
mod supervisor;
mod table;
mod timing;
mod worker;
mod workload;

use std::process::ExitCode;

pub use library::Library;
pub use options::BenchOptions;
pub use placement::{Launched, RENDEZVOUS_ADVICE};

pub fn run(options: &BenchOptions) -> anyhow::Result<ExitCode> {
    match options.worker {
        Some(library) => worker::run(options, library),
        None => supervisor::run(options),
    }
}
