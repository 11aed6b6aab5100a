//! The functions of a collective library, as a typed table.

mod types;
mod versioned;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;

pub use types::{
    Config, DataType, RawComm, RawStream, RedOp, SCALAR_DEVICE, SCALAR_HOST_IMMEDIATE, UniqueId,
};
pub use versioned::{CollConfig, SimInfo, WindowHead};

pub use crate::error::ResultCode;
use crate::error::{Error, Result};
use crate::symbols::Symbols;

type Src = *const c_void;
type Dst = *mut c_void;
// Types and operators stay plain integers, so that tests can pass invalid ones.
type Type = c_int;
type Op = c_int;
type Rank = c_int;
type Sizes = *const usize;
type Tuning = *const CollConfig;
/// `ncclWindow_t`: the device address of a struct that starts with a [`WindowHead`].
pub type RawWindow = *mut c_void;

macro_rules! table {
    (
        required { $($field:ident = $name:ident($($arg:ty),*) -> $result:ty;)* }
        optional { $($opt_field:ident = $opt_name:ident($($opt_arg:ty),*);)* }
    ) => {
        /// One library's entry points. Those that some libraries lack are optional.
        pub struct Api {
            $(pub $field: unsafe extern "C" fn($($arg),*) -> $result,)*
            $(pub $opt_field: Option<unsafe extern "C" fn($($opt_arg),*) -> ResultCode>,)*
            symbols: Symbols,
        }

        impl Api {
            /// # Safety
            /// Every `nccl*` name in `symbols` must have the signature that `nccl.h` gives it.
            unsafe fn resolve(symbols: Symbols) -> Result<Self> {
                // SAFETY: the table below follows the header, and the caller vouches for the rest.
                unsafe {
                    Ok(Self {
                        $($field: symbols.required(stringify!($name))?,)*
                        $($opt_field: symbols.optional(stringify!($opt_name)),)*
                        symbols,
                    })
                }
            }
        }
    };
}

