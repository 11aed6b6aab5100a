//! The C boundary: handles, pointer checks and the panic guard. It holds no logic, but for
//! `torchrun`, which depends on the order of PyTorch's calls.
//!
//! Every entry point trusts its non-NULL pointers and streams to be what the header says. The types
//! of its arguments, such as [`Out`], carry that promise to the code that uses them.

#![expect(non_snake_case, reason = "the calls that `dispatch` exports keep their C names")]

mod collectives;
mod communicator;
mod config;
mod derive;
mod device_api;
mod dispatch;
mod dump;
mod general;
mod handles;
mod memory;
mod one_sided;
mod parameters;
mod queries;
mod string_map;
mod torchrun;
mod unsupported;

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use self::handles::CommHandle;
pub(crate) use self::handles::find as find_comm;
use crate::comm::{Comm, Progress};
use crate::enqueue::group;
use crate::error::{Error, Result};
use crate::{health, log};

const SUCCESS: c_int = 0;
const IN_PROGRESS: c_int = 7;

/// A call that returns nothing has done all its work.
impl From<()> for Progress {
    fn from((): ()) -> Self {
        Self::Done
    }
}

/// Runs the body of the entry point `name`, reports its failure, and lets no panic out.
fn guard<T: Into<Progress>>(name: &str, body: impl FnOnce() -> Result<T>) -> c_int {
    guard_then(name, body, |_| {})
}

/// The same for a call that is part of the thread's group, which then fails with it.
fn guard_grouped<T: Into<Progress>>(name: &str, body: impl FnOnce() -> Result<T>) -> c_int {
    guard_then(name, body, group::fail)
}

fn guard_then<T: Into<Progress>>(
    name: &str,
    body: impl FnOnce() -> Result<T>,
    failed: fn(&Error),
) -> c_int {
    let error = match catch_unwind(AssertUnwindSafe(|| body().map(T::into))) {
        Ok(Ok(Progress::Done)) => return SUCCESS,
        Ok(Ok(Progress::Started)) => return IN_PROGRESS,
        Ok(Err(error)) => error,
        Err(_) => Error::internal("a panic was caught"),
    };
    let kind = error.kind();
    let error = if error.reported { error } else { error.within(name) };
    let _ = catch_unwind(AssertUnwindSafe(|| failed(&health::report(error))));
    kind as c_int
}

/// Runs `body` on the communicator behind `handle`, and names its rank in any error.
fn on<T>(handle: CommHandle, body: impl FnOnce(&Arc<Comm>) -> Result<T>) -> Result<T> {
    let comm = handles::find(handle)?;
    body(&comm).map_err(|error| comm.blame(error))
}

/// [`guard`] around [`on`].
fn guard_on(name: &str, handle: CommHandle, body: impl FnOnce(&Arc<Comm>) -> Result<()>) -> c_int {
    guard(name, || on(handle, body))
}

/// Callers probe for optional features, so a refusal is printed only on request.
fn refuse(name: &str) -> c_int {
    let error =
        Error::usage(format!("{name} is not supported by oxccl; see docs/compatibility.md"));
    let _ = catch_unwind(|| {
        log::warning!("{error}");
        health::remember(&error);
    });
    error.kind() as c_int
}

/// An argument in which a call returns a value: NULL or writable, and perhaps unaligned.
#[repr(transparent)]
struct Out<T>(*mut T);

// SAFETY: the ABI has callers keep the place valid until the call is no longer in progress.
unsafe impl<T: Send> Send for Out<T> {}

impl<T> Out<T> {
    fn required(self, name: &str) -> Result<Self> {
        if self.0.is_null() { Err(null(name)) } else { Ok(self) }
    }

    /// As [`Self::required`], for a result that is zero until the call succeeds.
    fn cleared(self, name: &str) -> Result<Self>
    where
        T: Default,
    {
        self.required(name).inspect(|out| out.set(T::default()))
    }

    fn set(&self, value: T) {
        if !self.0.is_null() {
            // SAFETY: the type's promise.
            unsafe { self.0.write_unaligned(value) }
        }
    }
}

/// # Safety
/// `pointer` must be NULL or point to `length` items that outlive the call.
unsafe fn array<'a, T>(name: &str, pointer: *const T, length: usize) -> Result<&'a [T]> {
    if pointer.is_null() {
        return Err(null(name));
    }
    if !pointer.is_aligned() {
        return Err(Error::argument(format!("{name} is not aligned for its type")));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(pointer, length) })
}

fn null(name: &str) -> Error {
    Error::argument(format!("{name} is NULL; pass a valid pointer"))
}
