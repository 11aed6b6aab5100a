//! Tests of what happens to oxccl under abuse and over time. See README.md.

mod case;
mod chaos;
mod exhaustion;
mod handles;
mod leaks;
mod limits;
mod rank;
mod refusals;
mod reports;
mod wedged;

use std::env;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use libtest_mimic::Arguments;

fn main() -> Result<ExitCode> {
    ensure!(env::var_os(rank::LIBRARY).is_some(), "set {} to the library's path", rank::LIBRARY);
    let cases = [
        handles::cases,
        wedged::cases,
        reports::cases,
        leaks::cases,
        exhaustion::cases,
        limits::cases,
        refusals::cases,
    ];
    let cases: Vec<_> = cases.iter().flat_map(|list| list()).collect();
    chaos::work_if_asked()?;
    case::work_if_asked(&cases)?;

    let mut trials = chaos::trials()?;
    trials.extend(cases.into_iter().map(case::Case::into_trial));
    let conclusion = libtest_mimic::run(&Arguments::from_args(), trials);
    chaos::print_tally();
    Ok(conclusion.exit_code())
}
