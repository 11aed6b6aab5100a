//! The variables by name, as `ncclParam*` shows them.

use super::grammar::{Reading, switch};
use super::sources::Sources;
use super::{network, table, text};

/// Every variable that has an effect.
pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    table::NAMES.iter().chain(network::HONOURED).copied()
}

/// The value that is set now, if it is usable. Otherwise the default, as docs/configuration.md words
/// it; a transport's variable is then empty.
pub(crate) fn value(name: &str) -> String {
    let sources = Sources::of_this_process();
    let set = sources.get(name).map_or(&[][..], |entry| &entry.value);
    match table::judge(name, set) {
        Some((is_usable, default)) if !is_usable || set.is_empty() => default.into(),
        _ => text::decode(set),
    }
}

/// A value as a number, which for a switch may be written as a word.
pub(crate) fn number(value: &str) -> Option<i128> {
    oxccl_net::variables::integer(value.as_bytes()).or_else(|| {
        match (switch().read)(value.as_bytes()) {
            Reading::Valid(is_on) => Some(is_on.into()),
            _ => None,
        }
    })
}
