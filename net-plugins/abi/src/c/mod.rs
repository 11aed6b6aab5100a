//! `ncclNet_v6_t` to `ncclNet_v12_t`: one table, whose members change with the [`Version`].

mod properties;
mod signatures;
mod types;

use std::ffi::{c_char, c_int};

pub use properties::{Device, Layout};
pub use signatures::*;
pub use types::*;

use properties::*;

pub type Devices = unsafe extern "C" fn(count: *mut c_int) -> Status;
pub type RegMrDmaBuf = unsafe extern "C" fn(
    comm: Pointer,
    data: Pointer,
    bytes: usize,
    kind: c_int,
    offset: u64,
    file: c_int,
    registration: *mut Pointer,
) -> Status;
pub type DeregMr = unsafe extern "C" fn(comm: Pointer, registration: Pointer) -> Status;
pub type Iflush = unsafe extern "C" fn(
    comm: Pointer,
    count: c_int,
    data: *mut Pointer,
    bytes: *mut c_int,
    registrations: *mut Pointer,
    request: *mut Pointer,
) -> Status;
pub type Test =
    unsafe extern "C" fn(request: Pointer, done: *mut c_int, bytes: *mut c_int) -> Status;
pub type Close = unsafe extern "C" fn(Pointer) -> Status;
pub type IrecvConsumed =
    unsafe extern "C" fn(comm: Pointer, count: c_int, request: Pointer) -> Status;

/// A member that is neither called nor provided here.
pub type Unused = unsafe extern "C" fn();

#[repr(C)]
pub struct Table<V: Version> {
    pub name: *const c_char,
    pub init: Option<V::Init>,
    pub devices: Option<Devices>,
    pub get_properties: Option<unsafe extern "C" fn(c_int, *mut V::Properties) -> Status>,
    pub listen: Option<V::Listen>,
    pub connect: Option<V::Connect>,
    pub accept: Option<V::Accept>,
    pub reg_mr: Option<V::RegMr>,
    pub reg_mr_dma_buf: Option<RegMrDmaBuf>,
    pub dereg_mr: Option<DeregMr>,
    pub isend: Option<V::Isend>,
    pub irecv: Option<V::Irecv>,
    pub iflush: Option<Iflush>,
    pub test: Option<Test>,
    pub close_send: Option<Close>,
    pub close_recv: Option<Close>,
    pub close_listen: Option<Close>,
    pub get_device_mr: V::Since7<Unused>,
    pub irecv_consumed: V::Since7<IrecvConsumed>,
    pub make_v_device: V::Since9<Unused>,
    pub finalize: V::Since11<Finalize11>,
    pub set_net_attr: V::Since11<Unused>,
}

// SAFETY: a table is never written, and its name is a constant.
unsafe impl<V: Version> Sync for Table<V> {}

/// A member that only later versions have: an array of none or one.
pub trait Later<F>: Copy {
    const NULL: Self;

    fn get(self) -> Option<F>;
}

impl<F: Copy, const N: usize> Later<F> for [Option<F>; N] {
    const NULL: Self = [None; N];

    fn get(self) -> Option<F> {
        self.into_iter().next().flatten()
    }
}

/// `int` or `size_t`.
pub trait Size: Copy + Default + TryFrom<usize> + TryInto<usize> {}
impl Size for c_int {}
impl Size for usize {}

pub trait Version: 'static {
    const NUMBER: u32;
    type Properties: Layout;
    type RegionSize: Size;
    type MessageSize: Size;
    type Init: Signature<Init>;
    type Listen: Signature<Listen>;
    type Connect: Signature<Connect>;
    type Accept: Signature<Accept>;
    type RegMr: Signature<RegMr<Self::RegionSize>>;
    type Isend: Signature<Isend<Self::MessageSize>>;
    type Irecv: Signature<Irecv<Self::MessageSize>>;
    type Since7<F: Copy>: Later<F>;
    type Since9<F: Copy>: Later<F>;
    type Since11<F: Copy>: Later<F>;
}

macro_rules! versions {
    ($($version:ident $number:literal $properties:ident $region:ident $message:ident $init:ident
       $listen:ident $connect:ident $accept:ident $reg_mr:ident $isend:ident $irecv:ident;)*) => {$(
        pub enum $version {}

        impl Version for $version {
            const NUMBER: u32 = $number;
            type Properties = $properties;
            type RegionSize = $region;
            type MessageSize = $message;
            type Init = $init;
            type Listen = $listen;
            type Connect = $connect;
            type Accept = $accept;
            type RegMr = $reg_mr;
            type Isend = $isend;
            type Irecv = $irecv;
            type Since7<F: Copy> = [Option<F>; ($number >= 7) as usize];
            type Since9<F: Copy> = [Option<F>; ($number >= 9) as usize];
            type Since11<F: Copy> = [Option<F>; ($number >= 11) as usize];
        }
    )*};
}

// Each shape is named after the version that brought it.
versions! {
    V6  6  Properties6  c_int c_int Init6  Listen6  Connect6  Accept6 RegMr6 Isend6  Irecv6;
    V7  7  Properties7  c_int c_int Init6  Listen6  Connect7  Accept7 RegMr6 Isend6  Irecv6;
    V8  8  Properties8  usize c_int Init6  Listen6  Connect7  Accept7 RegMr8 Isend6  Irecv6;
    V9  9  Properties9  usize usize Init6  Listen6  Connect7  Accept7 RegMr8 Isend9  Irecv9;
    V10 10 Properties9  usize usize Init10 Listen6  Connect10 Accept7 RegMr8 Isend10 Irecv10;
    V11 11 Properties11 usize usize Init11 Listen11 Connect11 Accept7 RegMr8 Isend10 Irecv10;
    V12 12 Properties12 usize usize Init11 Listen11 Connect11 Accept7 RegMr8 Isend10 Irecv10;
}
