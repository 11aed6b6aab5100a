//! Finds net plugins by RCCL's and NCCL's names, and loads them.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use oxccl_net::import::{self, Found};
use oxccl_net::{Host, Net};
use rustix_futex_sync::Mutex;

use super::candidate::{Candidate, Kind, Unusable, admit};
use crate::os::plugin::{self, PluginLog, files};
use crate::os::{self, PerProcess};
use crate::settings::Variables;

type StartedPlugin = Result<Arc<dyn Net>, Unusable>;

/// By the table's address: a plugin is initialised once, under however many names it is found.
static STARTED: PerProcess<Mutex<BTreeMap<usize, StartedPlugin>>> = PerProcess::new();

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
    let Some(library) = plugin::open(file)? else { return Ok(None) };
    // SAFETY: only the address is taken.
    let symbol = |name: &str| NonNull::new(unsafe { library.symbol::<*mut c_void>(name) }.ok()?);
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
