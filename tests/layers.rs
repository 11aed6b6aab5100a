//! The shape of the source: imports point down and never in a circle, and a type's name is unique.
//!
//! It needs no crate, so it also runs without a build of the library:
//! `rustc --edition 2024 --test tests/layers.rs -o target/layers && target/layers`.

#[path = "layers/modules.rs"]
mod modules;
#[path = "layers/tokens.rs"]
mod tokens;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};

use modules::{Crate, ModulePath};

const PAGE: &str = include_str!("../docs/architecture.md");

/// The modules of `src/` as the table's first column names them, from the top.
fn layers() -> Vec<&'static str> {
    let (_, rest) = PAGE.split_once("\n## Layout\n").expect("a layout section");
    let rows = rest.lines().take_while(|line| !line.starts_with('#'));
    let paths = rows.filter_map(|row| row.split('|').nth(1)).flat_map(|cell| cell.split('`'));
    paths.filter_map(|path| path.strip_prefix("src/")).map(first_word).collect()
}

fn first_word(text: &str) -> &str {
    text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default()
}

fn sources(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| sources(entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().is_some_and(|it| it == "rs").then_some(path)),
    }
}

/// What follows each `crate::`. Of a list in braces, that is the first word of each item.
fn imports(code: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for path in code.split("crate::").skip(1) {
        names.push(first_word(path));
        let mut depth = 0;
        for (at, mark) in path.match_indices(['{', ',', '}']).take_while(|_| path.starts_with('{'))
        {
            depth += i32::from(mark == "{") - i32::from(mark == "}");
            match depth {
                0 => break,
                1 if mark != "}" => names.push(first_word(&path[at + 1..])),
                _ => {}
            }
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

#[test]
fn imports_point_down_the_layout_table() {
    let (layers, root) = (layers(), PathBuf::from("src"));
    let mut wrong = Vec::new();
    for file in sources(root.clone()) {
        let name = file.strip_prefix(&root).unwrap().to_str().unwrap();
        let module = first_word(name);
        // The root only lists the modules, and the command is a crate of its own.
        if ["lib", "bin"].contains(&module) {
            continue;
        }
        let level = layers.iter().position(|&layer| layer == module);
        let allowed = &layers[level.unwrap_or_else(|| panic!("the table lacks {module}"))..];
        let text = fs::read_to_string(&file).unwrap();
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
        let code = code.collect::<Vec<_>>().join("\n");
        let upward = imports(&code).into_iter().filter(|import| !allowed.contains(import));
        wrong.extend(upward.map(|import| format!("src/{name} imports crate::{import}")));
    }
    assert!(wrong.is_empty(), "against the order in docs/architecture.md:\n{}", wrong.join("\n"));
}

fn read_crate(folder: &Path) -> Crate {
    Crate::read(&|file| fs::read_to_string(folder.join(file)).ok())
}

/// For one folder: who imports from whom, with an example. A sub-folder is one node, and the
/// folder's own file is `self`.
type Graph = BTreeMap<String, BTreeMap<String, String>>;

/// The shortest way from `start` back to itself, as the examples of its imports.
fn circle_through(graph: &Graph, start: &str) -> Option<Vec<String>> {
    let (mut queue, mut seen) = (VecDeque::from([(start, Vec::new())]), BTreeSet::new());
    while let Some((node, way)) = queue.pop_front() {
        for (next, example) in graph.get(node).into_iter().flatten() {
            let way = [&way[..], std::slice::from_ref(example)].concat();
            if next == start {
                return Some(way);
            }
            queue.extend(seen.insert(next).then_some((next.as_str(), way)));
        }
    }
    None
}

/// Each circle as its imports, sorted.
fn circles(source: &Crate) -> BTreeSet<Vec<String>> {
    let mut folders = BTreeMap::<ModulePath, Graph>::new();
    for (from, to, name) in source.imports() {
        let depth = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
        let node = |path: &ModulePath| path.get(depth).cloned().unwrap_or("self".into());
        let imports = folders.entry(from[..depth].to_vec()).or_default().entry(node(&from));
        let example = format!("{} uses {name} of {}", from.join("::"), to.join("::"));
        imports.or_default().entry(node(&to)).or_insert(example);
    }
    let ways = folders.values().flat_map(|it| it.keys().filter_map(|at| circle_through(it, at)));
    ways.map(|way| BTreeSet::from_iter(way).into_iter().collect()).collect()
}

fn shared_type_names(source: &Crate) -> Vec<String> {
    let mut owners = BTreeMap::<_, Vec<_>>::new();
    source.types().for_each(|(name, path)| owners.entry(name).or_default().push(path.join("::")));
    let shared = owners.iter().filter(|(_, paths)| paths.len() > 1);
    shared.map(|(name, paths)| format!("{name}: {}", paths.join(", "))).collect()
}

#[test]
fn no_folder_has_an_import_circle() {
    let plugins = fs::read_dir("net-plugins").unwrap().map(|it| it.unwrap().path().join("src"));
    let mut wrong = String::new();
    for folder in plugins.chain(["src".into(), "src/bin/oxccl".into()]).filter(|it| it.is_dir()) {
        for circle in circles(&read_crate(&folder)) {
            wrong += &format!("in {}:\n  {}\n", folder.display(), circle.join("\n  "));
        }
    }
    assert!(wrong.is_empty(), "import circles; move what both sides need below them:\n{wrong}");
}

#[test]
fn no_two_types_of_the_library_share_a_name() {
    let wrong = shared_type_names(&read_crate(Path::new("src")));
    assert!(wrong.is_empty(), "give these types a name each:\n{}", wrong.join("\n"));
}

/// A crate with these files, in which `a.rs` and `b/mod.rs` are empty unless given.
fn planted(root: &str, files: &[(&str, &str)]) -> Crate {
    let root = format!("mod a; mod b; {root}");
    let defaults = [("lib.rs", root.as_str()), ("a.rs", ""), ("b/mod.rs", "")];
    Crate::read(&|file| files.iter().chain(&defaults).find(|it| it.0 == file).map(|it| it.1.into()))
}

#[test]
fn planted_circles_are_found() {
    let count = |root, a, b| {
        let files = [("a.rs", a), ("b/mod.rs", b), ("b/c.rs", "use crate::a::A; pub struct C;")];
        circles(&planted(root, &files)).len()
    };
    let uses_a = "use super::a::{self, A}; pub struct B;";
    assert_eq!(count("", "pub struct A;", uses_a), 0);
    assert_eq!(count("", "use super::b::B;", uses_a), 1);
    assert_eq!(count("", "fn f() { m!(crate::b::B) }", uses_a), 1);
    assert_eq!(count("", "mod inner { use super::super::b::*; }", uses_a), 1);
    assert_eq!(count("pub use b::B as Other;", "use super::Other;", uses_a), 1);
    assert_eq!(count("pub use b::*;", "use super::B;", uses_a), 1);
    assert_eq!(count("", "use crate::b::B;", "mod c; pub struct B;"), 1, "by a sub-folder");
    assert_eq!(count("fn top(_: a::A) {}", "use super::top;", ""), 1, "by the parent's item");
    assert_eq!(count("pub use a::A; fn top(_: A) {}", "use super::top;", ""), 1);
    assert_eq!(count("pub use a::A; fn top() {}", "use super::top;", ""), 0, "only re-exported");
    assert_eq!(count("", "#[cfg(test)] mod tests { use crate::b::B; }", uses_a), 0);
    assert_eq!(count("", "// crate::b::B\nconst S: &str = r#\"\" crate::b::B\"#;", uses_a), 0);
}

#[test]
fn planted_namesakes_are_found() {
    let shared = |a| shared_type_names(&planted("pub struct Job;", &[("a.rs", a)]));
    assert_eq!(shared("fn f<'a>() -> char { '\"' } enum Job {}"), ["Job: crate, crate::a"]);
    assert_eq!(shared("type Job = u8;").len(), 1);
    assert_eq!(shared("impl Worker for u8 { type Job = u8; } #[cfg(test)] struct Job;").len(), 0);
}
