//! libibverbs, opened at run time.

use std::ffi::{c_char, c_int, c_void};

use libloading::os::unix::{Library as Handle, RTLD_LOCAL, RTLD_NOW};
use once_cell::race::OnceBox;

use super::abi::{
    FORK_UNNEEDED, ibv_async_event, ibv_context, ibv_ece, ibv_mr, ibv_port_attr, ibv_qp,
    ibv_qp_attr, ibv_qp_init_attr,
};

const NAME: &str = "libibverbs.so.1";

type Opaque = *mut c_void;

macro_rules! library {
    (needed { $($name:ident: fn($($argument:ty),*) $(-> $result:ty)?;)* }
     optional { $($newer:ident: fn($($newer_argument:ty),*) -> $newer_result:ty;)* }) => {
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $newer: Option<unsafe extern "C" fn($($newer_argument),*) -> $newer_result>,)*
        }

        impl Library {
            fn bind(handle: &Handle) -> Result<Self, String> {
                let lacks = |name| format!("{NAME} lacks {name}; install a newer rdma-core");
                Ok(Self {
                    $($name: find(handle, concat!("ibv_", stringify!($name))).map_err(lacks)?,)*
                    $($newer: find(handle, concat!("ibv_", stringify!($newer))).ok(),)*
                })
            }
        }
    };
}

library! {
    needed {
        fork_init: fn() -> c_int;
        get_device_list: fn(*mut c_int) -> *mut Opaque;
        free_device_list: fn(*mut Opaque);
        get_device_name: fn(Opaque) -> *const c_char;
        open_device: fn(Opaque) -> *mut ibv_context;
        close_device: fn(*mut ibv_context) -> c_int;
        get_async_event: fn(*mut ibv_context, *mut ibv_async_event) -> c_int;
        ack_async_event: fn(*mut ibv_async_event);
        query_port: fn(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        alloc_pd: fn(*mut ibv_context) -> Opaque;
        dealloc_pd: fn(Opaque) -> c_int;
        reg_mr: fn(Opaque, usize, usize, u32) -> *mut ibv_mr;
        dereg_mr: fn(*mut ibv_mr) -> c_int;
        create_cq: fn(*mut ibv_context, c_int, usize, usize, c_int) -> Opaque;
        destroy_cq: fn(Opaque) -> c_int;
        create_qp: fn(Opaque, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        modify_qp: fn(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        destroy_qp: fn(*mut ibv_qp) -> c_int;
        wc_status_str: fn(u32) -> *const c_char;
        event_type_str: fn(u32) -> *const c_char;
    }
    optional {
        is_fork_initialized: fn() -> u32;
        query_ece: fn(*mut ibv_qp, *mut ibv_ece) -> c_int;
        set_ece: fn(*mut ibv_qp, *mut ibv_ece) -> c_int;
        reg_mr_iova2: fn(Opaque, usize, usize, u64, u32) -> *mut ibv_mr;
        reg_dmabuf_mr: fn(Opaque, u64, usize, u64, c_int, u32) -> *mut ibv_mr;
    }
}

fn find<T: Copy>(handle: &Handle, name: &'static str) -> Result<T, &'static str> {
    // SAFETY: the table above gives each function the type that verbs.h declares.
    unsafe { handle.get::<T>(name) }.map(|symbol| *symbol).map_err(|_| name)
}

impl Library {
    /// It is never unloaded: its providers register themselves for good.
    pub fn get() -> Result<&'static Self, String> {
        // Threads race to load it, since a fork would leave a lock held in the child.
        static LIBRARY: OnceBox<Result<Library, String>> = OnceBox::new();
        LIBRARY.get_or_init(|| Box::new(Self::load())).as_ref().map_err(String::clone)
    }

    fn load() -> Result<Self, String> {
        // SAFETY: libibverbs' initialisers ask nothing of the caller.
        let handle =
            unsafe { Handle::open(Some(NAME), RTLD_NOW | RTLD_LOCAL) }.map_err(|error| {
                let cause = std::error::Error::source(&error).unwrap_or(&error);
                format!("cannot load {NAME} ({cause}); install rdma-core and its providers")
            })?;
        let library = Self::bind(&handle)?;
        std::mem::forget(handle);
        // On older kernels a fork would move registered pages from under the device. `fork_init`
        // prevents that but leaves the child without those pages, so it is called only if needed.
        // It fails only if the application has already registered memory, and then it is too late.
        // SAFETY: neither takes arguments, and both may be called at any time.
        unsafe {
            if library.is_fork_initialized.is_none_or(|status| status() != FORK_UNNEEDED) {
                (library.fork_init)();
            }
        }
        Ok(library)
    }
}
