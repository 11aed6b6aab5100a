//! What `oxccl tune` asks of a communicator.

use super::communicator::Comm;
use super::tuning::TunedMachine;
use crate::algo::{self, Call, TunedChoice};
use crate::error::{Error, Result};

impl Comm {
    pub fn tuned_machine(&self) -> Result<TunedMachine> {
        let engine = self.ready_engine()?;
        let placement = &engine.agreement.context.placement;
        if !placement.has_only_local_peers() {
            return Err(Error::usage(format!(
                "a profile is for two or more ranks that share one host's memory, and here are {} \
                 on {} host(s); tune one host, whose profile serves all that are like it",
                placement.ranks(),
                placement.hosts()
            )));
        }
        Ok(TunedMachine::of(&engine.agreement, &engine.profiles, &self.init.settings))
    }

    /// Makes calls like `call` take `choice` where they may, and tells what they then do.
    pub fn force(&self, call: &Call, choice: Option<TunedChoice>) -> Result<TunedChoice> {
        let context = &self.ready_engine()?.agreement.context;
        algo::force_choice(call, choice, context);
        let selection = algo::select(call, context)?;
        Ok(TunedChoice::of(selection.algorithm, &selection.plan(call, context), call, context))
    }
}
