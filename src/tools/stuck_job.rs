//! The flight records that `oxccl run` writes when SIGTERM ends a stuck job.
//!
//! The signal often reaches all of a job's processes at once, and then it is too late to ask them.
//! So they are asked while they are stuck, and the answers are kept in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::status::{live, longest_wait};
use crate::health::record::FlightRecord;
use crate::health::snapshot::SUSPECT;
use crate::health::status_endpoint::StatusRequest;
pub use crate::settings::RunReport;

/// A process that has not said for this long that it is stuck is so no more.
const QUIET: Duration = Duration::from_secs(3);
const REFRESH_PERIOD: Duration = Duration::from_secs(5);
/// Any process of the host may send to the socket.
const MOST_PROCESSES: usize = 256;

struct StuckProcess {
    heard_at: Instant,
    asked_at: Option<Instant>,
    /// Of the communicators in which it is stuck.
    records: Vec<FlightRecord>,
}

#[derive(Default)]
pub struct StuckJob(BTreeMap<u32, StuckProcess>);

impl StuckJob {
    /// The process says that it is stuck.
    pub fn note(&mut self, pid: u32) {
        self.0.retain(|_, process| process.heard_at.elapsed() < QUIET);
        if self.0.len() < MOST_PROCESSES || self.0.contains_key(&pid) {
            let heard_at = Instant::now();
            let new = StuckProcess { heard_at, asked_at: None, records: Vec::new() };
            self.0.entry(pid).or_insert(new).heard_at = heard_at;
        }
    }

    /// Asks the processes whose records are old.
    pub fn refresh(&mut self) {
        self.ask(REFRESH_PERIOD);
    }

    fn ask(&mut self, oldest: Duration) {
        let is_old = |it: &StuckProcess| it.asked_at.is_none_or(|at| at.elapsed() >= oldest);
        let due = self.0.iter_mut().filter(|(_, process)| is_old(process));
        let pids = Vec::from_iter(due.map(|(&pid, process)| {
            process.asked_at = Some(Instant::now());
            pid
        }));
        if pids.is_empty() {
            return;
        }
        let request = StatusRequest { alone: true, with_history: true, host_only: true };
        let mut fresh = BTreeMap::<u32, Vec<_>>::new();
        for record in live::ask(&pids, request).unwrap_or_default().records {
            let Some(own) = record.snapshots.iter().find(|it| it.rank() == record.rank) else {
                continue;
            };
            // Once the signal has ended a peer, the older record says more.
            if record.snapshots.iter().all(|rank| !rank.has_left() || rank.has_finished()) {
                let (pid, is_stuck) = (own.who.pid, longest_wait(own) >= Some(SUSPECT));
                fresh.entry(pid).or_default().extend(is_stuck.then_some(record));
            }
        }
        for (pid, records) in fresh {
            self.0.entry(pid).and_modify(|process| process.records = records);
        }
    }

    /// Writes the records of the ranks that wait, each where its process would. Returns the folders,
    /// and why any could not be written.
    pub fn save(&mut self) -> (BTreeSet<PathBuf>, BTreeSet<String>) {
        self.0.retain(|_, process| process.heard_at.elapsed() < QUIET);
        self.ask(Duration::ZERO);
        let (mut folders, mut failures) = (BTreeSet::new(), BTreeSet::new());
        for mut record in self.0.values_mut().flat_map(|process| process.records.drain(..)) {
            let Some(root) = record.record_dir.take().map(PathBuf::from) else { continue };
            match record.save_as(&root, "sigterm") {
                Ok(folder) => folders.insert(folder),
                Err(cause) => failures
                    .insert(format!("cannot write a flight record in {}: {cause}", root.display())),
            };
        }
        (folders, failures)
    }
}
