//! A second `ncclCommDestroy` crashed NCCL 2.4. Here every call that takes a handle gets bad ones.

use std::ffi::c_int;

use anyhow::{Context, Result, ensure};
use oxccl_harness::api::ResultCode;

use crate::case::{Case, RankContext};
use crate::rank::{API, Op, group};

pub fn cases() -> Vec<Case> {
    vec![Case::new("known::every_call_refuses_a_stale_reused_or_wild_handle", 2, bad_handles)]
}

/// Each call's arguments: `H` the handle, `b` a buffer, `p` zeroed host memory, or a digit.
const CALLS: &str = "
    ncclAllGather:bb10H0 ncclAllGatherConfig:bb10H00 ncclAllReduce:bb100H0
    ncclAllReduceConfig:bb100H00 ncclAllReduceWithBias:bb100H0b ncclAllToAll:bb10H0
    ncclAllToAllv:bppbpp0H0 ncclAlltoAll:bb10H0 ncclAlltoAllConfig:bb10H00 ncclAlltoAllv:bppbpp0H0
    ncclBcast:b100H0 ncclBroadcast:bb100H0 ncclBroadcastConfig:bb100H00 ncclGather:bb100H0
    ncclGatherConfig:bb100H00 ncclScatter:bb100H0 ncclScatterConfig:bb100H00 ncclReduce:bb1000H0
    ncclReduceConfig:bb1000H00 ncclReduceScatter:bb100H0 ncclReduceScatterConfig:bb100H00
    ncclSend:b100H0 ncclRecv:b100H0 ncclRedOpCreatePreMulSum:pp71H ncclRedOpDestroy:9H
    ncclCommAbort:H ncclCommDestroy:H ncclCommFinalize:H ncclCommRevoke:H0 ncclCommCount:Hp
    ncclCommCuDevice:Hp ncclCommUserRank:Hp ncclCommGetAsyncError:Hp ncclCommGetUniqueId:Hp
    ncclCommGrow:H300p0 ncclCommShrink:Hp1p00 ncclCommSplit:H00p0 ncclCommMemStats:H0p
    ncclCommQueryProperties:Hp ncclCommSuspend:H1 ncclCommResume:H ncclCommRegister:Hb8p
    ncclCommDeregister:H0 ncclCommWindowRegister:Hb8p0 ncclCommWindowDeregister:H0
    ncclWinGetUserPtr:H0p ncclGetPeerDevicePointer:H00p ncclGetLsaDevicePointer:H00p
    rcclGetAlgoInfo:H410000ppp";

/// These answer alike whatever the handle is, so they need only survive.
const INDIFFERENT: &str = "
    ncclGetLastError:H ncclDevCommCreate:Hpp ncclDevCommDestroy:Hp ncclSignal:0000H0
    ncclPutSignal:b100H0000H0 ncclWaitSignal:0pH0 ncclGinBarrierCreateRequirement:H000pp
    ncclGetCftDeviceLeInfo:H0000pp ncclGetMultimemDeviceLeInfo:H0pp ncclGetPeerDeviceLeInfo:H00pp
    ncclGetLsaMultimemDevicePointer:H0p ncclGetMultimemDevicePointer:H00p ncclTeamCft:H0
    ncclTeamCftMultimem:H ncclTeamLsa:H ncclTeamRail:H ncclTeamWorld:H ncclTeamRankToLsa:H000
    ncclTeamRankToWorld:H000 mscclRunAlgo:bppbpp100000H0 ncclParamGet:Hp8p ncclParamGetStr:Hp
    ncclParamGetI8:Hp ncclParamGetI16:Hp ncclParamGetI32:Hp ncclParamGetI64:Hp ncclParamGetU8:Hp
    ncclParamGetU16:Hp ncclParamGetU32:Hp ncclParamGetU64:Hp _Z12ncclCommDump:Hp";

