//! What the ways of sharing inboxes have in common.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::control::ServerAddress;
use crate::device::{Device, DeviceInfo};
use crate::error::{Error, Result};
use crate::kernel_abi::{Address, Geometry, Link};
use crate::mem::RankMemory;

/// Two ranks that a medium cannot link, and why.
pub type LinkFailure = (usize, usize, Error);

/// What a link needs to know of a rank.
pub struct LinkEnd<'a> {
    pub rank: usize,
    pub address: &'a ServerAddress,
    pub device: &'a DeviceInfo,
    pub p2p_disable: bool,
    pub shm_disable: bool,
}

/// Everything that is the same for all of one rank's links.
pub struct LinkConfig<'a> {
    pub device: &'a dyn Device,
    pub memory: &'a RankMemory,
    pub geometry: Geometry,
    /// Device memory that nothing else uses meanwhile.
    pub scratch: Address,
    /// By local rank.
    pub ends: &'a [LinkEnd<'a>],
}

impl LinkConfig<'_> {
    pub(super) fn local_rank(&self) -> usize {
        self.geometry.rank as usize
    }
}

/// A way to share inboxes. A rank's inboxes lie one after another, in the order of its peers.
pub trait Medium {
    /// What a peer needs in order to map them.
    type Export: Serialize + DeserializeOwned;

    /// Makes `bytes` of inboxes, and returns their address and export.
    fn create(&mut self, bytes: u64) -> Result<(Address, Self::Export)>;

    /// Maps this rank's outbox, which lies at `offset` among the inboxes of `peer`. The caller
    /// fills in the link's inbox.
    fn open(&self, peer: &LinkEnd, export: &Self::Export, offset: u64) -> Result<Link>;
}
