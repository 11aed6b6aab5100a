//! docs/compatibility.md against what the library exports, refuses and reads.

use std::collections::{BTreeMap, BTreeSet};

const PAGE: &str = include_str!("../docs/compatibility.md");
const CONFIGURATION: &str = include_str!("../docs/configuration.md");
const EXPORTS: &str = include_str!("../src/ffi/exports.txt");
const UNSUPPORTED: &str = include_str!("../src/ffi/unsupported.rs");

/// The cells of each row under `heading` that starts with a name.
fn rows(page: &'static str, heading: &str) -> impl Iterator<Item = Vec<&'static str>> {
    let (_, rest) = page.split_once(&format!("\n## {heading}\n")).expect(heading);
    let rows = rest.lines().take_while(|line| !line.starts_with('#'));
    rows.filter(|line| line.starts_with("| `"))
        .map(|line| line.trim_matches('|').split('|').map(str::trim).collect())
}

/// Whether each name under `heading` is said to be supported.
fn support(heading: &str) -> BTreeMap<&'static str, bool> {
    let mut support = BTreeMap::new();
    for row in rows(PAGE, heading) {
        let [names, status, note] = row[..] else { panic!("{row:?} needs three cells") };
        assert!(["works", "differs", "unsupported"].contains(&status), "{row:?}");
        assert_eq!(note.is_empty(), status == "works", "{row:?}: only `works` has no note");
        for name in names.split(", ").map(|name| name.trim_matches('`')) {
            assert!(support.insert(name, status != "unsupported").is_none(), "{name} is repeated");
        }
    }
    support
}

fn names_where(heading: &str, wanted: impl Fn(bool) -> bool) -> BTreeSet<&'static str> {
    support(heading).into_iter().filter(|entry| wanted(entry.1)).map(|entry| entry.0).collect()
}

fn exports() -> impl Iterator<Item = &'static str> {
    EXPORTS.lines().map(|name| if name.contains("ncclCommDump") { "ncclCommDump" } else { name })
}

#[track_caller]
fn assert_same(documented: BTreeSet<&str>, real: BTreeSet<&str>) {
    assert!(!real.is_empty());
    let wrong: Vec<_> = documented.symmetric_difference(&real).collect();
    assert!(wrong.is_empty(), "docs/compatibility.md is wrong about {wrong:?}");
}

#[test]
fn the_functions_are_the_exported_ones() {
    assert_same(names_where("Functions", |_| true), exports().collect());
}

#[test]
fn the_unsupported_functions_are_those_that_refuse() {
    let words: BTreeSet<_> = UNSUPPORTED.split(|c: char| !c.is_alphanumeric()).collect();
    let refusing = exports().filter(|name| words.contains(name));
    assert_same(names_where("Functions", |supported| !supported), refusing.collect());
}

/// A unit test holds docs/configuration.md to the table of settings.
#[test]
fn the_supported_variables_are_those_that_are_read() {
    let tables = rows(CONFIGURATION, "Variables").chain(rows(CONFIGURATION, "Network variables"));
    let read = tables.map(|row| row[0].trim_matches('`'));
    let vendors = read.filter(|name| !name.starts_with("OXCCL_"));
    assert_same(names_where("Variables", |supported| supported), vendors.collect());
}
