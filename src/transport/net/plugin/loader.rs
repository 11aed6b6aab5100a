//! Finds net plugins by RCCL's and NCCL's names, and loads them.

use std::collections::BTreeMap;
use std::error::Error as _;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use oxccl_net::import::{self, Found};
use oxccl_net::{Host, Level, Net};
use rustix_futex_sync::Mutex;

use super::candidate::{Candidate, Kind, Unusable, admit};
use crate::log;
use crate::os::{self, PerProcess};
use crate::settings::Variables;

type StartedPlugin = Result<Arc<dyn Net>, Unusable>;

/// By the table's address: a plugin is initialised once, under however many names it is found.
static STARTED: PerProcess<Mutex<BTreeMap<usize, StartedPlugin>>> = PerProcess::new();

/// Vendors' plugins warn of much that is harmless, so their lines need `NCCL_DEBUG`, as in NCCL.
struct PluginLog;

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

/// The files that `NCCL_NET_PLUGIN` may mean, in order.
fn files(setting: Option<&str>, prefixes: [&str; 2]) -> Vec<String> {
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

pub(super) fn names_any(setting: &str) -> bool {
    !files(Some(setting), [""; 2]).is_empty()
}

/// Tries files until one works, since plugins do not expect to share a process with each other.
pub(super) fn consider(variables: &Variables) -> Vec<Candidate> {
    let mut prefixes = ["librccl-net", "libnccl-net"];
    if os::loaded_path("libcuda.so").is_some() {
        prefixes.reverse();
    }
    let (mut candidates, mut not_found) = (Vec::new(), Vec::new());
    for file in files(variables.get("NCCL_NET_PLUGIN").as_deref(), prefixes) {
        let (name, net) = match find(&file) {
            Ok(Some(found)) => {
                let name = format!("plugin {file} ({}, v{})", found.name, found.version);
                (name, admit(&found.name, variables).and_then(|()| start(found)))
            }
            Ok(None) => {
                not_found.push(file);
                continue;
            }
            Err(why) => (format!("plugin {file}"), Err(Unusable::Failed(why))),
        };
        let works = net.is_ok();
        candidates.push(Candidate { name, net, warnings: Vec::new() });
        if works {
            return candidates;
        }
    }
    if candidates.is_empty() {
        let why = match &not_found[..] {
            [] => "NCCL_NET_PLUGIN names none".into(),
            files => format!("found none of {}", files.join(", ")),
        };
        let net = Err(Unusable::Absent(why));
        candidates.push(Candidate { name: "plugin".into(), net, warnings: Vec::new() });
    }
    candidates
}

/// `None` if there is no such file.
pub(super) fn find(file: &str) -> Result<Option<Found>, String> {
    // SAFETY: the user installed it as a plugin. Binding now makes a missing symbol an error here.
    let library = match unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) } {
        // Plugins leave threads and exit handlers behind, so none is ever unloaded.
        Ok(library) => std::mem::ManuallyDrop::new(library),
        Err(error) => {
            let why = error.source().map_or_else(|| error.to_string(), ToString::to_string);
            // The same words with another name are about a library that the plugin needs.
            let absent = why.starts_with(&format!("{file}: ")) && why.contains("No such file");
            return if absent { Ok(None) } else { Err(why) };
        }
    };
    let symbol = |name: &str| {
        // SAFETY: only the address is taken.
        NonNull::new(unsafe { library.get::<*mut c_void>(name) }.ok()?.into_raw())
    };
    // SAFETY: these names are reserved for the tables, and the library stays loaded.
    let mut found = unsafe { import::find(symbol) }.map_err(|error| error.message)?;
    if Kind::named(&found.name) != Kind::Plugin {
        found.name.push_str("-plugin");
    }
    Ok(Some(found))
}

pub(super) fn start(found: Found) -> StartedPlugin {
    let mut started = STARTED.get().lock();
    let outcome = started.entry(found.address()).or_insert_with(|| {
        let host: Arc<dyn Host> = Arc::new(PluginLog);
        // SAFETY: this is the table's only start in this process.
        match unsafe { found.start(&host) } {
            Ok(net) if net.devices().is_empty() => {
                Err(Unusable::Absent("it has no devices".into()))
            }
            started => started.map_err(|error| Unusable::Failed(error.message)),
        }
    });
    outcome.clone()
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
