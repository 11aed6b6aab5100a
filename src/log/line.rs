//! NCCL's line formats, which people's scripts parse.

use std::fmt::{Arguments, Write};
use std::panic::Location;

use tz::DateTime;

/// The `host:pid:tid [dev]` part of a line.
pub(super) fn prefix(host: &str, pid: u32, tid: i32, device: i32) -> String {
    format!("{host}:{pid}:{tid} [{device}]")
}

fn timestamp(time: Option<DateTime>) -> String {
    let Some(time) = time else { return "0000-00-00 00:00:00".into() };
    let date = format!("{:04}-{:02}-{:02}", time.year(), time.month(), time.month_day());
    format!("{date} {:02}:{:02}:{:02}", time.hour(), time.minute(), time.second())
}

pub(super) fn info(prefix: &str, message: Arguments) -> String {
    plain(format_args!("{prefix} NCCL INFO {message}"))
}

pub(super) fn warning(
    time: Option<DateTime>,
    prefix: &str,
    place: &Location,
    message: Arguments,
) -> String {
    let (time, file, line) = (timestamp(time), place.file(), place.line());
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
    use std::fmt::{self, Display};

    use super::*;

    #[test]
    fn a_warning_starts_on_a_fresh_line_with_a_padded_time() {
        let time = DateTime::from_timespec(981_173_106, 0, tz::TimeZoneRef::utc()).ok();
        let place = Location::caller();
        let expected = format!(
            "\n[2001-02-03 04:05:06] node7:41:43 [2] src/log/line.rs:{} NCCL WARN 100% lost\n",
            place.line()
        );
        let prefix = prefix("node7", 41, 43, 2);
        assert_eq!(warning(time, &prefix, place, format_args!("100% lost")), expected);
    }

    #[test]
    fn an_argument_that_fails_to_format_still_gives_a_line() {
        struct Failing;
        impl Display for Failing {
            fn fmt(&self, _: &mut fmt::Formatter) -> fmt::Result {
                Err(fmt::Error)
            }
        }
        let line = info(&prefix("node7", 41, 43, 2), format_args!("got {Failing}"));
        assert_eq!(line, "node7:41:43 [2] NCCL INFO got \n");
    }
}
