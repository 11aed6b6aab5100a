//! Where `oxccl status` asks a process about its communicators.
//!
//! The status endpoint is one `memfd` in each process. The command opens it through `/proc/PID/fd`,
//! which the kernel allows only to the same user, so there is no socket to guard and no file to
//! leave behind.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::Health;
use super::monitor::RankMonitor;
use super::record::{self, FlightRecord};
use super::snapshot::Snapshot;
use crate::error::Result;
use crate::os::{Mapping, SharedFile};

/// The `memfd`'s name. It is fixed, since the command and the library may be of different builds.
pub const NAME: &str = "oxccl-desk";
/// A survey that some ranks do not answer ends after this.
pub const LONGEST_SURVEY_MS: u64 = 5000;

const VERSION: usize = 0;
const PID: usize = 1;
const IDLE: usize = 2;
/// The command raises this. The watchdog copies it to `TAKEN`, and when done to `ANSWERED`.
const ASKED: usize = 3;
const TAKEN: usize = 4;
const ANSWERED: usize = 5;
const LENGTH: usize = 6;
/// Whether the command asks only some processes.
const ALONE: usize = 7;
const BODY_AT: u64 = 64;

pub(super) struct StatusEndpoint {
    file: SharedFile,
    head: Mapping,
    /// While a question is open: since when, and the ranks that make surveys for it.
    open: Option<(u64, Vec<(u64, usize)>)>,
}

impl StatusEndpoint {
    pub fn open() -> Result<Self> {
        let file = SharedFile::new(NAME, BODY_AT)?;
        let endpoint = Self { head: file.map(0, BODY_AT)?, file, open: None };
        endpoint.word(PID).store(std::process::id().into(), Release);
        endpoint.word(VERSION).store(record::VERSION.into(), Release);
        Ok(endpoint)
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        &self.head.words()[index]
    }

    /// A watchdog with no communicator sleeps, and answers nobody.
    pub fn set_idle(&self, is_idle: bool) {
        self.word(IDLE).store(is_idle.into(), Release);
    }

    pub fn poll(&mut self, ranks: &mut [(Arc<Health>, &mut RankMonitor)], now: u64) {
        let key = |health: &Health| (health.name, health.rank);
        let asked = self.word(ASKED).load(Acquire);
        if self.word(TAKEN).swap(asked, Release) != asked {
            let mut surveyors = Vec::new();
            let alone = self.word(ALONE).load(Acquire) != 0;
            for (health, monitor) in ranks.iter_mut().filter(|rank| is_surveyor(&rank.0, alone)) {
                monitor.relay.survey(health, now);
                surveyors.push(key(health));
            }
            self.open = Some((now, surveyors));
        }
        let Some((since, surveyors)) = &self.open else { return };
        let is_surveying = |(health, monitor): &(Arc<Health>, &mut RankMonitor)| {
            surveyors.contains(&key(health)) && monitor.relay.surveyed.len() < health.ranks()
        };
        if now - since < LONGEST_SURVEY_MS && ranks.iter().any(is_surveying) {
            return;
        }
        let open = ranks.iter_mut().filter(|(health, _)| !health.own.is_closed());
        let records = open.map(|(health, monitor)| {
            let mut known = std::mem::take(&mut monitor.relay.surveyed);
            known.extend(health.host_snapshots().into_iter().map(|(rank, s)| (rank, s.brief())));
            FlightRecord::new(health, None, known)
        });
        self.open = None;
        self.answer(asked, &records.collect::<Vec<_>>());
    }

    fn answer(&self, question: u64, records: &[FlightRecord]) {
        self.word(ANSWERED).store(0, Release);
        let body = serde_json::to_vec(records).unwrap_or_default();
        let length = rustix::io::pwrite(&self.file.0, &body, BODY_AT).unwrap_or(0);
        self.word(LENGTH).store(length as u64, Release);
        self.word(ANSWERED).store(question, Release);
    }
}

/// Where all processes of a host are asked, one of them is enough to ask the remote ranks.
fn is_surveyor(health: &Health, alone: bool) -> bool {
    let is_able = |snapshot: &&Snapshot| !snapshot.closed && !snapshot.silent;
    let first_able = || health.host_snapshots().values().find(is_able).map(|able| able.rank());
    !health.is_all_local() && (alone || first_able() == Some(health.rank))
}

pub enum StatusReply {
    NotYet,
    Working,
    Done(Vec<FlightRecord>),
}

/// A question at another process's status endpoint.
pub struct StatusQuery {
    file: File,
    question: u64,
}

impl StatusQuery {
    /// `pid` is what the process calls itself. Gives `None` for a forked child's copy of the file.
    pub fn begin(path: &Path, pid: u32, alone: bool) -> io::Result<Option<Self>> {
        let file = File::options().read(true).write(true).open(path)?;
        let mut query = Self { file, question: 0 };
        if query.word(PID)? != u64::from(pid) {
            return Ok(None);
        }
        let version = query.word(VERSION)?;
        if version != u64::from(record::VERSION) {
            return Err(io::Error::other(format!(
                "it speaks version {version}, and this command {}; use the command that came with \
                 its library",
                record::VERSION
            )));
        }
        query.file.write_all_at(&u64::from(alone).to_ne_bytes(), 8 * ALONE as u64)?;
        query.question = query.word(ASKED)?.wrapping_add(1);
        query.file.write_all_at(&query.question.to_ne_bytes(), 8 * ASKED as u64)?;
        Ok(Some(query))
    }

    fn word(&self, index: usize) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.file.read_exact_at(&mut bytes, 8 * index as u64)?;
        Ok(u64::from_ne_bytes(bytes))
    }

    pub fn poll(&self) -> io::Result<StatusReply> {
        let answered = self.word(ANSWERED)?;
        if answered >= self.question {
            let room = self.file.metadata()?.len().saturating_sub(BODY_AT);
            let mut body = vec![0; self.word(LENGTH)?.min(room) as usize];
            self.file.read_exact_at(&mut body, BODY_AT)?;
            // Another command's answer may have come in between.
            if self.word(ANSWERED)? == answered {
                return Ok(StatusReply::Done(serde_json::from_slice(&body)?));
            }
        }
        Ok(match (self.word(IDLE)?, self.word(TAKEN)? >= self.question) {
            (0, false) => StatusReply::NotYet,
            (0, true) => StatusReply::Working,
            _ => StatusReply::Done(Vec::new()),
        })
    }
}
