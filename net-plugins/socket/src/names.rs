//! The grammar of `NCCL_SOCKET_IFNAME` and `NCCL_IB_HCA`: `[^][=]name,name,...`.

/// Prefixes, or whole names after `=`. After `^` they are excluded. An empty list admits all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NameList {
    pub excludes: bool,
    pub exact: bool,
    /// As written, with any `:port` suffix.
    pub entries: Vec<String>,
}

impl NameList {
    pub fn parse(text: &str) -> Self {
        let text = text.trim();
        let (excludes, text) = text.strip_prefix('^').map_or((false, text), |rest| (true, rest));
        let (exact, text) = text.strip_prefix('=').map_or((false, text), |rest| (true, rest));
        let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        Self { excludes, exact, entries: entries.map(String::from).collect() }
    }

    /// Whether it says what to use, rather than what to avoid or nothing.
    pub fn chooses(&self) -> bool {
        !self.excludes && !self.entries.is_empty()
    }

    pub fn matches(&self, pattern: &str, name: &str) -> bool {
        if self.exact { name == pattern } else { name.starts_with(pattern) }
    }

    /// The position of the first entry that matches.
    pub fn position(&self, name: &str) -> Option<usize> {
        self.entries.iter().position(|entry| self.matches(entry, name))
    }

    pub fn admits(&self, name: &str) -> bool {
        self.position(name).is_some() == self.chooses()
    }
}
