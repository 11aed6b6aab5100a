//! `oxccl completions`: a shell's completion script for this command.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap_complete::Shell;

const EXAMPLES: &str = "\
Examples:
  source <(oxccl completions bash)
  oxccl completions fish > ~/.config/fish/completions/oxccl.fish";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct CompletionsOptions {
    /// The shell that will read the script
    shell: Shell,
}

pub fn run(options: &CompletionsOptions, mut command: clap::Command) -> Result<ExitCode> {
    // The generator panics when a write fails.
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut command, "oxccl", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
