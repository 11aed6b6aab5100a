//! The conformance suite: it judges a collective library through the C ABI alone.
//!
//! - `suite` holds the tests, and `catalog` describes how each is to be run.
//! - `case` describes operations, and what their buffers hold before and after. It is pure.
//! - `fixture` is what a test works with: ranks, communicators and checked buffers.
//! - `runner` starts the rank processes, keeps the deadlines and prints the results.

mod case;
mod catalog;
mod fixture;
mod hosts;
mod options;
mod runner;
mod suite;

use std::process::ExitCode;

use clap::Parser;
use oxccl_harness::job::Job;

use crate::options::Options;

fn main() -> anyhow::Result<ExitCode> {
    let options = Options::parse();
    match Job::inherited()? {
        Some(job) => runner::work(job, &options).map(|()| ExitCode::SUCCESS),
        None => runner::lead(options),
    }
}
