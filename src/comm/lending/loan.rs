//! One lent allocation. Its registrations, the groups that use it and their graphs all hold it.

use std::ops::Range;
use std::sync::{Arc, Weak};

use super::{RegCache, Starts};
use crate::comm::engine::Engine;
use crate::comm::reaper;
use crate::control::SharedFiles;
use crate::device::{Region, Shareable};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;

/// Dropping it calls no runtime and never waits.
pub struct Registration {
    engine: Weak<Engine>,
    number: u64,
    /// Where the allocation begins on this rank.
    pub(super) allocation: Address,
    starts: Starts,
    /// See `Shareable::hold`.
    hold: Option<Region>,
}

impl Registration {
    /// The loan of the allocation that holds `buffer`, which is made if there is none.
    pub(super) fn of(
        engine: &Arc<Engine>,
        reg_cache: &RegCache,
        buffer: Range<Address>,
    ) -> Result<Arc<Self>> {
        let shareable = engine.device.virtual_memory().share(buffer.start)?;
        if buffer.end - shareable.start > shareable.bytes {
            return Err(Error::argument("it spans more than one allocation"));
        }
        let Shareable { file, start, bytes, serial, hold } = shareable;
        let mut loans = reg_cache.loans.lock();
        let loan = match loans.get(&(serial, start)).and_then(Weak::upgrade) {
            Some(loan) => loan,
            None => {
                let (engine, starts) = (Arc::downgrade(engine), Starts::default());
                let number =
                    reg_cache.ask(SharedFiles::new(vec![file])?, start, bytes, starts.clone())?;
                let loan = Arc::new(Self { engine, number, allocation: start, starts, hold });
                loans.retain(|_, loan| loan.strong_count() > 0);
                loans.insert((serial, start), Arc::downgrade(&loan));
                loan
            }
        };
        drop(loans);
        reg_cache.await_answers(loan.number);
        Ok(loan)
    }

    /// Whether every peer has mapped the allocation.
    pub(super) fn is_mapped(&self) -> bool {
        self.starts.get().is_some()
    }

    /// Where `rank` sees an address in the allocation.
    pub(super) fn seen_by(&self, rank: usize, address: Address) -> Address {
        self.starts.get().map_or(0, |starts| starts[rank] + (address - self.allocation))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        reaper::release_later(Vec::from_iter(self.hold.take()));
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
                engine.reg_cache.iter().for_each(|reg_cache| reg_cache.recall(number));
            }
            has_ended || has_failed
        });
    }
}
