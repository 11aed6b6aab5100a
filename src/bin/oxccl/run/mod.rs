//! `oxccl run`: runs a program on this library, whichever copy of RCCL or NCCL it asks for.

mod files;
mod listener;
mod supervise;

use std::ffi::{OsStr, OsString};
use std::process::{Command, ExitCode};
use std::{env, io};

use anyhow::{Context, Result};
use clap::ValueHint;

use self::files::Files;
use self::listener::JobListener;
use crate::terminal::complain;

const EXAMPLES: &str = "\
Examples:
  oxccl run -- torchrun --nproc-per-node 8 train.py
  oxccl run -- vllm serve MODEL --tensor-parallel-size 8
  srun oxccl run -- python train.py            on a cluster, put it inside the launcher
  mpirun -np 8 oxccl run -- all_reduce_perf

The exit status is the program's; 127 if there is no such program, and 126 if it cannot start.
If SIGTERM ends a job that is stuck, its flight records are written first.";

/// With an audit module, glibc sizes thread-local storage before it has seen the program's
/// libraries, and then has too little for allocators such as jemalloc.
const MORE_TLS: &str = "glibc.rtld.optional_static_tls=16384";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct RunOptions {
    /// Do not say so if no process used oxccl
    #[arg(short, long)]
    quiet: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    #[arg(value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub fn run(options: &RunOptions) -> Result<ExitCode> {
    let (program, arguments) = options.command.split_first().context("name a program")?;
    let files = Files::find()?;
    let mut command = Command::new(program);
    command.args(arguments);
    command.env("OXCCL_RUN_LIBRARY", &files.library).env("OXCCL_RUN_BRIDGE", &files.bridge);
    prepend(&mut command, "LD_AUDIT", files.redirect.as_os_str());
    prepend(&mut command, "GLIBC_TUNABLES", MORE_TLS.as_ref());
    // An enclosing `oxccl run` speaks for the whole job.
    let speaks = !options.quiet && env::var_os(listener::SOCKET_VARIABLE).is_none();
    let listener = match JobListener::open(&mut command) {
        Err(_) if !speaks => None,
        opened => opened.context("cannot listen for the job's processes; --quiet does without")?,
    };

    let running = match supervise::start(command) {
        Ok(running) => running,
        Err(error) => {
            complain(format_args!("cannot run {}: {error}", program.display()));
            let code = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
            return Ok(ExitCode::from(code));
        }
    };
    // Only now, so that its thread has the signals blocked too.
    listener.iter().for_each(JobListener::start);
    let status = supervise::wait(running, || listener.iter().for_each(|it| it.save_records()))?;
    if speaks && listener.is_some_and(|listener| !listener.has_heard()) {
        complain(format_args!(
            "no process of {} used oxccl on this host. It made no communicator, or has RCCL or \
             NCCL linked in statically, or ran its ranks elsewhere; then put `oxccl run` inside \
             the launcher, as in `srun oxccl run -- PROGRAM`",
            program.display()
        ));
    }
    Ok(supervise::end_as(status))
}

/// Puts `entry` first in a list with colons, unless the list has it.
fn prepend(command: &mut Command, variable: &str, entry: &OsStr) {
    let mut list = entry.to_owned();
    if let Some(old) = env::var_os(variable).filter(|old| !old.is_empty()) {
        if env::split_paths(&old).any(|present| present == entry) {
            return;
        }
        list.extend([":".into(), old]);
    }
    command.env(variable, list);
}
