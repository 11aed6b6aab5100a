//! The shared library, as a binary target, since `cargo install` installs nothing else.
//!
//! `build_command.rs` has it linked with `-shared`, and `oxccl run` looks for it beside itself.

use oxccl as _;

fn main() {}
