//! Kills, pauses and cuts off a rank at a seeded point of a job's life, and judges how all end.

mod network;
mod plan;
mod worker;

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use libtest_mimic::Trial;
use oxccl_harness::api::ResultCode;
use oxccl_harness::launcher::Launcher;
use rustix::process::Signal;
use tempfile::TempDir;

use self::network::Network;
use self::plan::{Ending, Fault, Plan, Step};
pub use self::worker::work_if_asked;
use self::worker::{RUN_VARIABLE, RankError, RunSpec};
use crate::rank::{all_logs, isolate, pause};

/// A run that lasts longer has hung.
const PATIENCE: Duration = Duration::from_secs(45);

/// Runs by their fault, the part of the job that it was aimed at, and how they ended.
static TALLY: Mutex<BTreeMap<[&str; 3], usize>> = Mutex::new(BTreeMap::new());

pub fn trials() -> Result<Vec<Trial>> {
    let seeds = env::var("OXCCL_TEST_SEEDS").unwrap_or_else(|_| "0..48".into());
    let (first, end) = seeds.split_once("..").context("OXCCL_TEST_SEEDS must be FIRST..END")?;
    let trial = |seed| {
        let name = format!("chaos::seed_{seed:04}::{}", Plan::of(seed).fault.name());
        Trial::test(name, move || try_seed(seed).map_err(|error| format!("{error:#}").into()))
    };
    Ok((first.parse()?..end.parse()?).map(trial).collect())
}

pub fn print_tally() {
    for ([fault, phase, outcome], runs) in &*TALLY.lock().unwrap() {
        println!("{runs:5}  {fault:6} in {phase:8}  {outcome}");
    }
}

fn try_seed(seed: u64) -> Result<()> {
    let plan = Plan::of(seed);
    let network = plan.fault.needs_namespaces().then(Network::new).transpose()?;
    let (launcher, folder) = (Launcher::default(), TempDir::new()?);
    let mut run = Run { launcher, pids: Vec::new(), plan, network, folder };
    (0..run.plan.ranks()).try_for_each(|rank| run.start(seed, rank))?;
    let outcome = run.supervise().and_then(|(had_fault, ends)| run.judge(had_fault, &ends));
    let (pids, logs) = (&run.pids, all_logs(run.folder.path(), run.plan.ranks()));
    let outcome = outcome.map_err(|e| anyhow!("{e:#}\n  {:?}\n  pids {pids:?}{logs}", run.plan))?;
    let phase = match run.plan.steps[run.plan.step] {
        Step::Init => "init",
        Step::End => "teardown",
        _ => "traffic",
    };
    *TALLY.lock().unwrap().entry([run.plan.fault.name(), phase, outcome]).or_default() += 1;
    Ok(())
}

struct Run {
    /// First, so that the ranks are gone before their folder is removed.
    launcher: Launcher,
    pids: Vec<u32>,
    plan: Plan,
    network: Option<Network>,
    folder: TempDir,
}

impl Run {
    fn start(&mut self, seed: u64, rank: usize) -> Result<()> {
        let (plan, folder, has_timeout) = (&self.plan, self.folder.path(), self.has_timeout());
        let spec = serde_json::to_string(&RunSpec { seed, folder: folder.into() })?;
        let is_brief = matches!(plan.fault, Fault::Outage(_));
        self.launcher.spawn(rank, |command| {
            isolate(command, folder, rank);
            command
                .env(RUN_VARIABLE, spec)
                .env("NCCL_HOSTID", format!("host{}", plan.hosts[rank]))
                .env("NCCL_BUFFSIZE", plan.fifo_bytes.to_string())
                .env("NCCL_PROTO", plan.protocols)
                .env("OXCCL_HOST_TIMEOUT", if is_brief { "20" } else { "2" })
                .env("OXCCL_STALL_WARNING", "20")
                .envs(has_timeout.then_some(("OXCCL_TIMEOUT", "6")))
                .stdin(Stdio::piped());
            if let Some(network) = &self.network {
                command.env("NCCL_SOCKET_IFNAME", network::INTERFACE);
                network.put_on_side(plan.is_with_victim(rank).into(), command);
            }
        })?;
        self.pids.push(self.launcher.pid(rank)?);
        Ok(())
    }

    /// A rank that is lost before any other has heard of it cannot be told from a late one.
    fn has_timeout(&self) -> bool {
        self.plan.step == 0 && self.plan.fault.is_lasting()
    }

