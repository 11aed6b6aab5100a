//! The peers' buffers that this rank has mapped.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use rustix_futex_sync::Mutex;

use super::loan::PATIENCE;
use crate::bootstrap;
use crate::comm::reaper;
use crate::device::{Device, Region};
use crate::error::{Error, Result};
use crate::os::Token;
use crate::wire::Address;

pub struct Borrowed {
    device: Arc<dyn Device>,
    /// By lender and loan, in the order of release. A loan is here from its request on, so that a
    /// recall can overtake its mapping.
    regions: Mutex<HashMap<(usize, u64), Vec<Region>>>,
}

impl Borrowed {
    pub fn new(device: Arc<dyn Device>) -> Arc<Self> {
        Arc::new(Self { device, regions: Mutex::default() })
    }

    pub(super) fn expect(&self, lender: usize, loan: u64) {
        self.regions.lock().entry((lender, loan)).or_default();
    }

    /// Returns where the lender's allocation now begins.
    pub(super) fn map(
        &self,
        lender: usize,
        loan: u64,
        address: &bootstrap::Address,
        offer: Token,
        bytes: u64,
    ) -> Result<Address> {
        // A lender that is paused must not hold up this thread's other work.
        let deadline = Instant::now() + PATIENCE;
        let in_time = || match Instant::now() < deadline {
            true => Ok(()),
            false => Err(Error::usage("its process did not hand the buffer over")),
        };
        let [file] = bootstrap::fetch(lender, address, offer, &in_time)?;
        let memory = self.device.virtual_memory();
        let reservation = memory.reserve(bytes)?;
        let start = reservation.address();
        let mapped = vec![memory.map(start, &file, bytes)?, reservation];
        let mut regions = self.regions.lock();
        let entry = regions.get_mut(&(lender, loan));
        *entry.ok_or_else(|| Error::usage("it was deregistered meanwhile"))? = mapped;
        Ok(start)
    }

    pub(super) fn give_back(&self, lender: usize, loan: u64) {
        let regions = self.regions.lock().remove(&(lender, loan));
        reaper::release_later(regions.unwrap_or_default());
    }

    /// Once this rank's kernels have ended for good. It may call the runtime.
    pub fn release_all(&self) {
        let all = std::mem::take(&mut *self.regions.lock());
        drop(all);
    }
}
