//! Shows other processes that this one has died: one of its threads holds a robust mutex in shared
//! memory, which the kernel marks when that thread ends. Unlike a socket this costs the watchers no
//! descriptor, and a forked child cannot keep it alive.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU32, Ordering};

use super::{Mapping, SharedFile};
use crate::error::{Error, Result};

const BYTES: u64 = size_of::<libc::pthread_mutex_t>() as u64;
const FUTEX_OWNER_DIED: u32 = 0x4000_0000;

#[cfg(not(target_env = "gnu"))]
compile_error!("`Liveness` reads glibc's mutex layout, whose first word is the futex");

/// A view of some process's liveness mutex.
#[derive(Debug)]
pub struct Liveness(Mapping);

impl Liveness {
    /// Makes a mutex that stays locked for as long as the calling thread lives.
    pub fn hold() -> Result<SharedFile> {
        let file = SharedFile::new("oxccl-liveness", BYTES)?;
        let mapping = file.map(0, BYTES)?;
        let mutex = mapping.start().cast();
        let mut attributes = MaybeUninit::uninit();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: both objects are initialised before use, and nobody else has the mutex yet.
        let results = unsafe {
            [
                libc::pthread_mutexattr_init(attributes),
                libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED),
                libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST),
                libc::pthread_mutex_init(mutex, attributes),
                libc::pthread_mutex_lock(mutex),
            ]
        };
        // The thread's robust list now points into the mapping.
        std::mem::forget(mapping);
        match results.into_iter().find(|&code| code != 0) {
            None => Ok(file),
            Some(code) => {
                Err(Error::system("lock a robust mutex", std::io::Error::from_raw_os_error(code)))
            }
        }
    }

    pub fn watch(file: &SharedFile) -> Result<Self> {
        file.map(0, BYTES).map(Self)
    }

    pub fn is_dead(&self) -> bool {
        // SAFETY: the mapping starts with the futex word, which is only ever accessed atomically.
        let futex = unsafe { AtomicU32::from_ptr(self.0.start().cast()) };
        futex.load(Ordering::Acquire) & FUTEX_OWNER_DIED != 0
    }
}
