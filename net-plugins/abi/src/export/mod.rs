//! Makes a [`crate::Net`] a plugin for NCCL, RCCL or oxccl. A library holds one: see [`export!`].

mod comm;
mod members;
mod process;

use crate::c::{self, Forward, Later, Table, Version};
pub use members::Server;
pub use process::Transport;

/// Defines `ncclNetPlugin_v6` to `ncclNetPlugin_v12` for a [`Transport`].
#[macro_export]
macro_rules! export {
    ($transport:ty) => {
        $crate::export!($transport:
            ncclNetPlugin_v6 V6, ncclNetPlugin_v7 V7, ncclNetPlugin_v8 V8, ncclNetPlugin_v9 V9,
            ncclNetPlugin_v10 V10, ncclNetPlugin_v11 V11, ncclNetPlugin_v12 V12);
    };
    ($transport:ty: $($symbol:ident $version:ident),*) => {$(
        #[unsafe(no_mangle)]
        pub static $symbol: $crate::c::Table<$crate::c::$version> =
            $crate::export::table::<_, $transport>();
    )*};
}

pub const fn table<V: Version, T: Transport>() -> Table<V>
where
    V::Init: Forward<c::Init, Server<T>>,
    V::Listen: Forward<c::Listen, Server>,
    V::Connect: Forward<c::Connect, Server>,
    V::Accept: Forward<c::Accept, Server>,
    V::RegMr: Forward<c::RegMr<V::RegionSize>, Server>,
    V::Isend: Forward<c::Isend<V::MessageSize>, Server>,
    V::Irecv: Forward<c::Irecv<V::MessageSize>, Server>,
    V::Since11<c::Finalize11>: Forward<c::Finalize, Server>,
{
    Table {
        name: T::NAME.as_ptr(),
        init: Some(Forward::FORWARD),
        devices: Some(members::devices),
        get_properties: Some(members::get_properties),
        listen: Some(Forward::FORWARD),
        connect: Some(Forward::FORWARD),
        accept: Some(Forward::FORWARD),
        reg_mr: Some(Forward::FORWARD),
        reg_mr_dma_buf: Some(members::reg_mr_dma_buf),
        dereg_mr: Some(members::dereg_mr),
        isend: Some(Forward::FORWARD),
        irecv: Some(Forward::FORWARD),
        iflush: Some(members::iflush),
        test: Some(members::test),
        close_send: Some(members::close::<comm::Comm>),
        close_recv: Some(members::close::<comm::Comm>),
        close_listen: Some(members::close::<members::Listener>),
        get_device_mr: Later::NULL,
        irecv_consumed: Later::NULL,
        make_v_device: Later::NULL,
        finalize: Forward::FORWARD,
        set_net_attr: Later::NULL,
    }
}