table! {
    required {
        get_version = ncclGetVersion(*mut c_int) -> ResultCode;
        get_unique_id = ncclGetUniqueId(*mut UniqueId) -> ResultCode;
        get_error_string = ncclGetErrorString(ResultCode) -> *const c_char;
        get_last_error = ncclGetLastError(RawComm) -> *const c_char;
        comm_init_rank = ncclCommInitRank(*mut RawComm, c_int, UniqueId, Rank) -> ResultCode;
        comm_init_rank_config =
            ncclCommInitRankConfig(*mut RawComm, c_int, UniqueId, Rank, *mut Config) -> ResultCode;
        comm_init_all = ncclCommInitAll(*mut RawComm, c_int, *const c_int) -> ResultCode;
        comm_finalize = ncclCommFinalize(RawComm) -> ResultCode;
        comm_destroy = ncclCommDestroy(RawComm) -> ResultCode;
        comm_abort = ncclCommAbort(RawComm) -> ResultCode;
        comm_get_async_error = ncclCommGetAsyncError(RawComm, *mut ResultCode) -> ResultCode;
        comm_count = ncclCommCount(RawComm, *mut c_int) -> ResultCode;
        comm_cu_device = ncclCommCuDevice(RawComm, *mut c_int) -> ResultCode;
        comm_user_rank = ncclCommUserRank(RawComm, *mut c_int) -> ResultCode;
        red_op_create_pre_mul_sum =
            ncclRedOpCreatePreMulSum(*mut Op, *mut c_void, Type, c_int, RawComm) -> ResultCode;
        red_op_destroy = ncclRedOpDestroy(Op, RawComm) -> ResultCode;
        all_reduce = ncclAllReduce(Src, Dst, usize, Type, Op, RawComm, RawStream) -> ResultCode;
        reduce = ncclReduce(Src, Dst, usize, Type, Op, Rank, RawComm, RawStream) -> ResultCode;
        broadcast = ncclBroadcast(Src, Dst, usize, Type, Rank, RawComm, RawStream) -> ResultCode;
        bcast = ncclBcast(Dst, usize, Type, Rank, RawComm, RawStream) -> ResultCode;
        all_gather = ncclAllGather(Src, Dst, usize, Type, RawComm, RawStream) -> ResultCode;
        reduce_scatter =
            ncclReduceScatter(Src, Dst, usize, Type, Op, RawComm, RawStream) -> ResultCode;
        send = ncclSend(Src, usize, Type, Rank, RawComm, RawStream) -> ResultCode;
        recv = ncclRecv(Dst, usize, Type, Rank, RawComm, RawStream) -> ResultCode;
        group_start = ncclGroupStart() -> ResultCode;
        group_end = ncclGroupEnd() -> ResultCode;
    }
    optional {
        mem_alloc = ncclMemAlloc(*mut *mut c_void, usize);
        mem_free = ncclMemFree(*mut c_void);
        comm_split = ncclCommSplit(RawComm, c_int, c_int, *mut RawComm, *mut Config);
        comm_register = ncclCommRegister(RawComm, *mut c_void, usize, *mut *mut c_void);
        comm_deregister = ncclCommDeregister(RawComm, *mut c_void);
        gather = ncclGather(Src, Dst, usize, Type, Rank, RawComm, RawStream);
        scatter = ncclScatter(Src, Dst, usize, Type, Rank, RawComm, RawStream);
        allto_all = ncclAlltoAll(Src, Dst, usize, Type, RawComm, RawStream);
        all_to_all = ncclAllToAll(Src, Dst, usize, Type, RawComm, RawStream);
        allto_allv = ncclAlltoAllv(Src, Sizes, Sizes, Dst, Sizes, Sizes, Type, RawComm, RawStream);
        all_to_allv = ncclAllToAllv(Src, Sizes, Sizes, Dst, Sizes, Sizes, Type, RawComm, RawStream);
        all_reduce_with_bias =
            ncclAllReduceWithBias(Src, Dst, usize, Type, Op, RawComm, RawStream, Src);
        all_reduce_config =
            ncclAllReduceConfig(Src, Dst, usize, Type, Op, RawComm, RawStream, Tuning);
        reduce_config =
            ncclReduceConfig(Src, Dst, usize, Type, Op, Rank, RawComm, RawStream, Tuning);
        reduce_scatter_config =
            ncclReduceScatterConfig(Src, Dst, usize, Type, Op, RawComm, RawStream, Tuning);
        broadcast_config =
            ncclBroadcastConfig(Src, Dst, usize, Type, Rank, RawComm, RawStream, Tuning);
        all_gather_config = ncclAllGatherConfig(Src, Dst, usize, Type, RawComm, RawStream, Tuning);
        allto_all_config = ncclAlltoAllConfig(Src, Dst, usize, Type, RawComm, RawStream, Tuning);
        gather_config = ncclGatherConfig(Src, Dst, usize, Type, Rank, RawComm, RawStream, Tuning);
        scatter_config = ncclScatterConfig(Src, Dst, usize, Type, Rank, RawComm, RawStream, Tuning);
        group_simulate_end = ncclGroupSimulateEnd(*mut SimInfo);
        comm_init_rank_scalable = ncclCommInitRankScalable(
            *mut RawComm, c_int, Rank, c_int, *const UniqueId, *mut Config
        );
        comm_shrink = ncclCommShrink(RawComm, *const Rank, c_int, *mut RawComm, *mut Config, c_int);
        comm_revoke = ncclCommRevoke(RawComm, c_int);
        comm_get_unique_id = ncclCommGetUniqueId(RawComm, *mut UniqueId);
        comm_grow = ncclCommGrow(RawComm, c_int, *const UniqueId, Rank, *mut RawComm, *mut Config);
        comm_suspend = ncclCommSuspend(RawComm, c_int);
        comm_resume = ncclCommResume(RawComm);
        comm_mem_stats = ncclCommMemStats(RawComm, c_int, *mut u64);
        comm_query_properties = ncclCommQueryProperties(RawComm, *mut c_void);
        comm_window_register = ncclCommWindowRegister(RawComm, Dst, usize, *mut RawWindow, c_int);
        comm_window_deregister = ncclCommWindowDeregister(RawComm, RawWindow);
        win_get_user_ptr = ncclWinGetUserPtr(RawComm, RawWindow, *mut Dst);
        get_peer_device_pointer = ncclGetPeerDevicePointer(RawWindow, usize, Rank, *mut Dst);
        get_lsa_device_pointer = ncclGetLsaDevicePointer(RawWindow, usize, Rank, *mut Dst);
        put_signal = ncclPutSignal(
            Src, usize, Type, Rank, RawWindow, usize, c_int, c_int, u32, RawComm, RawStream
        );
        signal = ncclSignal(Rank, c_int, c_int, u32, RawComm, RawStream);
        wait_signal = ncclWaitSignal(c_int, *const [c_int; 4], RawComm, RawStream);
        get_algo_info = rcclGetAlgoInfo(
            RawComm, c_int, u64, Type, c_int, c_int, c_int, *mut c_int, *mut c_int, *mut c_int
        );
        get_algo_name = rcclGetAlgoName(c_int, *mut *const c_char);
        get_protocol_name = rcclGetProtocolName(c_int, *mut *const c_char);
    }
}

