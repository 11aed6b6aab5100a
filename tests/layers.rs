//! The library's imports against the order of the layout table in docs/architecture.md.

use std::fs;
use std::path::{Path, PathBuf};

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
    let (layers, root) = (layers(), Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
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
