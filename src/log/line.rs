//! NCCL's line formats, which people's scripts parse.

use std::fmt::{self, Arguments, Display, Write};
use std::panic::Location;

use tz::DateTime;

/// The `host:pid:tid [dev]` part of a line.
pub(super) struct LinePrefix<'a> {
    pub host: &'a str,
    pub pid: u32,
    pub tid: i32,
    pub device: i32,
}

impl Display for LinePrefix<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}:{} [{}]", self.host, self.pid, self.tid, self.device)
    }
}

struct Timestamp(Option<DateTime>);

impl Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Some(time) = self.0 else { return f.write_str("0000-00-00 00:00:00") };
        write!(f, "{:04}-{:02}-{:02} ", time.year(), time.month(), time.month_day())?;
        write!(f, "{:02}:{:02}:{:02}", time.hour(), time.minute(), time.second())
    }
}

pub(super) fn info(prefix: &LinePrefix, message: Arguments) -> String {
    plain(format_args!("{prefix} NCCL INFO {message}"))
}

pub(super) fn warning(
    time: Option<DateTime>,
    prefix: &LinePrefix,
    place: &Location,
    message: Arguments,
) -> String {
    let (time, file, line) = (Timestamp(time), place.file(), place.line());
    plain(format_args!("\n[{time}] {prefix} {file}:{line} NCCL WARN {message}"))
}

pub(super) fn plain(text: Arguments) -> String {
    let mut line = String::with_capacity(256);
    // `format!` would panic if an argument's `Display` failed; half a line is more use.
    let _ = line.write_fmt(text);
    line.push('\n');
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    const PREFIX: LinePrefix = LinePrefix { host: "node7", pid: 41, tid: 43, device: 2 };

    #[test]
    fn a_warning_starts_on_a_fresh_line_with_a_padded_time() {
        let time = DateTime::from_timespec(981_173_106, 0, tz::TimeZoneRef::utc()).ok();
        let place = Location::caller();
        let expected = format!(
            "\n[2001-02-03 04:05:06] node7:41:43 [2] src/log/line.rs:{} NCCL WARN 100% lost\n",
            place.line()
        );
        assert_eq!(warning(time, &PREFIX, place, format_args!("100% lost")), expected);
    }

    #[test]
    fn an_argument_that_fails_to_format_still_gives_a_line() {
        struct Failing;
        impl Display for Failing {
            fn fmt(&self, _: &mut fmt::Formatter) -> fmt::Result {
                Err(fmt::Error)
            }
        }
        assert_eq!(
            info(&PREFIX, format_args!("got {Failing}")),
            "node7:41:43 [2] NCCL INFO got \n"
        );
    }
}
