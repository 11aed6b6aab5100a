//! What net and profiler plugins share: their file names, how they are opened, and their log.

use oxccl_net::{Host, Level};

use super::library::Library;
use crate::log;

/// Vendors' plugins warn of much that is harmless, so their lines need `NCCL_DEBUG`, as in NCCL.
pub struct PluginLog;

impl Host for PluginLog {
    fn variable(&self, _: &str) -> Option<String> {
        None
    }

    fn log(&self, level: Level, message: &str) {
        match level {
            Level::Info => log::info!(Init, "{message}"),
            Level::Warning => log::warning!("{message}"),
        }
    }
}

/// The files that a variable such as `NCCL_NET_PLUGIN` may mean, in order.
pub fn files(setting: Option<&str>, prefixes: [&str; 2]) -> Vec<String> {
    let Some(list) = setting else { return prefixes.map(|prefix| format!("{prefix}.so")).into() };
    let mut files = Vec::new();
    for entry in list.split(',').map(str::trim) {
        if entry.is_empty() || entry.eq_ignore_ascii_case("none") {
            continue;
        }
        files.push(entry.to_owned());
        if !(entry.contains('/') || entry.starts_with("lib") && entry.contains(".so")) {
            files.extend(prefixes.map(|prefix| format!("{prefix}-{entry}.so")));
        }
    }
    files
}

/// `None` if there is no such file.
pub fn open(file: &str) -> Result<Option<Library>, String> {
    match Library::open_now(file) {
        // The same words with another name are about a library that the plugin needs.
        Err(why) if why.starts_with(&format!("{file}: ")) && why.contains("No such file") => {
            Ok(None)
        }
        opened => opened.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_setting_expands_to_file_names() {
        let files = |setting| files(setting, ["a", "b"]).join(" ");
        assert_eq!(files(None), "a.so b.so");
        assert_eq!(files(Some("NONE")), "");
        assert_eq!(files(Some("ofi, /x/y,,libz.so.1")), "ofi a-ofi.so b-ofi.so /x/y libz.so.1");
        assert_eq!(files(Some("libfabric")), "libfabric a-libfabric.so b-libfabric.so");
    }
}
