//! The kinds of value that a variable can take.

use std::ffi::OsStr;
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use oxccl_net::variables::integer;

use super::text;
use crate::log::Subsystems;

/// What became of a value.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Reading<T> {
    Valid(T),
    /// Used, with a warning that goes on from "NAME=VALUE ...".
    Caveat(T, String),
    /// Not allowed, but harmless: a warning, and the default.
    Ignored,
    /// Not allowed: the call fails.
    Invalid,
}

type Parser<T> = dyn Fn(&[u8]) -> Reading<T>;

pub(super) struct Grammar<T> {
    /// The allowed values, in words for messages and the documentation.
    pub allowed: String,
    /// Takes a value that is not empty, and has no blanks or quotes around it.
    pub read: Box<Parser<T>>,
}

impl<T> Grammar<T> {
    pub fn new(allowed: impl Into<String>, read: impl Fn(&[u8]) -> Reading<T> + 'static) -> Self {
        Self { allowed: allowed.into(), read: Box::new(read) }
    }
}

/// The meaning of `word`, in any letter case.
pub(super) fn look_up<T: Copy>(words: &[(impl AsRef<str>, T)], word: &[u8]) -> Option<T> {
    let found = words.iter().find(|(name, _)| name.as_ref().as_bytes().eq_ignore_ascii_case(word));
    found.map(|&(_, meaning)| meaning)
}

pub(super) fn names<T>(words: &[(impl AsRef<str>, T)]) -> String {
    words.iter().map(|(name, _)| name.as_ref()).collect::<Vec<_>>().join(", ")
}

/// The items between `separator`s, without blanks and without the empty ones.
pub(super) fn items(list: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    list.split(move |&byte| byte == separator).map(text::trim).filter(|item| !item.is_empty())
}

/// Splits off the `^` that turns a list into "all but these".
pub(super) fn negation(list: &[u8]) -> (bool, &[u8]) {
    text::trim(list).strip_prefix(b"^").map_or((false, list), |rest| (true, rest))
}

/// Off or on.
pub(super) fn switch() -> Grammar<bool> {
    let on = [("true", true), ("yes", true), ("on", true)];
    let off = [("false", false), ("no", false), ("off", false)];
    Grammar::new("0 or 1", move |value| match integer(value) {
        Some(number @ (0 | 1)) => Reading::Valid(number == 1),
        Some(_) => Reading::Ignored,
        None => look_up(&[on, off].concat(), value).map_or(Reading::Invalid, Reading::Valid),
    })
}

/// A count that is capped at `limit`. NCCL's users write 0 or -1 for "no opinion".
pub(super) fn positive<T: Copy + TryFrom<i128> + 'static>(limit: T) -> Grammar<T> {
    Grammar::new("an integer, 1 or more", move |value| match integer(value) {
        Some(number @ 1..) => Reading::Valid(T::try_from(number).unwrap_or(limit)),
        Some(_) => Reading::Ignored,
        None => Reading::Invalid,
    })
}

/// An integer between two bounds, both included.
pub(super) fn between<T>(least: T, most: T) -> Grammar<T>
where
    T: Copy + Display + PartialOrd + TryFrom<i128> + 'static,
{
    Grammar::new(format!("an integer from {least} to {most}"), move |value| {
        let number = integer(value).and_then(|number| T::try_from(number).ok());
        number.filter(|n| (least..=most).contains(n)).map_or(Reading::Invalid, Reading::Valid)
    })
}

pub(super) fn seconds() -> Grammar<Duration> {
    /// Some thirty years: as good as for ever, and safe to add to any clock.
    const LONGEST: f64 = 1e9;
    Grammar::new("seconds, 0.001 or more", |value| {
        let is_decimal = value.iter().all(|&byte| byte.is_ascii_digit() || byte == b'.');
        match text::decode(value).parse::<f64>() {
            Ok(seconds @ 0.001..) if is_decimal => {
                Reading::Valid(Duration::from_secs_f64(seconds.min(LONGEST)))
            }
            _ => Reading::Invalid,
        }
    })
}

pub(super) fn one_of<T: Copy>(keywords: &'static [(&str, T)]) -> Grammar<T> {
    Grammar::new(format!("one of {}", names(keywords)), move |value| {
        look_up(keywords, value).map_or(Reading::Invalid, Reading::Valid)
    })
}

/// Turns a grammar's invalid values into warnings, for variables that should not fail a job.
pub(super) fn lenient<T: 'static>(strict: Grammar<T>) -> Grammar<T> {
    Grammar::new(strict.allowed, move |value| match (strict.read)(value) {
        Reading::Invalid => Reading::Ignored,
        reading => reading,
    })
}

pub(super) fn any_text() -> Grammar<String> {
    Grammar::new("any text", |value| Reading::Valid(text::decode(value)))
}

pub(super) fn path() -> Grammar<PathBuf> {
    Grammar::new("a path", |value| Reading::Valid(OsStr::from_bytes(value).into()))
}

pub(super) fn optional_path() -> Grammar<Option<PathBuf>> {
    Grammar::new("a path, or none", |value| {
        let is_path = !value.eq_ignore_ascii_case(b"none");
        Reading::Valid(is_path.then(|| OsStr::from_bytes(value).into()))
    })
}

/// NCCL has these subsystems too, and we have nothing to say under them.
const SILENT_SUBSYSTEMS: [&str; 6] = ["ALLOC_HOST", "CALL", "DESTROY", "NVLS", "PROFILE", "RAS"];

pub(super) fn subsystem_list() -> Grammar<Subsystems> {
    let ours = Subsystems::ALL.iter().map(|one| (format!("{one:?}").to_uppercase(), one.into()));
    let mut words: Vec<_> = ours.chain([("ALL".into(), Subsystems::ALL)]).collect();
    words.extend(SILENT_SUBSYSTEMS.map(|name| (name.into(), Subsystems::EMPTY)));
    let allowed = format!("a comma list of {}; a leading ^ negates it", names(&words));
    Grammar::new(allowed.clone(), move |value| {
        let (negated, list) = negation(value);
        let meaning = |name| look_up(&words, name);
        let Some(named) = items(list, b',').filter_map(meaning).reduce(|all, one| all | one) else {
            return Reading::Ignored;
        };
        let chosen = if negated { !named } else { named };
        let Some(unknown) = items(list, b',').find(|&name| meaning(name).is_none()) else {
            return Reading::Valid(chosen);
        };
        let unknown = text::show(unknown);
        let caveat =
            format!("has an unknown name, {unknown}, which is skipped; allowed: {allowed}");
        Reading::Caveat(chosen, caveat)
    })
}
