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
use super::patrol::RankMonitor;
use super::record::{self, Record};
use crate::error::Result;
use crate::os::{Mapping, SharedFile};

pub const NAME: &str = "oxccl-status endpoint";
/// A survey that some ranks do not answer ends after this.
pub const LONGEST_SURVEY_MS: u64 = 5000;

const VERSION: usize = 0;
const PID: usize = 1;
const IDLE: usize = 2;
/// A visitor raises this. The watchdog copies it to the next word, and when done to the one after.
const ASKED: usize = 3;
const TAKEN: usize = 4;
const ANSWERED: usize = 5;
const LENGTH: usize = 6;
/// Whether the visitor asks only some processes.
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
        let status_endpoint = Self { head: file.map(0, BODY_AT)?, file, open: None };
        status_endpoint.word(PID).store(std::process::id().into(), Release);
        status_endpoint.word(VERSION).store(record::VERSION.into(), Release);
        Ok(status_endpoint)
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        &self.head.words()[index]
    }

    /// A watchdog with no communicator sleeps, and answers nobody.
    pub fn set_idle(&self, is_idle: bool) {
        self.word(IDLE).store(is_idle.into(), Release);
    }

    pub fn attend(&mut self, ranks: &mut [(Arc<Health>, &mut RankMonitor)], now: u64) {
        let key = |health: &Health| (health.name, health.rank);
        let asked = self.word(ASKED).load(Acquire);
        if self.word(TAKEN).swap(asked, Release) != asked {
            let mut surveyors = Vec::new();
            let alone = self.word(ALONE).load(Acquire) != 0;
            for (health, patrol) in ranks.iter_mut().filter(|rank| is_surveyor(&rank.0, alone)) {
                patrol.errands.survey(health, now);
                surveyors.push(key(health));
            }
            self.open = Some((now, surveyors));
        }
        let Some((since, surveyors)) = &self.open else { return };
        let is_surveying = |(health, patrol): &(Arc<Health>, &mut RankMonitor)| {
            surveyors.contains(&key(health)) && patrol.errands.surveyed.len() < health.ranks()
        };
        if now - since < LONGEST_SURVEY_MS && ranks.iter().any(is_surveying) {
            return;
        }
        let open = ranks.iter_mut().filter(|(health, _)| !health.own.is_closed());
        let records = open.map(|(health, patrol)| {
            let mut known = std::mem::take(&mut patrol.errands.surveyed);
            known.extend(health.neighbourhood().into_iter().map(|(rank, s)| (rank, s.brief())));
            Record::new(health, None, known)
        });
        self.open = None;
        self.answer(asked, &records.collect::<Vec<_>>());
    }

    fn answer(&self, question: u64, records: &[Record]) {
        self.word(ANSWERED).store(0, Release);
        let body = serde_json::to_vec(records).unwrap_or_default();
        let length = rustix::io::pwrite(&self.file.0, &body, BODY_AT).unwrap_or(0);
        self.word(LENGTH).store(length as u64, Release);
        self.word(ANSWERED).store(question, Release);
    }
}

/// Where all processes of a host are asked, one of them is enough to ask the remote ranks.
fn is_surveyor(health: &Health, alone: bool) -> bool {
    let is_able = |snapshot: &&super::Snapshot| !snapshot.closed && !snapshot.silent;
    let first_able = || health.neighbourhood().values().find(is_able).map(|able| able.rank());
    !health.is_all_local() && (alone || first_able() == Some(health.rank))
}

pub enum Reply {
    NotYet,
    Working,
    Done(Vec<Record>),
}

/// A question at another process's status endpoint.
pub struct Visit {
    file: File,
    question: u64,
}

impl Visit {
    /// `pid` is what the process calls itself. Gives `None` for a forked child's copy of a status
    /// endpoint.
    pub fn begin(path: &Path, pid: u32, alone: bool) -> io::Result<Option<Self>> {
        let file = File::options().read(true).write(true).open(path)?;
        let mut visit = Self { file, question: 0 };
        if visit.word(PID)? != u64::from(pid) {
            return Ok(None);
        }
        let version = visit.word(VERSION)?;
        if version != u64::from(record::VERSION) {
            return Err(io::Error::other(format!(
                "it speaks version {version}, and this command {}; use the command that came with \
                 its library",
                record::VERSION
            )));
        }
        visit.file.write_all_at(&u64::from(alone).to_ne_bytes(), 8 * ALONE as u64)?;
        visit.question = visit.word(ASKED)?.wrapping_add(1);
        visit.file.write_all_at(&visit.question.to_ne_bytes(), 8 * ASKED as u64)?;
        Ok(Some(visit))
    }

    fn word(&self, index: usize) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.file.read_exact_at(&mut bytes, 8 * index as u64)?;
        Ok(u64::from_ne_bytes(bytes))
    }

    pub fn poll(&self) -> io::Result<Reply> {
        let answered = self.word(ANSWERED)?;
        if answered >= self.question {
            let room = self.file.metadata()?.len().saturating_sub(BODY_AT);
            let mut body = vec![0; self.word(LENGTH)?.min(room) as usize];
            self.file.read_exact_at(&mut body, BODY_AT)?;
            // Another visitor's answer may have come in between.
            if self.word(ANSWERED)? == answered {
                return Ok(Reply::Done(serde_json::from_slice(&body)?));
            }
        }
        Ok(match (self.word(IDLE)?, self.word(TAKEN)? >= self.question) {
            (0, false) => Reply::NotYet,
            (0, true) => Reply::Working,
            _ => Reply::Done(Vec::new()),
        })
    }
}
