//! Turns the sources' text into typed values, and collects what there is to say about them.

use super::grammar::{Grammar, Reading};
use super::sources::{Entry, Sources};
use super::table::Variable;
use super::{Ignored, text};
use crate::error::{Error, Result};

pub(super) struct Reader<'a> {
    pub sources: &'a Sources,
    /// One line for each value that took effect.
    pub applied: Vec<String>,
    pub warnings: Vec<String>,
    /// The values that those warnings are about.
    pub passed_over: Vec<Ignored>,
    errors: Vec<String>,
}

impl<'a> Reader<'a> {
    pub fn new(sources: &'a Sources) -> Self {
        let warnings = sources.warnings.clone();
        Self { sources, applied: Vec::new(), warnings, passed_over: Vec::new(), errors: Vec::new() }
    }

    /// The value, if it is set and usable.
    pub fn get<G: Grammar>(&mut self, variable: &Variable<G>) -> Option<G::Value> {
        let Variable { name, grammar, default } = variable;
        let entry = self.sources.get(name)?;
        match grammar.read(&entry.value) {
            Reading::Valid(value) => {
                self.note_applied(name, entry);
                return Some(value);
            }
            Reading::Caveat(value, caveat) => {
                self.warn(name, &caveat);
                return Some(value);
            }
            Reading::Ignored => self.ignore(name, default, &grammar.allowed()),
            Reading::Invalid => self.reject(name, entry, &grammar.allowed()),
        }
        None
    }

    /// `problem` goes on from "NAME=VALUE ...".
    pub fn warn(&mut self, name: &str, problem: &str) {
        let Some(entry) = self.sources.get(name) else { return };
        self.warnings.push(about(name, entry, problem));
        self.passed_over.push(Ignored {
            name: name.into(),
            origin: entry.origin.to_string(),
            reason: format!("{} {problem}", text::show(&entry.value)),
        });
    }

    /// Names every bad value at once, since each try may cost a wait in a job queue.
    pub fn finish(self) -> Result<()> {
        if self.errors.is_empty() { Ok(()) } else { Err(Error::argument(self.errors.join(". "))) }
    }

    pub fn note_applied(&mut self, name: &str, entry: &Entry) {
        let value = text::show(&entry.value);
        self.applied.push(format!("{name} set by {} to {value}", entry.origin));
    }

    fn ignore(&mut self, name: &str, default: &str, allowed: &str) {
        self.warn(
            name,
            &format!("is not valid, so the default ({default}) applies; allowed: {allowed}"),
        );
    }

    fn reject(&mut self, name: &str, entry: &Entry, allowed: &str) {
        self.errors.push(about(name, entry, &format!("is not valid; allowed: {allowed}")));
    }
}

fn about(name: &str, entry: &Entry, problem: &str) -> String {
    format!("{name}={} (set by {}) {problem}", text::show(&entry.value), entry.origin)
}
