//! One operation, described for all ranks at once.

use oxccl_harness::api::{CollConfig, DataType};
use oxccl_harness::reference::{Collective, Operator};

use super::{Values, hash};

/// The functions that move data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    Bcast,
    AllGather,
    AllToAll,
    Gather,
    Scatter,
    AllToAllv,
    /// A send and its receive.
    Transfer,
}

impl Kind {
    pub const ALL: [Self; 11] = {
        use Kind::*;
        [
            AllReduce,
            Reduce,
            ReduceScatter,
            Broadcast,
            Bcast,
            AllGather,
            AllToAll,
            Gather,
            Scatter,
            AllToAllv,
            Transfer,
        ]
    };
    pub const REDUCING: [Self; 3] = [Self::AllReduce, Self::Reduce, Self::ReduceScatter];

    /// How many times `count` elements the larger buffer holds.
    pub fn blocks(self, ranks: usize) -> usize {
        use Kind::*;
        match self {
            AllReduce | Reduce | Broadcast | Bcast | Transfer => 1,
            ReduceScatter | AllGather | AllToAll | Gather | Scatter | AllToAllv => ranks,
        }
    }
}

/// Who sends what to whom.
#[derive(Clone, Debug)]
pub enum Shape {
    Collective(Collective),
    Bcast { root: usize },
    AllToAllv { layout_seed: u64 },
    Transfer { from: usize, to: usize },
}

/// Whether ranks call in place, where the operation allows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    OutOfPlace,
    InPlace,
    /// Each rank decides for itself, so they need not agree.
    InPlaceOnOddRanks,
}

/// Which of a collective's entry points is called.
#[derive(Clone, Copy, Debug)]
pub enum Variant {
    Plain,
    /// `ncclAllReduceWithBias`, where each rank has a bias of its own.
    Biased,
    /// The variant that takes a config, or NULL.
    Configured(Option<CollConfig>),
}

#[derive(Clone, Debug)]
pub struct Op {
    pub shape: Shape,
    pub variant: Variant,
    pub data_type: DataType,
    /// The `count` argument; for AllToAllv, the largest.
    pub count: usize,
    pub values: Values,
    /// Chooses the inputs.
    pub seed: u64,
    pub placement: Placement,
    /// How many elements past an aligned address rank 0's send and receive buffers start.
    pub offsets: [usize; 2],
    /// How many elements further each next rank's do.
    pub offset_step: usize,
    /// Whether a buffer that the call does not use is NULL, or memory that must stay as it is.
    pub null_if_unused: bool,
    /// `ncclAllToAll` and `ncclAllToAllv`, not `ncclAlltoAll` and `ncclAlltoAllv`.
    pub rccl_spelling: bool,
    pub scalar_on_device: bool,
}

/// One side of an AllToAllv on one rank, in elements.
pub struct UnevenBlocks {
    pub counts: Vec<usize>,
    pub offsets: Vec<usize>,
    pub total: usize,
}

impl Op {
    pub fn out_of_place(self) -> Self {
        Self { placement: Placement::OutOfPlace, ..self }
    }

    pub fn through(self, variant: Variant) -> Self {
        Self { variant, ..self }
    }

    pub fn aligned(self) -> Self {
        Self { offsets: [0, 0], offset_step: 0, ..self }
    }

    pub fn operator(&self) -> Option<&Operator> {
        match &self.shape {
            Shape::Collective(
                Collective::AllReduce(operator)
                | Collective::Reduce { operator, .. }
                | Collective::ReduceScatter(operator),
            ) => Some(operator),
            _ => None,
        }
    }

    /// Changes everything that a captured call must read afresh at each replay.
    pub fn renew_inputs(&mut self) {
        self.seed = hash(self.seed, 0);
        if let Shape::Collective(
            Collective::AllReduce(Operator::PreMulSum(scalars))
            | Collective::Reduce { operator: Operator::PreMulSum(scalars), .. }
            | Collective::ReduceScatter(Operator::PreMulSum(scalars)),
        ) = &mut self.shape
            && self.scalar_on_device
        {
            scalars.rotate_left(1);
        }
    }

    pub fn is_in_place(&self, rank: usize) -> bool {
        match self.placement {
            Placement::OutOfPlace => false,
            Placement::InPlace => true,
            Placement::InPlaceOnOddRanks => rank % 2 == 1,
        }
    }

    /// The send and receive sides of an AllToAllv: a quarter of the blocks are empty, there are
    /// gaps between them, and half of the buffers hold them in reverse.
    pub fn uneven_blocks(&self, layout_seed: u64, rank: usize, ranks: usize) -> [UnevenBlocks; 2] {
        let count = |from: usize, to: usize| {
            let choice = hash(layout_seed, (from * ranks + to) as u64) as usize;
            match choice % 4 {
                0 => 0,
                1 => self.count,
                _ => choice / 4 % (self.count + 1),
            }
        };
        let lay_out = |side: u64, counts: Vec<usize>| {
            let mut rng = fastrand::Rng::with_seed(hash(layout_seed ^ side, rank as u64));
            let reversed = rng.bool();
            let (mut offsets, mut total) = (vec![0; ranks], 0);
            for position in 0..ranks {
                let peer = if reversed { ranks - 1 - position } else { position };
                offsets[peer] = total + rng.usize(..4);
                total = offsets[peer] + counts[peer];
            }
            UnevenBlocks { counts, offsets, total }
        };
        [
            lay_out(1, (0..ranks).map(|peer| count(rank, peer)).collect()),
            lay_out(2, (0..ranks).map(|peer| count(peer, rank)).collect()),
        ]
    }
}
