//! The machine as the library sees it, and what is wrong with it, for `oxccl doctor`.
//!
//! These types are part of that command's JSON, which docs/doctor.md describes.

mod gpus;
mod network;
mod system;

use serde::{Deserialize, Serialize};

pub use self::gpus::{Gpu, Gpus};
pub use self::network::{Network, Nic, RdmaPort, Transport};
pub use self::system::System;
use crate::settings::{self, Settings};
use crate::topo::Topology;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    pub system: Option<System>,
    pub gpus: Option<Gpus>,
    pub network: Option<Network>,
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Problem {
    pub severity: Severity,
    /// A fixed word for scripts.
    pub id: String,
    pub what: String,
    pub remedy: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Jobs will fail, or give wrong results.
    Error,
    /// Jobs may be slow, or not do what was asked.
    Warning,
}

impl Problem {
    pub fn error(id: &str, what: impl ToString, remedy: impl ToString) -> Self {
        let (what, remedy) = (what.to_string(), remedy.to_string());
        Self { severity: Severity::Error, id: id.into(), what, remedy }
    }

    pub fn warning(id: &str, what: impl ToString, remedy: impl ToString) -> Self {
        Self { severity: Severity::Warning, ..Self::error(id, what, remedy) }
    }
}

/// Gives `publish` the survey so far after each part, since a driver may hang or crash in the next.
pub fn survey(mut publish: impl FnMut(&Survey)) {
    let mut survey = Survey::default();
    survey.problems.extend(settings::ignored().into_iter().map(|ignored| {
        let what = format!("{} ({}) is ignored: {}", ignored.name, ignored.origin, ignored.reason);
        Problem::warning("ignored-setting", what, "correct it or unset it")
    }));
    let settings = match Settings::read() {
        Ok(settings) => settings,
        Err(error) => {
            survey.problems.push(Problem::error("bad-setting", error, "correct it or unset it"));
            return publish(&survey);
        }
    };
    let topology = Topology::read(&settings.sysfs_root);
    survey.system = Some(system::survey(&settings, &mut survey.problems));
    publish(&survey);
    let (gpus, devices) = gpus::survey(&settings, &topology, &mut survey.problems);
    survey.gpus = Some(gpus);
    publish(&survey);
    survey.network = Some(network::survey(&settings, &topology, &devices, &mut survey.problems));
    publish(&survey);
}
