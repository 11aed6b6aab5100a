//! How reports name ranks and communicators.

use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use super::Health;
use super::snapshot::{Identity, name_time};
use crate::os::{self, PerProcess};
use crate::settings::Settings;

const LONGEST_LABEL: usize = 64;

static JOB_RANK: PerProcess<OnceLock<usize>> = PerProcess::new();

/// The first call settles the process's job rank. A launcher of fewer tasks than `ranks` has not
/// started each rank, so its numbers would not tell them apart.
pub fn note_joining(rank: usize, ranks: usize, settings: &Settings) {
    let launchers = settings.launchers.iter().find(|launcher| launcher.tasks >= ranks);
    JOB_RANK.get().get_or_init(|| launchers.map_or(rank, |launcher| launcher.task));
}

/// A rank's process, in any communicator.
#[derive(Serialize, Deserialize)]
pub(super) struct Process {
    job_rank: Option<usize>,
    pid: u32,
    host: String,
}

impl Process {
    pub fn own(settings: &Settings) -> Self {
        let host = match &settings.host_id {
            Some(id) => format!("{}/{id}", os::host_name()),
            None => os::host_name(),
        };
        Self { job_rank: JOB_RANK.get().get().copied(), pid: std::process::id(), host }
    }
}

/// Each rank's job rank, pid and host. Neighbours share the host's name.
pub(super) struct Processes(Vec<(Option<u32>, u32, Arc<str>)>);

impl FromIterator<Process> for Processes {
    fn from_iter<T: IntoIterator<Item = Process>>(ranks: T) -> Self {
        let mut latest: Arc<str> = "".into();
        let share = |Process { job_rank, pid, host }| {
            if *latest != *host {
                latest = host.into();
            }
            (job_rank.map(|rank| rank as u32), pid, latest.clone())
        };
        Self(ranks.into_iter().map(share).collect())
    }
}

impl Processes {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn who(&self, rank: usize) -> Identity {
        let (job_rank, pid, host) = &self.0[rank];
        let job_rank = job_rank.map(|rank| rank as usize);
        Identity { rank, job_rank, host: host.to_string(), pid: *pid }
    }
}

/// `hash` is in hexadecimal. The label is the user's text, so it is quoted and escaped.
pub fn name_communicator(hash: &str, label: Option<&str>) -> String {
    label.map_or(hash.into(), |label| format!("{hash} {label:?}"))
}

impl Health {
    pub fn who(&self, rank: usize) -> Identity {
        self.processes.who(rank)
    }

    /// What the application calls the communicator.
    pub fn set_label(&self, label: &str) {
        self.label.get_or_init(|| label.chars().take(LONGEST_LABEL).collect());
    }

    pub(super) fn title(&self) -> String {
        let label = self.label.get().map(String::as_str);
        format!("communicator {}", name_communicator(&format!("{:#x}", self.name), label))
    }

    /// Says who this rank is, and who `parties` are, where `text` gives only their numbers.
    pub(super) fn with_names(&self, text: &str, parties: &[usize]) -> String {
        let others = parties.iter().filter(|&&rank| rank != self.rank);
        let (own, title) = (self.who(self.rank), self.title());
        format!("{text} [this is {own} of {title}{}]", self.unnamed(text, others, "; with "))
    }

    /// The same for a text that goes to other communicators.
    pub(super) fn for_other_communicators(&self, text: &str, parties: &[usize]) -> String {
        let names = self.unnamed(text, parties.iter(), "");
        let names = if names.is_empty() { names } else { format!(" [{names}]") };
        format!("in {}, {text}{names}", self.title())
    }

    fn unnamed<'a>(
        &self,
        text: &str,
        ranks: impl Iterator<Item = &'a usize>,
        opening: &str,
    ) -> String {
        let names =
            ranks.filter(|&&rank| rank < self.ranks()).map(|&rank| self.who(rank).to_string());
        let names: Vec<_> = names.filter(|name| !text.contains(name)).collect();
        if names.is_empty() { String::new() } else { format!("{opening}{}", names.join(" and ")) }
    }

    pub(super) fn name_stall(&self, lasted_ms: u64, diagnosis: &str) -> String {
        let (title, time) = (self.title(), name_time(lasted_ms));
        let context = match self.policy.timeout_ms {
            None => ". The job goes on waiting; OXCCL_TIMEOUT would make this an error",
            Some(_) => "",
        };
        let own = self.who(self.rank);
        format!("{title} has stalled for {time}: {diagnosis}{context} [seen by {own}]")
    }
}
