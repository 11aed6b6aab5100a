//! Turns the sources' text into typed values, and collects what there is to say about them.

use super::grammar::{Grammar, Reading};
use super::sources::{RawValue, Sources};
use super::table::Variable;
use super::text;
use crate::error::{Error, Result};

/// A variable that is set, but does not do what it asks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Ignored {
    pub name: String,
    /// "environment", or a file and a line.
    pub origin: String,
    pub reason: String,
}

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

    pub fn note_applied(&mut self, name: &str, entry: &RawValue) {
        let value = text::show(&entry.value);
        self.applied.push(format!("{name} set by {} to {value}", entry.origin));
    }
}

fn about(name: &str, entry: &RawValue, problem: &str) -> String {
    format!("{name}={} (set by {}) {problem}", text::show(&entry.value), entry.origin)
}
