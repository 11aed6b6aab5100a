//! Gathers names and values from the environment and the files, in order of precedence.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::{file, table, text};

const PREFIXES: [&str; 3] = ["NCCL_", "RCCL_", "OXCCL_"];

/// Where a value was set.
#[derive(Clone, Debug, derive_more::Display, PartialEq, Eq)]
pub(super) enum SetBy {
    #[display("environment")]
    Environment,
    #[display("{path}:{line}")]
    File { path: String, line: usize },
    #[display("ncclConfig_t")]
    Config,
}

pub(super) struct RawValue {
    pub value: Vec<u8>,
    pub origin: SetBy,
}

/// The winning value of every name that is set.
#[derive(Default)]
pub(super) struct Sources {
    entries: BTreeMap<String, RawValue>,
    /// Files and lines that could not be read.
    pub warnings: Vec<String>,
    pub time_zone: Option<String>,
    /// The user's folder for all programs' caches.
    cache_home: Option<PathBuf>,
    temp_dir: Option<PathBuf>,
}

impl Sources {
    pub fn of_this_process() -> Self {
        Self::gather(std::env::vars_os(), Path::new("/etc"))
    }

    pub fn gather(environment: impl Iterator<Item = (OsString, OsString)>, etc: &Path) -> Self {
        let mut sources = Self::default();
        let mut home = None;
        for (name, value) in environment {
            match name.as_bytes() {
                b"HOME" if !value.is_empty() => home = Some(PathBuf::from(value)),
                b"XDG_CACHE_HOME" if Path::new(&value).is_absolute() => {
                    sources.cache_home = Some(value.into());
                }
                b"TMPDIR" if Path::new(&value).is_absolute() => {
                    sources.temp_dir = Some(value.into());
                }
                b"TZ" => sources.time_zone = value.into_string().ok(),
                name if has_our_prefix(name) => {
                    let value = text::clean(value.as_bytes()).to_vec();
                    sources.insert(text::show(name), value, SetBy::Environment);
                }
                _ => {}
            }
        }
        sources.cache_home = sources.cache_home.or_else(|| Some(home.as_ref()?.join(".cache")));
        if let Some(chosen) = sources.get(table::CONF_FILE.name).map(|entry| entry.value.clone()) {
            sources.add_file(Path::new(OsStr::from_bytes(&chosen)), true);
        } else if let Some(home) = home {
            sources.add_file(&home.join(".rccl.conf"), false);
            sources.add_file(&home.join(".nccl.conf"), false);
        }
        sources.add_file(&etc.join("rccl.conf"), false);
        sources.add_file(&etc.join("nccl.conf"), false);
        sources
    }

    pub fn default_cache_dir(&self) -> Option<PathBuf> {
        Some(self.cache_home.as_ref()?.join("oxccl"))
    }

    pub fn default_record_dir(&self) -> PathBuf {
        let user = rustix::process::geteuid().as_raw();
        self.temp_dir.as_deref().unwrap_or(Path::new("/tmp")).join(format!("oxccl-{user}"))
    }

    /// An empty value hides those of lower precedence and means the default.
    pub fn get(&self, name: &str) -> Option<&RawValue> {
        self.entries.get(name).filter(|entry| !entry.value.is_empty())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &RawValue)> {
        self.entries.keys().filter_map(|name| Some((name.as_str(), self.get(name)?)))
    }

    /// The first value set wins, within one file too, as in NCCL.
    fn insert(&mut self, name: String, value: Vec<u8>, origin: SetBy) {
        self.entries.entry(name).or_insert(RawValue { value, origin });
    }

    fn add_file(&mut self, path: &Path, must_exist: bool) {
        let shown = text::show(path.as_os_str().as_bytes());
        match file::read(path) {
            Ok(bytes) => self.add_lines(&shown, &bytes),
            // Containers often run with a HOME that the user may not even look into.
            Err(cause) if must_exist || (cause.kind() != ErrorKind::NotFound && path.exists()) => {
                self.warnings.push(format!("cannot read settings from {shown}: {cause}"));
            }
            Err(_) => {}
        }
    }

    /// `shown` names the file that `bytes` came from.
    pub fn add_lines(&mut self, shown: &str, bytes: &[u8]) {
        let mut malformed = Vec::new();
        for (number, line) in file::lines(bytes) {
            let origin = SetBy::File { path: shown.into(), line: number };
            match file::assignment(&line) {
                Some((name, value)) => self.insert(text::show(name.as_bytes()), value, origin),
                None => malformed.push((origin, line)),
            }
        }
        if let [(origin, line), others @ ..] = &malformed[..] {
            let line = text::show(line);
            let mut warning = format!("{origin}: skipping \"{line}\", which is not NAME=VALUE");
            if !others.is_empty() {
                warning += &format!(", and {} more like it", others.len());
            }
            self.warnings.push(warning);
        }
    }
}

/// In any letter case, so that `nccl_debug` is at least pointed out.
pub(super) fn has_our_prefix(name: &[u8]) -> bool {
    PREFIXES.iter().any(|prefix| {
        name.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
    })
}
