//! The kinds of value that a variable can take.

use std::ffi::OsStr;
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use oxccl_net::variables::integer;

use super::text;
use crate::log::{Subsystem, Subsystems};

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

pub(super) trait Grammar {
    type Value;

    /// The allowed values, in words for messages and the documentation.
    fn allowed(&self) -> String;

    /// `value` is not empty, and has no blanks or quotes around it.
    fn read(&self, value: &[u8]) -> Reading<Self::Value>;
}

/// The meaning of `word`, in any letter case.
pub(super) fn look_up<T: Copy>(words: &[(&str, T)], word: &[u8]) -> Option<T> {
    let found = words.iter().find(|(name, _)| name.as_bytes().eq_ignore_ascii_case(word));
    found.map(|&(_, meaning)| meaning)
}

pub(super) fn names<T>(words: &[(&str, T)]) -> String {
    words.iter().map(|&(name, _)| name).collect::<Vec<_>>().join(", ")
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
pub(super) struct Switch;

impl Grammar for Switch {
    type Value = bool;

    fn allowed(&self) -> String {
        "0 or 1".into()
    }

    fn read(&self, value: &[u8]) -> Reading<bool> {
        let on = [("true", true), ("yes", true), ("on", true)];
        let off = [("false", false), ("no", false), ("off", false)];
        match integer(value) {
            Some(number @ (0 | 1)) => Reading::Valid(number == 1),
            Some(_) => Reading::Ignored,
            None => look_up(&on, value)
                .or(look_up(&off, value))
                .map_or(Reading::Invalid, Reading::Valid),
        }
    }
}

/// A count that is capped at the given limit. NCCL's users write 0 or -1 for "no opinion".
pub(super) struct Positive<T>(pub T);

impl<T: Copy + TryFrom<i128>> Grammar for Positive<T> {
    type Value = T;

    fn allowed(&self) -> String {
        "an integer, 1 or more".into()
    }

    fn read(&self, value: &[u8]) -> Reading<T> {
        match integer(value) {
            Some(number @ 1..) => Reading::Valid(T::try_from(number).unwrap_or(self.0)),
            Some(_) => Reading::Ignored,
            None => Reading::Invalid,
        }
    }
}

/// An integer between two bounds, both included.
pub(super) struct Between<T>(pub T, pub T);

impl<T: Copy + Display + PartialOrd + TryFrom<i128>> Grammar for Between<T> {
    type Value = T;

    fn allowed(&self) -> String {
        format!("an integer from {} to {}", self.0, self.1)
    }

    fn read(&self, value: &[u8]) -> Reading<T> {
        let number = integer(value).and_then(|number| T::try_from(number).ok());
        number.filter(|n| (self.0..=self.1).contains(n)).map_or(Reading::Invalid, Reading::Valid)
    }
}

/// A length of time.
pub(super) struct Seconds;

impl Seconds {
    /// Some thirty years: as good as for ever, and safe to add to any clock.
    const LONGEST: f64 = 1e9;
}

impl Grammar for Seconds {
    type Value = Duration;

    fn allowed(&self) -> String {
        "seconds, 0.001 or more".into()
    }

    fn read(&self, value: &[u8]) -> Reading<Duration> {
        let is_decimal = value.iter().all(|&byte| byte.is_ascii_digit() || byte == b'.');
        match Text::decode(value).parse::<f64>() {
            Ok(seconds @ 0.001..) if is_decimal => {
                Reading::Valid(Duration::from_secs_f64(seconds.min(Self::LONGEST)))
            }
            _ => Reading::Invalid,
        }
    }
}

/// One of some keywords.
pub(super) struct OneOf<T: 'static>(pub &'static [(&'static str, T)]);

impl<T: Copy> Grammar for OneOf<T> {
    type Value = T;

    fn allowed(&self) -> String {
        format!("one of {}", names(self.0))
    }

    fn read(&self, value: &[u8]) -> Reading<T> {
        look_up(self.0, value).map_or(Reading::Invalid, Reading::Valid)
    }
}

/// Turns a grammar's invalid values into warnings, for variables that should not fail a job.
pub(super) struct Lenient<G>(pub G);

impl<G: Grammar> Grammar for Lenient<G> {
    type Value = G::Value;

    fn allowed(&self) -> String {
        self.0.allowed()
    }

    fn read(&self, value: &[u8]) -> Reading<G::Value> {
        match self.0.read(value) {
            Reading::Invalid => Reading::Ignored,
            reading => reading,
        }
    }
}

pub(super) struct Text;

impl Text {
    /// Escapes what is not UTF-8 rather than replacing it, so that different values stay different.
    pub fn decode(value: &[u8]) -> String {
        str::from_utf8(value).map_or_else(|_| value.escape_ascii().to_string(), Into::into)
    }
}

impl Grammar for Text {
    type Value = String;

    fn allowed(&self) -> String {
        "any text".into()
    }

    fn read(&self, value: &[u8]) -> Reading<String> {
        Reading::Valid(Self::decode(value))
    }
}

pub(super) struct FilePath;

impl Grammar for FilePath {
    type Value = PathBuf;

    fn allowed(&self) -> String {
        "a path".into()
    }

    fn read(&self, value: &[u8]) -> Reading<PathBuf> {
        Reading::Valid(OsStr::from_bytes(value).into())
    }
}

/// A folder, or none.
pub(super) struct OptionalPath;

impl Grammar for OptionalPath {
    type Value = Option<PathBuf>;

    fn allowed(&self) -> String {
        "a path, or none".into()
    }

    fn read(&self, value: &[u8]) -> Reading<Option<PathBuf>> {
        let is_path = !value.eq_ignore_ascii_case(b"none");
        Reading::Valid(is_path.then(|| OsStr::from_bytes(value).into()))
    }
}

pub(super) struct SubsystemList;

impl SubsystemList {
    const NAMES: [(&str, Subsystems); 19] = [
        ("INIT", Subsystems::only(Subsystem::Init)),
        ("BOOTSTRAP", Subsystems::only(Subsystem::Bootstrap)),
        ("ENV", Subsystems::only(Subsystem::Env)),
        ("COLL", Subsystems::only(Subsystem::Coll)),
        ("P2P", Subsystems::only(Subsystem::P2p)),
        ("SHM", Subsystems::only(Subsystem::Shm)),
        ("NET", Subsystems::only(Subsystem::Net)),
        ("GRAPH", Subsystems::only(Subsystem::Graph)),
        ("TUNING", Subsystems::only(Subsystem::Tuning)),
        ("ALLOC", Subsystems::only(Subsystem::Alloc)),
        ("PROXY", Subsystems::only(Subsystem::Proxy)),
        ("REG", Subsystems::only(Subsystem::Reg)),
        ("ALL", Subsystems::ALL),
        // NCCL has these too, and we have nothing to say under them.
        ("ALLOC_HOST", Subsystems::NONE),
        ("CALL", Subsystems::NONE),
        ("DESTROY", Subsystems::NONE),
        ("NVLS", Subsystems::NONE),
        ("PROFILE", Subsystems::NONE),
        ("RAS", Subsystems::NONE),
    ];
}

impl Grammar for SubsystemList {
    type Value = Subsystems;

    fn allowed(&self) -> String {
        format!("a comma list of {}; a leading ^ negates it", names(&Self::NAMES))
    }

    fn read(&self, value: &[u8]) -> Reading<Subsystems> {
        let (negated, list) = negation(value);
        let meaning = |name| look_up(&Self::NAMES, name);
        let Some(named) = items(list, b',').filter_map(meaning).reduce(Subsystems::union) else {
            return Reading::Ignored;
        };
        let chosen = if negated { named.complement() } else { named };
        match items(list, b',').find(|&name| meaning(name).is_none()) {
            None => Reading::Valid(chosen),
            Some(unknown) => {
                let (unknown, allowed) = (text::show(unknown), self.allowed());
                let caveat =
                    format!("has an unknown name, {unknown}, which is skipped; allowed: {allowed}");
                Reading::Caveat(chosen, caveat)
            }
        }
    }
}
