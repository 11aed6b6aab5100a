//! Finds the library and the loader's modules, from where this command is.

use std::path::{Path, PathBuf};
use std::{env, fs, process};

use anyhow::{Context, Result, bail, ensure};

const REDIRECT: &str = "redirect.so";
const BRIDGE: &str = "bridge.so";
const MODULES: [(&str, &[u8]); 2] = [
    (REDIRECT, include_bytes!(concat!(env!("OUT_DIR"), "/redirect.so"))),
    (BRIDGE, include_bytes!(concat!(env!("OUT_DIR"), "/bridge.so"))),
];

pub struct Files {
    pub library: PathBuf,
    pub redirect: PathBuf,
    pub bridge: PathBuf,
}

impl Files {
    pub fn find() -> Result<Self> {
        let command = env::current_exe().context("cannot tell where this command is")?;
        let bin = command.parent().unwrap_or(&command);
        let lib = bin.with_file_name("lib");
        let (installed, from_cargo) = (lib.join("librccl.so.1"), bin.join("liboxccl-so"));

        // The modules also show that the library beside them is not the vendor's.
        let modules = lib.join("oxccl");
        let (library, modules) = if installed.is_file() && modules.join(REDIRECT).is_file() {
            (installed, modules)
        } else if from_cargo.is_file() {
            (from_cargo, cached_modules()?)
        } else {
            bail!(
                "`oxccl run` needs oxccl's library, and this command is apart from it: there is \
                 neither {} with {} nor {}. Link to the command instead of copying it, or install \
                 again with `make install`, from the tarball or the wheel, or with `cargo install` \
                 and no --bin",
                installed.display(),
                modules.join(REDIRECT).display(),
                from_cargo.display()
            );
        };
        ensure!(
            !modules.as_os_str().as_encoded_bytes().contains(&b':'),
            "the dynamic loader cannot take a path with a colon; move {}",
            modules.display()
        );
        Ok(Self { library, redirect: modules.join(REDIRECT), bridge: modules.join(BRIDGE) })
    }
}

/// They are kept for good, because processes that outlive this command still name them.
fn cached_modules() -> Result<PathBuf> {
    const REMEDY: &str = "set XDG_CACHE_HOME to a folder of yours";
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
    let cache =
        cache.with_context(|| format!("no home to keep the loader's modules in; {REMEDY}"))?;
    let hash = blake3::hash(&MODULES.map(|(_, bytes)| bytes).concat()).to_hex();
    let folder = cache.join(format!("oxccl/run-{}", &hash[..16]));
    for (name, bytes) in MODULES {
        let path = folder.join(name);
        if !fs::read(&path).is_ok_and(|present| present == bytes) {
            put(&folder, &path, bytes)
                .with_context(|| format!("cannot write {} ({REMEDY})", path.display()))?;
        }
    }
    Ok(folder)
}

/// Renames into place, since the ranks of a job get here together.
fn put(folder: &Path, path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let draft = folder.join(format!("draft-{}-{:x}", process::id(), fastrand::u64(..)));
    fs::create_dir_all(folder)?;
    fs::write(&draft, bytes)?;
    fs::rename(draft, path)
}
