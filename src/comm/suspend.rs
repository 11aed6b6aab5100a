//! Gives a communicator's link memory back for a while. Kernels find their links through the
//! rank's device communicator, so graphs captured before a suspension work after it. Sends that
//! have yet to be received wait in host memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::jobs::{HostCall, Progress};
use super::{Communicator, group};
use crate::error::{Error, Result};
use crate::health::Need;

/// A rank's share of its device's memory.
#[derive(Clone, Copy, Debug)]
pub struct MemoryUse {
    pub suspended: bool,
    /// What a suspension gives back, whether or not there is one now.
    pub suspendable_bytes: u64,
    pub lasting_bytes: u64,
}

impl Communicator {
    /// Collective.
    pub fn suspend(self: &Arc<Self>) -> Result<Progress> {
        self.working_engine()?;
        group::defer(
            HostCall::new(self, false, move |comm, go| {
                let (gathering, engine) = (go?, comm.engine()?);
                comm.flush()?;
                comm.gather_all((gathering, "a suspend"), Need::Working, |tree| {
                    // All ranks have come, so no send is under way.
                    let transfers = engine.save_transfers()?;
                    // No rank gives up its links unless all have saved what is in them.
                    tree.barrier()?;
                    comm.suspended.store(true, Relaxed);
                    engine.unlink(tree, transfers)
                })
            })
            .relinking(),
        )
    }

    /// Collective.
    pub fn resume(self: &Arc<Self>) -> Result<Progress> {
        self.ready_engine()?.health.check()?;
        if !self.suspended.load(Relaxed) {
            return Err(Error::usage("the communicator is not suspended"));
        }
        group::defer(
            HostCall::new(self, false, move |comm, go| {
                comm.gather_all((go?, "a resume"), Need::Working, |tree| {
                    comm.engine()?.link(tree)
                })?;
                comm.suspended.store(false, Relaxed);
                Ok(())
            })
            .relinking(),
        )
    }

    pub fn memory_use(&self) -> Result<MemoryUse> {
        let (suspendable_bytes, lasting_bytes) = self.ready_engine()?.device_bytes();
        Ok(MemoryUse { suspended: self.suspended.load(Relaxed), suspendable_bytes, lasting_bytes })
    }
}
