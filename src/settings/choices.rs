//! `NCCL_PROTO` and `NCCL_ALGO`: which protocols and algorithms each collective may use.

use enumflags2::{BitFlag, BitFlags, bitflags};

use super::grammar::{Grammar, Reading, items, look_up, names, negation};
use super::text;

/// Something of which a collective uses one.
pub(crate) trait Choice: BitFlag {
    /// With `None` for NCCL's names that we have nothing for.
    const NAMES: &[(&str, Option<Self>)];
}

/// How data and its arrival are signalled.
#[bitflags]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum ProtoChoice {
    /// Flags travel within the data.
    Ll,
    /// Data, then a counter.
    Simple,
}

impl Choice for ProtoChoice {
    const NAMES: &[(&str, Option<Self>)] =
        &[("LL", Some(Self::Ll)), ("LL128", None), ("Simple", Some(Self::Simple))];
}

/// Which way data flows between the ranks.
#[bitflags]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum AlgoChoice {
    Ring,
    Tree,
    /// Every rank straight to every other, in one shot or two.
    Mesh,
}

impl Choice for AlgoChoice {
    const NAMES: &[(&str, Option<Self>)] = &[
        ("Ring", Some(Self::Ring)),
        ("Tree", Some(Self::Tree)),
        ("Mesh", Some(Self::Mesh)),
        ("CollnetDirect", None),
        ("CollnetChain", None),
        ("NVLS", None),
        ("NVLSTree", None),
        ("PAT", None),
    ];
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Allowed<C: Choice> {
    by_function: [BitFlags<C>; FUNCTIONS.len()],
    other_functions: BitFlags<C>,
}

pub(crate) type Protocols = Allowed<ProtoChoice>;
pub(crate) type Algorithms = Allowed<AlgoChoice>;

impl<C: Choice> Default for Allowed<C> {
    fn default() -> Self {
        Self::everywhere(C::all())
    }
}

impl<C: Choice> Allowed<C> {
    const fn everywhere(set: BitFlags<C>) -> Self {
        Self { by_function: [set; FUNCTIONS.len()], other_functions: set }
    }

    /// `function` is in lower case, such as "allreduce".
    #[inline]
    pub(crate) fn allows(&self, function: &str, choice: C) -> bool {
        let index = FUNCTIONS.iter().position(|&name| name == function);
        index.map_or(self.other_functions, |index| self.by_function[index]).contains(choice)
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

    fn parse_list(list: &[u8]) -> Option<BitFlags<C>> {
        if list.is_empty() {
            return None;
        }
        let (negated, list) = negation(list);
        let named: Option<Vec<_>> = items(list, b',').map(|name| look_up(C::NAMES, name)).collect();
        let named = BitFlags::from_iter(named?.into_iter().flatten());
        Some(if negated { !named } else { named })
    }
}

pub(super) fn choice_list<C: Choice>() -> Grammar<Allowed<C>> {
    let description = format!(
        "a comma list of {}; a leading ^ negates it; then any number of ;FUNCTION:LIST for {}",
        names(C::NAMES),
        FUNCTIONS.join(", ")
    );
    Grammar::new(description, |value| {
        let Some(mut allowed) = Allowed::<C>::parse(value) else { return Reading::Invalid };
        if allowed.other_functions.is_empty() {
            allowed.other_functions = C::all();
        }
        let mut emptied = Vec::new();
        for (function, set) in FUNCTIONS.into_iter().zip(&mut allowed.by_function) {
            if set.is_empty() {
                *set = C::all();
                emptied.push(function);
            }
        }
        let functions = match emptied.len() {
            0 => return Reading::Valid(allowed),
            count if count == FUNCTIONS.len() => "any collective".into(),
            _ => emptied.join(", "),
        };
        let ours: Vec<_> = C::NAMES.iter().copied().filter(|name| name.1.is_some()).collect();
        let caveat = format!(
            "leaves none of those that oxccl has ({}) for {functions}; allowing them all",
            names(&ours)
        );
        Reading::Caveat(allowed, caveat)
    })
}
