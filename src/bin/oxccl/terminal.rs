//! Messages for the user, on stderr.

use std::io::{self, IsTerminal, Write};

/// Prints to stderr in one write, so that lines from several ranks do not mix.
pub fn complain(message: impl std::fmt::Display) {
    _ = io::stderr().write_all(format!("oxccl: {message}\n").as_bytes());
}

/// Rewrites one line, at a terminal only.
pub fn show_progress(step: &str) {
    if io::stderr().is_terminal() {
        _ = write!(io::stderr(), "\r\x1b[K{step}");
    }
}
