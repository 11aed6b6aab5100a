//! Describes and tests this host.

use std::time::Duration;

use oxccl::tools::machine::Problem;

use super::options::DoctorOptions;
use super::report::Report;
use super::trials;
use super::workers::Workers;
use crate::terminal::show_progress;

/// More than the survey and the most trials that there can be.
const MOST_STEPS: u32 = 12;

pub fn examine(options: &DoctorOptions) -> Report {
    let (mut workers, mut report) = (Workers::new(options.patience()), Report::new());
    show_progress("looking at the machine");
    survey(&mut workers, &mut report);
    if !options.no_test && !options.pairs_only {
        trials::run(options.ranks, options.seconds, &mut workers, &mut report);
    }
    show_progress("");
    report.messages = workers.into_messages();
    report
}

/// How long [`examine`] takes if every step hangs.
pub fn longest(options: &DoctorOptions) -> Duration {
    MOST_STEPS
        * Workers::new(options.patience()).longest(Duration::from_secs(options.seconds.into()))
}

fn survey(workers: &mut Workers, report: &mut Report) {
    let survey = &mut report.machine;
    let outcome = workers.run(1, Duration::ZERO, &["--worker=survey"], &[], |part| *survey = part);
    if let Err(error) = outcome {
        let (part, remedy) = match (&survey.system, &survey.gpus) {
            (None, _) => ("the system", "check the limits on processes and files"),
            (_, None) => {
                ("the GPUs", "see what dmesg says of the GPU driver; a reboot may be needed")
            }
            _ => ("the network", "try NCCL_NET_PLUGIN=none, and then NCCL_IB_DISABLE=1"),
        };
        let what = format!("while looking at {part}: {error}");
        survey.problems.push(Problem::error("survey", what, remedy));
    }
}
