//! A crate's modules without its unit tests: what each defines, and where the names that it uses
//! are defined.

use std::collections::{BTreeMap, BTreeSet};

use crate::tokens::{self, is_word, item_length, nesting};

/// Starts with `crate`.
pub type ModulePath = Vec<String>;
/// Gives the text of a file, by its path under the crate's folder.
type ReadFile<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Default)]
struct Module {
    /// The module whose file holds this one.
    file: ModulePath,
    items: BTreeSet<String>,
    types: BTreeSet<String>,
    /// What each name of a `use` stands for.
    aliases: BTreeMap<String, Vec<String>>,
    globs: Vec<Vec<String>>,
    /// The paths that it uses. A re-export alone is no use: it is looked through.
    paths: BTreeSet<Vec<String>>,
}

impl Module {
    /// Reads the tree of a `use`, and gives the tokens that follow it.
    fn read_use<'a>(
        &mut self,
        mut tokens: &'a [&'a str],
        mut path: Vec<String>,
        is_public: bool,
    ) -> &'a [&'a str] {
        while let [segment, "::", rest @ ..] | ["$", segment, "::", rest @ ..] = tokens {
            path.push(segment.to_string());
            tokens = rest;
        }
        let (name, alias, rest) = match tokens {
            ["{", ..] => {
                while let ["{" | ",", rest @ ..] = tokens {
                    tokens = match rest[0] {
                        "}" => rest,
                        _ => self.read_use(rest, path.clone(), is_public),
                    };
                }
                return &tokens[1..];
            }
            [name, "as", alias, rest @ ..] => (*name, Some(alias.to_string()), rest),
            _ => (tokens[0], None, &tokens[1..]),
        };
        self.globs.extend((name == "*").then(|| path.clone()));
        path.extend((name != "self").then(|| name.to_string()));
        self.paths.extend((!is_public).then(|| path.clone()));
        self.aliases.extend(alias.or(path.last().cloned()).filter(|it| it != "*").zip(Some(path)));
        rest
    }
}

#[derive(Default)]
pub struct Crate(BTreeMap<ModulePath, Module>);

impl Crate {
    pub fn read(read: ReadFile) -> Self {
        let mut source = Self::default();
        source.read_file(vec!["crate".into()], ["lib.rs".into(), "main.rs".into()], read);
        source
    }

    fn read_file(&mut self, path: ModulePath, names: [String; 2], read: ReadFile) {
        let text = names.iter().find_map(|name| read(name));
        let text = text.unwrap_or_else(|| panic!("neither of {names:?} exists"));
        self.read_module(path.clone(), path, &tokens::split(&text), read);
    }

    fn read_module(&mut self, path: ModulePath, file: ModulePath, code: &[&str], read: ReadFile) {
        let (mut module, mut at, mut depth) = (Module { file, ..Module::default() }, 0, 0);
        let child = |name: &str| [&path[..], &[name.into()]].concat();
        while at < code.len() {
            let (rest, before) = (&code[at..], at.checked_sub(1).map_or("", |at| code[at]));
            at += match rest {
                ["#", "[", "cfg", "(", "test", ")", "]", ..] => item_length(rest),
                ["mod", name, ";", ..] => {
                    let stem = child(name)[1..].join("/");
                    self.read_file(child(name), [format!("{stem}.rs"), stem + "/mod.rs"], read);
                    3
                }
                ["mod", name, "{", ..] => {
                    let length = item_length(rest);
                    self.read_module(child(name), module.file.clone(), &rest[3..length - 1], read);
                    length
                }
                ["use", tree @ ..] => {
                    rest.len() - module.read_use(tree, vec![], matches!(before, "pub" | ")")).len()
                }
                [kind @ ("struct" | "enum" | "union" | "trait" | "type"), name, ..] => {
                    // A `type` within braces is an associated one.
                    if name.starts_with(char::is_uppercase) && (*kind != "type" || depth == 0) {
                        module.types.insert(name.to_string());
                    }
                    1
                }
                ["fn" | "const" | "static", name, "(" | "<" | ":", ..] => {
                    module.items.extend((depth == 0).then(|| name.to_string()));
                    2
                }
                [word, next, ..] if is_word(word) && before != "." && *next != ":" => {
                    let more = rest[1..].chunks(2).take_while(|it| it[0] == "::" && is_word(it[1]));
                    let segments = [*word].into_iter().chain(more.map(|it| it[1]));
                    let segments: Vec<_> = segments.map(String::from).collect();
                    let length = 2 * segments.len() - 1;
                    module.paths.insert(segments);
                    length
                }
                _ => {
                    depth += nesting(rest[0]);
                    1
                }
            };
        }
        self.0.insert(path, module);
    }

    /// The module that defines the item at `path`, as seen from `at`, and the item's name.
    fn resolve(&self, at: &[String], path: &[String]) -> Option<(ModulePath, String)> {
        let ((name, rest), module) = (path.split_first()?, self.0.get(at)?);
        let child = [at, &path[..1]].concat();
        let defines = |it: &Module| it.items.contains(name) || it.types.contains(name);
        let is_own = |first: &String| {
            ["crate", "super", "self"].contains(&first.as_str())
                || self.0.contains_key(&[at, std::slice::from_ref(first)].concat())
        };
        match name.as_str() {
            "crate" => self.resolve(&at[..1], rest),
            "super" => self.resolve(&at[..at.len() - 1], rest),
            "self" => self.resolve(at, rest),
            _ if !rest.is_empty() && self.0.contains_key(&child) => self.resolve(&child, rest),
            _ if self.0.contains_key(&child) && !module.aliases.contains_key(name) => None,
            _ => match module.aliases.get(name) {
                // `use name::name` of another crate, and a macro's `use name`, lead no further.
                Some(alias) if alias[0] != *name || self.0.contains_key(&child) => {
                    self.resolve(at, &[alias, rest].concat())
                }
                _ if defines(module) => Some((at.to_vec(), name.clone())),
                _ => (module.globs.iter().filter(|glob| is_word(name) && is_own(&glob[0])))
                    .filter_map(|glob| self.resolve(at, &[&glob[..], &["*".into()]].concat()))
                    .find(|(owner, _)| defines(&self.0[owner]))
                    .map(|(owner, _)| (owner, name.clone()))
                    .or_else(|| Some((at.to_vec(), name.clone()))),
            },
        }
    }

    /// Each use of another file's item: the two files, and the item's name.
    pub fn imports(&self) -> impl Iterator<Item = (ModulePath, ModulePath, String)> {
        let uses = self.0.iter().flat_map(move |(at, module)| {
            let found = module.paths.iter().filter_map(move |path| self.resolve(at, path));
            found.map(move |(owner, name)| (module.file.clone(), self.0[&owner].file.clone(), name))
        });
        uses.filter(|(from, to, _)| from != to)
    }

    pub fn types(&self) -> impl Iterator<Item = (&String, &ModulePath)> {
        self.0.iter().flat_map(|(path, it)| it.types.iter().map(move |name| (name, path)))
    }
}
