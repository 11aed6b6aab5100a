//! The command under a launcher. Rank 0 directs, the first rank of each host acts for that host,
//! and the other ranks wait for the verdict.

mod agent;
mod director;
mod hosts;
mod port_worker;

use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use oxccl::tools::machine::Problem;
use oxccl_harness::job::{Coordinator, Job, JobSpec};
use oxccl_harness::launcher::Launcher;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::agent::{Agent, Identity, Request};
use self::director::Director;
pub use self::port_worker::serve_ports;
use super::options::DoctorOptions;
use super::privacy::Mask;
use super::report::Report;
use crate::bench::{Launched, RENDEZVOUS_ADVICE};
use crate::terminal::show_progress;

/// Launchers end a job when any rank fails, so rank 0 gets this long to print first.
const TIME_TO_PRINT: Duration = Duration::from_secs(3);
const LOCAL_ADVICE: &str = "To test only this host, use --local.";

/// On rank 0, `present` prints the report and says whether it passes. All ranks return that.
pub fn run(
    options: &DoctorOptions,
    launched: &Launched,
    present: impl FnOnce(Report, Mask) -> Result<bool>,
) -> Result<bool> {
    let address = launched.address(options.rendezvous.as_deref());
    let address = address.map_err(|error| anyhow::anyhow!("{error}. {LOCAL_ADVICE}"))?;
    let name = format!("doctor/{:016x}", launched.identity());
    let spec = JobSpec { size: launched.size, address, name };
    if launched.rank > 0 {
        let job = join(&spec, launched.rank, options).inspect_err(|_| thread::sleep(TIME_TO_PRINT));
        let job =
            job.map_err(|error| anyhow::anyhow!("{error}\n{RENDEZVOUS_ADVICE} {LOCAL_ADVICE}"))?;
        return follow(job, options).inspect_err(|_| thread::sleep(TIME_TO_PRINT));
    }
    let mut mask = Mask::of_this_host();
    let met = spec.address.rsplit_once(':').map(|(host, _)| host);
    // An address is masked by its kind.
    met.filter(|host| host.parse::<std::net::Ipv4Addr>().is_err()).inspect(|it| mask.add(it, ""));
    show_progress("waiting for the other ranks");
    let started =
        coordinate(&spec, options).and_then(|ended| Ok((ended, join(&spec, 0, options)?)));
    let (ended, job) = match started {
        Ok(started) => started,
        Err(error) => {
            show_progress("");
            let (mut report, remedy) = (Report::new(), [RENDEZVOUS_ADVICE, LOCAL_ADVICE].join(" "));
            report.machine.problems.push(Problem::error("job", format!("{error:#}"), remedy));
            return present(report, mask);
        }
    };
    let report = Director::run(&job, options, &mut mask);
    let passed = present(report, mask);
    // If the job has failed, the others know that already.
    let verdict = Request::Finish { passed: matches!(passed, Ok(true)) };
    _ = (1..job.size())
        .try_for_each(|rank| job.send_to(rank, &verdict))
        .and_then(|()| job.finish());
    _ = ended.recv_timeout(TIME_TO_PRINT);
    passed
}

/// Relays the ranks' messages on a thread, whose end closes the channel.
fn coordinate(spec: &JobSpec, options: &DoctorOptions) -> Result<Receiver<()>> {
    // Each rank takes two descriptors.
    let maximum = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let (coordinator, spec) = (Coordinator::at(&spec.address)?, spec.clone());
    let ((running, ended), patience) = (mpsc::channel(), options.patience());
    thread::Builder::new().spawn(move || {
        // The ranks hear of a failure from the coordinator itself.
        _ = coordinator.serve(&spec, &mut Launcher::default(), patience, |_| Ok(()));
        drop(running);
    })?;
    Ok(ended)
}

fn join(spec: &JobSpec, rank: usize, options: &DoctorOptions) -> Result<Job> {
    let job = Job::join(spec.clone(), rank, options.patience())?;
    job.barrier()?;
    Ok(job)
}

fn follow(job: Job, options: &DoctorOptions) -> Result<bool> {
    job.send_to(0, &Identity::own())?;
    let mut agent = Agent::new(options);
    loop {
        let (_, request) = job.receive(Duration::MAX)?.context("rank 0 has gone silent")?;
        if let Request::Finish { passed } = request {
            // Rank 0 may have left already, which takes nothing from its verdict.
            _ = job.finish();
            return Ok(passed);
        }
        job.send_to(0, &agent.answer(&request))?;
    }
}
