//! The process's log configuration, and its renewal when settings change or the process forks.

use std::cell::Cell;
use std::io;
use std::panic::Location;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use tz::{DateTime, TimeZone};

use super::filter::{self, Level, Subsystems};
use super::line;
use super::output::{self, LogOutput};

/// The debug settings.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct LogConfig {
    pub level: Level,
    pub subsystems: Subsystems,
    /// The debug file's name, before `%h` and `%p` are replaced.
    pub file: Option<PathBuf>,
    /// The value of `TZ`. The C library's `localtime` would read it on whichever thread logs.
    pub time_zone: Option<String>,
}

/// A `LogConfig` put into effect in one process.
pub(super) struct LogSink {
    config: LogConfig,
    host: String,
    pid: u32,
    zone: TimeZone,
    file: Option<LogOutput>,
    /// The files that this process or its ancestors opened, and that must not be truncated again.
    opened: Vec<PathBuf>,
}

thread_local!(pub(super) static DEVICE: Cell<i32> = const { Cell::new(0) });

/// Sets the `[dev]` field of this thread's lines.
pub(crate) fn set_device(ordinal: i32) {
    DEVICE.set(ordinal);
}

static CURRENT: ArcSwapOption<LogSink> = ArcSwapOption::const_empty();

/// Puts `config` into effect, unless it is already. Fails if the debug file cannot be opened, and
/// then logs to stdout.
pub(crate) fn configure(config: LogConfig) -> io::Result<()> {
    renew(Some(config)).1
}

pub(super) fn current() -> Arc<LogSink> {
    let inherited = |sink: &Arc<LogSink>| sink.pid != std::process::id();
    CURRENT.load_full().filter(|sink| !inherited(sink)).unwrap_or_else(|| renew(None).0)
}

/// Makes the sink this process's own, with a new configuration or the one it has.
fn renew(config: Option<LogConfig>) -> (Arc<LogSink>, io::Result<()>) {
    let _lock = SinkLock::take();
    let old = CURRENT.load_full();
    let config = config.or_else(|| Some(old.as_ref()?.config.clone())).unwrap_or_default();
    let opened = old.as_ref().map(|old| old.opened.clone()).unwrap_or_default();
    match old {
        // A child may have closed the descriptors it inherited and reused their numbers.
        Some(old) if old.pid != std::process::id() => std::mem::forget(old),
        Some(old) if old.config == config => return (old, Ok(())),
        _ => {}
    }
    let mut sink = LogSink {
        host: short_host_name(rustix::system::uname().nodename().to_bytes()),
        pid: std::process::id(),
        zone: time_zone(config.time_zone.as_deref()),
        file: None,
        opened,
        config,
    };
    let outcome = sink.open_file();
    let sink = Arc::new(sink);
    CURRENT.store(Some(sink.clone()));
    filter::set(sink.config.level, sink.config.subsystems);
    (sink, outcome)
}

impl LogSink {
    fn open_file(&mut self) -> io::Result<()> {
        let wanted = self.config.file.as_deref().filter(|_| self.config.level >= Level::Warn);
        let Some(pattern) = wanted else { return Ok(()) };
        let path = output::expand(pattern, &self.host, self.pid);
        let is_new = !self.opened.contains(&path);
        self.file = Some(LogOutput::open(&path, is_new)?);
        self.opened.extend(is_new.then_some(path));
        Ok(())
    }

    pub fn level(&self) -> Level {
        self.config.level
    }

    pub fn prefix(&self, device: i32) -> String {
        let tid = rustix::thread::gettid().as_raw_nonzero().get();
        line::prefix(&self.host, self.pid, tid, device)
    }

    pub fn now(&self) -> Option<DateTime> {
        DateTime::now(self.zone.as_ref()).or_else(|_| DateTime::now(tz::TimeZoneRef::utc())).ok()
    }

    pub fn print(&self, line: &str) {
        self.write(self.file.as_ref().unwrap_or(&LogOutput::Stdout), line);
    }

    pub fn alert(&self, line: &str) {
        let _ = LogOutput::Stderr.write(line);
        if let Some(file) = self.file.as_ref().filter(|f| !f.is_same_file_as(&LogOutput::Stderr)) {
            self.write(file, line);
        }
    }

    fn write(&self, output: &LogOutput, line: &str) {
        const FULL: &str = "the debug log has reached the file size limit, and loses its later \
                            lines; raise the limit (ulimit -f), or lower NCCL_DEBUG";
        let is_full = output.write(line).is_err_and(|it| it.kind() == io::ErrorKind::FileTooLarge);
        if is_full && super::first_time(FULL) {
            let (prefix, place) = (self.prefix(DEVICE.get()), Location::caller());
            let line = line::warning(self.now(), &prefix, place, format_args!("{FULL}"));
            let _ = LogOutput::Stderr.write(&line);
        }
    }
}

/// The name up to its first dot, fit for use in a file name.
fn short_host_name(name: &[u8]) -> String {
    String::from_utf8_lossy(name).split('.').next().unwrap_or_default().replace(['%', '/'], "-")
}

fn time_zone(name: Option<&str>) -> TimeZone {
    name.map_or_else(TimeZone::local, TimeZone::from_posix_tz).unwrap_or_else(|_| TimeZone::utc())
}

/// The right to replace the sink, so that no thread truncates a file that another has written to.
///
/// A mutex that was held at a fork stays locked in the child for ever. This lock holds its owner's
/// pid, so a child can tell that the owner is not one of its threads.
struct SinkLock;

static LOCK_OWNER: AtomicU32 = AtomicU32::new(0);

impl SinkLock {
    fn take() -> Self {
        let pid = std::process::id();
        while LOCK_OWNER.swap(pid, Ordering::Acquire) == pid {
            std::thread::sleep(Duration::from_micros(100));
        }
        Self
    }
}

impl Drop for SinkLock {
    fn drop(&mut self) {
        LOCK_OWNER.store(0, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_name_loses_its_domain_and_special_characters() {
        assert_eq!(short_host_name(b"a/b%c.example.org"), "a-b-c");
    }

    #[test]
    fn an_unknown_time_zone_is_utc() {
        let offset = |name| time_zone(Some(name)).find_local_time_type(0).unwrap().ut_offset();
        assert_eq!([offset("JST-9"), offset("No/Where"), offset("")], [9 * 3600, 0, 0]);
    }
}
