//! Plain memory that the application allocated itself, which peers open by an IPC handle.
//!
//! The application frees it without a word, and may get the same address again. So an allocation is
//! known by the runtime's number for it, and never by its address alone.

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};

use super::owner::Share;
use super::pool::DEDICATED_BYTES;
use super::reaper::Deferred;
use crate::control::ServerAddress;
use crate::device::{IpcUser, PeerMemory, Region};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::os::PerProcess;

/// The owner waits longer than this for its peers. Later it may have freed the memory, and ROCr would
/// then wait for ever.
const VALID_FOR: Duration = Duration::from_millis(800);

#[derive(Clone, Serialize, Deserialize)]
pub struct ForeignExport {
    handle: Vec<u8>,
    /// In the process that owns it.
    pub range: Range<Address>,
    /// See [`PeerMemory::identity`].
    pub identity: u64,
    made_at: SystemTime,
}

/// The process that owns an allocation, and the device of this one that opens it.
pub type ImportPath = (ServerAddress, i32);

struct OpenHandle {
    path: ImportPath,
    export: ForeignExport,
    mapping: Weak<Region>,
}

/// Only the reaper opens and closes these, so a mapping is open exactly while it can be upgraded.
static OPEN: PerProcess<Mutex<Vec<OpenHandle>>> = PerProcess::new();

impl ForeignExport {
    /// Of the allocation that holds `address`.
    pub fn new(peers: &dyn PeerMemory, address: Address) -> Result<Self> {
        let (range, identity) = peers.find_foreign(address)?;
        let bytes = range.end - range.start;
        // Both runtimes cut such an allocation from a block, and would share all of that.
        if bytes < DEDICATED_BYTES {
            return Err(Error::argument(format!(
                "its allocation has fewer than {DEDICATED_BYTES} bytes"
            )));
        }
        // The runtime's own call refuses the kinds of memory that have no handle.
        peers.export(range.start, bytes, IpcUser::Application)?;
        let handle = peers.export(range.start, bytes, IpcUser::OurKernels)?;
        Ok(Self { handle, range, identity, made_at: SystemTime::now() })
    }

    /// Whether a freed allocation at its addresses is still open. CUDA would refuse the new one.
    pub fn is_blocked(&self, path: ImportPath) -> bool {
        OPEN.get().lock().iter().any(|open| {
            let ForeignExport { range, identity, .. } = &open.export;
            let overlaps = range.start < self.range.end && self.range.start < range.end;
            let is_open = open.path == path && open.mapping.strong_count() > 0;
            is_open && overlaps && *identity != self.identity
        })
    }

    /// On the reaper's thread. All of the process's communicators share one mapping, so no handle is
    /// opened twice.
    pub fn open(&self, path: ImportPath, peers: &dyn PeerMemory) -> Result<(Address, Share)> {
        if self.is_blocked(path) {
            return Err(Error::usage(
                "a freed buffer at its address is still mapped; destroy that one's graphs and \
                 registrations first",
            ));
        }
        if self.made_at.elapsed().is_ok_and(|age| age > VALID_FOR) {
            return Err(Error::usage("its process was too busy to do so within a second"));
        }
        let mut all = OPEN.get().lock();
        all.retain(|open| open.mapping.strong_count() > 0);
        let is_same = |it: &&OpenHandle| (it.path, it.export.identity) == (path, self.identity);
        let mapping = match all.iter().find(is_same).and_then(|open| open.mapping.upgrade()) {
            Some(mapping) => mapping,
            None => {
                let fresh = Arc::new(peers.import(&self.handle, IpcUser::OurKernels)?);
                let (export, mapping) = (self.clone(), Arc::downgrade(&fresh));
                all.push(OpenHandle { path, export, mapping });
                fresh
            }
        };
        Ok((mapping.address(), Deferred::new([Region::share(mapping)])))
    }
}
