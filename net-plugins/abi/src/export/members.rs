//! The members of an exported table: they turn C's pointers into values, and no more.
//!
//! Each trusts its caller to keep to NCCL's plugin interface, except that null is an error.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::ptr::{null_mut, without_provenance_mut};

use super::comm::{Comm, RequestHandle, State};
use super::process::{self, Transport, guard, misuse};
use crate::c::{self, Layout, Pointer, Serve, Size, Status};
use crate::{Handle, Memory, MemoryKind, Opening, Result};

/// Only init needs to know the transport.
pub struct Server<T = ()>(PhantomData<T>);

/// Empty once it has given its one connection.
pub struct Listener(Option<Box<dyn Opening>>);

/// # Safety
/// The pointer must be null or valid for reads.
unsafe fn get<T>(pointer: *const T) -> Result<T> {
    // SAFETY: the caller vouches for it.
    unsafe { (!pointer.is_null()).then(|| pointer.read_unaligned()) }.ok_or_else(null)
}

/// # Safety
/// The pointer must be null or valid for writes.
unsafe fn put<T>(pointer: *mut T, value: T) -> Result<()> {
    // SAFETY: the caller vouches for it.
    unsafe { (!pointer.is_null()).then(|| pointer.write_unaligned(value)) }.ok_or_else(null)
}

fn null() -> crate::Error {
    misuse("an argument is null")
}

fn length(size: impl Size) -> Result<usize> {
    size.try_into().map_err(|_| misuse("a size is negative"))
}

fn only_one(count: c_int) -> Result<()> {
    if count == 1 { Ok(()) } else { Err(misuse(format!("a group of {count}, but maxRecvs is 1"))) }
}

/// Runs a member that gives an object, or null for "not yet" and on failure.
///
/// # Safety
/// As for [`put`].
unsafe fn give(out: *mut Pointer, make: impl FnOnce() -> Result<Option<Pointer>>) -> Status {
    // SAFETY: the caller vouches for it.
    guard(|| unsafe {
        put(out, null_mut())?;
        put(out, make()?.unwrap_or(null_mut()))
    })
}

/// # Safety
/// The pointer must be null or an open comm.
unsafe fn open<'a>(comm: Pointer) -> Result<&'a Comm> {
    // SAFETY: the caller vouches for it.
    unsafe { comm.cast::<Comm>().as_ref() }.ok_or_else(null)
}

/// Starts a request on `comm`, and gives its ticket.
///
/// # Safety
/// As for [`open`] and [`put`].
unsafe fn start(
    comm: Pointer,
    request: *mut Pointer,
    begin: impl FnOnce(&mut State) -> Result<Option<usize>>,
) -> Status {
    // SAFETY: the caller vouches for both.
    unsafe {
        give(request, || {
            let comm = open(comm)?;
            let slot = begin(&mut comm.state.lock())?;
            Ok(slot.map(|slot| (&raw const comm.tickets[slot]).cast_mut().cast()))
        })
    }
}

/// # Safety
/// As for [`open`] and [`put`], and the memory must stay valid while it is registered.
unsafe fn register(comm: Pointer, out: *mut Pointer, memory: Result<Memory>) -> Status {
    // SAFETY: the caller vouches for all three.
    unsafe {
        give(out, || Ok(Some(without_provenance_mut(open(comm)?.state.lock().register(memory?)?))))
    }
}

impl<T: Transport> Serve<c::Init> for Server<T> {
    unsafe fn serve(call: c::Init) -> Status {
        guard(|| {
            let context = without_provenance_mut(process::init::<T>(call.logger)?);
            // SAFETY: by the interface. It is null before version 11.
            let _ = unsafe { put(call.context, context) };
            Ok(())
        })
    }
}

impl Serve<c::Finalize> for Server {
    unsafe fn serve(call: c::Finalize) -> Status {
        guard(|| {
            process::finalize(call.context.addr());
            Ok(())
        })
    }
}

pub unsafe extern "C" fn devices(count: *mut c_int) -> Status {
    // SAFETY: by the interface.
    guard(|| unsafe { put(count, process::net()?.devices().len() as c_int) })
}

pub unsafe extern "C" fn get_properties<P: Layout>(device: c_int, properties: *mut P) -> Status {
    // SAFETY: by the interface.
    guard(|| unsafe { put(properties, P::new(device, process::describe(device)?)) })
}

impl Serve<c::Listen> for Server {
    unsafe fn serve(call: c::Listen) -> Status {
        // SAFETY: by the interface.
        unsafe {
            give(call.listener, || {
                let (opening, handle) = process::net()?.listen(process::index(call.device)?)?;
                put(call.handle.cast::<Handle>(), handle)?;
                Ok(Some(Box::into_raw(Box::new(Listener(Some(opening)))).cast()))
            })
        }
    }
}

