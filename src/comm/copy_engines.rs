//! Whether a rank uses the copy engines. Its first call that wants them sets them up, with no peer.

use std::sync::Arc;

use super::communicator::Comm;
use super::copy_setup::CopySetup;
use super::engine::Engine;
use crate::error::{Error, Result};
use crate::kernel_abi::{Address, MAX_LINKS, status};
use crate::mem::Window;
use crate::mem::registry;

impl Comm {
    /// `for_call` is the call's own setting. The variable overrides the configs.
    pub fn wants_zero_ctas(&self, for_call: Option<bool>) -> bool {
        self.init.settings.zero_ctas.or(for_call).or(self.init.config.zero_ctas).unwrap_or(false)
    }

    /// A window that holds so many `bytes` at `start`.
    pub fn window_holding(&self, start: Address, bytes: u64) -> Option<Arc<Window>> {
        registry::window_around(self.identity(), &(start..start.checked_add(bytes)?))
    }
}

impl Engine {
    /// The error says why no call can use the copy engines.
    pub fn copy_setup(&self) -> Result<&CopySetup, &Error> {
        self.copy_setup.get_or_init(|| self.set_up_copies()).as_ref()
    }

    fn set_up_copies(&self) -> Result<CopySetup> {
        self.device.copy_engines()?;
        if self.network.is_some() {
            return Err(Error::usage("the communicator spans hosts"));
        }
        self.reg_cache().map_err(|_| {
            Error::usage(
                "the GPUs have no NVLink or xGMI, or a setting rules out registered buffers",
            )
        })?;
        // An engine takes a process's copies in order, so one rank's could wait behind another's.
        let own = self.profiles[self.rank].address;
        if self.profiles.iter().filter(|profile| profile.address == own).count() > 1 {
            return Err(Error::usage("ranks share a process; give each its own"));
        }
        let mut states = [0; MAX_LINKS];
        for (rank, state) in states.iter_mut().enumerate().take(self.profiles.len()) {
            let peers = self.health.page_of(rank).map(|page| self.memory.attach_page(page));
            *state = peers.unwrap_or(Ok(self.status_page))? + status::COPY_STATE_AT;
        }
        self.health.watch_copies()?;
        Ok(CopySetup::new(states))
    }
}
