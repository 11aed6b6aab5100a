//! The calls that frameworks make, in their order, for those that are too large to install.

mod pytorch;
mod serving;
mod tensorflow;
mod tensors;

use crate::catalog::{Catalog, Layout};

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
        ],
    );
}
