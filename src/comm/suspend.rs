//! Gives a communicator's link memory back for a while. Kernels find their links through the
//! rank's device communicator, so graphs captured before a suspension work after it. Sends that
//! have yet to be received wait in host memory.

use std::sync::Arc;

use super::communicator::Comm;
use super::host_call::HostCall;
use super::state::Transition;
use crate::error::{Error, Result};
use crate::health::PeerNeed;

impl Comm {
    /// Collective.
    pub fn suspend(self: &Arc<Self>) -> Result<HostCall> {
        self.working_engine()?;
        let call = HostCall::new(self, false, move |comm, number| {
            let (number, engine) = (number?, comm.engine()?);
            comm.flush()?;
            comm.meet_all((number, "a suspend"), PeerNeed::Working, |tree| {
                // All ranks have come, so no send is under way.
                let saved = engine.save_fifos()?;
                // No rank gives up its links unless all have saved what is in them.
                tree.barrier()?;
                comm.state.apply(Transition::Suspend);
                engine.unlink(tree, saved)
            })
        });
        Ok(call.relinking())
    }

    /// Collective.
    pub fn resume(self: &Arc<Self>) -> Result<HostCall> {
        let engine = self.ready_engine()?;
        engine.health.check()?;
        if !engine.memory_use().suspended {
            return Err(Error::usage("the communicator is not suspended"));
        }
        let call = HostCall::new(self, false, move |comm, number| {
            comm.meet_all((number?, "a resume"), PeerNeed::Working, |tree| {
                comm.engine()?.link(tree)
            })?;
            comm.state.apply(Transition::Resume);
            Ok(())
        });
        Ok(call.relinking())
    }
}
