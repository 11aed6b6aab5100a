//! How messages name this rank, its peers and its communicator.

use super::Health;
use super::snapshot::name_time;

const LONGEST_LABEL: usize = 64;

/// `hash` is in hexadecimal. The label is the user's text, so it is quoted and escaped.
pub fn name_communicator(hash: &str, label: Option<&str>) -> String {
    label.map_or(hash.into(), |label| format!("{hash} {label:?}"))
}

impl Health {
    /// What the application calls the communicator.
    pub fn set_label(&self, label: &str) {
        self.label.get_or_init(|| label.chars().take(LONGEST_LABEL).collect());
    }

    /// The communicator's hash, as all messages spell it.
    pub fn hash(&self) -> String {
        format!("{:#x}", self.name)
    }

    pub(super) fn title(&self) -> String {
        let label = self.label.get().map(String::as_str);
        format!("communicator {}", name_communicator(&self.hash(), label))
    }

    /// Says who this rank is, and who `parties` are, where `text` gives only their numbers.
    pub(super) fn with_names(&self, text: &str, parties: &[usize]) -> String {
        let others = parties.iter().copied().filter(|&rank| rank != self.rank);
        let with = self.unnamed(text, others).map_or(String::new(), |it| format!("; with {it}"));
        format!("{text} [this is {} of {}{with}]", self.who(self.rank), self.title())
    }

    /// The same for a text that goes to other communicators.
    pub(super) fn for_other_communicators(&self, text: &str, parties: &[usize]) -> String {
        let names = self.unnamed(text, parties.iter().copied()).map(|names| format!(" [{names}]"));
        format!("in {}, {text}{}", self.title(), names.unwrap_or_default())
    }

    /// The full names of those of `ranks` that `text` does not name in full.
    fn unnamed(&self, text: &str, ranks: impl Iterator<Item = usize>) -> Option<String> {
        let names = ranks.filter(|&rank| rank < self.ranks()).map(|it| self.who(it).to_string());
        let names: Vec<_> = names.filter(|name| !text.contains(name)).collect();
        (!names.is_empty()).then(|| names.join(" and "))
    }

    pub(super) fn name_stall(&self, lasted_ms: u64, diagnosis: &str) -> String {
        let (title, time) = (self.title(), name_time(lasted_ms));
        let context = match self.policy.timeout_ms {
            None => ". The job goes on waiting; OXCCL_TIMEOUT would make this an error",
            Some(_) => "",
        };
        let own = self.who(self.rank);
        format!("{title} has stalled for {time}: {diagnosis}{context} [seen by {own}]")
    }
}
