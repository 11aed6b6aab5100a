//! Makes a communicator: what is decided on the caller's thread, and what then waits for the peers.

use std::sync::Arc;

use super::agree::Profile;
use super::engine::Engine;
use super::jobs::{HostCall, Progress};
use super::{Communicator, group};
use crate::control::{self, Tree, UniqueId};
use crate::device::{self, Device, Runtime};
use crate::error::{Error, Result};
use crate::kernel_abi::MAX_RANKS;
use crate::settings::Settings;
use crate::{health, log};

/// The caller's wishes. Variables override them.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub blocking: Option<bool>,
    pub min_ctas: Option<u32>,
    pub max_ctas: Option<u32>,
    /// What reports call the communicator.
    pub label: Option<String>,
}

/// All that a new communicator takes from its caller's thread.
#[derive(Clone)]
pub struct Init {
    runtime: Arc<dyn Runtime>,
    settings: Settings,
    config: Config,
    pub ordinal: i32,
}

fn read_settings() -> Result<Settings> {
    Settings::read().inspect(control::configure)
}

impl Init {
    /// For device `ordinal`, or for the thread's current one.
    pub fn new(ordinal: Option<i32>, config: Config) -> Result<Self> {
        let settings = read_settings()?;
        let runtime = device::runtime(&settings)?;
        let ordinal = ordinal.map_or_else(|| runtime.current(), Ok)?;
        log::set_device(ordinal);
        Ok(Self { runtime, settings, config, ordinal })
    }

    /// For a communicator on the same device. With no config of its own, it inherits this one's,
    /// but for the label.
    pub(super) fn child(&self, config: Option<Config>) -> Result<Self> {
        let config = config.unwrap_or_else(|| Config { label: None, ..self.config.clone() });
        Ok(Self { settings: read_settings()?, config, ..self.clone() })
    }

    pub fn device(&self) -> Result<Arc<dyn Device>> {
        self.runtime.open(self.ordinal)
    }

    pub fn is_blocking(&self) -> bool {
        self.settings.comm_blocking.or(self.config.blocking).unwrap_or(true)
    }

    pub fn check_size(ranks: i64) -> Result<usize> {
        usize::try_from(ranks).ok().filter(|ranks| (1..=MAX_RANKS).contains(ranks)).ok_or_else(
            || {
                Error::argument(format!(
                    "a communicator cannot have {ranks} ranks; use 1 to {MAX_RANKS}"
                ))
            },
        )
    }

    /// A communicator that is not yet connected.
    pub fn communicator(self, rank: i64, ranks: i64) -> Result<Arc<Communicator>> {
        Self::check_size(ranks)?;
        if !(0..ranks).contains(&rank) {
            return Err(Error::argument(format!(
                "rank {rank} is out of range; use 0 to {}",
                ranks - 1
            )));
        }
        Ok(Arc::new(Communicator::new(rank as usize, ranks as usize, self)))
    }

    /// Collective.
    pub(super) fn connect(&self, tree: Tree) -> Result<Engine> {
        log::set_device(self.ordinal);
        tree.together(|tree| {
            let device = self.device()?;
            let profile = Profile::new(device.info(), &self.settings, &self.config)?;
            let engine = Engine::connect(tree, device, profile, &self.settings)?;
            self.config.label.iter().for_each(|label| engine.health.set_label(label));
            Ok(engine)
        })
    }
}

impl Communicator {
    /// Joins the ranks that hold `id`: now, or at the end of the thread's group.
    pub fn join(self: &Arc<Self>, id: UniqueId) -> Result<Progress> {
        health::note_joining(self.rank, self.ranks, &self.init.settings);
        let job = HostCall::new(self, !self.init.is_blocking(), move |comm, go| {
            let cancel = || comm.check_open();
            let go = go.inspect_err(|error| control::report_refusal(&id, comm.rank as i64, error));
            let tree = go.and_then(|_| Tree::meet(&id, comm.rank, comm.ranks, &cancel));
            comm.settle(tree.and_then(|tree| comm.init.connect(tree)))
        });
        group::defer(job.unnumbered())
    }
}
