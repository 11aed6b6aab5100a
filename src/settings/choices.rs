//! `NCCL_PROTO` and `NCCL_ALGO`: which protocols and algorithms each collective may use.

use std::marker::PhantomData;

use serde::{Deserialize, Serialize};

use super::grammar::{Grammar, Reading, items, look_up, names, negation};
use super::text;

/// Choices as bits.
type Set = u8;

/// Something of which a collective uses one.
pub(crate) trait Choice: Copy {
    /// NCCL's names that we have nothing for stand for the empty set.
    const NAMES: &[(&str, Set)];
    const ALL: Set;

    fn bit(self) -> Set;
}

/// How data and its arrival are signalled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProtoChoice {
    /// Flags travel within the data.
    Ll = 1,
    /// Data, then a counter.
    Simple = 2,
}

impl Choice for ProtoChoice {
    const NAMES: &[(&str, Set)] =
        &[("LL", Self::Ll as Set), ("LL128", 0), ("Simple", Self::Simple as Set)];
    const ALL: Set = Self::Ll as Set | Self::Simple as Set;

    fn bit(self) -> Set {
        self as Set
    }
}

/// Which way data flows between the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AlgoChoice {
    Ring = 1,
    Tree = 2,
    /// Every rank straight to every other, in one shot or two.
    Mesh = 4,
}

impl Choice for AlgoChoice {
    const NAMES: &[(&str, Set)] = &[
        ("Ring", Self::Ring as Set),
        ("Tree", Self::Tree as Set),
        ("Mesh", Self::Mesh as Set),
        ("CollnetDirect", 0),
        ("CollnetChain", 0),
        ("NVLS", 0),
        ("NVLSTree", 0),
        ("PAT", 0),
    ];
    const ALL: Set = Self::Ring as Set | Self::Tree as Set | Self::Mesh as Set;

    fn bit(self) -> Set {
        self as Set
    }
}

const FUNCTIONS: [&str; 8] = [
    "allreduce",
    "broadcast",
    "reduce",
    "allgather",
    "reducescatter",
    "alltoall",
    "gather",
    "scatter",
];

/// The choices that the user allows. Every function has at least one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Allowed<C> {
    by_function: [Set; FUNCTIONS.len()],
    other_functions: Set,
    choice: PhantomData<C>,
}

pub(crate) type Protocols = Allowed<ProtoChoice>;
pub(crate) type Algorithms = Allowed<AlgoChoice>;

impl<C: Choice> Default for Allowed<C> {
    fn default() -> Self {
        Self::everywhere(C::ALL)
    }
}

impl<C: Choice> Allowed<C> {
    const fn everywhere(set: Set) -> Self {
        Self { by_function: [set; FUNCTIONS.len()], other_functions: set, choice: PhantomData }
    }

    /// `function` is in lower case, such as "allreduce".
    #[inline]
    pub(crate) fn allows(&self, function: &str, choice: C) -> bool {
        let index = FUNCTIONS.iter().position(|&name| name == function);
        index.map_or(self.other_functions, |index| self.by_function[index]) & choice.bit() != 0
    }

    fn parse(value: &[u8]) -> Option<Self> {
        let mut allowed = Self::default();
        for (position, entry) in items(value, b';').enumerate() {
            match entry.iter().position(|&byte| byte == b':') {
                Some(colon) => {
                    let function = text::trim(&entry[..colon]);
                    let is_named = |name: &&str| name.as_bytes().eq_ignore_ascii_case(function);
                    let index = FUNCTIONS.iter().position(is_named)?;
                    allowed.by_function[index] = Self::parse_list(&entry[colon + 1..])?;
                }
                None if position == 0 => allowed = Self::everywhere(Self::parse_list(entry)?),
                // It would undo every entry before it.
                None => return None,
            }
        }
        Some(allowed)
    }

    fn parse_list(list: &[u8]) -> Option<Set> {
        if list.is_empty() {
            return None;
        }
        let (negated, list) = negation(list);
        let named =
            items(list, b',').try_fold(0, |set, name| Some(set | look_up(C::NAMES, name)?))?;
        Some(if negated { C::ALL & !named } else { named })
    }
}

pub(super) fn choice_list<C: Choice>() -> Grammar<Allowed<C>> {
    let description = format!(
        "a comma list of {}; a leading ^ negates it; then any number of ;FUNCTION:LIST for {}",
        names(C::NAMES),
        FUNCTIONS.join(", ")
    );
    Grammar::new(description, |value| {
        let Some(mut allowed) = Allowed::parse(value) else { return Reading::Invalid };
        if allowed.other_functions == 0 {
            allowed.other_functions = C::ALL;
        }
        let mut emptied = Vec::new();
        for (function, set) in FUNCTIONS.into_iter().zip(&mut allowed.by_function) {
            if *set == 0 {
                *set = C::ALL;
                emptied.push(function);
            }
        }
        let functions = match emptied.len() {
            0 => return Reading::Valid(allowed),
            count if count == FUNCTIONS.len() => "any collective".into(),
            _ => emptied.join(", "),
        };
        let ours: Vec<_> = C::NAMES.iter().copied().filter(|&(_, set)| set != 0).collect();
        let caveat = format!(
            "leaves none of those that oxccl has ({}) for {functions}; allowing them all",
            names(&ours)
        );
        Reading::Caveat(allowed, caveat)
    })
}
