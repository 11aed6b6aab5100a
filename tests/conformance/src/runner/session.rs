//! One set of rank processes, which runs tests until one fails.

use std::fs;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Result, anyhow};
use oxccl_harness::Error;
use oxccl_harness::job::Coordinator;
use oxccl_harness::launcher::Launcher;
use oxccl_harness::runtime::Backend;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::catalog::{Layout, Settings, Test};
use crate::options::Options;

/// Tells a rank process the names of its tests, with spaces between.
pub const TESTS_VARIABLE: &str = "CONFORMANCE_TESTS";
/// How long ranks get to abort their communicators and exit, before they are killed.
pub const TIME_TO_EXIT: Duration = Duration::from_secs(15);
/// How long to listen, after one rank has hung, for where the others are.
const TIME_FOR_OTHER_HANGS: Duration = Duration::from_secs(1);
const OUTPUT_LINES_SHOWN: usize = 16;

/// What rank processes tell their leader.
#[derive(Serialize, Deserialize)]
pub enum RankReport {
    /// Every rank has passed the current test.
    Passed,
    Failed(String),
    Hung(String),
}

type Verdict = Result<(), String>;

pub struct Session {
    verdicts: mpsc::Receiver<Verdict>,
    remaining: usize,
}

impl Session {
    pub fn start(tests: &[&Test], options: &Options, backend: Backend) -> Self {
        let names: Vec<&str> = tests.iter().map(|test| test.name.as_str()).collect();
        let mut settings = environment(tests[0], options, backend);
        settings.push((TESTS_VARIABLE, names.join(" ")));
        let plan = Plan {
            processes: tests.iter().map(|test| test.processes()).max().unwrap_or(1),
            tests: tests.len(),
            settings,
            last_rank_settings: tests[0].last_rank_settings.clone(),
            hosts: tests[0].hosts.clone(),
            capture_output: !options.libtest.nocapture,
            case_deadline: options.case_deadline(backend != Backend::Host),
        };
        let (deliver, verdicts) = mpsc::channel();
        thread::spawn(move || {
            let last = plan.run(&deliver).map_err(|error| format!("{error:#}"));
            _ = deliver.send(last);
        });
        Self { verdicts, remaining: tests.len() }
    }

    /// After a failure, or the last test, the processes are gone.
    pub fn next_verdict(&mut self) -> Verdict {
        self.remaining -= 1;
        self.verdicts.recv().unwrap_or_else(|_| Err("the runner lost its rank processes".into()))
    }

    pub fn has_more(&self) -> bool {
        self.remaining > 0
    }
}

fn environment(test: &Test, options: &Options, backend: Backend) -> Settings {
    let mut defaults = vec![("OXCCL_BACKEND", backend.name())];
    // Many tests fail a communicator on purpose.
    defaults.push(("OXCCL_RECORD_DIR", "none"));
    if !options.namespaces {
        // Every rank is on this machine, so nothing need show on its network.
        defaults.push(("NCCL_SOCKET_IFNAME", "lo"));
    }
    if backend == Backend::Cuda && test.layout != Layout::Processes {
        // Each rank needs a hardware queue, and loading a kernel late waits for those that spin.
        defaults.extend([("CUDA_DEVICE_MAX_CONNECTIONS", "32"), ("CUDA_MODULE_LOADING", "EAGER")]);
    }
    if options.control {
        // The blocks of all ranks must fit on a shared GPU at once.
        defaults.extend([("NCCL_MULTI_RANK_GPU_ENABLE", "1"), ("NCCL_MAX_CTAS", "4")]);
    }
    let unset = defaults.into_iter().filter(|(name, _)| env::var_os(name).is_none());
    unset.map(|(name, value)| (name, value.to_owned())).chain(test.settings.clone()).collect()
}

struct Plan {
    processes: usize,
    tests: usize,
    settings: Settings,
    last_rank_settings: Settings,
    hosts: Vec<String>,
    capture_output: bool,
    case_deadline: Duration,
}

impl Plan {
    /// Delivers the verdicts but for the last, which it returns once the processes have exited.
    fn run(&self, deliver: &mpsc::Sender<Verdict>) -> Result<()> {
        let output = tempfile::Builder::new().append(true).tempfile()?;
        let mut launcher = Launcher::default();
        let outcome = self.supervise(&mut launcher, &output, deliver);
        launcher.let_exit(TIME_TO_EXIT);
        outcome.map_err(|error| anyhow!("{error:#}{}", last_lines(&output)))
    }

    fn supervise(
        &self,
        launcher: &mut Launcher,
        output: &NamedTempFile,
        deliver: &mpsc::Sender<Verdict>,
    ) -> Result<()> {
        let coordinator = Coordinator::local()?;
        let job = coordinator.job("conformance", self.processes);
        for rank in 0..job.size {
            let (stdout, stderr) = (output.as_file().try_clone()?, output.as_file().try_clone()?);
            launcher.spawn(rank, |command| {
                job.pass_to(command).args(env::args_os().skip(1)).envs(self.settings.clone());
                command.envs(self.hosts.get(rank).map(|host| ("NCCL_HOSTID", host)));
                if rank == job.size - 1 {
                    command.envs(self.last_rank_settings.clone());
                }
                if self.capture_output {
                    command.stdout(stdout).stderr(stderr);
                }
            })?;
        }

        // Ranks keep their own deadlines. This one is for a process that has stopped altogether.
        let test_deadline = 20 * self.case_deadline;
        let (mut passed, mut last_report) = (0, Instant::now());
        let mut hangs: Vec<String> = Vec::new();
        coordinator.serve(&job, launcher, Duration::MAX, |report| {
            if let Some(report) = report {
                last_report = Instant::now();
                match report.decode()? {
                    RankReport::Passed if !hangs.is_empty() => {}
                    RankReport::Passed => {
                        passed += 1;
                        if passed < self.tests {
                            _ = deliver.send(Ok(()));
                        }
                    }
                    RankReport::Failed(report) => return Err(Error::Job(report)),
                    RankReport::Hung(report) => hangs.push(report),
                }
            }
            if !hangs.is_empty() && last_report.elapsed() > TIME_FOR_OTHER_HANGS {
                hangs.sort();
                return Err(Error::Job(hangs.join("\n")));
            }
            within(last_report, test_deadline, "the test did not end")
        })?;
        let finished = Instant::now();
        Ok(launcher
            .wait_while(|| within(finished, self.case_deadline, "the ranks did not exit"))?)
    }
}

fn within(start: Instant, limit: Duration, complaint: &str) -> Result<(), Error> {
    match start.elapsed() < limit {
        true => Ok(()),
        false => Err(Error::Job(format!("{complaint} within {} s", limit.as_secs()))),
    }
}

fn last_lines(output: &NamedTempFile) -> String {
    let bytes = fs::read(output.path()).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<&str> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    match &lines[lines.len().saturating_sub(OUTPUT_LINES_SHOWN)..] {
        [] => String::new(),
        last => {
            format!("\nThe processes' last output, with earlier tests':\n  {}", last.join("\n  "))
        }
    }
}
