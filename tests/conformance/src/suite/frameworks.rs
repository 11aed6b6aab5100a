//! The calls that frameworks make, in their order, for those that are too large to install.

mod pytorch;
mod serving;
mod tensorflow;
mod tensors;
mod windows;

use oxccl_harness::api::Config;

use crate::catalog::{Catalog, Layout};
use crate::fixture::non_blocking;

pub fn register(catalog: &mut Catalog) {
    let ranks = catalog.rank_count_near(4);
    let (fits, reason) = (catalog.keeps_apart(ranks), "needs a GPU for each rank");
    catalog
        .add_as(Layout::Threads, "frameworks::tensorflow", ranks, tensorflow::manager)
        .requires(fits, reason);
    catalog.add_own(
        "frameworks",
        ranks,
        &[
            ("vllm", serving::vllm),
            ("sglang", serving::sglang),
            ("pytorch", pytorch::collectives),
            ("pytorch_reconfigures", pytorch::reconfigure),
            ("pytorch_puts", |cx| windows::pytorch_puts(cx, Config::default())),
            ("pytorch_puts_non_blocking", |cx| windows::pytorch_puts(cx, non_blocking())),
            ("pytorch_symmetric_memory", windows::pytorch_symmetric_memory),
            ("pytorch_operators", windows::pytorch_operators),
            ("xla_ragged_all_to_all", windows::xla_ragged_all_to_all),
        ],
    );
}
