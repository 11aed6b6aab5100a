//! The algorithms, as the steps that a rank takes for each chunk. All suit a full mesh.

use crate::kernel_abi::Peers::{self, All, Nobody, NonRoots, Root};
use crate::kernel_abi::Place::{self, Flat, Nowhere, Part};
use crate::kernel_abi::{Shape, TemplateStep};

/// How a call's bytes become one part for each rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parts {
    /// Every part is the whole buffer.
    Whole,
    /// The buffer is cut into nearly equal parts.
    Cut,
    /// The call's count is that of one part.
    Counted,
}

/// Steps are in the order of their stages.
#[derive(Clone, Copy, Debug)]
pub struct Template {
    pub name: &'static str,
    pub parts: Parts,
    pub root: &'static [TemplateStep],
    pub others: &'static [TemplateStep],
}

pub const fn fused(stage: u8, from: Peers, input: Place, to: Peers, output: Place) -> TemplateStep {
    TemplateStep { shape: Shape::Fused, stage, from, to, input, output }
}

/// Sends each peer its part of the input.
pub const fn deal(output: Place) -> TemplateStep {
    TemplateStep { shape: Shape::PerPeer, stage: 0, from: Nobody, to: All, input: Part, output }
}

/// Puts each peer's part in the output.
pub const fn collect(stage: u8) -> TemplateStep {
    TemplateStep {
        shape: Shape::PerPeer,
        stage,
        from: All,
        to: Nobody,
        input: Nowhere,
        output: Part,
    }
}

pub const fn symmetric(
    name: &'static str,
    parts: Parts,
    steps: &'static [TemplateStep],
) -> Template {
    Template { name, parts, root: steps, others: steps }
}

/// Any collective of one rank.
pub const LOCAL: Template =
    symmetric("local", Parts::Whole, &[fused(0, Nobody, Flat, Nobody, Flat)]);

pub const ALL_REDUCE_ONE_SHOT: Template = symmetric(
    "one-shot",
    Parts::Whole,
    &[fused(0, Nobody, Flat, All, Nowhere), fused(1, All, Flat, Nobody, Flat)],
);

pub const ALL_REDUCE_TWO_SHOT: Template =
    symmetric("two-shot", Parts::Cut, &[deal(Nowhere), fused(1, All, Part, All, Part), collect(2)]);

pub const REDUCE_ONE_SHOT: Template = Template {
    name: "one-shot",
    parts: Parts::Whole,
    root: &[fused(1, All, Flat, Nobody, Flat)],
    others: &[fused(0, Nobody, Flat, Root, Nowhere)],
};

pub const REDUCE_TWO_SHOT: Template = Template {
    name: "two-shot",
    parts: Parts::Cut,
    root: &[deal(Nowhere), fused(1, All, Part, Nobody, Part), collect(2)],
    others: &[deal(Nowhere), fused(1, All, Part, Root, Nowhere)],
};

pub const BROADCAST_ONE_SHOT: Template = Template {
    name: "one-shot",
    parts: Parts::Whole,
    root: &[fused(0, Nobody, Flat, All, Flat)],
    others: &[fused(1, Root, Nowhere, Nobody, Flat)],
};

pub const BROADCAST_TWO_SHOT: Template = Template {
    name: "two-shot",
    parts: Parts::Cut,
    root: &[deal(Part), fused(1, Nobody, Part, All, Part)],
    others: &[fused(1, Root, Nowhere, NonRoots, Part), collect(2)],
};

pub const REDUCE_SCATTER: Template =
    symmetric("one-shot", Parts::Counted, &[deal(Nowhere), fused(1, All, Part, Nobody, Flat)]);

pub const ALL_GATHER: Template =
    symmetric("one-shot", Parts::Counted, &[fused(0, Nobody, Flat, All, Part), collect(1)]);

pub const ALL_TO_ALL: Template = symmetric(
    "one-shot",
    Parts::Counted,
    &[deal(Nowhere), fused(0, Nobody, Part, Nobody, Part), collect(1)],
);

pub const GATHER: Template = Template {
    name: "one-shot",
    parts: Parts::Counted,
    root: &[fused(0, Nobody, Flat, Nobody, Part), collect(1)],
    others: &[fused(0, Nobody, Flat, Root, Nowhere)],
};

pub const SCATTER: Template = Template {
    name: "one-shot",
    parts: Parts::Counted,
    root: &[deal(Nowhere), fused(0, Nobody, Part, Nobody, Flat)],
    others: &[fused(1, Root, Nowhere, Nobody, Flat)],
};
