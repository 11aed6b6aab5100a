//! A put, a signal or a wait, as it lies in a work list.

use std::sync::Arc;

use crate::kernel_abi::OneSidedOp;
use crate::mem::{Window, WindowSpan};

/// In the order in which a kernel runs them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum OneSidedKind {
    DirectPut,
    ProxiedPut,
    Wait,
}

pub struct OneSidedCall {
    pub kind: OneSidedKind,
    pub op: OneSidedOp,
    pub most_blocks: u32,
    /// A put's source and its target.
    pub windows: [Option<Arc<Window>>; 2],
    /// What it reads, and what it writes on this host.
    pub spans: [Option<WindowSpan>; 2],
}

impl OneSidedCall {
    pub fn is_put(&self) -> bool {
        self.kind != OneSidedKind::Wait
    }

    pub fn involves_proxy(&self) -> bool {
        self.kind != OneSidedKind::DirectPut && self.op.gone != 0
    }

    /// Whether they cannot run together: one writes what the other reads or writes, or they must
    /// land in order.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let disturbs = |writer: &Self, other: &Self| {
            let written = writer.spans[1].as_ref();
            written.is_some_and(|it| other.spans.iter().flatten().any(|span| it.overlaps(span)))
        };
        let is_strict = |it: &Self| {
            it.kind == OneSidedKind::DirectPut
                && it.windows[1].as_ref().is_some_and(|it| it.is_strict())
        };
        let must_follow = self.op.rank == other.op.rank && is_strict(self) && is_strict(other);
        must_follow || disturbs(self, other) || disturbs(other, self)
    }
}
