//! The releases whose layouts are known. `make vendor-test` checks them against their headers.

use crate::comm::dev_comm::GinFormat;
use crate::error::{Error, Result};
use crate::log::ApiVersion;

/// In the padding of RCCL 2.30's structs, it marks a caller that uses our own `nccl_device.h`.
pub const OWN_HEADER: u32 = 0x0cc1_de71;

/// Each is the first release with its layouts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Release {
    V2_28_3,
    V2_28_9,
    V2_29_2,
    V2_29_5,
    V2_30_3,
    V2_30_5,
    V2_31_2,
    V2_32_3,
    V2_32_6,
}

impl Release {
    /// Structs say their version from 2.29 on.
    pub fn of(version: ApiVersion) -> Result<Self> {
        Ok(match version.0 {
            22902..=22903 => Self::V2_29_2,
            22905..=22907 => Self::V2_29_5,
            23003..=23004 => Self::V2_30_3,
            23005..=23007 => Self::V2_30_5,
            23102 => Self::V2_31_2,
            23203 => Self::V2_32_3,
            23206..=23207 => Self::V2_32_6,
            _ => {
                return Err(Error::usage(format!(
                    "the program was compiled against version {version}, whose device API this \
                     library, version {}, does not know; compile it against oxccl's headers or a \
                     release from 2.28.9 to {}, or update oxccl",
                    ApiVersion::own(),
                    ApiVersion::NCCL
                )));
            }
        })
    }

    pub fn gin_format(self) -> Option<GinFormat> {
        let (number, context_bytes) = match self {
            Self::V2_28_3 | Self::V2_28_9 | Self::V2_29_2 | Self::V2_29_5 => return None,
            Self::V2_30_3 => (1, 48),
            Self::V2_30_5 | Self::V2_31_2 => (2, 72),
            Self::V2_32_3 => (2, 80),
            Self::V2_32_6 => (3, 80),
        };
        Some(GinFormat { number, context_bytes })
    }

    /// `sizeof(ncclDevComm)`.
    pub fn dev_comm_bytes(self) -> usize {
        match self {
            Self::V2_28_3 => 88,
            Self::V2_28_9 | Self::V2_29_2 => 200,
            Self::V2_29_5 => 224,
            Self::V2_30_3 | Self::V2_30_5 => 240,
            Self::V2_31_2 | Self::V2_32_3 | Self::V2_32_6 => 248,
        }
    }
}
