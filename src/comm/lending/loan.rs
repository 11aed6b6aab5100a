//! One lent buffer. Its registration, the groups that use it and their graphs all hold it.

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::{Bank, Starts};
use crate::bootstrap::Offer;
use crate::comm::engine::Engine;
use crate::comm::reaper;
use crate::error::{Error, Result};
use crate::wire::Address;

/// How long one rank waits for another's help with a loan.
pub const PATIENCE: Duration = Duration::from_secs(1);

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
    /// Waits a moment for the peers, so that a graph which is captured next already uses the loan.
    pub(super) fn new(engine: &Arc<Engine>, bank: &Bank, buffer: Range<Address>) -> Result<Self> {
        let shareable = engine.device.virtual_memory().share(buffer.start)?;
        if buffer.end - shareable.start > shareable.bytes {
            return Err(Error::argument("it spans more than one allocation"));
        }
        let (offer, starts) = (Offer::new(vec![shareable.file])?, Starts::default());
        let number = bank.ask(offer, shareable.start, shareable.bytes, starts.clone())?;
        let ledger = bank.ledger.lock();
        drop(
            bank.settled
                .wait_timeout_while(ledger, PATIENCE, |it| it.pending.contains_key(&number)),
        );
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
        let (engine, number) = (self.engine.clone(), self.number);
        reaper::do_later(move || {
            let Some(engine) = engine.upgrade() else { return true };
            if engine.is_idle() == Ok(false) {
                return false;
            }
            // After a failure a peer may still be in the call. It lets go when it leaves.
            if !engine.health.has_left() && !engine.health.has_fault() {
                engine.bank.iter().for_each(|bank| bank.recall(number));
            }
            true
        });
    }
}
