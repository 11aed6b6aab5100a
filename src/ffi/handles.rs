//! Communicator handles: numbered slots with a generation, never pointers. A stale or wild handle
//! finds nothing, and a lookup takes no lock and keeps its communicator alive.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arc_swap::ArcSwapOption;

use crate::comm::Comm;
use crate::error::{Error, ErrorKind, Result};

/// `ncclComm_t`.
pub type CommHandle = usize;
pub const NULL: CommHandle = 0;

const SLOTS: usize = 1 << 14;
/// No address has these bits, so no pointer passes for a handle.
const TAG: usize = 0x0cc1 << 48;

static TABLE: [ArcSwapOption<(CommHandle, Arc<Comm>)>; SLOTS] =
    [const { ArcSwapOption::const_empty() }; SLOTS];
/// The low bits are the next slot to try, and the rest its generation.
static NEXT: AtomicUsize = AtomicUsize::new(TAG);

pub fn insert(comm: &Arc<Comm>) -> Result<CommHandle> {
    for _ in 0..SLOTS {
        let handle = NEXT.fetch_add(1, Ordering::Relaxed);
        let entry = Some(Arc::new((handle, comm.clone())));
        if TABLE[handle % SLOTS].compare_and_swap(&None::<Arc<_>>, entry).is_none() {
            return Ok(handle);
        }
    }
    let message = format!("the process has {SLOTS} communicators; destroy some");
    Err(Error::new(ErrorKind::System, message))
}

fn check(handle: CommHandle, entry: &Option<Arc<(CommHandle, Arc<Comm>)>>) -> Result<Arc<Comm>> {
    match entry.as_deref() {
        Some((known, comm)) if *known == handle && comm.is_ours() => Ok(comm.clone()),
        Some((known, _)) if *known == handle => Err(Error::usage(
            "the communicator belongs to the process that forked this one; make a new one here",
        )),
        _ => Err(unknown(handle)),
    }
}

fn unknown(handle: CommHandle) -> Error {
    Error::argument(format!(
        "{handle:#x} is not a live communicator: it is NULL, was destroyed or aborted, or was \
         never one"
    ))
}

pub fn find(handle: CommHandle) -> Result<Arc<Comm>> {
    check(handle, &TABLE[handle % SLOTS].load())
}

/// Of two callers that remove the same handle, one fails.
pub fn remove(handle: CommHandle) -> Result<Arc<Comm>> {
    let slot = &TABLE[handle % SLOTS];
    let entry = slot.load_full();
    let comm = check(handle, &entry)?;
    let before = slot.compare_and_swap(&entry, None);
    match (&*before, &entry) {
        (Some(before), Some(entry)) if Arc::ptr_eq(before, entry) => Ok(comm),
        _ => Err(unknown(handle)),
    }
}
