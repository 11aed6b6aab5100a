//! Turns the sources' text into typed values, and collects what there is to say about them.

use super::grammar::{Grammar, Reading};
use super::sources::{RawValue, SetBy, Sources};
use super::table::Variable;
use super::text;
use crate::error::{Error, Result};

pub(super) struct Reader<'a> {
    pub sources: &'a Sources,
    /// One line for each value that took effect.
    pub applied: Vec<String>,
    pub warnings: Vec<String>,
    /// The values that those warnings are about, as [`ignored`] words them.
    pub passed_over: Vec<String>,
    errors: Vec<String>,
}

impl<'a> Reader<'a> {
    pub fn new(sources: &'a Sources) -> Self {
        let warnings = sources.warnings.clone();
        Self { sources, applied: Vec::new(), warnings, passed_over: Vec::new(), errors: Vec::new() }
    }

    /// The value, if it is set and usable.
    pub fn get<T>(&mut self, variable: &Variable<T>) -> Option<T> {
        let Variable { name, grammar, default } = variable;
        let entry = self.sources.get(name)?;
        let Grammar { allowed, read } = grammar();
        match read(&entry.value) {
            Reading::Valid(value) => {
                self.note_applied(name, entry);
                return Some(value);
            }
            Reading::Caveat(value, caveat) => {
                self.warn(name, &caveat);
                return Some(value);
            }
            Reading::Ignored => {
                let problem = format!("is not valid, so the default ({default}) applies");
                self.warn(name, &format!("{problem}; allowed: {allowed}"));
            }
            Reading::Invalid => {
                self.errors.push(about(name, entry, &format!("is not valid; allowed: {allowed}")));
            }
        }
        None
    }

    /// `problem` goes on from "NAME=VALUE ...".
    pub fn warn(&mut self, name: &str, problem: &str) {
        let Some(entry) = self.sources.get(name) else { return };
        self.warnings.push(about(name, entry, problem));
        let reason = format!("{} {problem}", text::show(&entry.value));
        self.passed_over.push(ignored(name, &entry.origin, reason));
    }

    /// Names every bad value at once, since each try may cost a wait in a job queue.
    pub fn finish(self) -> Result<()> {
        if self.errors.is_empty() { Ok(()) } else { Err(Error::argument(self.errors.join(". "))) }
    }

    pub fn note_applied(&mut self, name: &str, entry: &RawValue) {
        let value = text::show(&entry.value);
        self.applied.push(format!("{name} set by {} to {value}", entry.origin));
    }
}

/// For a variable that is set, but does not do what it asks.
pub(super) fn ignored(name: &str, origin: &SetBy, reason: impl std::fmt::Display) -> String {
    format!("{name} ({origin}) is ignored: {reason}")
}

fn about(name: &str, entry: &RawValue, problem: &str) -> String {
    format!("{name}={} (set by {}) {problem}", text::show(&entry.value), entry.origin)
}
