//! What plugins say, and the errors made of it.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::panic::catch_unwind;
use std::sync::Arc;

use once_cell::race::OnceBox;

use crate::c::{self, Logger, Status};
use crate::{Error, ErrorKind, Host, Level, Result};

unsafe extern "C" {
    fn oxccl_net_log_to(sink: unsafe extern "C" fn(c_int, *const c_char));
    fn oxccl_net_log(_: c_int, _: c_ulong, _: *const c_char, _: c_int, _: *const c_char, ...);
}

/// The logger has no context, so every plugin's lines go to the first host.
static HOST: OnceBox<Arc<dyn Host>> = OnceBox::new();

thread_local! {
    /// The first warning of the call in progress. A plugin returns only a number, and says why
    /// here.
    static WARNING: Cell<Option<String>> = const { Cell::new(None) };
}

pub fn to(host: &Arc<dyn Host>) -> Logger {
    HOST.get_or_init(|| Box::new(Arc::clone(host)));
    // SAFETY: `sink` takes what the C side passes it.
    unsafe { oxccl_net_log_to(sink) };
    oxccl_net_log
}

unsafe extern "C" fn sink(level: c_int, message: *const c_char) {
    // SAFETY: the C side passes a terminated string.
    let message = unsafe { CStr::from_ptr(message) }.to_string_lossy();
    let message = message.trim();
    let _ = catch_unwind(|| {
        let level = if level == c::LOG_WARN { Level::Warning } else { Level::Info };
        if level == Level::Warning {
            let _ = WARNING.try_with(|first| first.set(first.take().or(Some(message.into()))));
        }
        if let Some(host) = HOST.get() {
            host.log(level, message);
        }
    });
}

/// Makes one call of a plugin's member.
pub fn check(plugin: &str, member: &str, call: impl FnOnce() -> Status) -> Result<()> {
    let take_warning = || WARNING.try_with(Cell::take).ok().flatten();
    take_warning();
    let (kind, result) = match call() {
        c::SUCCESS => return Ok(()),
        1 => (ErrorKind::System, "ncclUnhandledCudaError".into()),
        2 => (ErrorKind::System, "ncclSystemError".into()),
        3 => (ErrorKind::Internal, "ncclInternalError".into()),
        4 => (ErrorKind::InvalidArgument, "ncclInvalidArgument".into()),
        5 => (ErrorKind::InvalidUsage, "ncclInvalidUsage".into()),
        6 => (ErrorKind::Remote, "ncclRemoteError".into()),
        other => (ErrorKind::System, format!("result {other}")),
    };
    let why = take_warning().map_or("; NCCL_DEBUG=INFO shows its log".into(), |w| format!(": {w}"));
    Err(Error::new(kind, format!("net plugin {plugin}: {member} failed with {result}{why}")))
}
