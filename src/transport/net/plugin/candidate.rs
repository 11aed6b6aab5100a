//! A transport that was considered, and why it cannot be used.

use std::fmt;
use std::sync::Arc;

use oxccl_net::Net;

use crate::settings::Variables;

pub const VERBS: &str = "IB";
pub const TCP: &str = "Socket";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Plugin,
    Verbs,
    Tcp,
}

impl Kind {
    /// Ranks agree on a transport by name, so no plugin may have a built-in one's.
    pub fn named(name: &str) -> Self {
        match name {
            VERBS => Self::Verbs,
            TCP => Self::Tcp,
            _ => Self::Plugin,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub(crate) enum Unusable {
    /// Not installed, without hardware, or turned off.
    Absent(String),
    /// There to be used, and broken.
    Failed(String),
}

#[derive(Clone)]
pub(crate) struct Candidate {
    /// "IB", "Socket", or "plugin" and its file.
    pub name: String,
    pub net: Result<Arc<dyn Net>, Unusable>,
    /// What it said of the settings. These are yet to be printed.
    pub warnings: Vec<String>,
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.net {
            Ok(net) => {
                let devices: Vec<_> = net.devices().iter().map(|d| d.name.as_str()).collect();
                write!(f, "{} has {}", self.name, devices.join(", "))
            }
            Err(why) => write!(f, "{}: {why}", self.name),
        }
    }
}

/// Refuses a transport that `NCCL_NET` rules out.
pub(super) fn admit(name: &str, variables: &Variables) -> Result<(), Unusable> {
    let Some(wanted) = variables.get("NCCL_NET") else { return Ok(()) };
    // The names of RCCL's second verbs transport.
    let alias =
        name == VERBS && ["IB-CAST", "ROCM-IB"].iter().any(|it| wanted.eq_ignore_ascii_case(it));
    if alias || wanted.eq_ignore_ascii_case(name) {
        return Ok(());
    }
    Err(Unusable::Absent(format!("NCCL_NET={wanted} rules out \"{name}\"")))
}
