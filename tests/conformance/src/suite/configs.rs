//! `ncclConfig_t` as every release lays it out, and the init that takes several ids.

use std::ffi::c_int;
use std::ptr;

use anyhow::{Result, ensure};
use oxccl_harness::api::{Config, ResultCode, UniqueId};

use super::queries::channels;
use crate::catalog::Catalog;
use crate::fixture::{Comm, Context, GuardedStruct, Handle, Slot, expect_code, exported};
use crate::fixture::{refuses, refuses_each, with_ctas};

/// As an `int` it is invalid for every field, and as a pointer it faults.
const GARBAGE: u8 = 0xa5;
const MAX_CTAS_AT: usize = 28;

/// The version, the size, and where the fields end that both cover. The rest is garbage.
const LAYOUTS: [(u32, usize, usize); 15] = [
    (21400, 24, 20),
    (21700, 40, 40),
    (21800, 48, 44),
    (22600, 48, 48),
    (22700, 72, 72),
    (22800, 80, 80),
    (22900, 88, 88),
    (23000, 96, 92),
    (23005, 96, 96),
    (23100, 112, 112),
    (23200, 120, 116),
    // Future releases.
    (24000, 160, 116),
    (30000, 8192, 116),
    // Bindings whose version and size disagree.
    (21400, 72, 20),
    (23200, 24, 24),
];

pub fn register(catalog: &mut Catalog) {
    let (ranks, on_gpu) = (catalog.typical_rank_count(), catalog.on_gpu);
    let test = catalog.add("configs::every_version", 2, every_version).oxccl_only();
    if !on_gpu {
        // The host's default is one block, which no limit would change.
        test.set("NCCL_MIN_CTAS", 4);
    }
    catalog.add_own("configs", 1, &[("bad_values", bad_values)]);
    catalog.add_own("configs", ranks, &[("scalable_init", scalable_init)]);
}

/// A config that asks for non-blocking calls and, if it has the field, for two blocks at most.
fn lay_out(version: u32, size: usize, end: usize) -> Result<GuardedStruct> {
    let mut config = GuardedStruct::versioned(size, Config::MAGIC, version, GARBAGE)?;
    for offset in (16..end).step_by(4) {
        let value: c_int = match offset {
            // `blocking`, and the halves of the two string pointers.
            16 | 32 | 36 | 48 | 52 => 0,
            MAX_CTAS_AT => 2,
            _ => Config::UNSET,
        };
        config.put(offset, &value.to_ne_bytes());
    }
    Ok(config)
}

fn every_version(cx: &Context) -> Result<()> {
    let unlimited = channels(&Comm::new(cx)?)?;
    ensure!(unlimited > 2, "with {unlimited} channels by default, a limit of 2 would not show");
    for (version, size, end) in LAYOUTS {
        cx.case(format_args!("a config of version {version} and {size} bytes"));
        let (id, slot, mut config) = (cx.unique_id()?, Slot::new(), lay_out(version, size, end)?);
        let (init, before) = (cx.api.comm_init_rank_config, config.bytes().to_vec());
        // SAFETY: the slot lasts, and the config is as long as it says.
        let code =
            unsafe { init(slot.pointer(), cx.ranks as _, id, cx.rank() as _, config.pointer()) };
        expect_code(cx.api, "the init", code, ResultCode::IN_PROGRESS)?;
        let comm = Comm::of(cx, vec![Handle::adopt(cx.api, slot.get())?]);
        ensure!(config.bytes() == before, "the init wrote to its config");
        // The init goes on, and must have taken a copy.
        drop(config);
        comm.handle().complete("the init", code)?;
        let (got, want) = (channels(&comm)?, if end > MAX_CTAS_AT { 2 } else { unlimited });
        ensure!(got == want, "it has {got} channels, want {want}");
        comm.check()?;
        comm.handle().destroy()?;
    }
    Ok(())
}

fn bad_values(cx: &Context) -> Result<()> {
    let (id, parent, good) = (cx.unique_id()?, Comm::new(cx)?, Config::default());
    let split = exported(cx.api.comm_split)?;
    for (fault, mut config) in [
        ("a wrong magic", Config { magic: !Config::MAGIC, ..good }),
        ("blocking 2", Config { blocking: 2, ..good }),
        ("minCTAs 0", Config { min_ctas: 0, ..good }),
        ("maxCTAs -1", Config { max_ctas: -1, ..good }),
        ("minCTAs above maxCTAs", Config { min_ctas: 3, max_ctas: 2, ..good }),
    ] {
        let (slots, config) = ([Slot::new(), Slot::new()], &raw mut config);
        let want = ResultCode::INVALID_ARGUMENT;
        // SAFETY: the pointers are valid for the calls.
        unsafe {
            let init = || (cx.api.comm_init_rank_config)(slots[0].pointer(), 1, id, 0, config);
            refuses(cx, &format!("an init with {fault}"), want, init)?;
            let split = || split(parent.handle().raw, 0, 0, slots[1].pointer(), config);
            refuses(cx, &format!("a split with {fault}"), want, split)?;
        }
        ensure!(slots.iter().all(|slot| slot.get().is_null()), "a refused call left a handle");
    }
    parent.reversed(None)?.check()
}

fn scalable_init(cx: &Context) -> Result<()> {
    let (init, slot) = (exported(cx.api.comm_init_rank_scalable)?, Slot::new());
    let (ranks, rank) = (cx.ranks as c_int, cx.rank() as c_int);
    let call = |rank, count, ids: *const UniqueId| {
        // SAFETY: the library must refuse a count that `ids` does not hold.
        unsafe { init(slot.pointer(), ranks, rank, count, ids, &mut with_ctas(3)) }
    };
    for count in [1, ranks] {
        cx.case(format_args!("an init with {count} ids"));
        let ids = (0..count).map(|_| cx.unique_id()).collect::<Result<Vec<_>>>()?;
        let ids = ids.as_ptr();
        refuses_each(
            cx,
            &[
                ("no ids", &|| call(rank, 0, ids)),
                ("more ids than ranks", &|| call(rank, ranks + 1, ids)),
                ("NULL ids", &|| call(rank, count, ptr::null())),
                ("a rank past the last", &|| call(ranks, count, ids)),
            ],
        )?;
        cx.api.check("ncclCommInitRankScalable", call(rank, count, ids))?;
        let comm = Comm::of(cx, vec![Handle::adopt(cx.api, slot.get())?]);
        ensure!(channels(&comm)? == 3, "the config was ignored");
        comm.check()?;
    }
    Ok(())
}
