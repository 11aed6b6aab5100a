//! The constants and structures of `nccl.h` and `rccl.h`.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::{fmt, ptr};

use serde::{Deserialize, Serialize};

/// `ncclComm_t`.
pub type RawComm = *mut c_void;
/// `cudaStream_t` or `hipStream_t`.
pub type RawStream = *mut c_void;

/// `ncclScalarDevice`.
pub const SCALAR_DEVICE: c_int = 0;
/// `ncclScalarHostImmediate`.
pub const SCALAR_HOST_IMMEDIATE: c_int = 1;

/// Declares a C enum with the names that nccl-tests' flags use.
macro_rules! named_enum {
    ($(#[$doc:meta])* $type:ident { $($variant:ident = $code:literal $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum $type {
            $(#[serde(rename = $name)] $variant = $code,)*
        }

        impl $type {
            pub const ALL: [Self; [$($code),*].len()] = [$(Self::$variant),*];

            /// The value that crosses the ABI.
            pub const fn raw(self) -> c_int {
                self as c_int
            }

            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }
    };
}

named_enum! {
    /// `ncclDataType_t`.
    DataType {
        Int8 = 0 "int8",
        Uint8 = 1 "uint8",
        Int32 = 2 "int32",
        Uint32 = 3 "uint32",
        Int64 = 4 "int64",
        Uint64 = 5 "uint64",
        Float16 = 6 "half",
        Float32 = 7 "float",
        Float64 = 8 "double",
        Bfloat16 = 9 "bfloat16",
        Float8E4M3 = 10 "f8e4m3",
        Float8E5M2 = 11 "f8e5m2",
    }
}

impl DataType {
    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::Int8 | Self::Uint8 | Self::Float8E4M3 | Self::Float8E5M2 => 1,
            Self::Float16 | Self::Bfloat16 => 2,
            Self::Int32 | Self::Uint32 | Self::Float32 => 4,
            Self::Int64 | Self::Uint64 | Self::Float64 => 8,
        }
    }

    pub const fn is_float(self) -> bool {
        self.raw() >= Self::Float16.raw()
    }
}

named_enum! {
    /// The built-in values of `ncclRedOp_t`.
    RedOp {
        Sum = 0 "sum",
        Prod = 1 "prod",
        Max = 2 "max",
        Min = 3 "min",
        Avg = 4 "avg",
    }
}

/// `ncclUniqueId`, which is passed by value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

impl Default for UniqueId {
    fn default() -> Self {
        Self([0; 128])
    }
}

/// `ncclConfig_t` as of version 2.27. The default is `NCCL_CONFIG_INITIALIZER`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Config {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    pub blocking: c_int,
    pub cga_cluster_size: c_int,
    pub min_ctas: c_int,
    pub max_ctas: c_int,
    pub net_name: *const c_char,
    pub split_share: c_int,
    pub traffic_class: c_int,
    pub comm_name: *const c_char,
    pub collnet_enable: c_int,
    pub cta_policy: c_int,
    pub shrink_share: c_int,
    pub nvls_ctas: c_int,
}

const _: () = assert!(size_of::<Config>() == 72 && std::mem::offset_of!(Config, comm_name) == 48);

impl Config {
    pub const MAGIC: c_uint = 0xcafe_beef;
    pub const UNSET: c_int = c_int::MIN;
}

impl Default for Config {
    fn default() -> Self {
        Self {
            size: size_of::<Self>(),
            magic: Self::MAGIC,
            version: 22707,
            blocking: Self::UNSET,
            cga_cluster_size: Self::UNSET,
            min_ctas: Self::UNSET,
            max_ctas: Self::UNSET,
            net_name: ptr::null(),
            split_share: Self::UNSET,
            traffic_class: Self::UNSET,
            comm_name: ptr::null(),
            collnet_enable: Self::UNSET,
            cta_policy: Self::UNSET,
            shrink_share: Self::UNSET,
            nvls_ctas: Self::UNSET,
        }
    }
}
