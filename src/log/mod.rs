//! Diagnostics, for two audiences.
//!
//! Every message is a `tracing` event for the application's subscriber, if it has one, and a line
//! in NCCL's format, if `NCCL_DEBUG` asks for it. The lines are written beside `tracing`'s
//! dispatch: even a scoped subscriber of ours would change the process-wide filters of the
//! application's.
//!
//! Nothing here reads the environment or takes a lock that a forked child could inherit.

#![forbid(unsafe_code)]

mod banner;
mod filter;
mod line;
mod once;
mod output;
mod ranks;
mod sink;
mod version;

use std::fmt::Arguments;
use std::panic::Location;

use tracing::level_filters::LevelFilter;

pub(crate) use banner::banner;
pub(crate) use filter::{Level, Subsystem, Subsystems};
pub(crate) use once::{first_time, was_said};
pub(crate) use ranks::{name_ranks, name_runs};
pub(crate) use sink::{LogConfig, configure, set_device};
pub(crate) use version::ApiVersion;

/// Logs an INFO line: `info!(Init, "rank {rank} is ready")`.
macro_rules! info {
    ($subsystem:ident, $($format:tt)+) => {
        if $crate::log::wants_info($crate::log::Subsystem::$subsystem) {
            $crate::log::emit_info($crate::log::Subsystem::$subsystem, format_args!($($format)+));
        }
    };
}

/// Logs a WARN line, if `NCCL_DEBUG` asks for those.
macro_rules! warning {
    ($($format:tt)+) => {
        if $crate::log::wants_warning() {
            $crate::log::emit_warning(format_args!($($format)+));
        }
    };
}

/// Logs a WARN line on stderr whatever `NCCL_DEBUG` says, and in the debug file if there is one.
macro_rules! alert {
    ($($format:tt)+) => {
        $crate::log::emit_alert(format_args!($($format)+))
    };
}

pub(crate) use {alert, info, warning};

#[inline]
pub(crate) fn wants_info(subsystem: Subsystem) -> bool {
    let level = if subsystem.is_verbose() { LevelFilter::DEBUG } else { LevelFilter::INFO };
    filter::prints_info(subsystem) || LevelFilter::current() >= level
}

#[inline]
pub(crate) fn wants_warning() -> bool {
    filter::prints_warnings() || LevelFilter::current() >= LevelFilter::WARN
}

#[cold]
pub(crate) fn emit_info(subsystem: Subsystem, message: Arguments) {
    let device = sink::DEVICE.get();
    if subsystem.is_verbose() {
        tracing::debug!(target: "oxccl", ?subsystem, device, "{message}");
    } else {
        tracing::info!(target: "oxccl", ?subsystem, device, "{message}");
    }
    if filter::prints_info(subsystem) {
        let sink = sink::current();
        sink.print(&line::info(&sink.prefix(device), message));
    }
}

#[cold]
#[track_caller]
pub(crate) fn emit_warning(message: Arguments) {
    let device = sink::DEVICE.get();
    tracing::warn!(target: "oxccl", device, "{message}");
    if filter::prints_warnings() {
        let sink = sink::current();
        sink.print(&line::warning(sink.now(), &sink.prefix(device), Location::caller(), message));
    }
}

#[cold]
#[track_caller]
pub(crate) fn emit_alert(message: Arguments) {
    let device = sink::DEVICE.get();
    tracing::warn!(target: "oxccl", device, "{message}");
    let sink = sink::current();
    sink.alert(&line::warning(sink.now(), &sink.prefix(device), Location::caller(), message));
}
