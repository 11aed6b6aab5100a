//! The release of NCCL or RCCL whose API this library has. Each header declares the same.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A release as one number, such as 23004 for 2.30.4.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display("{}.{}.{}", _0 / 10_000, _0 / 100 % 100, _0 % 100)]
pub(crate) struct ApiVersion(pub u32);

static IS_RCCL: AtomicBool = AtomicBool::new(false);

impl ApiVersion {
    pub const NCCL: Self = Self(23207);
    const RCCL: Self = Self(23004);

    /// As `ncclGetVersion` gives it.
    pub fn own() -> Self {
        if IS_RCCL.load(Relaxed) { Self::RCCL } else { Self::NCCL }
    }

    pub fn adopt_rccl() {
        IS_RCCL.store(true, Relaxed);
    }
}
