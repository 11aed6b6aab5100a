//! Tells the user of each failure once, and keeps the latest for `ncclGetLastError`.

use std::cell::Cell;
use std::path::Path;

use rustix_futex_sync::Mutex;

use crate::error::Error;
use crate::log;
use crate::os::PerProcess;

static LATEST: PerProcess<Mutex<String>> = PerProcess::new();

thread_local!(static UNREAD: Cell<Option<String>> = const { Cell::new(None) });

/// Prints `error` unless that was done before, and remembers it.
pub fn report(mut error: Error) -> Error {
    if !std::mem::replace(&mut error.reported, true) {
        log::alert!("{error}");
    }
    remember(&error);
    error
}

/// The same for the failure that ends a communicator, with where its flight record is, and how
/// long the process will live if no call reads it.
pub fn failure(mut error: Error, record: Option<&Path>, grace: Option<&str>) -> Error {
    if !std::mem::replace(&mut error.reported, true) {
        let context = grace.map_or(String::new(), |time| {
            format!(
                ". The process will exit in {time} unless a call reads this error or ends the \
                 communicator (OXCCL_ERROR_GRACE)"
            )
        });
        log::alert!("{error}{}{context}", record_note(record));
    }
    report(error)
}

pub fn record_note(record: Option<&Path>) -> String {
    record.map_or(String::new(), |path| format!(" (flight record: {})", path.display()))
}

pub fn remember(error: &Error) {
    *LATEST.get().lock() = error.to_string();
    let _ = UNREAD.try_with(|unread| unread.set(Some(error.to_string())));
}

/// The process's latest failure; but a thread that has just failed reads its own.
pub fn last_error() -> String {
    UNREAD.try_with(Cell::take).ok().flatten().unwrap_or_else(|| LATEST.get().lock().clone())
}
