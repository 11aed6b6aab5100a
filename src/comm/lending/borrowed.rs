//! The peers' buffers that this rank has mapped.

use std::collections::HashMap;
use std::sync::Arc;

use rustix_futex_sync::Mutex;

use crate::comm::reaper;
use crate::device::{Device, Region};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::os::SharedFile;

pub struct PeerMappings {
    device: Arc<dyn Device>,
    /// By lender and loan, in the order of release. A loan is here from its request on, so that a
    /// recall can overtake its mapping.
    regions: Mutex<HashMap<(usize, u64), Vec<Region>>>,
}

impl PeerMappings {
    pub fn new(device: Arc<dyn Device>) -> Arc<Self> {
        Arc::new(Self { device, regions: Mutex::default() })
    }

    pub(super) fn expect(&self, lender: usize, loan: u64) {
        self.regions.lock().entry((lender, loan)).or_default();
    }

    pub(super) fn is_expected(&self, lender: usize, loan: u64) -> bool {
        self.regions.lock().contains_key(&(lender, loan))
    }

    /// Returns where the lender's allocation now begins.
    pub(super) fn map(
        &self,
        lender: usize,
        loan: u64,
        file: &SharedFile,
        bytes: u64,
    ) -> Result<Address> {
        let memory = self.device.virtual_memory();
        let reservation = memory.reserve(bytes)?;
        let start = reservation.address();
        let mut mapped = vec![memory.map(start, file, bytes)?, reservation];
        let is_wanted =
            self.regions.lock().get_mut(&(lender, loan)).map(|entry| entry.append(&mut mapped));
        reaper::release_later(mapped);
        is_wanted.map(|()| start).ok_or_else(|| Error::usage("it was deregistered meanwhile"))
    }

    pub(super) fn give_back(&self, lender: usize, loan: u64) {
        let regions = self.regions.lock().remove(&(lender, loan));
        reaper::release_later(regions.unwrap_or_default());
    }

    /// In the order of release, for when this rank's kernels have ended for good.
    pub fn take_all(&self) -> Vec<Region> {
        self.regions.lock().drain().flat_map(|(_, regions)| regions).collect()
    }
}
