//! Ranks that differ in their back end or their settings, on one host and on several.

use std::io::{Read, Seek};
use std::os::fd::AsFd;

use anyhow::{Result, ensure};
use oxccl_harness::api::{DataType, ResultCode};
use oxccl_harness::reference::Fp8Encoding;

use super::failures::refusal_of_init;
use super::hosts::placements;
use super::queries::{ALL_REDUCE, algo_info};
use super::rounding::same_bits_of;
use super::{KIB, MIB};
use crate::case::{Kind, OperatorKind};
use crate::catalog::{Body, Catalog, Test};
use crate::fixture::{Comm, Context};
use crate::hosts::Hosts;

/// What the last rank alone is given. The others leave these unset.
const OVERRULED: [(&str, &str); 3] =
    [("NCCL_PROTO", "Simple"), ("NCCL_ALGO", "Ring"), ("NCCL_BUFFSIZE", "65536")];

pub fn register(catalog: &mut Catalog) {
    let several = placements(catalog).swap_remove(0);
    let plugin = catalog.options.library.with_file_name("libnccl-net-oxccl-socket.so");
    let test = catalog.add("mixtures::hosts::no_transport_in_common", several.1, no_transport);
    let is_spread = test.on(&several.0).host_count() > 1;
    test.set("NCCL_NET", "Socket")
        .set_on_last_rank("NCCL_NET", "oxccl-socket")
        .set_on_last_rank("NCCL_NET_PLUGIN", plugin.display())
        .oxccl_only()
        .requires(is_spread, "needs several hosts")
        .requires(plugin.exists(), "needs `make plugins`");

    let one = catalog.options.hosts.is_none().then_some((Hosts::Blocks(1), 2));
    for (place, (hosts, ranks)) in
        one.map(|one| ("one_host", one)).into_iter().chain([("hosts", several)])
    {
        let mut add = |name: &str, body: Body, adjust: fn(&mut Test)| {
            adjust(
                catalog
                    .add(&format!("mixtures::{place}::{name}"), ranks, body)
                    .on(&hosts)
                    .oxccl_only(),
            );
        };
        let host_rank =
            |test: &mut Test| _ = test.set_on_last_rank("OXCCL_BACKEND", "host").gpu_only();
        add("a_host_rank_among_gpus", host_rank_among_gpus, host_rank);
        add("a_host_rank_rounds_alike", |cx| same_bits_of(cx, &common_types(cx)?), host_rank);
        add("reproducible_on_one_rank", lone_reproducible, |test| {
            test.set("OXCCL_REPRODUCIBLE", 0).set_on_last_rank("OXCCL_REPRODUCIBLE", 1);
        });
        add("rank_0_has_its_way", rank_0_has_its_way, |test| {
            for (variable, value) in OVERRULED {
                test.set_on_last_rank(variable, value);
            }
            // Each warning comes once in a process.
            test.isolated();
        });
    }
}

/// Those that mean the same on rank 0's GPU as on the host.
fn common_types(cx: &Context) -> Result<Vec<DataType>> {
    let is_ocp = cx.runtime.fp8_encoding(cx.workspaces[0].device)? == Fp8Encoding::Ocp;
    let shares_fp8 = cx.share(vec![is_ocp.into()])? == [1];
    let is_common = |each: &DataType| shares_fp8 || !each.is_float() || each.size() > 1;
    Ok(DataType::ALL.into_iter().filter(is_common).collect())
}

/// Each rank is checked against one model, so all have the same bits.
fn host_rank_among_gpus(cx: &Context) -> Result<()> {
    ensure!(cx.runtime.is_gpu() == (cx.rank() < cx.ranks - 1), "this rank has the wrong back end");
    let (comm, mut generator, types) = (Comm::new(cx)?, cx.generator(), common_types(cx)?);
    for &data_type in &types {
        for operator in OperatorKind::ALL {
            comm.run(generator.op_with(Kind::AllReduce, operator, data_type, 1001))?;
        }
    }
    for kind in generator.kinds() {
        for bytes in [100, 70 * KIB, MIB] {
            let data_type = generator.pick(&types);
            let count = bytes / data_type.size() / kind.blocks(cx.ranks);
            comm.run(generator.op(kind, data_type, count))?;
        }
    }
    Ok(())
}

fn lone_reproducible(cx: &Context) -> Result<()> {
    last_rank_is_refused(cx, &["OXCCL_REPRODUCIBLE"])
}

fn no_transport(cx: &Context) -> Result<()> {
    last_rank_is_refused(cx, &["Socket", "oxccl-socket"])
}

/// Every rank must hear of both sides, and of each of `causes`.
fn last_rank_is_refused(cx: &Context, causes: &[&str]) -> Result<()> {
    let (code, message) = refusal_of_init(cx, cx.rank(), cx.ranks)?;
    ensure!(code == ResultCode::INVALID_USAGE, "got {code}, want ncclInvalidUsage: {message}");
    // Those who tell of it put their own rank first, with a colon.
    for words in causes.iter().copied().chain(["rank 0 ", &format!("rank {} ", cx.ranks - 1)]) {
        ensure!(message.contains(words), "{message:?} does not say {words:?}");
    }
    Ok(())
}

fn rank_0_has_its_way(cx: &Context) -> Result<()> {
    let (comm, printed) = with_stderr(|| Comm::new(cx))?;
    let printed = String::from_utf8_lossy(&cx.gather(printed)?.concat()).into_owned();
    for (variable, _) in OVERRULED {
        ensure!(printed.contains(variable), "no rank warned about {variable}: {printed:?}");
    }
    for count in [1, MIB] {
        let plan = format!("{:?}", algo_info(&comm, ALL_REDUCE, count)?);
        ensure!(cx.share(plan.clone().into())? == plan.as_bytes(), "rank 0 does not plan {plan}");
    }
    comm.run_each(cx.generator().every_kind(&[100, MIB]))
}

/// What `work` gives, and what the process printed meanwhile.
fn with_stderr<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, Vec<u8>)> {
    let (mut file, stderr) =
        (tempfile::tempfile()?, std::io::stderr().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stderr(&file)?;
    let outcome = work();
    rustix::stdio::dup2_stderr(stderr)?;
    let mut printed = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut printed)?;
    Ok((outcome?, printed))
}
