//! The local peers' status pages, for a rank's device to read and write.

use super::owner::{RankMemory, Use};
use super::reaper::Deferred;
use crate::error::Result;
use crate::kernel_abi::Address;

impl RankMemory {
    /// Calls `note` with each peer's local rank and the address of its page, which stays valid until
    /// this rank's kernels have ended.
    pub fn attach_peer_pages(&self, mut note: impl FnMut(usize, Address)) -> Result<()> {
        for (local_rank, page) in self.health.peer_pages() {
            let region = self.device.attach(page)?;
            note(local_rank, region.address());
            self.begin_use(Use::PeerPages, vec![Deferred::new([region])]);
        }
        Ok(())
    }
}
