//! The part of the build script that serves `oxccl run`.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use super::{Result, run};

pub fn build(out: &Path) -> Result<()> {
    if env::var_os("CARGO_FEATURE_CLI").is_none() {
        return Ok(());
    }
    println!("cargo::rerun-if-changed=scripts/loader-modules");
    println!("cargo::rerun-if-changed=src/bin/oxccl/run/redirect.c");
    let compiler = cc::Build::new().try_get_compiler().map_err(|error| error.to_string())?;
    run(Command::new("sh").arg("scripts/loader-modules").arg(out).env("CC", compiler.path()))?;

    // A sanitizer's runtime, which every binary target gets, cannot be part of a shared library.
    if env::var_os("CARGO_CFG_SANITIZE").is_some() { Ok(()) } else { link_as_library(out) }
}

/// Does for `library.rs` what scripts/link does for the static library.
fn link_as_library(out: &Path) -> Result<()> {
    let pass = |flag: &str| println!("cargo::rustc-link-arg-bin=liboxccl-so={flag}");
    let mut exports = String::new();
    for name in include_str!("../src/ffi/exports.txt").lines() {
        pass(&format!("-Wl,--undefined={name}"));
        exports += &format!("{name}; ");
        if name.starts_with("nccl") {
            pass(&format!("-Wl,--defsym=p{name}={name}"));
            exports += &format!("p{name}; ");
        }
    }
    let map = out.join("exports.map");
    fs::write(&map, format!("{{ global: {exports}local: *; }};")).map_err(|e| e.to_string())?;
    pass("-Xlinker");
    pass(&format!("--version-script={}", map.display()));
    pass("-shared");
    pass("-Wl,-Bsymbolic,-z,nodelete,-z,defs");
    Ok(())
}
