//! Warnings about settings. Ranks mostly have the same, so a job gives each of them once.

use serde::{Deserialize, Serialize};

use super::sources::SetBy;
use super::unused::{self, Unused, WhyUnused};
use crate::log;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Notices {
    pub(super) warnings: Vec<String>,
    pub(super) unused: Vec<Unused>,
}

/// What ranks tell each other of one notice.
#[derive(Serialize, Deserialize)]
pub(crate) struct NoticeDigest {
    hash: [u8; 8],
    is_given: bool,
}

impl Notices {
    pub(crate) fn add_warning(&mut self, warning: String) {
        self.warnings.push(warning);
    }

    /// For a field of `ncclConfig_t` that is set, and has no effect.
    pub(crate) fn add_unused_field(&mut self, field: &str) {
        let name = format!("config.{field}");
        self.unused.push(Unused { name, origin: SetBy::Config, reason: WhyUnused::Unknown });
    }

    /// Prints those that this process does not know to have been given.
    pub(crate) fn give(&self) {
        self.print(|topic| !is_given(topic));
    }

    pub(crate) fn digests(&self) -> Vec<NoticeDigest> {
        let digest = |topic| NoticeDigest { hash: hash(topic), is_given: is_given(topic) };
        self.topics().map(digest).collect()
    }

    /// `all` has every rank's digests. The first rank that has a notice prints it, unless one knows
    /// that it was given.
    pub(crate) fn give_once(&self, rank: usize, all: &[Vec<NoticeDigest>]) {
        self.print(|topic| {
            let hash = hash(topic);
            let mut holders = all.iter().enumerate().filter_map(|(holder, digests)| {
                Some((holder, digests.iter().find(|digest| digest.hash == hash)?.is_given))
            });
            holders.all(|(holder, is_given)| holder >= rank && !is_given)
        });
        self.topics().for_each(|topic| _ = log::first_time(&settled(topic)));
    }

    fn topics(&self) -> impl Iterator<Item = &str> {
        self.warnings.iter().chain(self.unused.iter().map(|it| &it.name)).map(String::as_str)
    }

    fn print(&self, is_due: impl Fn(&str) -> bool) {
        let is_due = |topic: &str| is_due(topic) && log::first_time(topic);
        for warning in self.warnings.iter().filter(|warning| is_due(warning)) {
            log::alert!("{warning}");
        }
        let unused: Vec<_> = self.unused.iter().filter(|it| is_due(&it.name)).cloned().collect();
        if !unused.is_empty() {
            log::alert!("{}", unused::describe(&unused));
        }
    }
}

fn hash(topic: &str) -> [u8; 8] {
    let hash = blake3::hash(topic.as_bytes());
    std::array::from_fn(|index| hash.as_bytes()[index])
}

/// A topic of its own, since the rank that is yet to print may be in this process.
fn settled(topic: &str) -> String {
    format!("settled among ranks: {topic}")
}

fn is_given(topic: &str) -> bool {
    log::was_said(topic) || log::was_said(&settled(topic))
}
