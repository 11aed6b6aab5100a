//! The members whose arguments differ between versions.
//!
//! Each has a struct of the arguments that any version takes. A signature lists the ones that it
//! takes, in order; that is enough both to call it and to provide it.

use std::ffi::c_int;

use super::types::{Config, Logger, Pointer, Profiler, Status};

/// A C function that takes some of the arguments in `A`.
pub trait Signature<A>: Copy + 'static {
    /// # Safety
    /// The arguments must be what NCCL's plugin interface promises this member.
    unsafe fn call(self, arguments: A) -> Status;
}

/// What answers a member's calls. Arguments that the version lacks are null.
pub trait Serve<A> {
    /// # Safety
    /// As for [`Signature::call`].
    unsafe fn serve(arguments: A) -> Status;
}

/// A C function that passes its arguments to the server `S`.
pub trait Forward<A, S> {
    const FORWARD: Self;
}

#[derive(Default)]
pub struct Init {
    pub context: *mut Pointer,
    pub comm_id: u64,
    pub config: *mut Config,
    pub logger: Option<Logger>,
    pub profiler: Option<Profiler>,
}

#[derive(Default)]
pub struct Listen {
    pub context: Pointer,
    pub device: c_int,
    pub handle: Pointer,
    pub listener: *mut Pointer,
}

#[derive(Default)]
pub struct Connect {
    pub context: Pointer,
    pub device: c_int,
    pub config: *mut Config,
    pub handle: Pointer,
    pub comm: *mut Pointer,
    pub offload: *mut Pointer,
}

#[derive(Default)]
pub struct Accept {
    pub listener: Pointer,
    pub comm: *mut Pointer,
    pub offload: *mut Pointer,
}

#[derive(Default)]
pub struct RegMr<S> {
    pub comm: Pointer,
    pub data: Pointer,
    pub bytes: S,
    pub kind: c_int,
    pub registration: *mut Pointer,
}

#[derive(Default)]
pub struct Isend<S> {
    pub comm: Pointer,
    pub data: Pointer,
    pub bytes: S,
    pub tag: c_int,
    pub registration: Pointer,
    pub profile: Pointer,
    pub request: *mut Pointer,
}

#[derive(Default)]
pub struct Irecv<S> {
    pub comm: Pointer,
    pub count: c_int,
    pub data: *mut Pointer,
    pub bytes: *mut S,
    pub tags: *mut c_int,
    pub registrations: *mut Pointer,
    pub profiles: *mut Pointer,
    pub request: *mut Pointer,
}

#[derive(Default)]
pub struct Finalize {
    pub context: Pointer,
}

/// Provides a member in the versions that have it.
impl<A, S, F: Forward<A, S> + Copy, const N: usize> Forward<A, S> for [Option<F>; N] {
    const FORWARD: Self = [Some(F::FORWARD); N];
}

macro_rules! signatures {
    ($($name:ident: $all:ty { $($argument:ident: $type:ty),* })*) => {$(
        pub type $name = unsafe extern "C" fn($($argument: $type),*) -> Status;

        impl Signature<$all> for $name {
            unsafe fn call(self, all: $all) -> Status {
                // SAFETY: the caller vouches for the arguments.
                unsafe { self($(all.$argument),*) }
            }
        }

        impl<S: Serve<$all>> Forward<$all, S> for $name {
            const FORWARD: Self = {
                unsafe extern "C" fn forward<S: Serve<$all>>($($argument: $type),*) -> Status {
                    let mut all = <$all>::default();
                    $(all.$argument = $argument;)*
                    // SAFETY: the caller vouches for the arguments.
                    unsafe { S::serve(all) }
                }
                forward::<S>
            };
        }
    )*};
}

type Out = *mut Pointer;

signatures! {
    Init6: Init { logger: Option<Logger> }
    Init10: Init { logger: Option<Logger>, profiler: Option<Profiler> }
    Init11: Init {
        context: Out, comm_id: u64, config: *mut Config, logger: Option<Logger>,
        profiler: Option<Profiler>
    }

    Listen6: Listen { device: c_int, handle: Pointer, listener: Out }
    Listen11: Listen { context: Pointer, device: c_int, handle: Pointer, listener: Out }

    Connect6: Connect { device: c_int, handle: Pointer, comm: Out }
    Connect7: Connect { device: c_int, handle: Pointer, comm: Out, offload: Out }
    Connect10: Connect {
        device: c_int, config: *mut Config, handle: Pointer, comm: Out, offload: Out
    }
    Connect11: Connect { context: Pointer, device: c_int, handle: Pointer, comm: Out, offload: Out }

    Accept6: Accept { listener: Pointer, comm: Out }
    Accept7: Accept { listener: Pointer, comm: Out, offload: Out }

    RegMr6: RegMr<c_int> {
        comm: Pointer, data: Pointer, bytes: c_int, kind: c_int, registration: Out
    }
    RegMr8: RegMr<usize> {
        comm: Pointer, data: Pointer, bytes: usize, kind: c_int, registration: Out
    }

    Isend6: Isend<c_int> {
        comm: Pointer, data: Pointer, bytes: c_int, tag: c_int, registration: Pointer, request: Out
    }
    Isend9: Isend<usize> {
        comm: Pointer, data: Pointer, bytes: usize, tag: c_int, registration: Pointer, request: Out
    }
    Isend10: Isend<usize> {
        comm: Pointer, data: Pointer, bytes: usize, tag: c_int, registration: Pointer,
        profile: Pointer, request: Out
    }

    Irecv6: Irecv<c_int> {
        comm: Pointer, count: c_int, data: *mut Pointer, bytes: *mut c_int, tags: *mut c_int,
        registrations: *mut Pointer, request: Out
    }
    Irecv9: Irecv<usize> {
        comm: Pointer, count: c_int, data: *mut Pointer, bytes: *mut usize, tags: *mut c_int,
        registrations: *mut Pointer, request: Out
    }
    Irecv10: Irecv<usize> {
        comm: Pointer, count: c_int, data: *mut Pointer, bytes: *mut usize, tags: *mut c_int,
        registrations: *mut Pointer, profiles: *mut Pointer, request: Out
    }

    Finalize11: Finalize { context: Pointer }
}
