//! The installed tree as a linker, a loader and a C compiler see it.
//!
//! Cargo cannot link the shared libraries, so these tests are ignored by default. `make test`
//! installs a tree, names it in `OXCCL_INSTALLED` and runs them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::ptr;

use libloading::Library;

const SONAMES: [&str; 2] = ["librccl.so.1", "libnccl.so.2"];
const EXPORTS: &str = include_str!("../src/ffi/exports.txt");
const UNSUPPORTED: &str = include_str!("../src/ffi/unsupported.rs");
const INVALID_USAGE: c_int = 5;

const C: [&str; 3] = ["cc", "-xc", "-std=c99"];
const CPP: [&str; 3] = ["c++", "-xc++", "-std=c++11"];

fn installed(path: &str) -> PathBuf {
    let prefix = std::env::var_os("OXCCL_INSTALLED").expect("OXCCL_INSTALLED names a prefix");
    Path::new(&prefix).join(path)
}

fn library(soname: &str) -> PathBuf {
    installed("lib").join(soname)
}

/// Runs a command that must succeed, and returns what it printed.
fn output(command: &mut Command) -> String {
    let output = command.env("LC_ALL", "C").output().unwrap_or_else(|e| panic!("{command:?}: {e}"));
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout
}

/// Each exported name with its address. A symbol version would show as a suffix of the name.
fn exported(soname: &str) -> BTreeMap<String, String> {
    output(Command::new("nm").args(["-DP", "--defined-only"]).arg(library(soname)))
        .lines()
        .map(|line| {
            let fields: Vec<_> = line.split(' ').collect();
            (fields[0].to_owned(), fields[2].to_owned())
        })
        .collect()
}

/// The values of one kind of entry in the dynamic section.
fn dynamic_entries(soname: &str, kind: &str) -> Vec<String> {
    output(Command::new("readelf").arg("-dW").arg(library(soname)))
        .lines()
        .filter_map(|line| line.split_once(&format!("({kind})")))
        .filter_map(|(_, value)| value.split_once(": "))
        .map(|(_, value)| value.trim_matches(['[', ']']).to_owned())
        .collect()
}

/// The API names in `source` that a parenthesis follows.
fn calls_in(source: &str) -> BTreeSet<&str> {
    let is_api =
        |name: &&str| ["nccl", "pnccl", "rccl", "msccl"].iter().any(|p| name.starts_with(p));
    source
        .match_indices('(')
        .filter_map(|(at, _)| {
            source[..at].trim_end().rsplit(|c: char| !c.is_alphanumeric() && c != '_').next()
        })
        .filter(is_api)
        .collect()
}

fn compiler([program, language, standard]: [&str; 3], headers: &Path) -> Command {
    let mut command = Command::new(program);
    command.args([language, standard, "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-I"]);
    command.arg(headers);
    command
}

/// Runs a program on the host back end, with a limit in case its ranks hang.
fn on_host(program: &Path) -> Command {
    let mut command = Command::new("timeout");
    command.arg("120").arg(program).env("OXCCL_BACKEND", "host");
    command
}

/// Builds a file of the repository against the installed tree. It must then run and exit with 0.
fn assert_program_passes(language: [&str; 3], source: &str, flags: &[&str]) {
    assert_passes_with_headers(&installed("include"), language, source, flags);
}

fn assert_passes_with_headers(headers: &Path, language: [&str; 3], source: &str, flags: &[&str]) {
    let (file, folder) = (source.replace('/', "-"), headers.file_name().unwrap().display());
    let name = format!("{file}-{folder}-{}{}", language[0], flags.concat());
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(source);
    let mut build = compiler(language, headers);
    build.arg(source).args(["-pthread", "-L"]).arg(installed("lib")).args(flags);
    output(build.arg("-o").arg(&program));
    output(on_host(&program).env("LD_LIBRARY_PATH", installed("lib")));
}

#[test]
#[ignore = "needs an installed tree: run `make test`"]
fn the_exports_are_the_listed_names_and_their_aliases() {
    for soname in SONAMES {
        let mut found = exported(soname);
        for name in EXPORTS.lines() {
            let address = found.remove(name);
            assert!(address.is_some(), "{soname} lacks {name}");
            if name.starts_with("nccl") {
                assert_eq!(found.remove(&format!("p{name}")), address, "{soname}: p{name}");
            }
        }
        assert!(found.is_empty(), "{soname} also exports {:?}", found.keys());
    }
}

#[test]
#[ignore = "needs an installed tree: run `make test`"]
fn each_library_has_its_soname_and_its_link() {
    for soname in SONAMES {
        assert_eq!(dynamic_entries(soname, "SONAME"), [soname]);
        let link = library(soname).with_extension("");
        assert_eq!(link.read_link().unwrap(), Path::new(soname));
    }
}

#[test]
#[ignore = "needs an installed tree: run `make test`"]
fn the_libraries_need_only_the_c_runtime_and_stay_loaded() {
    for soname in SONAMES {
        let mut needed = dynamic_entries(soname, "NEEDED");
        assert!(needed.iter().any(|name| name == "libc.so.6"), "{soname} needs {needed:?}");
        let allowed = ["libc.so.", "libm.so.", "libgcc_s.so.", "ld-linux"];
        needed.retain(|name| !allowed.iter().any(|prefix| name.starts_with(prefix)));
        assert!(needed.is_empty(), "{soname} also needs {needed:?}");
        assert!(dynamic_entries(soname, "FLAGS_1").concat().contains("NODELETE"), "{soname}");
    }
}

