//! The id by which ranks find each other.

use crate::control;
use crate::error::Result;
use crate::settings::Settings;

/// Tells the ranks of one new [`Communicator`](crate::Communicator) where to meet.
///
/// One process makes it, hands its bytes to all ranks, and stays alive until they have joined.
/// The bytes are those of the C API's `ncclUniqueId`, and whoever has them can join.
///
/// ```
/// let id = oxccl::UniqueId::new()?;
/// let bytes = id.to_bytes();
/// assert_eq!(oxccl::UniqueId::from_bytes(&bytes)?, id);
/// # Ok::<(), oxccl::Error>(())
/// ```
#[derive(Clone, Copy, derive_more::Debug, PartialEq, Eq)]
#[debug("UniqueId {{ .. }}")] // Keeps the secret out of logs.
pub struct UniqueId {
    pub(super) bootstrap: control::BootstrapId,
    bytes: [u8; 128],
}

impl UniqueId {
    /// Makes an id whose ranks meet at this process, or at `NCCL_COMM_ID` if that is set.
    pub fn new() -> Result<Self> {
        control::configure(&Settings::read()?);
        Self::of(control::BootstrapId::for_job()?)
    }

    /// Reads what [`to_bytes`](Self::to_bytes) or oxccl's `ncclGetUniqueId` gave.
    pub fn from_bytes(bytes: &[u8; 128]) -> Result<Self> {
        Self::of(control::BootstrapId::from_bytes(bytes)?)
    }

    /// The id in a form to send to other processes.
    pub fn to_bytes(self) -> [u8; 128] {
        self.bytes
    }

    fn of(bootstrap: control::BootstrapId) -> Result<Self> {
        Ok(Self { bootstrap, bytes: bootstrap.to_bytes()? })
    }
}
