//! Chooses the tests, hands them to sets of rank processes, and prints the results.

mod session;
mod worker;

use std::collections::VecDeque;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use libtest_mimic::{Completion, Failed, Trial};
use oxccl_harness::runtime::{Backend, Runtime};
use rustix_futex_sync::Mutex;

use self::session::Session;
pub use self::worker::work;
use crate::catalog::Test;
use crate::options::Options;
use crate::suite;

/// The main function of the process that the user started.
pub fn lead(options: Options) -> Result<ExitCode> {
    let runtime = Runtime::detect()?;
    let backend = runtime.backend();
    let mut arguments = options.libtest.clone();
    // Tests share processes, and each keeps every core or the whole GPU busy.
    arguments.test_threads = Some(1);

    let tests = in_running_order(suite::tests(&options, &runtime));
    let options = Arc::new(options);
    let runner = Runner { options, backend, queue: VecDeque::new(), session: None, failures: 0 };
    let runner = Arc::new(Mutex::new(runner));
    let mut trials = Vec::new();
    for test in tests {
        let (runner_handle, skip_reason) = (runner.clone(), test.skip_reason);
        let trial = Trial::ignorable_test(&test.name, move || match skip_reason {
            Some(reason) => Ok(Completion::ignored_with(reason)),
            None => runner_handle.lock().next_result(),
        });
        if skip_reason.is_none()
            && !arguments.is_filtered_out(&trial)
            && !arguments.is_ignored(&trial)
        {
            runner.lock().queue.push_back(test);
        }
        trials.push(trial);
    }
    Ok(libtest_mimic::run(&arguments, trials).exit_code())
}

/// Brings together the tests that can share processes.
fn in_running_order(tests: Vec<Test>) -> Vec<Test> {
    let mut runs: Vec<Vec<Test>> = Vec::new();
    for test in tests {
        match runs.iter_mut().find(|run| run[0].shares_processes_with(&test)) {
            Some(run) => run.push(test),
            None => runs.push(vec![test]),
        }
    }
    runs.into_iter().flatten().collect()
}

struct Runner {
    options: Arc<Options>,
    backend: Backend,
    /// The tests whose results are still to be asked for, in that order.
    queue: VecDeque<Test>,
    session: Option<Session>,
    failures: usize,
}

impl Runner {
    fn next_result(&mut self) -> Result<Completion, Failed> {
        if self.failures >= self.options.max_failures.max(1) {
            return Ok(Completion::ignored_with("--max-failures was reached"));
        }
        let test = self.queue.pop_front().ok_or("more tests ran than were planned")?;
        let mut session = self.session.take().unwrap_or_else(|| {
            let sharers = self.queue.iter().take_while(|next| test.shares_processes_with(next));
            let tests: Vec<&Test> = [&test].into_iter().chain(sharers).collect();
            Session::start(&tests, &self.options, self.backend)
        });
        if let Err(report) = session.next_verdict() {
            self.failures += 1;
            return Err(
                format!("{}\nTo repeat it: {}", report.trim_end(), self.command(&test)).into()
            );
        }
        self.session = session.has_more().then_some(session);
        Ok(Completion::Completed)
    }

    fn command(&self, test: &Test) -> String {
        let Options { library, ranks, seed, control, hosts, namespaces, .. } = &*self.options;
        let ranks = ranks.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        let ranks = if ranks.is_empty() { ranks } else { format!(" --ranks {ranks}") };
        let hosts = hosts.as_ref().map_or(String::new(), |hosts| format!(" --hosts {hosts}"));
        let namespaces = if *namespaces { " --namespaces" } else { "" };
        let control = if *control { " --control" } else { "" };
        let (library, name) = (library.display(), &test.name);
        format!(
            "oxccl-conformance --library {library}{ranks}{hosts}{namespaces}{control} \
             --seed {seed} --exact {name}"
        )
    }
}
