//! What a new communicator takes from its caller's thread, before it waits for any peer.

use std::sync::Arc;

use crate::device::{self, Device, Runtime};
use crate::error::{Error, Result};
use crate::kernel_abi::MAX_RANKS;
use crate::settings::Settings;
use crate::{control, log};

/// The caller's wishes. Variables override them.
#[derive(Clone, Debug, Default)]
pub struct CommConfig {
    pub blocking: Option<bool>,
    pub min_ctas: Option<u32>,
    pub max_ctas: Option<u32>,
    /// What reports call the communicator.
    pub label: Option<String>,
}

#[derive(Clone)]
pub struct Init {
    runtime: Arc<dyn Runtime>,
    pub(super) settings: Settings,
    pub(super) config: CommConfig,
    pub ordinal: i32,
}

fn read_settings() -> Result<Settings> {
    Settings::read().inspect(control::configure)
}

impl Init {
    /// For device `ordinal`, or for the thread's current one.
    pub fn new(ordinal: Option<i32>, config: CommConfig) -> Result<Self> {
        let settings = read_settings()?;
        let runtime = device::runtime(&settings)?;
        let ordinal = ordinal.map_or_else(|| runtime.current(), Ok)?;
        log::set_device(ordinal);
        Ok(Self { runtime, settings, config, ordinal })
    }

    /// For a communicator on the same device. With no config of its own, it inherits this one's,
    /// but for the label.
    pub(super) fn child(&self, config: Option<CommConfig>) -> Result<Self> {
        let config = config.unwrap_or_else(|| CommConfig { label: None, ..self.config.clone() });
        Ok(Self { settings: read_settings()?, config, ..self.clone() })
    }

    pub fn device(&self) -> Result<Arc<dyn Device>> {
        self.runtime.open(self.ordinal)
    }

    pub fn is_blocking(&self) -> bool {
        self.settings.comm_blocking.or(self.config.blocking).unwrap_or(true)
    }

    pub fn check_size(ranks: i64) -> Result<usize> {
        let size = usize::try_from(ranks).ok().filter(|ranks| (1..=MAX_RANKS).contains(ranks));
        let refusal = || format!("a communicator cannot have {ranks} ranks; use 1 to {MAX_RANKS}");
        size.ok_or_else(|| Error::argument(refusal()))
    }
}
