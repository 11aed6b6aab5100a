//! The line that tells users which library they are really running.

use std::fmt::Display;

use tracing::level_filters::LevelFilter;

use super::version::ApiVersion;
use super::{Level, first_time, line, sink};

/// Names this library, its path and its back end, once per process.
pub(crate) fn banner(backend: impl Display) {
    if LevelFilter::current() >= LevelFilter::INFO && first_time("banner event") {
        tracing::info!(target: "oxccl", "{}", text(&backend));
    }
    let sink = sink::current();
    if sink.level() >= Level::Version && first_time("banner line") {
        let text = text(&backend);
        sink.print(&match sink.level() {
            Level::Info => line::info(&sink.prefix(sink::DEVICE.get()), format_args!("{text}")),
            _ => line::plain(format_args!("{text}")),
        });
    }
}

/// Starts as NCCL's own does, since scripts look for that.
fn text(backend: &impl Display) -> String {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let version = env!("CARGO_PKG_VERSION");
    let path = mapped_file(&maps, version.as_ptr().addr()).unwrap_or("an unknown path");
    let nccl = ApiVersion::own();
    format!("NCCL version {nccl}+oxccl (oxccl {version} at {path}, {backend} back end)")
}

/// The file that `address` is mapped from, given the text of /proc/self/maps.
fn mapped_file(maps: &str, address: usize) -> Option<&str> {
    maps.lines().find_map(|mapping| {
        let (start, end) = mapping.split(' ').next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        mapping.get(mapping.find('/')?..).filter(|_| range.contains(&address))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mapping_that_holds_the_address_gives_the_path() {
        let maps = "1000-2000 r-xp 00000000 08:01 7    /usr/bin/python3\n\
                    2000-3000 r--p 00000000 08:01 9    /opt/my libs/libnccl.so.2\n\
                    3000-4000 rw-p 00000000 00:00 0    [heap]\n";
        assert_eq!(mapped_file(maps, 0x2000), Some("/opt/my libs/libnccl.so.2"));
        assert_eq!(mapped_file(maps, 0x3000), None);
    }
}