const WITHOUT_HANDLE: &str = "
    mscclLoadAlgo mscclUnloadAlgo ncclCommInitAll ncclCommInitRank ncclCommInitRankConfig
    ncclCommInitRankScalable ncclGetErrorString ncclGetUniqueId ncclGetVersion ncclGroupEnd
    ncclGroupSimulateEnd ncclGroupStart ncclGinInboxA2ACreateRequirement ncclLLA2ACalcSlots
    ncclGinOutboxCreateRequirement ncclLLA2ACreateRequirement ncclLsaBarrierCreateRequirement
    ncclMemAlloc ncclMemFree ncclParamBind ncclParamDumpAll ncclParamGetAllParameterKeys
    ncclParamGetParameter ncclResetDebugInit ncclResetDebugInitInternal ncclSetEncryption
    rcclGetAlgoName rcclGetProtocolName";

const EXPORTS: &str = include_str!("../../../src/ffi/exports.txt");

fn bad_handles(cx: &mut RankContext) -> Result<()> {
    let (destroyed, aborted) = (cx.join_and_check()?, cx.join_and_check()?);
    destroyed.destroy()?;
    aborted.abort()?;
    let live = cx.join_and_check()?;
    let buffer = cx.workspace.output.at(0) as usize;
    let mut handles = vec![destroyed.handle, aborted.handle, buffer, 1, usize::MAX];
    // Among these are the live handle's slot in other generations.
    handles.extend((0..usize::BITS).map(|bit| live.handle ^ 1 << bit));

    // One rank alone, so that a call that left a trace would put it out of step.
    for name in EXPORTS.lines().filter(|_| cx.rank == 0) {
        if WITHOUT_HANDLE.split_whitespace().any(|known| known == name) {
            continue;
        }
        let checked = arguments_of(name, CALLS);
        let arguments = checked.or(arguments_of(name, INDIFFERENT));
        let arguments = arguments.with_context(|| format!("say here what {name} takes"))?;
        for &handle in &handles {
            let refuse = || {
                let code = call_with(name, arguments, handle, buffer)?;
                let message = API.last_error();
                let is_refused = code == ResultCode::INVALID_ARGUMENT
                    && message.contains(&format!("{handle:#x}"));
                ensure!(
                    checked.is_none() || is_refused,
                    "{name}({handle:#x}) gave {code}: {message}"
                );
                Ok(())
            };
            refuse()?;
            let mut in_group = Ok(());
            // The group's end may report the refusal again.
            _ = group(|| {
                in_group = refuse();
                Ok(())
            });
            in_group.context("in a group")?;
        }
    }
    cx.workspace.run(live, Op::AllGather(100), 1)?;
    live.check()?;
    cx.job.barrier()?;
    live.destroy()
}

fn arguments_of(name: &str, table: &'static str) -> Option<&'static str> {
    let mut calls = table.split_whitespace().filter_map(|call| call.split_once(':'));
    let is_it = |known: &str| name == known || known.starts_with("_Z") && name.starts_with(known);
    calls.find(|(known, _)| is_it(known)).map(|(_, arguments)| arguments)
}

fn call_with(name: &str, arguments: &str, handle: usize, buffer: usize) -> Result<ResultCode> {
    type W = usize;
    type Function = unsafe extern "C" fn(W, W, W, W, W, W, W, W, W, W, W, W, W, W) -> c_int;
    let (mut memory, mut words) = ([0_u64; 64], [0; 14]);
    for (word, letter) in words.iter_mut().zip(arguments.bytes()) {
        *word = match letter {
            b'H' => handle,
            b'b' => buffer,
            b'p' => memory.as_mut_ptr() as usize,
            digit => (digit - b'0').into(),
        };
    }
    let [a, b, c, d, e, f, g, h, i, j, k, l, m, n] = words;
    // SAFETY: on x86-64 and AArch64 Linux each of these arguments takes one word, and a function
    // ignores the words after its own.
    Ok(ResultCode(unsafe {
        let function = API.function::<Function>(name).context("it is not exported")?;
        function(a, b, c, d, e, f, g, h, i, j, k, l, m, n)
    }))
}
