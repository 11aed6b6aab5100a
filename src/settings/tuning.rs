//! Where tuning profiles are kept.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// A profile, or a folder of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TuningPlace {
    pub path: PathBuf,
    /// Whether nobody asked for it, so that it need not exist.
    is_default: bool,
}

impl TuningPlace {
    pub fn at(path: PathBuf) -> Self {
        Self { path, is_default: false }
    }

    pub(super) fn in_cache(cache: &std::path::Path) -> Self {
        Self { path: cache.join("tuning"), is_default: true }
    }

    /// The profile, which in a folder has this `name`.
    pub fn file(&self, name: &str) -> PathBuf {
        let is_folder = self.is_default
            || self.path.as_os_str().as_bytes().ends_with(b"/")
            || self.path.is_dir();
        if is_folder { self.path.join(name) } else { self.path.clone() }
    }

    pub(crate) fn is_worth_reading(&self) -> bool {
        !self.is_default || self.path.is_dir()
    }
}
