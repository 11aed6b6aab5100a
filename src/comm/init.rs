//! What a new communicator takes from its caller's thread, before it waits for any peer.

use std::sync::Arc;

use crate::device::{self, Device, Runtime};
use crate::error::{Error, Result};
use crate::health::SignalShape;
use crate::kernel_abi::MAX_RANKS;
use crate::settings::Settings;
use crate::{control, log, topo};

/// The caller's wishes. Variables override them.
#[derive(Clone, Debug, Default)]
pub struct CommConfig {
    pub blocking: Option<bool>,
    pub min_ctas: Option<u32>,
    pub max_ctas: Option<u32>,
    /// Whether `CTAPolicy` asks for no blocks.
    pub zero_ctas: Option<bool>,
    /// What reports call the communicator.
    pub label: Option<String>,
    pub net_name: Option<String>,
    pub traffic_class: Option<u8>,
    /// `numRmaCtx` and `numRmaSig`.
    pub signals: SignalShape,
    /// The fields that ask for something which oxccl does not do.
    pub unused: Vec<&'static str>,
}

#[derive(Clone)]
pub struct Init {
    runtime: Arc<dyn Runtime>,
    pub(super) settings: Settings,
    pub(super) config: CommConfig,
    pub ordinal: i32,
}

fn read_settings(config: &CommConfig) -> Result<Settings> {
    let mut settings = Settings::read().inspect(control::configure)?;
    settings.add_config(config.net_name.as_deref(), config.traffic_class);
    config.unused.iter().for_each(|field| settings.notices.add_unused_field(field));
    topo::file_warning(&settings).into_iter().for_each(|it| settings.notices.add_warning(it));
    Ok(settings)
}

impl Init {
    /// For device `ordinal`, or for the thread's current one.
    pub fn new(ordinal: Option<i32>, config: CommConfig) -> Result<Self> {
        let settings = read_settings(&config)?;
        // A misspelt variable may be the cause.
        let runtime = device::runtime(&settings).inspect_err(|_| settings.notices.give())?;
        let ordinal = ordinal.map_or_else(|| runtime.current(), Ok)?;
        log::set_device(ordinal);
        Ok(Self { runtime, settings, config, ordinal })
    }

    /// For a communicator on the same device. With no config of its own, it inherits this one's,
    /// but for the label.
    pub(super) fn child(&self, config: Option<CommConfig>) -> Result<Self> {
        let config = config.unwrap_or_else(|| CommConfig { label: None, ..self.config.clone() });
        Ok(Self { settings: read_settings(&config)?, config, ..self.clone() })
    }

    /// For a rank that must reach the others of its host by the network, if it `is_cut_off`.
    pub(super) fn without_peer_memory(&self, is_cut_off: bool) -> Self {
        let mut init = self.clone();
        init.settings.p2p_disable |= is_cut_off;
        init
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
