//! The memory of one buffer: the runtime's own, or with `-R` the library's, registered with it.

use std::ffi::{c_int, c_void};
use std::ptr;

use anyhow::{Context, Result, anyhow, ensure};
use oxccl_harness::runtime::Buffer;

use super::communicator::Communicator;
use super::options::Registration;
use super::own_ranks::OwnRanks;

/// `NCCL_WIN_COLL_SYMMETRIC`.
const SYMMETRIC: c_int = 1;
/// `NCCL_WIN_REQUIRED_ALIGNMENT`. Addresses from `ncclMemAlloc` have it already.
const WINDOW_ALIGNMENT: usize = 4096;

/// Dropping it leaves the library's memory allocated, since a failed run may still use it.
pub struct Memory {
    pub buffer: Buffer,
    registration: Registration,
    handle: *mut c_void,
}

impl Memory {
    /// For each of the thread's ranks. Collective, if it makes windows.
    pub fn for_each(ranks: &OwnRanks, len: usize, registration: Registration) -> Result<Vec<Self>> {
        let each = ranks.comms.iter().map(|comm| Self::new(comm, len, registration));
        let mut all = each.collect::<Result<Vec<_>>>()?;
        if registration == Registration::Symmetric {
            let register = needed(ranks.api.comm_window_register, "ncclCommWindowRegister")?;
            let places =
                all.iter_mut().map(|it| (it.buffer.at(0), it.buffer.len(), &raw mut it.handle));
            let places = Vec::from_iter(places);
            ranks.together(|index, comm| {
                let (base, len, handle) = places[index];
                // SAFETY: the range is the allocation, and the handle's place outlasts the group.
                let result = unsafe { register(comm.raw, base, len, handle, SYMMETRIC) };
                ranks.api.check("ncclCommWindowRegister", result)
            })?;
            ensure!(
                all.iter().all(|memory| !memory.handle.is_null()),
                "ncclCommWindowRegister gave no window; NCCL_DEBUG=INFO may say why, or use -R 1"
            );
        }
        Ok(all)
    }

    /// Does all but make a window.
    fn new(comm: &Communicator, len: usize, registration: Registration) -> Result<Self> {
        comm.select()?;
        let (api, mut base, mut handle) = (comm.api, ptr::null_mut(), ptr::null_mut());
        let too_large = |error| anyhow!("{error}; measure smaller sizes");
        if registration == Registration::None {
            let buffer = comm.runtime.alloc(len).map_err(too_large)?;
            return Ok(Self { buffer, registration, handle });
        }
        let len = len.next_multiple_of(WINDOW_ALIGNMENT);
        let allocate = needed(api.mem_alloc, "ncclMemAlloc")?;
        // SAFETY: the pointer is valid for the call.
        api.check("ncclMemAlloc", unsafe { allocate(&mut base, len) }).map_err(too_large)?;
        if registration == Registration::Local {
            let register = needed(api.comm_register, "ncclCommRegister")?;
            // SAFETY: the communicator is live, and the range is the allocation.
            api.check("ncclCommRegister", unsafe { register(comm.raw, base, len, &mut handle) })?;
        }
        // SAFETY: the memory lasts until `release` takes the view.
        Ok(Self { buffer: unsafe { comm.runtime.view(base, len) }, registration, handle })
    }

    /// No rank may have work in flight.
    pub fn release(self, comm: &Communicator) -> Result<()> {
        comm.select()?;
        let api = comm.api;
        let (deregister, name) = match self.registration {
            Registration::None => return Ok(()),
            Registration::Local => (api.comm_deregister, "ncclCommDeregister"),
            Registration::Symmetric => (api.comm_window_deregister, "ncclCommWindowDeregister"),
        };
        // SAFETY: the handle is this communicator's, and is not used again.
        api.check(name, unsafe { needed(deregister, name)?(comm.raw, self.handle) })?;
        let free = needed(api.mem_free, "ncclMemFree")?;
        // SAFETY: the memory came from `ncclMemAlloc`, and is not used again.
        Ok(api.check("ncclMemFree", unsafe { free(self.buffer.at(0)) })?)
    }
}

fn needed<F>(function: Option<F>, name: &str) -> Result<F> {
    function.with_context(|| format!("the library has no {name}; leave -R out"))
}
