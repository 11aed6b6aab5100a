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

    /// Whether one writes what the other reads or writes, so that they cannot run together.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let disturbs = |writer: &Self, other: &Self| {
            let written = writer.spans[1].as_ref();
            written.is_some_and(|it| other.spans.iter().flatten().any(|span| it.overlaps(span)))
        };
        disturbs(self, other) || disturbs(other, self)
    }
}
