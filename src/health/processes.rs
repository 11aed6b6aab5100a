//! Which process each rank is: its job rank, pid and host.

use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use super::snapshot::RankId;
use crate::os::{self, PerProcess};
use crate::settings::Settings;

static JOB_RANK: PerProcess<OnceLock<usize>> = PerProcess::new();

/// The first call settles the process's job rank. A launcher of fewer tasks than `ranks` has not
/// started each rank, so its numbers would not tell them apart.
pub fn note_joining(rank: usize, ranks: usize, settings: &Settings) {
    let launchers = settings.launchers.iter().find(|launcher| launcher.tasks >= ranks);
    JOB_RANK.get().get_or_init(|| launchers.map_or(rank, |launcher| launcher.task));
}

/// A rank's process, in any communicator.
#[derive(Serialize, Deserialize)]
pub(super) struct ProcessInfo {
    job_rank: Option<usize>,
    pid: u32,
    host: String,
}

impl ProcessInfo {
    pub fn own(settings: &Settings) -> Self {
        let host = match &settings.host_id {
            Some(id) => format!("{}/{id}", os::host_name()),
            None => os::host_name(),
        };
        Self { job_rank: JOB_RANK.get().get().copied(), pid: std::process::id(), host }
    }
}

/// Each rank's job rank, pid and host. Neighbours share the host's name.
pub(super) struct ProcessTable(Vec<(Option<u32>, u32, Arc<str>)>);

impl ProcessTable {
    pub fn new(ranks: Vec<ProcessInfo>) -> Self {
        let mut latest: Arc<str> = "".into();
        let share = |ProcessInfo { job_rank, pid, host }| {
            if *latest != *host {
                latest = host.into();
            }
            (job_rank.map(|rank| rank as u32), pid, latest.clone())
        };
        Self(ranks.into_iter().map(share).collect())
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn who(&self, rank: usize) -> RankId {
        let (job_rank, pid, host) = &self.0[rank];
        let job_rank = job_rank.map(|rank| rank as usize);
        RankId { rank, job_rank, host: host.to_string(), pid: *pid }
    }
}
