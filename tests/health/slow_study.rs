//! How often the verdict on a slow job is right, over many seeded jobs: `make slow-test`.

use std::sync::Mutex;
use std::time::Instant;
use std::{env, panic, thread};

use crate::job::Layout;
use crate::slow::{Fault, Scenario};

struct Outcome {
    fault: Fault,
    is_on_one_host: bool,
    is_right: bool,
}

/// A job that fails counts as a wrong verdict.
fn try_job(seed: u64, fault: Fault) -> Outcome {
    let (scenario, start) = (Scenario::new(seed, fault), Instant::now());
    let verdict = panic::catch_unwind(|| scenario.check()).unwrap_or(Err("the job failed".into()));
    let (seconds, text) = (start.elapsed().as_secs_f64(), verdict.as_ref().err());
    eprintln!("seed {seed}, {fault:?}, {seconds:.1} s: {}", text.map_or("right", |it| it));
    Outcome { fault, is_on_one_host: scenario.layout == Layout::OneHost, is_right: text.is_none() }
}

/// Each seed gives a job with a fault, and the like job without. `OXCCL_TEST_JOBS` says how many
/// seeds, `OXCCL_TEST_FIRST_SEED` which is the first, and `OXCCL_TEST_AT_ONCE` how many jobs run
/// side by side.
#[test]
#[ignore = "takes minutes, and a quiet machine: make slow-test"]
fn by_hand_seeded_jobs() {
    let number = |name, default| env::var(name).map_or(default, |it| it.parse().unwrap());
    let (jobs, first) = (number("OXCCL_TEST_JOBS", 100), number("OXCCL_TEST_FIRST_SEED", 0));
    let cores = thread::available_parallelism().unwrap().get() as u64;
    let fault = |seed| if seed % 3 == 2 { Fault::SlowLink } else { Fault::LateRank };
    let pair = |seed| [(seed, fault(seed)), (seed, Fault::None)];
    let queue = Mutex::new((first..first + jobs).flat_map(pair));
    let next = || queue.lock().unwrap().next();
    let work = || Vec::from_iter(std::iter::from_fn(next).map(|(seed, it)| try_job(seed, it)));
    let outcomes = thread::scope(|scope| {
        let at_once = number("OXCCL_TEST_AT_ONCE", cores.div_ceil(2));
        let workers = Vec::from_iter((0..at_once).map(|_| scope.spawn(work)));
        Vec::from_iter(workers.into_iter().flat_map(|worker| worker.join().unwrap()))
    });
    for (fault, what) in [
        (Fault::LateRank, "a rank 10% slow"),
        (Fault::SlowLink, "a link at half speed"),
        (Fault::None, "no fault"),
    ] {
        for (is_on_one_host, place) in [(true, "one host"), (false, "several hosts")] {
            let is_alike = |it: &&Outcome| (it.fault, it.is_on_one_host) == (fault, is_on_one_host);
            let alike = Vec::from_iter(outcomes.iter().filter(is_alike));
            if !alike.is_empty() {
                let right = alike.iter().filter(|it| it.is_right).count();
                eprintln!("total: {what}, on {place}: right in {right} of {}", alike.len());
            }
        }
    }
    let wrong = || outcomes.iter().filter(|it| !it.is_right);
    let accused = wrong().filter(|it| it.fault == Fault::None).count() as u64;
    let named = jobs - (wrong().count() as u64 - accused);
    eprintln!("total: named {named} of {jobs} faults, and accused {accused} of {jobs} even jobs");
    assert!(100 * named >= 95 * jobs && 100 * accused <= jobs);
}
