//! Questions about a communicator, and about how it would run a call.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;

use anyhow::{Result, ensure};
use oxccl_harness::api::{Config, DataType, ResultCode, SimInfo};

use super::dev_comms::lsa_size;
use super::failures::sum;
use super::{KIB, MIB};
use crate::case::Kind;
use crate::catalog::Catalog;
use crate::fixture::with_ctas;
use crate::fixture::{
    Batch, Comm, Context, GuardedStruct, expect_code, exported, refuses, refuses_each,
};

/// `ncclFuncAllReduce`.
pub const ALL_REDUCE: c_int = 4;
const FLOAT: c_int = DataType::Float32.raw();
const UNWRITTEN: u8 = 0xa5;

pub fn register(catalog: &mut Catalog) {
    let ranks = catalog.typical_rank_count();
    catalog.add("queries::algorithms", ranks, algorithms).oxccl_only().one_host_only();
    catalog.add_own(
        "queries",
        ranks,
        &[
            ("properties", properties),
            ("simulated_groups", simulated_groups),
            ("bad_arguments", bad_arguments),
        ],
    );
}

/// The algorithm, the protocol and the channels for `count` floats.
pub fn algo_info(comm: &Comm, function: c_int, count: usize) -> Result<[c_int; 3]> {
    let (api, mut answers) = (comm.cx.api, [-1; 3]);
    let ([algorithm, protocol, channels], handle) = (answers.each_mut(), comm.handle().raw);
    let ask = exported(api.get_algo_info)?;
    // SAFETY: the pointers are valid for the call.
    let code = unsafe {
        ask(handle, function, count as u64, FLOAT, 0, 0, 1, algorithm, protocol, channels)
    };
    api.check("rcclGetAlgoInfo", code)?;
    Ok(answers)
}

/// How many blocks a large all-reduce would use.
pub fn channels(comm: &Comm) -> Result<c_int> {
    Ok(algo_info(comm, ALL_REDUCE, 16 * MIB)?[2])
}

type Namer = unsafe extern "C" fn(c_int, *mut *const c_char) -> ResultCode;

fn name_of(cx: &Context, namer: Option<Namer>, number: c_int) -> Result<&'static CStr> {
    let mut name = ptr::null();
    // SAFETY: the pointer is valid for the call.
    cx.api.check("asking for a name", unsafe { exported(namer)?(number, &mut name) })?;
    ensure!(!name.is_null(), "the name of {number} is NULL");
    // SAFETY: names are static C strings.
    Ok(unsafe { CStr::from_ptr(name) })
}

fn algorithms(cx: &Context) -> Result<()> {
    let comm = Comm::with_config(cx, with_ctas(3))?;
    for function in [0, 1, 2, 3, ALL_REDUCE, 8, 9, 10] {
        for (count, want) in [(1, (c"LL", 1)), (16 * MIB, (c"SIMPLE", 3))] {
            cx.case(format_args!("function {function} with {count} floats"));
            let [algorithm, protocol, channels] = algo_info(&comm, function, count)?;
            let got = (name_of(cx, cx.api.get_protocol_name, protocol)?, channels);
            ensure!(got == want, "the protocol and channels are {got:?}, want {want:?}");
            let name = name_of(cx, cx.api.get_algo_name, algorithm)?;
            ensure!([c"one-shot", c"two-shot"].contains(&name), "the algorithm is {name:?}");
            if function == ALL_REDUCE {
                ensure!((name == c"one-shot") == (count == 1), "the algorithm is {name:?}");
            }
        }
    }
    ensure!(name_of(cx, cx.api.get_algo_name, 1)? == c"RING", "RCCL's numbers have moved");
    Ok(())
}

fn query_properties(comm: &Comm, version: u32, size: usize) -> Result<Vec<u8>> {
    let (api, mut room) =
        (comm.cx.api, GuardedStruct::versioned(size, Config::MAGIC, version, UNWRITTEN)?);
    // SAFETY: the struct is as long as it says.
    let code = unsafe { exported(api.comm_query_properties)?(comm.handle().raw, room.pointer()) };
    api.check("ncclCommQueryProperties", code)?;
    Ok(room.bytes().to_vec())
}