/// Defines `linked`, a lookup for [`Api::from_lookup`] that finds these functions of a library that
/// is linked into the program. It declares them for their addresses alone.
#[macro_export]
macro_rules! linked {
    ($($name:ident)*) => {
        fn linked(name: &str) -> Option<*const std::ffi::c_void> {
            unsafe extern "C" {
                $(fn $name();)*
            }
            match name {
                $(stringify!($name) => Some($name as *const std::ffi::c_void),)*
                _ => None,
            }
        }
    };
}

impl Api {
    /// Loads a library for the life of the process, keeping its names out of the global scope.
    ///
    /// # Safety
    /// The file must be a library that implements the NCCL ABI, or that lacks its names.
    pub unsafe fn open(path: impl AsRef<Path>) -> Result<Self> {
        // SAFETY: passed on to the caller.
        unsafe { Self::resolve(Symbols::open(path.as_ref().as_os_str())?) }
    }

    /// Makes the table from a map of names to addresses. `origin` names it in messages.
    ///
    /// # Safety
    /// Each address must be that of the named function, for the life of the process.
    pub unsafe fn from_lookup(
        origin: &str,
        lookup: impl Fn(&str) -> Option<*const c_void> + Send + Sync + 'static,
    ) -> Result<Self> {
        // SAFETY: passed on to the caller.
        unsafe { Self::resolve(Symbols::new(origin, lookup)) }
    }

    /// The path or name that the table was made from.
    pub fn origin(&self) -> &str {
        self.symbols.origin()
    }

    /// The address of any exported name.
    pub fn address(&self, name: &str) -> Option<*const c_void> {
        self.symbols.address(name)
    }

    /// Any exported function, typed.
    ///
    /// # Safety
    /// `F` must be the function pointer type of `name`.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: passed on to the caller.
        unsafe { self.symbols.optional(name) }
    }

    /// Turns the result of `call` into an error that carries the library's own explanation.
    #[inline]
    pub fn check(&self, call: &str, code: ResultCode) -> Result<()> {
        if code == ResultCode::SUCCESS {
            return Ok(());
        }
        Err(Error::Call { call: call.to_owned(), code, message: self.last_error() })
    }

    /// Makes `calls` one group. The group is ended in any case, and the first error is returned.
    pub fn group<E: From<Error>>(&self, calls: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
        // SAFETY: the call takes no argument.
        self.check("ncclGroupStart", unsafe { (self.group_start)() })?;
        let made = calls();
        // SAFETY: each of `calls` has vouched for the buffers of the work that this launches.
        let ended = self.check("ncclGroupEnd", unsafe { (self.group_end)() });
        made.and(ended.map_err(E::from))
    }

    /// The text of `ncclGetLastError(NULL)`.
    pub fn last_error(&self) -> String {
        // SAFETY: the call accepts NULL, and returns NULL or a C string, which is copied at once.
        unsafe {
            let text = (self.get_last_error)(std::ptr::null_mut());
            if text.is_null() {
                return String::new();
            }
            CStr::from_ptr(text).to_string_lossy().trim().to_owned()
        }
    }

    /// The version code, such as 23004 for 2.30.4.
    pub fn version(&self) -> Result<c_int> {
        let mut version = 0;
        // SAFETY: the pointer is valid for the call.
        self.check("ncclGetVersion", unsafe { (self.get_version)(&mut version) })?;
        Ok(version)
    }

    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId::default();
        // SAFETY: the pointer is valid for the call.
        self.check("ncclGetUniqueId", unsafe { (self.get_unique_id)(&mut id) })?;
        Ok(id)
    }
}