impl Serve<c::Connect> for Server {
    unsafe fn serve(call: c::Connect) -> Status {
        // SAFETY: by the interface.
        unsafe {
            give(call.comm, || {
                let handle = get(call.handle.cast::<Handle>())?;
                let connection = process::connect(call.context.addr(), call.device, handle)?;
                Ok(connection.map(|connection| Comm::leak(connection).cast()))
            })
        }
    }
}

impl Serve<c::Accept> for Server {
    unsafe fn serve(call: c::Accept) -> Status {
        // SAFETY: by the interface, under which one thread at a time uses a listener.
        unsafe {
            give(call.comm, || {
                let Listener(slot) = call.listener.cast::<Listener>().as_mut().ok_or_else(null)?;
                let mut opening =
                    slot.take().ok_or_else(|| misuse("the listener has been used"))?;
                let connection = opening.poll()?;
                *slot = connection.is_none().then_some(opening);
                Ok(connection.map(|connection| Comm::leak(connection).cast()))
            })
        }
    }
}

impl<S: Size> Serve<c::RegMr<S>> for Server {
    unsafe fn serve(call: c::RegMr<S>) -> Status {
        let kind = match call.kind {
            c::HOST => Ok(MemoryKind::Host),
            c::GPU => Ok(MemoryKind::Gpu),
            other => Err(misuse(format!("memory of kind {other}"))),
        };
        let address = call.data.expose_provenance();
        let memory = kind.and_then(|kind| Ok(Memory { address, bytes: length(call.bytes)?, kind }));
        // SAFETY: by the interface.
        unsafe { register(call.comm, call.registration, memory) }
    }
}

pub unsafe extern "C" fn reg_mr_dma_buf(
    comm: Pointer,
    data: Pointer,
    bytes: usize,
    _kind: c_int,
    offset: u64,
    file: c_int,
    registration: *mut Pointer,
) -> Status {
    let (address, page) = (data.expose_provenance(), rustix::param::page_size() as u64);
    // Callers give the offset of the address, or that of its page.
    let offset = offset - offset % page + address as u64 % page;
    let memory = Memory { address, bytes, kind: MemoryKind::DmaBuf { file, offset } };
    // SAFETY: by the interface.
    unsafe { register(comm, registration, Ok(memory)) }
}

pub unsafe extern "C" fn dereg_mr(comm: Pointer, registration: Pointer) -> Status {
    // SAFETY: by the interface.
    guard(|| unsafe { open(comm) }?.state.lock().deregister(registration.addr()))
}

impl<S: Size> Serve<c::Isend<S>> for Server {
    unsafe fn serve(call: c::Isend<S>) -> Status {
        let (registration, address) = (call.registration.addr(), call.data.expose_provenance());
        // SAFETY: by the interface.
        unsafe {
            start(call.comm, call.request, |comm| {
                comm.post(registration, address, length(call.bytes)?)
            })
        }
    }
}

impl<S: Size> Serve<c::Irecv<S>> for Server {
    unsafe fn serve(call: c::Irecv<S>) -> Status {
        // SAFETY: by the interface.
        unsafe {
            start(call.comm, call.request, |comm| {
                only_one(call.count)?;
                let registration = get(call.registrations).map_or(0, Pointer::addr);
                let address = get(call.data)?.expose_provenance();
                comm.post(registration, address, length(get(call.bytes)?)?)
            })
        }
    }
}

pub unsafe extern "C" fn iflush(
    comm: Pointer,
    count: c_int,
    data: *mut Pointer,
    bytes: *mut c_int,
    registrations: *mut Pointer,
    request: *mut Pointer,
) -> Status {
    // SAFETY: by the interface.
    unsafe {
        start(comm, request, |comm| {
            // NCCL flushes a group of none when its receives were past their last step.
            if count == 0 {
                return Ok(None);
            }
            only_one(count)?;
            let registration = get(registrations).map_or(0, Pointer::addr);
            comm.flush(registration, get(data)?.expose_provenance(), length(get(bytes)?)?)
        })
    }
}

pub unsafe extern "C" fn test(request: Pointer, done: *mut c_int, bytes: *mut c_int) -> Status {
    // SAFETY: by the interface, under which a request does not outlive its comm.
    guard(|| unsafe {
        put(done, 0)?;
        let ticket = request.cast::<RequestHandle>().as_ref().ok_or_else(null)?;
        let Some(length) = (*ticket.comm).state.lock().test(ticket.slot)? else { return Ok(()) };
        if !bytes.is_null() {
            put(bytes, length.try_into().map_err(|_| misuse("a message exceeds maxP2pBytes"))?)?;
        }
        put(done, 1)
    })
}

pub unsafe extern "C" fn close<T>(object: Pointer) -> Status {
    guard(|| {
        if !object.is_null() {
            // SAFETY: by the interface, it is a box of ours that is not used again.
            drop(unsafe { Box::from_raw(object.cast::<T>()) });
        }
        Ok(())
    })
}
