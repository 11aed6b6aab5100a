//! `ncclCommQueryProperties`.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use zerocopy::{Immutable, IntoBytes};

use super::release::{OWN_HEADER, Release};
use crate::comm::dev_comm::GIN_PROXY;
use crate::error::{Error, ErrorKind};
use crate::ffi::config::{API_MAGIC, Versioned};
use crate::ffi::handles::CommHandle;
use crate::ffi::{guard_on, null};
use crate::log::{self, ApiVersion};

const HEAD_BYTES: usize = 16;
const OWN_HEADER_AT: usize = 52;

/// `ncclCommProperties_t` after its head. What stays zero describes features that oxccl lacks.
#[derive(Immutable, IntoBytes)]
#[repr(C)]
struct CommProperties {
    rank: c_int,
    ranks: c_int,
    device: c_int,
    management_device: c_int,
    has_device_api: u8,
    has_multimem: [u8; 3],
    gin_type: c_int,
    lsa_teams: c_int,
    has_one_sided: c_int,
    railed_gin_type: c_int,
    own_header: u32,
    hash: u64,
    least_gin_stride: c_int,
    gin_connection: c_int,
    has_gin_type: [bool; 64],
    dev_comm_bytes: usize,
    fabric: [u8; 8],
}

/// The struct only grows, so a caller of an unknown release learns all but the device API.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommQueryProperties(comm: CommHandle, properties: *mut c_void) -> c_int {
    guard_on("ncclCommQueryProperties", comm, |comm| {
        let start = NonNull::new(properties).ok_or_else(|| null("props"))?;
        // SAFETY: see `ffi`.
        let versioned =
            unsafe { Versioned::new(start, API_MAGIC, "NCCL_COMM_PROPERTIES_INITIALIZER") };
        let as_usage = |error: Error| Error::new(ErrorKind::InvalidUsage, error.to_string());
        let versioned = versioned.map_err(as_usage)?;
        let (head, engine) = (versioned.head, comm.ready_engine()?);
        let own_header = versioned.get(OWN_HEADER_AT, 0).filter(|&mark| mark == OWN_HEADER);
        let release = Release::of(ApiVersion(head.version))
            .and_then(|release| comm.check_device_api(own_header.is_none()).map(|()| release))
            .inspect_err(|why| log::info!(Init, "rank {}: no device API: {why}", comm.rank));
        let has_gin = release.as_ref().is_ok_and(|release| release.gin_format().is_some());
        let gin_type = if has_gin { GIN_PROXY.into() } else { 0 };
        let lsa_teams = comm.ranks / engine.lsa_team().size;
        let all = CommProperties {
            rank: comm.rank as c_int,
            ranks: comm.ranks as c_int,
            device: comm.init.ordinal,
            management_device: comm.init.ordinal,
            // As in NCCL, those who cannot have GIN are told of it only where they need none.
            has_device_api: (has_gin || (release.is_ok() && lsa_teams == 1)).into(),
            has_multimem: [0; 3],
            gin_type,
            lsa_teams: lsa_teams as c_int,
            has_one_sided: (engine.health.signals.shape.slots() > 0).into(),
            railed_gin_type: gin_type,
            own_header: own_header.unwrap_or(0),
            hash: comm.hash()?,
            least_gin_stride: has_gin.into(),
            gin_connection: has_gin.into(),
            has_gin_type: std::array::from_fn(|kind| has_gin && kind == usize::from(GIN_PROXY)),
            dev_comm_bytes: Release::of(ApiVersion::own())?.dev_comm_bytes(),
            fabric: [0; 8],
        };
        let end = match head.version {
            ..=22903 => 40,
            22904..23100 => 56,
            _ => HEAD_BYTES + size_of_val(&all),
        };
        let known = &all.as_bytes()[..end.min(head.size).saturating_sub(HEAD_BYTES)];
        // SAFETY: see `ffi`; the copy ends within the struct's own size.
        unsafe { properties.cast::<u8>().add(HEAD_BYTES).copy_from(known.as_ptr(), known.len()) };
        Ok(())
    })
}
