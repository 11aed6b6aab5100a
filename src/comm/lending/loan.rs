//! One lent buffer. Its registration, the groups that use it and their graphs all hold it.

use std::ops::Range;
use std::sync::{Arc, Weak};

use super::{Bank, Starts};
use crate::bootstrap::Offer;
use crate::comm::engine::Engine;
use crate::comm::reaper;
use crate::error::{Error, Result};
use crate::wire::Address;

/// Dropping it calls no runtime and never waits.
pub struct Loan {
    engine: Weak<Engine>,
    number: u64,
    buffer: Range<Address>,
    /// Where the buffer's allocation begins on this rank.
    pub(super) allocation: Address,
    starts: Starts,
}

impl Loan {
    pub(super) fn new(engine: &Arc<Engine>, bank: &Bank, buffer: Range<Address>) -> Result<Self> {
        let shareable = engine.device.virtual_memory().share(buffer.start)?;
        if buffer.end - shareable.start > shareable.bytes {
            return Err(Error::argument("it spans more than one allocation"));
        }
        let (offer, starts) = (Offer::new(vec![shareable.file])?, Starts::default());
        let number = bank.ask(offer, shareable.start, shareable.bytes, starts.clone())?;
        bank.await_answers(number);
        Ok(Self {
            engine: Arc::downgrade(engine),
            number,
            buffer,
            allocation: shareable.start,
            starts,
        })
    }

    /// Whether every peer can reach these bytes through this loan.
    pub(super) fn covers(&self, start: Address, bytes: u64) -> bool {
        self.buffer.start <= start
            && start + bytes <= self.buffer.end
            && self.starts.get().is_some()
    }

    /// Where `rank` sees an address that the loan covers.
    pub(super) fn seen_by(&self, rank: usize, address: Address) -> Address {
        self.starts.get().map_or(0, |starts| starts[rank] + (address - self.allocation))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let (engine, number, mut issued) = (self.engine.clone(), self.number, None);
        reaper::do_later(move || {
            let Some(engine) = engine.upgrade() else { return true };
            let health = &engine.health;
            // A busy rank may never be seen idle, but a later launch proves as much.
            issued = health.collectives_issued().map(|now| issued.unwrap_or(now));
            let has_ended = issued.is_some_and(|issued| health.collectives_begun() > issued)
                || engine.is_idle() == Ok(true);
            // After a failure a peer may still be in the call. It lets go when it leaves.
            let has_failed = health.has_left() || health.has_fault();
            if has_ended && !has_failed {
                engine.bank.iter().for_each(|bank| bank.recall(number));
            }
            has_ended || has_failed
        });
    }
}
