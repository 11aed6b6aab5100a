//! Tests for a memory checker, which `--quick` runs alone.
//!
//! Each buffer is an allocation that ends where it does, so that reading past it shows too. One
//! thread drives all ranks, which then share a launch: a checker runs one kernel at a time.

use anyhow::Result;
use oxccl_harness::api::DataType;

use super::KIB;
use crate::case::{Kind, OperatorKind};
use crate::catalog::{Catalog, Layout};
use crate::fixture::{Comm, Context};

pub fn register(catalog: &mut Catalog) {
    let (layout, typical) = (Layout::OneThread, catalog.typical_rank_count());
    for ranks in catalog.rank_counts() {
        catalog.add_as(layout, "exact_buffers::calls", ranks, calls).exact_buffers();
    }
    catalog.add_as(layout, "exact_buffers::reductions", typical, reductions).exact_buffers();
    catalog.add_as(layout, "exact_buffers::groups", typical, groups).exact_buffers();
    for protocol in ["LL", "Simple"] {
        let name = format!("exact_buffers::calls::{}", protocol.to_lowercase());
        catalog.add_as(layout, &name, typical, calls).exact_buffers().set("NCCL_PROTO", protocol);
    }
}

fn calls(cx: &Context) -> Result<()> {
    let sizes = [0, 1, 29, 1001, 4 * KIB, 70_001, 600_003];
    Comm::new(cx)?.run_each(cx.generator().every_kind(&sizes))
}

fn reductions(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for data_type in DataType::ALL {
        for operator in OperatorKind::ALL {
            let (kind, count) = (generator.pick(&Kind::REDUCING), generator.rng.usize(1..300));
            comm.run(generator.op_with(kind, operator, data_type, count))?;
        }
    }
    Ok(())
}

fn groups(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for (length, most) in [(5, 256 * KIB), (20, 64 * KIB), (200, KIB)] {
        cx.case(format_args!("a group of {length}"));
        comm.run_as_group(generator.mixture(length, most))?;
    }
    Ok(())
}
