//! New communicators from an old one.

use std::ffi::c_int;

use super::communicator::{Id, init_rank, make_id, report_refusal};
use super::config::{self, ConfigPtr};
use super::handles::{self, CommHandle};
use super::{Out, array, guard_grouped, guard_on, null, on};
use crate::comm::NewComm;
use crate::control::BootstrapId;
use crate::enqueue::group;
use crate::error::{Error, ErrorKind, Result};

const NO_COLOR: c_int = -1;
const SHRINK_ABORT: c_int = 1;

/// Reads the config, and leaves NULL in `new` until the communicator is ready.
fn prepare(new: Out<CommHandle>, config: Option<ConfigPtr>) -> Result<NewComm> {
    let (out, config) = (new.cleared("newcomm")?, config::read(config)?);
    let publish = Box::new(move |comm| handles::insert(&comm).map(|handle| out.set(handle)));
    Ok(NewComm { config, publish })
}

pub extern "C" fn ncclCommSplit(
    comm: CommHandle,
    color: c_int,
    key: c_int,
    new: Out<CommHandle>,
    config: Option<ConfigPtr>,
) -> c_int {
    guard_grouped("ncclCommSplit", || {
        let new = prepare(new, config)?;
        let color = (color != NO_COLOR).then_some(color as u32);
        on(comm, |comm| group::defer(comm.split(color, key, new)?))
    })
}

pub unsafe extern "C" fn ncclCommShrink(
    comm: CommHandle,
    excluded: *const c_int,
    count: c_int,
    new: Out<CommHandle>,
    config: Option<ConfigPtr>,
    flags: c_int,
) -> c_int {
    guard_grouped("ncclCommShrink", || {
        let new = prepare(new, config)?;
        on(comm, |comm| {
            if count < 1 || flags & !SHRINK_ABORT != 0 {
                return Err(Error::argument(format!(
                    "cannot exclude {count} ranks with flags {flags:#x}; exclude at least one, \
                     with NCCL_SHRINK_DEFAULT or NCCL_SHRINK_ABORT"
                )));
            }
            // SAFETY: see `ffi`.
            let excluded = unsafe { array("excludeRanksList", excluded, count as usize) }?;
            let excluded =
                excluded.iter().map(|&rank| comm.rank_in_range("excluded rank", rank.into()));
            let excluded = excluded.collect::<Result<Vec<_>>>()?;
            group::defer(comm.shrink(&excluded, flags == SHRINK_ABORT, new)?)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetUniqueId(comm: CommHandle, id: Out<Id>) -> c_int {
    guard_on("ncclCommGetUniqueId", comm, |comm| make_id(id, || comm.id_for_newcomers()))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGrow(
    comm: CommHandle,
    ranks: c_int,
    id: Option<&Id>,
    rank: c_int,
    new: Out<CommHandle>,
    config: Option<ConfigPtr>,
) -> c_int {
    guard_grouped("ncclCommGrow", || {
        if comm == handles::NULL {
            let id = id.ok_or_else(|| null("a new rank's uniqueId"))?;
            return init_rank(new, ranks, id, rank, config);
        }
        let grown = prepare(new, config).and_then(|new| {
            on(comm, |comm| {
                if rank != -1 {
                    return Err(Error::argument(format!(
                        "an old rank keeps its number; pass -1, not {rank}"
                    )));
                }
                let id = id.map(|id| BootstrapId::from_bytes(&id.0)).transpose()?;
                group::defer(comm.grow(ranks.into(), id, new)?)
            })
        });
        grown.inspect_err(|error| {
            if let Some(id) = id.filter(|_| error.kind() == ErrorKind::InvalidArgument) {
                report_refusal(id, handles::find(comm).map_or(-1, |it| it.rank as c_int), error);
            }
        })
    })
}
