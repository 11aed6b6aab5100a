//! All that one rank knows when it plans a call.

use std::sync::Arc;

use super::geometry::{self, Needs};
use super::{Call, Choices, Fabric, Placement};
use crate::kernel_abi::{Address, Geometry, RemoteGeometry};

#[derive(Clone, Debug)]
pub struct PlanContext {
    pub rank: usize,
    pub placement: Arc<Placement>,
    pub local: Geometry,
    /// By `Class`.
    pub remote: [RemoteGeometry; 3],
    pub choices: Choices,
    /// Where the device has the placement's rings, one after another.
    pub rings: Address,
    /// Where the device has room for one small slot.
    pub scratch: Address,
}

impl PlanContext {
    /// `fifo_bytes` is the size of one FIFO, if the user chose it.
    pub fn new(
        rank: usize,
        placement: Arc<Placement>,
        channels: u32,
        fifo_bytes: Option<u64>,
        choices: Choices,
    ) -> Self {
        let (ranks, most_local) = (placement.ranks() as u32, placement.most_local() as u32);
        let needs = Needs {
            ranks,
            most_local,
            channels,
            on_cpus: choices.fabric == Fabric::Cpu,
            fifo_bytes,
        };
        let (host, local_rank) = placement.local_rank_of(rank);
        let local =
            geometry::geometry(local_rank as u32, placement.members(host).len() as u32, needs);
        let remote = geometry::remote_geometries(&local, needs);
        Self { rank, placement, local, remote, choices, rings: 0, scratch: 0 }
    }

    /// The ranks that share memory with this one, itself included, by local rank.
    pub fn ranks_on_host(&self) -> &[u16] {
        self.placement.members(self.placement.local_rank_of(self.rank).0)
    }

    /// The local rank of `rank`, if it is local.
    pub fn local_rank_of(&self, rank: usize) -> Option<usize> {
        let (host, local_rank) = self.placement.local_rank_of(rank);
        (host == self.placement.local_rank_of(self.rank).0).then_some(local_rank)
    }

    /// The size of the largest buffer that any rank has in `call`.
    pub(super) fn whole_bytes(&self, call: &Call) -> u64 {
        let (inputs, outputs) = call.collective.extents(self.placement.ranks() as u64, true);
        call.bytes() * inputs.max(outputs)
    }
}