    /// Waits for all ranks to end. Also tells whether the victim was stopped before that.
    fn supervise(&mut self) -> Result<(bool, Vec<ExitStatus>)> {
        let (start, mut was_stopped) = (Instant::now(), false);
        loop {
            let end = |rank| self.launcher.wait_for(rank, Duration::ZERO);
            let ends = (0..self.plan.ranks()).map(end).collect::<Result<Vec<_>, _>>()?;
            let running: Vec<_> = (0..ends.len()).filter(|&rank| ends[rank].is_none()).collect();
            if running.is_empty() {
                return Ok((was_stopped, ends.into_iter().flatten().collect()));
            }
            if start.elapsed() > PATIENCE {
                let step = |&rank: &usize| worker::step_of(self.folder.path(), rank);
                bail!(
                    "ranks {running:?} hung, at steps {:?}",
                    Vec::from_iter(running.iter().map(step))
                );
            }
            if !was_stopped && running.contains(&self.plan.victim) && self.is_victim_stopped() {
                was_stopped = true;
                self.inject_fault()?;
            }
            pause(10 + start.elapsed().as_millis() as u64 / 50);
        }
    }

    fn is_victim_stopped(&self) -> bool {
        let pid = self.pids[self.plan.victim];
        fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.contains(") T "))
    }

    fn inject_fault(&self) -> Result<()> {
        if let Fault::Pause(length) = self.plan.fault {
            thread::sleep(length);
        }
        self.network.iter().try_for_each(Network::cut)?;
        self.launcher.signal(self.plan.victim, Signal::CONT)?;
        if let (Fault::Outage(length), Some(network)) = (self.plan.fault, &self.network) {
            thread::sleep(length);
            network.reconnect()?;
        }
        Ok(())
    }

    fn judge(&self, was_stopped: bool, ends: &[ExitStatus]) -> Result<&'static str> {
        let plan = &self.plan;
        let was_killed =
            plan.fault == Fault::Kill && ends[plan.victim].signal() == Some(libc::SIGKILL);
        let mut failures = Vec::new();
        for rank in (0..plan.ranks()).filter(|&rank| !was_killed || rank != plan.victim) {
            ensure!(ends[rank].success(), "rank {rank} ended with {}", ends[rank]);
            let errors = RankError::all_of(self.folder.path(), rank);
            for failure in &errors {
                ensure!(plan.fault.is_lasting(), "rank {rank} must not fail, but has {failure:?}");
                let is_named = failure.code == ResultCode::REMOTE_ERROR.0
                    && (0..plan.ranks()).any(|other| self.names(failure, other));
                ensure!(is_named, "rank {rank} does not blame a rank: {failure:?}");
            }
            failures.extend(errors.into_iter().next().map(|first| (rank, first)));
        }
        let had_fault = was_killed || was_stopped;
        let names_culprit = |(rank, failure): &(usize, RankError)| {
            let is_culprit = |&other: &usize| match plan.fault {
                Fault::Cut => plan.is_with_victim(other) != plan.is_with_victim(*rank),
                _ => other == plan.victim,
            };
            (0..plan.ranks()).filter(is_culprit).any(|other| self.names(failure, other))
        };
        let says = |word| failures.iter().any(|(_, failure)| failure.message.contains(word));
        Ok(match () {
            () if failures.is_empty() && had_fault => "right data",
            () if failures.is_empty() => "right data, and over before the fault",
            () if had_fault && failures.iter().any(names_culprit) => match says("OXCCL_TIMEOUT") {
                true => "the culprit named, at the timeout",
                false => "the culprit named",
            },
            () if plan.endings.contains(&Ending::Abort) && says("aborted") => "an abort named",
            () => bail!("nobody names the culprit: {failures:?}"),
        })
    }

    /// By its pid, as a split numbers ranks anew. While ranks meet, a pid may not be known yet.
    fn names(&self, failure: &RankError, rank: usize) -> bool {
        let message = &failure.message;
        if message.contains(&format!("pid {} ", self.pids[rank])) {
            return true;
        }
        let is_meeting = matches!(self.plan.steps[failure.step], Step::Init | Step::Split(_));
        let is_maker = rank == 0 && message.contains("the process that made the unique id");
        is_meeting && (is_maker || blamed(message).contains(&rank))
    }
}

/// The ranks in a message, apart from the one that speaks or waits.
fn blamed(message: &str) -> Vec<usize> {
    let start = message.find(" for rank").or(message.find(": ")).unwrap_or(0);
    let range = |word: &str| {
        let (first, last) = word.split_once('-').unwrap_or((word, word));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    let lists = message[start..].split("rank").skip(1).flat_map(|rest| {
        let words = rest.trim_start_matches('s').split([' ', ',', ':']);
        words.filter(|word| !["", "and"].contains(word)).map_while(range)
    });
    lists.flatten().collect()
}
