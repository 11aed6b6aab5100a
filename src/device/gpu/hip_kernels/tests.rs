use std::cell::RefCell;
use std::fs;

use super::*;

/// The conda-forge release that `make rocm-test` installs.
const HIP_6_3: c_int = 60_300_000;

/// The images tried on a runtime that takes only `accepted`. Each image is its own name.
fn tried(
    built: &[&'static str],
    compiled: Result<&'static str>,
    accepted: &str,
) -> (Vec<&'static str>, Result<RawHandle>) {
    let tries = RefCell::new(Vec::new());
    let outcome = first_accepted(
        "gfx1102",
        |name| built.iter().find(|each| **each == name).map(|each| each.as_bytes()),
        || compiled.map(str::as_bytes),
        |image| {
            tries.borrow_mut().push(str::from_utf8(image).unwrap());
            if image == accepted.as_bytes() { Ok(1) } else { Err(Error::device("error 209")) }
        },
    );
    (tries.into_inner(), outcome)
}

#[test]
fn each_refusal_leads_to_the_next_image() {
    let (built, order) =
        (["gfx1100", "gfx11-generic", "gfx1102"], ["gfx1102", "gfx11-generic", "compiled"]);
    for (index, accepted) in order.into_iter().enumerate() {
        assert_eq!(tried(&built, Ok("compiled"), accepted), (order[..=index].to_vec(), Ok(1)));
    }
}

#[test]
fn the_last_resort_names_the_gpu_every_cause_and_the_remedy() {
    let (_, outcome) = tried(&["gfx11-generic"], Err(Error::device("no libhiprtc")), "");
    let message = outcome.unwrap_err().to_string();
    let parts = ["gfx1102 GPU", "gfx11-generic", "209", "no libhiprtc", "TARGETS=gfx1102"];
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn a_cache_saves_the_second_compilation_and_a_broken_one_costs_nothing_else() {
    let root = tempfile::tempdir().unwrap();
    let get =
        |folder, code: &[u8]| cached(Some(CacheEntry::new(folder, "key")), || Ok(code.to_vec()));
    assert_eq!(get(root.path(), b"first").unwrap(), b"first");
    assert_eq!(get(root.path(), b"second").unwrap(), b"first");

    let file = root.path().join("file");
    fs::write(&file, "").unwrap();
    assert_eq!(get(&file, b"third").unwrap(), b"third");
}

/// Leaves the code object in the temporary folder, where tests/rocm/real_hip.py inspects it.
#[test]
#[ignore = "needs the real hipRTC; make rocm-test runs it"]
fn real_hiprtc_builds_the_embedded_source() {
    let (target, cache) = ("gfx1102", tempfile::tempdir().unwrap());
    let image = compiled(target, HIP_6_3, Some(cache.path())).unwrap();
    fs::write(std::env::temp_dir().join("oxccl-hiprtc.co"), image).unwrap();

    let compiler = Compiler::open(HIP_6_3).unwrap();
    let saved =
        |compiler: &Compiler, target| CacheEntry::new(cache.path(), compiler.inputs(target)).read();
    assert!(saved(&compiler, target).is_some_and(|code| code == image));
    assert!(saved(&compiler, "gfx1103").is_none());
    assert!(saved(&Compiler::open(HIP_6_3 + 1).unwrap(), target).is_none());
}
