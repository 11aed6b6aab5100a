//! Any collective of one rank is a copy.

use crate::algo::Algorithm;
use crate::algo::chunks::{COPY_STEP, Parts};
use crate::algo::template::symmetric;
use crate::kernel_abi::Protocol;

pub const ALGORITHM: Algorithm = Algorithm {
    name: c"local",
    number: 9,
    nccl_algo: None,
    keeps_rank_order: true,
    applies: |_, context| context.placement.ranks() == 1,
    cost: |call, context| context.costs.local(0, call.bytes() as f64, Protocol::Simple),
    plan: |call, context, protocol| {
        symmetric(Parts::Whole, &[COPY_STEP]).plan(call, context, protocol)
    },
};
