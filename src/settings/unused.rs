//! Variables that are set and have no effect here, and why.

use super::sources::{SetBy, Sources, has_our_prefix};
use super::{network, table, text};

#[derive(Clone, Copy, Debug, derive_more::Display, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum WhyUnused {
    #[display("did you mean {_0}?")]
    Misspelt(&'static str),
    #[display("the built-in transports have no such setting")]
    Network,
    #[display("no such setting here")]
    Unknown,
    #[display("only read from the environment")]
    OnlyInEnvironment,
    #[display("lines of a file are not exported to the environment")]
    NotExported,
    #[display("meant for other software")]
    Foreign,
}

/// Names that we know and do not act on. A final `*` stands for any ending.
pub(super) const KNOWN: [(WhyUnused, &[&str]); 2] = [
    (
        WhyUnused::Network,
        &[
            "NCCL_IB_*",
            "NCCL_NET_*",
            "NCCL_PXN_*",
            "NCCL_SOCKET_*",
            "RCCL_FORCE_ENABLE_*",
            "RCCL_IB_*",
        ],
    ),
    (
        WhyUnused::Foreign,
        &[
            // Container images and build systems.
            "NCCL_DIR",
            "NCCL_HOME",
            "NCCL_INCLUDE_DIR",
            "NCCL_LIB_DIR",
            "NCCL_PATH",
            "NCCL_ROOT",
            "NCCL_ROOT_DIR",
            "NCCL_VERSION",
            "RCCL_HOME",
            "RCCL_PATH",
            "RCCL_ROOT",
            // PyTorch's older names for its own settings.
            "NCCL_ASYNC_ERROR_HANDLING",
            "NCCL_BLOCKING_WAIT",
            "NCCL_DESYNC_DEBUG",
            "NCCL_ENABLE_TIMING",
            // NCCL's profiler plugins.
            "NCCL_INSPECTOR_*",
            "NCCL_PROFILE_*",
            // The loader's module of `oxccl run`.
            "OXCCL_RUN_BRIDGE",
            "OXCCL_RUN_LIBRARY",
            // nccl-tests, and this project's build and tests.
            "NCCL_TESTS_*",
            "OXCCL_CLANG",
            "OXCCL_GPU_TARGETS",
            "OXCCL_INSTALLED",
            "OXCCL_PTXAS",
            "OXCCL_TEST_*",
            "OXCCL_WERROR",
        ],
    ),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Unused {
    pub name: String,
    pub origin: SetBy,
    pub reason: WhyUnused,
}

impl Unused {
    /// Whether it is meant for other software, and so no cause for a warning.
    pub fn is_foreign(&self) -> bool {
        self.reason == WhyUnused::Foreign
    }
}

/// A wrong file can hold any number of names; more than this many help nobody.
const LIMIT: usize = 256;

pub(super) fn find(sources: &Sources) -> impl Iterator<Item = Unused> {
    let unused = sources.iter().filter_map(|(name, entry)| {
        let reason = reason(name, &entry.origin)?;
        Some(Unused { name: name.into(), origin: entry.origin.clone(), reason })
    });
    unused.take(LIMIT)
}

/// One line that names them all, grouped by reason.
pub(super) fn describe(unused: &[Unused]) -> String {
    let mut sorted: Vec<_> = unused.iter().collect();
    sorted.sort_by_key(|unused| unused.reason);
    let groups = sorted.chunk_by(|a, b| a.reason == b.reason).map(|group| {
        let names = group.iter().map(|Unused { name, origin, .. }| match origin {
            SetBy::Environment | SetBy::Config => name.clone(),
            file => format!("{name} at {file}"),
        });
        format!("{} ({})", names.collect::<Vec<_>>().join(", "), group[0].reason)
    });
    format!("set, but without effect in oxccl: {}", groups.collect::<Vec<_>>().join("; "))
}

fn honoured() -> impl Iterator<Item = &'static str> {
    table::NAMES.iter().chain(network::HONOURED).copied()
}

/// `None` for a variable that has an effect.
fn reason(name: &str, origin: &SetBy) -> Option<WhyUnused> {
    let in_file = *origin != SetBy::Environment;
    if honoured().any(|known| known == name) {
        return (in_file && name == table::CONF_FILE.name).then_some(WhyUnused::OnlyInEnvironment);
    }
    let misspelt = || nearest(name).map(WhyUnused::Misspelt);
    Some(match KNOWN.iter().find(|(_, patterns)| text::matches_any(patterns, name)) {
        Some((WhyUnused::Network, _)) => misspelt().unwrap_or(WhyUnused::Network),
        Some((WhyUnused::Foreign, _)) if in_file => WhyUnused::NotExported,
        Some(&(reason, _)) => reason,
        None if !has_our_prefix(name.as_bytes()) => WhyUnused::NotExported,
        None => misspelt().unwrap_or(WhyUnused::Unknown),
    })
}

/// The variable that `name` is likely a slip for, whichever prefix it has.
fn nearest(name: &str) -> Option<&'static str> {
    let name = name.to_ascii_uppercase();
    let (prefix, stem) = name.split_once('_')?;
    // NCCL has hundreds of real names, some only two letters from one of ours.
    let tolerance = if prefix == "OXCCL" { (stem.len() / 3).max(2) } else { 1 };
    let distances = honoured()
        .filter_map(|known| Some((strsim::osa_distance(stem, known.split_once('_')?.1), known)));
    distances.min().filter(|&(distance, _)| distance <= tolerance).map(|(_, known)| known)
}
