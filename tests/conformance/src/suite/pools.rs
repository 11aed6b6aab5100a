//! Memory that a test registers as it likes, and batches whose buffers lie in it.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ops::Range;

use anyhow::{Result, ensure};
use oxccl_harness::runtime::Buffer;

use super::windows::{mem_alloc, mem_free, register_window};
use super::{KIB, MIB};
use crate::case::Op;
use crate::fixture::{Batch, BufferRequest, Comm, Context, Handle, Slot, exported};

pub const POOL_BYTES: usize = 16 * MIB;
/// A pool's first buffer starts a little after this.
pub const LEAD_BYTES: usize = 64 * KIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// `ncclCommRegister`, which is local.
    Register,
    /// `ncclCommWindowRegister`, which all ranks must call.
    Window,
}

impl Way {
    pub const BOTH: [Self; 2] = [Self::Register, Self::Window];
}

/// One that is not ended goes with its communicator.
pub struct Registration {
    handle: Handle,
    way: Way,
    registered: *mut c_void,
}

// SAFETY: the ABI ties a handle to no thread.
unsafe impl Send for Registration {}

impl Registration {
    pub fn end(self) -> Result<()> {
        let Handle { api, raw } = self.handle;
        let (name, deregister) = match self.way {
            Way::Register => ("ncclCommDeregister", api.comm_deregister),
            Way::Window => ("ncclCommWindowDeregister", api.comm_window_deregister),
        };
        // SAFETY: the handle is this communicator's, and is not used again.
        Ok(api.check(name, unsafe { exported(deregister)?(raw, self.registered) })?)
    }
}

/// One rank's allocation, of [`POOL_BYTES`].
pub struct Pool {
    pub memory: Buffer,
}

impl Pool {
    pub fn new(cx: &Context) -> Result<Self> {
        Ok(Self { memory: mem_alloc(cx, POOL_BYTES)? })
    }

    /// The runtime's own memory, which is dropped, not freed.
    pub fn ordinary(cx: &Context) -> Result<Self> {
        Ok(Self { memory: cx.runtime.alloc(POOL_BYTES)? })
    }

    pub fn registered(comm: &Comm, way: Way) -> Result<(Self, Registration)> {
        let pool = Self::new(comm.cx)?;
        let registration = pool.register(comm, way, 0..POOL_BYTES)?;
        Ok((pool, registration))
    }

    pub fn register(&self, comm: &Comm, way: Way, range: Range<usize>) -> Result<Registration> {
        let (cx, handle, start) = (comm.cx, comm.handle(), self.memory.at(range.start));
        let registered = match way {
            Way::Register => {
                let (register, slot) = (exported(cx.api.comm_register)?, Slot::new());
                // SAFETY: the range is the pool's, and the slot lasts.
                let code = unsafe { register(handle.raw, start, range.len(), slot.pointer()) };
                cx.api.check("ncclCommRegister", code)?;
                slot.get()
            }
            Way::Window => register_window(comm, start, range.len())?.get(),
        };
        ensure!(!registered.is_null(), "{way:?} gave NULL");
        Ok(Registration { handle, way, registered })
    }

    pub fn batch<'a>(&self, cx: &'a Context<'a>, ops: Vec<Op>) -> Result<Batch<'a>> {
        batch_in(cx, ops, |_| Some(self))
    }

    pub fn free(self, cx: &Context) -> Result<()> {
        mem_free(cx, self.memory)
    }
}

/// A batch with each buffer in the pool that `choose` gives, or else in the arena. It overwrites
/// those pools' earlier batches. Each rank's offsets differ, by multiples of 16.
pub fn batch_in<'a, 'p>(
    cx: &'a Context<'a>,
    ops: Vec<Op>,
    mut choose: impl FnMut(BufferRequest) -> Option<&'p Pool>,
) -> Result<Batch<'a>> {
    let mut ends = HashMap::new();
    Batch::placed(cx, ops, |request| {
        let Some(Pool { memory }) = choose(request) else { return Ok(None) };
        let end = ends.entry(memory.at(0)).or_insert(LEAD_BYTES);
        let start = end.next_multiple_of(16) + request.rank * (4 * KIB + 16);
        *end = start + request.len;
        ensure!(*end <= memory.len(), "the test's buffers overflow its pool");
        // SAFETY: the range is the pool's, and tests free a pool only after its batches' last use.
        Ok(Some(unsafe { cx.runtime.view(memory.at(start), request.len) }))
    })
}
