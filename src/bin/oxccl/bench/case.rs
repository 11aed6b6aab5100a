//! One row of the table: a collective with all its arguments.

use std::env;

use anyhow::{Result, ensure};
use oxccl_harness::api::DataType;
use oxccl_harness::reference;
use serde::{Deserialize, Serialize};

use super::collective::{Collective, Operation};
use super::options::{Root, Selection};

/// In a sweep, each rank's part is a multiple of this many bytes, as in nccl-tests.
const PART_ALIGNMENT: usize = 16;

#[derive(Clone, Copy, Debug, derive_more::Display, PartialEq, Eq, Serialize, Deserialize)]
#[display("{collective} of {bytes} bytes of {data_type}{}", self.details())]
pub struct Case {
    pub collective: Collective,
    /// The size of the larger buffer.
    pub bytes: usize,
    /// The `count` argument of the call. For an uneven all-to-all, that of an even one.
    pub count: usize,
    #[serde(rename = "type")]
    pub data_type: DataType,
    #[serde(rename = "op")]
    pub operation: Option<Operation>,
    pub root: Option<usize>,
}

/// What one rank sends or receives in an uneven all-to-all, by peer and in elements.
#[derive(Default)]
pub struct UnevenParts {
    pub counts: Vec<usize>,
    pub offsets: Vec<usize>,
}

impl Case {
    /// Everything that `selection` asks for, in the order in which it runs.
    pub fn list(selection: &Selection, ranks: usize) -> Result<Vec<Self>> {
        let sizes = selection.sizes.list()?;
        let roots = match selection.root {
            Root::All => (0..ranks).collect(),
            Root::Rank(root) => {
                ensure!(root < ranks, "-r is {root}, but the last rank is {}", ranks - 1);
                vec![root]
            }
        };
        if selection.collectives.contains(&Collective::AllToAllV) {
            for name in ["NCCL_TESTS_ALLTOALLV_SPREAD", "NCCL_TESTS_ALLTOALLV_MATRIX_FILE"] {
                ensure!(
                    env::var_os(name).is_none(),
                    "alltoallv has one pattern here; unset {name}"
                );
            }
        }
        let mut cases = Vec::new();
        for &collective in &selection.collectives {
            for &data_type in &selection.data_types {
                for operation in each_if(collective.reduces(), &selection.operations) {
                    for root in each_if(collective.has_root(), &roots) {
                        let empty =
                            Self { collective, bytes: 0, count: 0, data_type, operation, root };
                        let fit = |&size| empty.fitted(size, ranks, selection.sizes.is_sweep());
                        cases.extend(sizes.iter().filter_map(fit));
                    }
                }
            }
        }
        cases.dedup();
        ensure!(!cases.is_empty(), "every size is too small to give each rank data; raise them");
        Ok(cases)
    }

    /// This case with the largest count that fits in `size`, unless that loses all of it.
    pub fn fitted(self, size: usize, ranks: usize, align_parts: bool) -> Option<Self> {
        let width = self.data_type.size();
        let parts = if self.collective.has_parts() { ranks } else { 1 };
        let unit = if self.collective.has_parts() && align_parts { PART_ALIGNMENT } else { width };
        let part = size / parts / unit * unit;
        let mut case = Self { bytes: part * parts, count: part / width, ..self };
        if self.collective == Collective::AllToAllV {
            case.bytes = width * case.uneven_parts(0, ranks, true).counts.iter().sum::<usize>();
        }
        (case.bytes > 0 || size == 0).then_some(case)
    }

    /// As in nccl-tests, a rank sends nothing to itself, and d shares to the rank d after it.
    pub fn uneven_parts(&self, rank: usize, ranks: usize, sending: bool) -> UnevenParts {
        let (width, mut parts, mut offset) = (self.data_type.size(), UnevenParts::default(), 0);
        for peer in 0..ranks {
            let (from, to) = if sending { (rank, peer) } else { (peer, rank) };
            let (even, distance) = (self.count * width, (to + ranks - from) % ranks);
            let bytes = (2 * even * distance).checked_div(ranks - 1).unwrap_or(even);
            let count = bytes / PART_ALIGNMENT * PART_ALIGNMENT / width;
            parts.counts.push(count);
            parts.offsets.push(offset);
            offset += count;
        }
        parts
    }

    /// The call as the reference model sees it from `rank`. It knows no uneven all-to-all.
    pub fn model(&self, rank: usize, ranks: usize) -> Option<reference::Call> {
        use reference::Collective as Model;
        let data_type = self.data_type;
        let operator = self.operation.unwrap_or(Operation::Sum).operator(data_type, ranks);
        let root = self.root.unwrap_or(0);
        let collective = match self.collective {
            Collective::AllReduce => Model::AllReduce(operator),
            Collective::Reduce => Model::Reduce { operator, root },
            Collective::ReduceScatter => Model::ReduceScatter(operator),
            Collective::Broadcast => Model::Broadcast { root },
            Collective::AllGather => Model::AllGather,
            Collective::AllToAll => Model::AllToAll,
            Collective::AllToAllV => return None,
            Collective::Gather => Model::Gather { root },
            Collective::Scatter => Model::Scatter { root },
            // What arrives is the previous rank's input, as if that rank had broadcast it.
            Collective::SendRecv => Model::Broadcast { root: (rank + ranks - 1) % ranks },
        };
        Some(reference::Call { collective, data_type, count: self.count, ranks })
    }

    /// How many elements `rank` supplies.
    pub fn input_count(&self, rank: usize, ranks: usize) -> usize {
        match self.model(rank, ranks) {
            Some(model) if self.collective != Collective::SendRecv => {
                model.input_count(rank).unwrap_or(0)
            }
            _ => self.bytes / self.data_type.size(),
        }
    }

    /// The operation and the root, where they apply, each after a comma.
    pub fn details(&self) -> String {
        let operation = self.operation.map(|operation| format!(", {operation}"));
        operation.into_iter().chain(self.root.map(|root| format!(", root {root}"))).collect()
    }
}

/// Each of `values` where the argument applies, and a single `None` where it does not.
fn each_if<T: Copy>(applies: bool, values: &[T]) -> Vec<Option<T>> {
    if applies { values.iter().copied().map(Some).collect() } else { vec![None] }
}
