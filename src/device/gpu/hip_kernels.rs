//! Finds kernels that an AMD GPU accepts: embedded ones, else those that hipRTC compiles.

use std::ffi::c_int;
use std::path::Path;

use rustix_futex_sync::Mutex;
use zerocopy::IntoBytes;

use super::api::RawHandle;
use super::hiprtc::Compiler;
use super::kernel_cache::CacheEntry;
use super::{hip_targets, images};
use crate::error::{Error, Result};
use crate::log;
use crate::os::PerProcess;

/// By target, so that a host's GPUs share one compilation even with no cache on disk.
type CompiledImages = Vec<(String, &'static [u8])>;

static COMPILED: PerProcess<Mutex<CompiledImages>> = PerProcess::new();

/// Gives `load_module` one image after another, until the runtime accepts one.
pub fn load(
    target: &str,
    hip_version: c_int,
    cache: Option<&Path>,
    load_module: impl Fn(&'static [u8]) -> Result<RawHandle>,
) -> Result<RawHandle> {
    let compile = || compiled(target, hip_version, cache);
    first_accepted(target, images::find, compile, load_module)
}

fn first_accepted(
    target: &str,
    embedded: impl Fn(&str) -> Option<&'static [u8]>,
    compile: impl FnOnce() -> Result<&'static [u8]>,
    load_module: impl Fn(&'static [u8]) -> Result<RawHandle>,
) -> Result<RawHandle> {
    let mut refusals = Vec::new();
    for name in hip_targets::candidates(target) {
        match embedded(name).map(&load_module) {
            Some(Ok(module)) => return Ok(module),
            Some(Err(error)) => {
                log::info!(Init, "HIP refused the {name} kernels for {target}: {error}");
                refusals.push(format!("HIP refused the {name} kernels ({error})"));
            }
            None => {}
        }
    }
    if refusals.is_empty() {
        refusals.push("this build has none".into());
    }
    compile().and_then(load_module).map_err(|error| {
        Error::device(format!(
            "no kernels for this {target} GPU: {}, and hipRTC could not supply them ({error}); \
             rebuild oxccl with OXCCL_GPU_TARGETS={target}, or install ROCm's hipRTC and comgr",
            refusals.join(", ")
        ))
    })
}

fn compiled(target: &str, hip_version: c_int, cache: Option<&Path>) -> Result<&'static [u8]> {
    let mut compiled = COMPILED.get().lock();
    if let Some((_, image)) = compiled.iter().find(|entry| entry.0 == target) {
        return Ok(image);
    }
    let compiler = Compiler::open(hip_version)?;
    let entry = cache.map(|folder| CacheEntry::new(folder, compiler.inputs(target)));
    let image = keep(&cached(entry, || {
        log::alert!(
            "compiling kernels for {target} with hipRTC, which may take a minute; a build with \
             OXCCL_GPU_TARGETS={target} needs no such step"
        );
        compiler.compile(target)
    })?);
    compiled.push((target.into(), image));
    Ok(image)
}

fn cached(entry: Option<CacheEntry>, compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let Some(entry) = entry else { return compile() };
    if let Some(code) = entry.read() {
        return Ok(code);
    }
    let code = compile()?;
    if let Err(cause) = entry.write(&code) {
        log::alert!(
            "cannot save the kernels as {}: {cause}; set OXCCL_CACHE_DIR to a writable folder, or \
             every run will compile them",
            entry.path().display()
        );
    }
    Ok(code)
}

/// HIP reads an image's ELF headers in place, for as long as its module lives.
fn keep(code: &[u8]) -> &'static [u8] {
    let aligned = vec![0_u128; code.len().div_ceil(16)].leak();
    let image = &mut aligned.as_mut_bytes()[..code.len()];
    image.copy_from_slice(code);
    image
}

#[cfg(test)]
mod tests;
