//! Living in someone else's process: forks, signals and exit.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering};
use std::thread::JoinHandle;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

static EPOCH: AtomicU32 = AtomicU32::new(0);

extern "C" fn in_child() {
    EPOCH.fetch_add(1, Ordering::Relaxed);
}

/// A number that differs between a process and its forked children.
pub fn epoch() -> u32 {
    // A `Once` that a fork interrupts never ends in the child, and a second handler does no harm.
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if !IS_WATCHING.load(Ordering::Acquire) {
        // SAFETY: the handler is async-signal-safe, and the library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        IS_WATCHING.store(true, Ordering::Release);
    }
    EPOCH.load(Ordering::Relaxed)
}

/// A global that starts afresh in a forked child, where the parent's threads are gone and the
/// locks that they held stay locked. Values are never dropped.
pub struct PerProcess<T>(AtomicPtr<(u32, T)>, PhantomData<T>);

impl<T: Default + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()), PhantomData)
    }

    pub fn get(&self) -> &T {
        let epoch = epoch();
        loop {
            let current = self.0.load(Ordering::Acquire);
            // SAFETY: only leaked boxes are stored here.
            if let Some((_, value)) = unsafe { current.as_ref() }.filter(|entry| entry.0 == epoch) {
                return value;
            }
            let fresh = Box::into_raw(Box::new((epoch, T::default())));
            if self.0.compare_exchange(current, fresh, Ordering::AcqRel, Ordering::Relaxed).is_err()
            {
                // SAFETY: the box was never shared.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

thread_local!(static IS_OWN_THREAD: Cell<bool> = const { Cell::new(false) });

/// Whether [`spawn`] started this thread, and not the application.
pub fn is_own_thread() -> bool {
    IS_OWN_THREAD.get()
}

/// Starts a thread that takes none of the application's signals.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    let marked = || {
        IS_OWN_THREAD.set(true);
        work()
    };
    oxccl_net::spawn(name, marked)
        .map_err(|cause| Error::system(format!("start the {name} thread"), cause))
}

/// Runs `handler` at exit, before the handlers that were registered earlier.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the library is never unloaded.
    unsafe { libc::atexit(handler) };
}

/// Ends the process without its exit handlers, which may wait for a GPU that is stuck.
pub fn exit_at_once(status: i32) -> ! {
    // SAFETY: the call takes any status, and does not return.
    unsafe { libc::_exit(status) }
}

/// Forks a child that does nothing for a minute, and gives its pid.
#[cfg(test)]
pub fn fork_sleeper() -> i32 {
    // SAFETY: the child makes only async-signal-safe calls.
    unsafe {
        let pid = libc::fork();
        if pid == 0 {
            libc::sleep(60);
            libc::_exit(0);
        }
        pid
    }
}

/// An unguessable name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Token([u8; 16]);

impl Token {
    pub fn new() -> Result<Self> {
        let mut bytes = [0; 16];
        let flags = rustix::rand::GetRandomFlags::empty();
        rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, flags))
            .map_err(|cause| Error::system("get random bytes", cause))?;
        Ok(Self(bytes))
    }

    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    pub fn bytes(&self) -> &[u8; 16] {
        &self.0
    }

    /// Half of the name, which is enough to tell it from others. Its first hexadecimal digit is never
    /// 0, so it has the same 16 digits whether or not whoever prints it pads it.
    pub fn short(self) -> u64 {
        u128::from_le_bytes(self.0) as u64 | 1 << 60
    }
}
