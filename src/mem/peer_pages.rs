//! The local peers' status pages, for a rank's device to read and write.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::owner::{RankMemory, Use};
use super::reaper::Deferred;
use crate::error::Result;
use crate::kernel_abi::Address;
use crate::os::Mapping;

impl RankMemory {
    /// Where kernels see a local peer's status page, until this rank's have ended. A runtime takes
    /// each page only once.
    pub fn attach_page(&self, page: Arc<Mapping>) -> Result<Address> {
        match self.peer_pages.lock().entry(Arc::as_ptr(&page).addr()) {
            Entry::Occupied(known) => Ok(*known.get()),
            Entry::Vacant(place) => {
                let region = self.device.attach(page)?;
                let address = *place.insert(region.address());
                self.begin_use(Use::PeerPages, vec![Deferred::new([region])]);
                Ok(address)
            }
        }
    }
}
