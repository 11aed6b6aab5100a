//! The collectives and reduction operators that can be measured, and what tells them apart.

use std::fmt;

use clap::ValueEnum;
use oxccl_harness::api::DataType;
use oxccl_harness::reference::Operator;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Collective {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    #[serde(rename = "alltoall")]
    AllToAll,
    Gather,
    Scatter,
    /// Each rank sends to the next and receives from the one before, in one group.
    #[serde(rename = "sendrecv")]
    SendRecv,
    /// An all-to-all whose parts grow with the distance between two ranks' numbers.
    #[serde(rename = "alltoallv")]
    AllToAllV,
}

use Collective::*;

/// The name that the JSON has, which the flags and the table use too.
impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Collective {
    pub fn reduces(self) -> bool {
        matches!(self, AllReduce | Reduce | ReduceScatter)
    }

    pub fn has_root(self) -> bool {
        matches!(self, Reduce | Broadcast | Gather | Scatter)
    }

    pub fn works_in_place(self) -> bool {
        !matches!(self, AllToAll | AllToAllV | SendRecv)
    }

    /// Whether the larger buffer holds one part for each rank.
    pub fn has_parts(self) -> bool {
        matches!(self, AllGather | ReduceScatter | AllToAll | AllToAllV | Gather | Scatter)
    }

    /// In place, which parts of the one buffer are `rank`'s input and output.
    pub fn in_place_parts(self, rank: usize) -> (usize, usize) {
        match self {
            AllGather | Gather => (rank, 0),
            ReduceScatter | Scatter => (0, rank),
            _ => (0, 0),
        }
    }

    /// Bus bandwidth over algorithm bandwidth: the share of the size that the busiest link must
    /// carry.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            AllReduce => 2.0 * others,
            Reduce | Broadcast | SendRecv => 1.0,
            AllGather | ReduceScatter | AllToAll | AllToAllV | Gather | Scatter => others,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    Sum,
    Prod,
    Max,
    Min,
    Avg,
    /// PreMulSum, with [`Operation::scalar`].
    MulSum,
}

/// The name that the JSON has, which the flags and the table use too.
impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Operation {
    pub const LARGEST_SCALAR: u64 = 2;

    /// The bits of the scalar that `rank` multiplies by: 2 and 1 in turn.
    pub fn scalar(data_type: DataType, rank: usize) -> u64 {
        data_type.bits_of((Self::LARGEST_SCALAR - rank as u64 % 2) as f64)
    }

    pub fn operator(self, data_type: DataType, ranks: usize) -> Operator {
        match self {
            Self::Sum => Operator::Sum,
            Self::Prod => Operator::Prod,
            Self::Max => Operator::Max,
            Self::Min => Operator::Min,
            Self::Avg => Operator::Avg,
            Self::MulSum => {
                Operator::PreMulSum((0..ranks).map(|rank| Self::scalar(data_type, rank)).collect())
            }
        }
    }
}
