//! A rank process: it runs its tests in turn, and leaves the GPU in good order if one fails.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, slice, thread};

use anyhow::{Context as _, Result};
use oxccl_harness::api::Api;
use oxccl_harness::job::Job;
use oxccl_harness::runtime::Runtime;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::session::{RankReport, TESTS_VARIABLE, TIME_TO_EXIT};
use crate::catalog::{Layout, Test};
use crate::fixture::{self, Context, Peers, Progress, ThreadExchange, Workspace};
use crate::options::Options;
use crate::suite;

const WATCH_PERIOD: Duration = Duration::from_millis(200);
/// How long aborted kernels get to stop, here and in the processes that map this one's memory.
const TIME_TO_STOP: Duration = Duration::from_millis(500);

/// The main function of a rank process. It returns only if every test passed on every rank.
pub fn work(job: Job, options: &Options) -> Result<()> {
    static FINISHED: AtomicBool = AtomicBool::new(false);
    keep_freed_memory();
    job.on_failure(|_| {
        if !FINISHED.load(Ordering::SeqCst) {
            abort_and_exit()
        }
    })?;
    let progress = Progress::default();
    let outcome = Worker::new(&job, options, &progress).and_then(|worker| worker.run_all());
    if let Err(error) = outcome {
        fail(&job, format!("{error:#}"));
    }
    FINISHED.store(true, Ordering::SeqCst);
    Ok(job.finish()?)
}

/// Every case makes and drops large vectors, and mapping them afresh takes a fifth of the time.
fn keep_freed_memory() {
    // SAFETY: the calls take no pointer, and only tune the allocator.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 128 << 20);
    }
}

/// Moves this thread and those that it will start. The connection to the leader stays as it is.
fn enter_network_namespace(name: &str) -> Result<()> {
    let enter = || {
        let namespace = File::open(Path::new("/run/netns").join(name))?;
        anyhow::Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
    };
    enter().with_context(|| format!("cannot enter the network namespace {name}"))
}

/// Reports a failure. The leader then ends the job, and so this process.
fn fail(job: &Job, report: String) -> ! {
    _ = job.report(&RankReport::Failed(report));
    loop {
        thread::park();
    }
}

/// A process that ends while its kernels run can take the whole MPS server with it.
fn abort_and_exit() -> ! {
    // SAFETY: the call runs no handler, so other threads may be anywhere.
    let exit = || unsafe { libc::_exit(1) };
    thread::spawn(move || {
        thread::sleep(TIME_TO_EXIT * 2 / 3);
        exit();
    });
    fixture::abort_all();
    thread::sleep(TIME_TO_STOP);
    exit()
}

struct Worker<'a> {
    job: &'a Job,
    options: &'a Options,
    progress: &'a Progress,
    api: &'static Api,
    runtime: Runtime,
}

impl<'a> Worker<'a> {
    fn new(job: &'a Job, options: &'a Options, progress: &'a Progress) -> Result<Self> {
        if options.namespaces {
            enter_network_namespace(&env::var("NCCL_HOSTID")?)?;
        }
        let runtime = Runtime::detect()?;
        static API: OnceLock<Api> = OnceLock::new();
        // SAFETY: the user vouches for the library.
        let opened = unsafe { Api::open(&options.library) }?;
        let api = API.get_or_init(|| opened);
        Ok(Self { job, options, progress, api, runtime })
    }

    fn run_all(&self) -> Result<()> {
        let catalog = suite::tests(self.options, &self.runtime);
        let find = |name| catalog.iter().find(|test| test.name == name).context("unknown test");
        let names = env::var(TESTS_VARIABLE)?;
        let tests: Vec<&Test> = names.split(' ').map(find).collect::<Result<_>>()?;

        let own_ranks = match tests[0].layout {
            Layout::Processes => self.job.rank()..self.job.rank() + 1,
            _ => 0..tests.iter().map(|test| test.ranks).max().unwrap_or(1),
        };
        let workspaces = own_ranks.map(|rank| Workspace::new(&self.runtime, rank));
        let mut workspaces: Vec<Workspace> = workspaces.collect::<Result<_>>()?;
        self.job.barrier()?;

        tests.into_iter().try_for_each(|test| {
            thread::scope(|scope| {
                let (_keep_watching, stopped) = mpsc::channel::<()>();
                scope.spawn(move || self.watch(test, &stopped));
                self.run(test, &mut workspaces)
            })
        })
    }

    fn watch(&self, test: &Test, stopped: &mpsc::Receiver<()>) {
        let deadline = self.options.case_deadline(self.runtime.is_gpu()) * test.slowness;
        while stopped.recv_timeout(WATCH_PERIOD) == Err(RecvTimeoutError::Timeout) {
            if let Some(report) = self.progress.overdue(deadline) {
                _ = self.job.report(&RankReport::Hung(report));
                return;
            }
        }
    }

    fn run(&self, test: &Test, workspaces: &mut [Workspace]) -> Result<()> {
        match test.layout {
            Layout::Processes if self.job.rank() >= test.ranks => {}
            Layout::Processes => self.drive(test, workspaces, Peers::Processes(self.job)),
            Layout::OneThread => self.drive(test, &workspaces[..test.ranks], Peers::Nobody),
            Layout::Threads => {
                let peers = Peers::Threads(&ThreadExchange::new(test.ranks));
                thread::scope(|scope| {
                    for workspace in &mut workspaces[..test.ranks] {
                        scope.spawn(move || self.drive(test, slice::from_ref(workspace), peers));
                    }
                });
            }
        }
        self.progress.clear();
        self.wait_for_all()?;

        let process = format!("process {}", self.job.rank());
        self.progress.enter(&process, "destroying the test's communicators".into());
        fixture::destroy_all()?;
        self.progress.clear();
        self.wait_for_all()?;
        if self.job.rank() == 0 {
            self.job.report(&RankReport::Passed)?;
        }
        // No rank may report on the next test before this verdict is in.
        self.wait_for_all()
    }

    fn drive(&self, test: &Test, workspaces: &[Workspace], peers: Peers) {
        let Self { api, options, progress, ref runtime, .. } = *self;
        let ranks = test.ranks;
        let cx = Context { api, runtime, options, test, ranks, workspaces, peers, progress };
        if let Err(report) = cx.attempt(test.body) {
            fail(self.job, report);
        }
    }

    /// Takes part in the barriers of the ranks that are still in the test, until none is.
    fn wait_for_all(&self) -> Result<()> {
        while self.job.all_gather(&None::<Vec<u8>>)?.iter().any(Option::is_some) {}
        Ok(())
    }
}
