//! Keeps a forked child from releasing what its parent still uses.

#![forbid(unsafe_code)]

use std::ops::{Deref, DerefMut};

/// The child shares the parent's device files, so a release there would be the parent's loss. It
/// also lacks the parent's threads, and any lock that they held stays locked.
#[derive(Clone)]
pub struct LeakInChild<T> {
    /// Is taken only by `drop`.
    value: Option<T>,
    process: u32,
}

impl<T> LeakInChild<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(value), process: std::process::id() }
    }

    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }
}

impl<T> Deref for LeakInChild<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("it is there until the drop")
    }
}

impl<T> DerefMut for LeakInChild<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("it is there until the drop")
    }
}

impl<T> Drop for LeakInChild<T> {
    fn drop(&mut self) {
        if self.is_inherited() {
            std::mem::forget(self.value.take());
        }
    }
}
