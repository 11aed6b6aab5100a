//! Making and ending communicators.

use std::ffi::c_int;
use std::sync::Arc;

use super::config::{self, ConfigPtr};
use super::handles::{self, CommHandle};
use super::{Out, array, guard, guard_grouped, on, torchrun};
use crate::comm::{Comm, CommConfig, Init, Progress};
use crate::control::{self, BootstrapId};
use crate::enqueue::group;
use crate::error::{Error, Result};
use crate::health;
use crate::settings::Settings;

/// `ncclUniqueId`.
#[repr(C)]
pub struct Id(pub [u8; 128]);

pub extern "C" fn ncclGetUniqueId(id: Out<Id>) -> c_int {
    guard("ncclGetUniqueId", || make_id(id, BootstrapId::for_job))
}

pub fn make_id(id: Out<Id>, make: impl FnOnce() -> Result<BootstrapId>) -> Result<()> {
    control::configure(&Settings::read()?);
    id.required("uniqueId")?.set(Id(make()?.to_bytes()?));
    Ok(())
}

/// The caller has the handle before the init runs, so that another thread can abort it.
fn publish(
    out: &Out<CommHandle>,
    rank: c_int,
    ranks: c_int,
    ordinal: Option<c_int>,
    config: CommConfig,
) -> Result<(Arc<Comm>, CommHandle)> {
    let comm = Comm::new(Init::new(ordinal, config)?, rank.into(), ranks.into())?;
    let handle = handles::insert(&comm)?;
    out.set(handle);
    Ok((comm, handle))
}

fn join(
    out: &Out<CommHandle>,
    (comm, handle): (Arc<Comm>, CommHandle),
    id: BootstrapId,
) -> Result<Progress> {
    let progress = group::defer(comm.join(id)).inspect_err(|_| withdraw(out, handle))?;
    // In a group or in the background, the other ranks may not have read the id yet.
    if comm.rank == 0 && progress == Progress::Done && !comm.is_in_progress() {
        torchrun::delete_used_id(id);
    }
    Ok(progress)
}

fn withdraw(out: &Out<CommHandle>, handle: CommHandle) {
    out.set(handles::NULL);
    let _ = handles::remove(handle).map(|comm| comm.abort());
}

/// Keeps the other ranks from waiting for one that holds `id` and will not come.
pub fn report_refusal(id: &Id, rank: c_int, cause: &Error) {
    if let Ok(id) = BootstrapId::from_bytes(&id.0) {
        control::report_refusal(&id, rank.into(), cause);
    }
}

pub fn init_rank(
    comm: Out<CommHandle>,
    ranks: c_int,
    id: &Id,
    rank: c_int,
    config: Option<ConfigPtr>,
) -> Result<Progress> {
    let prepare = || {
        let out = comm.cleared("comm")?;
        let id = BootstrapId::from_bytes(&id.0)?;
        let config = config::read(config)?.unwrap_or_default();
        Ok((publish(&out, rank, ranks, None, config)?, out, id))
    };
    let (comm, out, id) = prepare().inspect_err(|error| report_refusal(id, rank, error))?;
    join(&out, comm, id)
}

pub extern "C" fn ncclCommInitRank(
    comm: Out<CommHandle>,
    ranks: c_int,
    id: Id,
    rank: c_int,
) -> c_int {
    guard_grouped("ncclCommInitRank", || init_rank(comm, ranks, &id, rank, None))
}

pub extern "C" fn ncclCommInitRankConfig(
    comm: Out<CommHandle>,
    ranks: c_int,
    id: Id,
    rank: c_int,
    config: Option<ConfigPtr>,
) -> c_int {
    guard_grouped("ncclCommInitRankConfig", || init_rank(comm, ranks, &id, rank, config))
}

/// One rendezvous server is enough for a job, so the first id serves and the others go unused.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankScalable(
    comm: Out<CommHandle>,
    ranks: c_int,
    rank: c_int,
    id_count: c_int,
    ids: *const Id,
    config: Option<ConfigPtr>,
) -> c_int {
    guard_grouped("ncclCommInitRankScalable", || {
        // SAFETY: see `ffi`; it is called only if there is an id.
        let first = || unsafe { array("commIds", ids, 1) }.map(|ids| &ids[0]);
        if !(1..=ranks).contains(&id_count) {
            let error = Error::argument(format!(
                "{id_count} ids do not suit {ranks} ranks; pass at least one, and at most \
                 one a rank"
            ));
            if let Some(Ok(id)) = (id_count > 0).then(first) {
                report_refusal(id, rank, &error);
            }
            return Err(error);
        }
        init_rank(comm, ranks, first()?, rank, config)
    })
}

pub unsafe extern "C" fn ncclCommInitAll(
    comms: Out<CommHandle>,
    count: c_int,
    devices: *const c_int,
) -> c_int {
    guard_grouped("ncclCommInitAll", || {
        let ranks = Init::check_size(count.into())?;
        let Out(comms) = comms.required("comm")?;
        // SAFETY: see `ffi`; both arrays have an item for each rank.
        let (outs, devices) = unsafe {
            let outs: Vec<_> = (0..ranks).map(|rank| Out(comms.add(rank))).collect();
            (outs, (!devices.is_null()).then(|| array("devlist", devices, ranks)).transpose()?)
        };
        outs.iter().for_each(|out| out.set(handles::NULL));
        control::configure(&Settings::read()?);
        let id = BootstrapId::new()?;
        group::start()?;
        let added = (0..count).zip(&outs).try_for_each(|(rank, out)| {
            let ordinal = devices.map_or(rank, |devices| devices[rank as usize]);
            join(out, publish(out, rank, count, Some(ordinal), CommConfig::default())?, id)
                .map(drop)
        });
        if let Err(error) = added {
            group::fail(&health::report(error.within("ncclCommInitAll")));
        }
        group::end().inspect_err(|_| {
            // SAFETY: each handle was written above.
            outs.iter().for_each(|out| withdraw(out, unsafe { out.0.read_unaligned() }));
        })
    })
}

/// Ending a NULL communicator succeeds, as in NCCL.
fn end(name: &str, comm: CommHandle, body: impl FnOnce() -> Result<()>) -> c_int {
    guard(name, || if comm == handles::NULL { Ok(()) } else { body() })
}

pub extern "C" fn ncclCommFinalize(comm: CommHandle) -> c_int {
    end("ncclCommFinalize", comm, || on(comm, |comm| comm.finalize()))
}

pub extern "C" fn ncclCommDestroy(comm: CommHandle) -> c_int {
    end("ncclCommDestroy", comm, || {
        // The handle stays live meanwhile, so that another thread can still abort it.
        let outcome = on(comm, |comm| comm.destroy());
        let _ = handles::remove(comm);
        outcome
    })
}

pub extern "C" fn ncclCommAbort(comm: CommHandle) -> c_int {
    end("ncclCommAbort", comm, || handles::remove(comm).map(|comm| comm.abort()))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommRevoke(comm: CommHandle, flags: c_int) -> c_int {
    end("ncclCommRevoke", comm, || match flags {
        0 => on(comm, |comm| comm.revoke()),
        _ => Err(Error::argument(format!("unknown flags {flags:#x}; pass NCCL_REVOKE_DEFAULT"))),
    })
}
