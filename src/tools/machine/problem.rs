//! Something that is wrong with the machine, and its remedy.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Problem {
    pub severity: Severity,
    /// A fixed word for scripts.
    pub id: String,
    pub what: String,
    pub remedy: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Jobs will fail, or give wrong results.
    Error,
    /// Jobs may be slow, or not do what was asked.
    Warning,
}

impl Problem {
    pub fn error(id: &str, what: impl ToString, remedy: impl ToString) -> Self {
        let (what, remedy) = (what.to_string(), remedy.to_string());
        Self { severity: Severity::Error, id: id.into(), what, remedy }
    }

    pub fn warning(id: &str, what: impl ToString, remedy: impl ToString) -> Self {
        Self { severity: Severity::Warning, ..Self::error(id, what, remedy) }
    }
}
