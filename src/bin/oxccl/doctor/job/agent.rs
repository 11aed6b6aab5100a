//! What rank 0 asks of a host, and the host's answers.

use std::time::Duration;

use anyhow::{Result, bail};
use oxccl::tools::ports::HostKey;
use serde::{Deserialize, Serialize};

use super::port_worker::{PortRequest, PortWorker};
use crate::doctor::options::DoctorOptions;
use crate::doctor::report::Report;
use crate::doctor::{host, privacy};

/// Every rank's first message.
#[derive(Serialize, Deserialize)]
pub struct Identity {
    pub key: HostKey,
    pub name: String,
    pub home: String,
}

impl Identity {
    pub fn own() -> Self {
        Self { key: HostKey::own(), name: privacy::host_name(), home: privacy::home() }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// For its problems.
    Examine,
    Ports {
        request: PortRequest,
        limit: Duration,
    },
    Finish {
        passed: bool,
    },
}

/// JSON of a type that follows from the request, or why the host can do no more.
pub type Answer = Result<String, String>;

pub struct Agent<'a> {
    options: &'a DoctorOptions,
    worker: Option<PortWorker>,
    pub report: Option<Report>,
}

impl<'a> Agent<'a> {
    pub fn new(options: &'a DoctorOptions) -> Self {
        Self { options, worker: None, report: None }
    }

    pub fn answer(&mut self, request: &Request) -> Answer {
        self.act(request).map_err(|error| format!("{error:#}"))
    }

    fn act(&mut self, request: &Request) -> Result<String> {
        match request {
            Request::Examine => {
                let report = self.report.insert(host::examine(self.options));
                Ok(serde_json::to_string(&report.machine.problems)?)
            }
            Request::Ports { request, limit } => {
                let worker = self.worker.take().map_or_else(PortWorker::start, Ok)?;
                self.worker.insert(worker).ask(request, *limit)
            }
            Request::Finish { .. } => bail!("the job is over"),
        }
    }
}