pub fn properties(cx: &Context) -> Result<()> {
    let parent = Comm::new(cx)?;
    let comm = parent.reversed(None)?;
    let lsa_teams = cx.ranks / lsa_size(cx);
    // The version, the size, and where the fields end that both cover.
    for (version, size, end) in [
        (22902, 40, 40),
        (22907, 56, 56),
        (23004, 56, 56),
        (23102, 144, 144),
        (23207, 152, 152),
        (24000, 256, 152),
        (22902, 152, 40),
        (23207, 40, 40),
    ] {
        cx.case(format_args!("properties of version {version} and {size} bytes"));
        let bytes = query_properties(&comm, version, size)?;
        let int_at = |offset: usize| DataType::Uint32.load(&bytes, offset / 4) as usize;
        let got = [0, 12, 16, 20, 24].map(int_at);
        let want =
            [size, version as usize, cx.ranks - 1 - cx.rank(), cx.ranks, cx.workspaces[0].device];
        ensure!(got == want, "size, version, rank, nRanks and cudaDev are {got:?}, want {want:?}");
        // What a GPU can do is tested where device communicators are made.
        let is_known = version != 24000 && (!cx.runtime.is_gpu() || bytes[32] == 1);
        let has_gin = is_known && version >= 23000;
        let gin_type = if has_gin { 2 } else { 0 };
        let got = (bytes[32] == 1, bytes[33], int_at(36));
        let want = (has_gin || (is_known && lsa_teams == 1), 0, gin_type);
        ensure!(got == want, "the device API, multimem and GIN are {got:?}, want {want:?}");
        if end >= 56 {
            let (got, want) = ([40, 44, 48].map(int_at), [lsa_teams, 1, gin_type]);
            ensure!(got == want, "nLsaTeams, RMA and railed GIN are {got:?}, want {want:?}");
        }
        if end >= 144 {
            let types = Vec::from_iter((0..64).filter(|kind| bytes[72 + kind] != 0));
            ensure!(types == Vec::from_iter(has_gin.then_some(2)), "the GIN types are {types:?}");
            ensure!(bytes[144..end].iter().all(|&byte| byte == 0), "it claims CFT");
        }
        ensure!(bytes[end..].iter().all(|&byte| byte == UNWRITTEN), "it wrote past byte {end}");
    }
    let hash = |comm| anyhow::Ok(query_properties(comm, 23200, 152)?[56..64].to_vec());
    ensure!(cx.share(hash(&comm)?)? == hash(&comm)?, "commHash differs from rank 0's");
    ensure!(hash(&comm)? != hash(&parent)?, "two communicators have one commHash");
    Ok(())
}

/// Makes the calls of `batch` in a group that ends by simulation. `info` must be valid or NULL.
fn simulate(comm: &Comm, batch: &Batch, info: Option<&mut SimInfo>) -> Result<ResultCode> {
    let (api, end) = (comm.cx.api, exported(comm.cx.api.group_simulate_end)?);
    // SAFETY: the call takes no argument.
    api.check("ncclGroupStart", unsafe { (api.group_start)() })?;
    let enqueued = comm.enqueue_all(batch);
    // SAFETY: the pointer is valid for the call, or NULL.
    let code = unsafe { end(info.map_or(ptr::null_mut(), ptr::from_mut)) };
    enqueued.map(|()| code)
}

/// Only rank 0 simulates, so a call that ran or counted would hang or put it out of step.
fn simulated_groups(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for kind in [Kind::AllReduce, Kind::AllGather, Kind::Transfer] {
        let mut shorter = 0.0;
        for (calls, bytes) in [(1, KIB), (1, MIB), (3, MIB)] {
            cx.case(format_args!("simulating {calls} of {kind:?} with {bytes} bytes"));
            let op = match kind {
                Kind::Transfer => generator.transfer(0, 1, bytes),
                _ => generator.sized(kind, bytes),
            };
            if cx.rank() == 0 {
                let (batch, mut info) = (comm.batch(vec![op; calls])?, SimInfo::default());
                cx.api.check("ncclGroupSimulateEnd", simulate(&comm, &batch, Some(&mut info))?)?;
                let time = info.estimated_time;
                ensure!(time.is_finite() && time > shorter, "it takes {time}; less took {shorter}");
                shorter = time;
                batch.verify_untouched()?;
            }
        }
        comm.check()?;
    }
    Ok(())
}

fn bad_arguments(cx: &Context) -> Result<()> {
    let (api, comm, null) = (cx.api, Comm::new(cx)?, ptr::null_mut());
    let (handle, batch) = (comm.handle().raw, comm.batch(vec![sum(&mut cx.generator(), 100)])?);
    let (info, query) = (exported(api.get_algo_info)?, exported(api.comm_query_properties)?);
    let (algorithm, protocol) = (exported(api.get_algo_name)?, exported(api.get_protocol_name)?);
    let (end, mut number) = (exported(api.group_simulate_end)?, 0);
    let (out, no_magic) = (&raw mut number, GuardedStruct::versioned(152, 0, 23200, UNWRITTEN)?);
    let usage = ResultCode::INVALID_USAGE;
    // SAFETY: each pointer is valid or NULL, which the library must refuse.
    unsafe {
        refuses_each(
            cx,
            &[
                ("the plan of NULL", &|| info(null, 4, 1, FLOAT, 0, 0, 1, out, out, out)),
                ("function 99", &|| info(handle, 99, 1, FLOAT, 0, 0, 1, out, out, out)),
                ("type 12", &|| info(handle, 4, 1, 12, 0, 0, 1, out, out, out)),
                ("a huge count", &|| info(handle, 4, u64::MAX, FLOAT, 0, 0, 1, out, out, out)),
                ("a plan into NULL", &|| info(handle, 4, 1, FLOAT, 0, 0, 1, out, out, null.cast())),
                ("algorithm -1", &|| algorithm(-1, &mut ptr::null())),
                ("protocol 3", &|| protocol(3, &mut ptr::null())),
                ("a name into NULL", &|| algorithm(0, null.cast())),
                ("properties into NULL", &|| query(handle, null)),
            ],
        )?;
        refuses(cx, "properties without their magic", usage, || query(handle, no_magic.pointer()))?;
        refuses(cx, "simulating no group", usage, || end(&mut SimInfo::default()))?;
    }
    // The group must end all the same, or the calls after it would never run.
    for info in [None, Some(&mut SimInfo { magic: 0, ..SimInfo::default() })] {
        let code = simulate(&comm, &batch, info)?;
        expect_code(api, "simulating into a bad struct", code, ResultCode::INVALID_ARGUMENT)?;
    }
    comm.check()?;
    batch.verify_untouched()
}