#[test]
#[ignore = "needs an installed tree: run `make test`"]
fn every_declared_function_is_exported() {
    let headers = ["include/rccl/rccl.h", "include/nccl.h", "include/nccl_device.h"];
    for (header, soname) in headers.into_iter().zip([SONAMES[0], SONAMES[1], SONAMES[1]]) {
        let source =
            output(compiler(C, &installed("include")).args(["-E", "-P"]).arg(installed(header)));
        let mut declared = calls_in(&source);
        assert!(declared.contains("pncclAllReduce"), "{header} declares {declared:?}");
        let exported = exported(soname);
        declared.retain(|name| !exported.contains_key(*name));
        assert!(declared.is_empty(), "{header} declares {declared:?}, which {soname} lacks");
    }
}

#[test]
#[ignore = "needs an installed tree: run `make test`"]
fn c_and_cpp_programs_run_through_each_header() {
    for language in [C, CPP] {
        assert_program_passes(language, "tests/c/any_header.c", &["-lnccl"]);
        assert_program_passes(language, "tests/c/any_header.c", &["-lrccl", "-DUSE_RCCL"]);
    }
}

/// The folder holds that release's headers, unchanged.
#[test]
#[ignore = "needs an installed tree: run `make test`"]
fn programs_built_against_the_first_release_keep_working() {
    let headers = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/c/release-0.1.0");
    assert_passes_with_headers(&headers, C, "tests/c/any_header.c", &["-lnccl"]);
    assert_passes_with_headers(&headers, C, "tests/c/any_header.c", &["-lrccl", "-DUSE_RCCL"]);
    assert_passes_with_headers(&headers, CPP, "tests/c/rccl_extras.cpp", &["-lrccl"]);
}

#[test]
#[ignore = "needs an installed tree: run `make test`"]
fn kernels_from_each_device_header_run_on_the_host() {
    for flags in [&["-lnccl"][..], &["-lrccl", "-DUSE_RCCL"]] {
        let flags = [flags, &["-DOXCCL_HOST_KERNELS"]].concat();
        assert_program_passes(["c++", "-xc++", "-std=c++14"], "tests/c/device_api.cu", &flags);
    }
}

#[test]
#[ignore = "needs an installed tree: run `make test`"]
fn the_c_example_runs() {
    assert_program_passes(C, "examples/all_reduce.c", &["-lnccl"]);
}

#[test]
#[ignore = "needs an installed tree: run `make test`"]
fn the_rccl_header_has_its_extras() {
    assert_program_passes(CPP, "tests/c/rccl_extras.cpp", &["-lrccl"]);
}

#[test]
#[ignore = "needs an installed tree: run `make test`"]
fn the_installed_command_runs_a_checked_benchmark() {
    let arguments = ["bench", "--ranks", "2", "-b", "1K", "-e", "1K"];
    let printed = output(on_host(&installed("bin/oxccl")).args(arguments));
    assert!(printed.contains("all_reduce"), "{printed}");
}

/// One test, because the last error belongs to the whole process.
#[test]
#[ignore = "needs an installed tree: run `make test`"]
fn unsupported_calls_refuse_and_say_so() {
    /// Every argument of these calls travels in integer registers or on the caller's stack, so
    /// one list of zeros, longer than any of theirs, serves them all.
    type Call<R> = unsafe extern "C" fn(
        usize,
        usize,
        usize,
        usize,
        usize,
        usize,
        usize,
        usize,
        [usize; 8],
    ) -> R;

    #[repr(C)]
    #[derive(Debug, PartialEq)]
    struct Team([c_int; 3]);

    fn call<R>(library: &Library, name: &str, fourth: usize) -> R {
        // SAFETY: see `Call`; the callers name the true result type.
        unsafe { library.get::<Call<R>>(name).unwrap()(0, 0, 0, fourth, 0, 0, 0, 0, [0; 8]) }
    }

    // SAFETY: this is our own library, whose initialisers have no preconditions.
    let library = unsafe { Library::new(library(SONAMES[0])) }.unwrap();
    let names = calls_in(UNSUPPORTED);
    assert!(names.contains("mscclRunAlgo"), "found only {names:?}");
    for name in names {
        match name {
            "ncclGetLsaMultimemDevicePointer" | "ncclGetMultimemDevicePointer" => {
                assert_eq!(call::<c_int>(&library, name, 0), 0, "{name}");
            }
            _ if name.starts_with("ncclTeam") => {
                assert_eq!(call::<Team>(&library, name, 0), Team([0; 3]), "{name}");
            }
            _ => assert_eq!(call::<c_int>(&library, name, 0), INVALID_USAGE, "{name}"),
        }
        // SAFETY: the result is a C string, valid until the next failure.
        let message =
            unsafe { CStr::from_ptr(call::<*const c_char>(&library, "ncclGetLastError", 0)) };
        let message = message.to_string_lossy();
        assert!(message.contains(&format!("{name} is not supported")), "{name}: {message}");
    }

    let mut pointer = ptr::dangling_mut::<c_void>();
    let out = (&raw mut pointer).expose_provenance();
    call::<c_int>(&library, "ncclGetMultimemDevicePointer", out);
    assert!(pointer.is_null(), "a refusal left its out-pointer set");
}
