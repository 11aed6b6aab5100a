//! The machine as the library sees it, and what is wrong with it, for `oxccl doctor`.
//!
//! These types are part of that command's JSON, which docs/doctor.md describes.

mod gpus;
mod network;
mod problem;
mod system;

use serde::{Deserialize, Serialize};

pub use self::gpus::{GpuInfo, Gpus};
pub use self::network::{Network, Nic, RdmaPort, TransportInfo};
pub use self::problem::{Problem, Severity};
pub use self::system::System;
use crate::settings::{self, Settings};
use crate::topo::{self, Topology};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    pub system: Option<System>,
    pub gpus: Option<Gpus>,
    pub network: Option<Network>,
    pub problems: Vec<Problem>,
}

/// Gives `publish` the survey so far after each part, since a driver may hang or crash in the next.
pub fn survey(mut publish: impl FnMut(&Survey)) {
    let mut survey = Survey::default();
    let ignored = |what| Problem::warning("ignored-setting", what, "correct it or unset it");
    survey.problems.extend(settings::ignored().into_iter().map(ignored));
    let settings = match Settings::read() {
        Ok(settings) => settings,
        Err(error) => {
            survey.problems.push(Problem::error("bad-setting", error, "correct it or unset it"));
            return publish(&survey);
        }
    };
    settings.notices.give();
    let unusable = |what| Problem::warning("ignored-setting", what, "see docs/topology.md");
    survey.problems.extend(topo::file_warning(&settings).map(unusable));
    let topology = Topology::read(&settings);
    survey.system = Some(system::survey(&settings, &mut survey.problems));
    publish(&survey);
    let (gpus, devices) = gpus::survey(&settings, &topology, &mut survey.problems);
    survey.gpus = Some(gpus);
    publish(&survey);
    survey.network = Some(network::survey(&settings, &devices, &mut survey.problems));
    publish(&survey);
}
