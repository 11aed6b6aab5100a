//! The handle by which a kernel names a window to GIN's proxy.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

/// The upper half of one rank's handles. Ids repeat between communicators, and tags do not.
#[derive(Clone, Copy)]
pub struct GinTag(u64);

impl Default for GinTag {
    fn default() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        // A descriptor has room for 63 bits.
        Self(u64::from(NEXT.fetch_add(1, Relaxed) & u32::MAX >> 1) << 32)
    }
}

impl GinTag {
    pub fn handle(self, id: u32) -> u64 {
        self.0 | u64::from(id)
    }

    pub fn id(self, handle: u64) -> Option<u32> {
        (handle ^ self.0).try_into().ok()
    }
}
