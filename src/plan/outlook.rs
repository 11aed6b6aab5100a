//! All that one rank knows when it plans a call.

use std::sync::Arc;

use super::geometry::{self, Needs};
use super::{Call, Choices, Fabric, Placement};
use crate::wire::{Address, FarGeometry, Geometry};

#[derive(Clone, Debug)]
pub struct Outlook {
    pub rank: usize,
    pub placement: Arc<Placement>,
    pub near: Geometry,
    /// By `Class`.
    pub far: [FarGeometry; 3],
    pub choices: Choices,
    /// Where the device has the placement's rings, one after another.
    pub rings: Address,
    /// Where the device has room for one small slot.
    pub scratch: Address,
}

impl Outlook {
    /// `fifo_bytes` is the size of one FIFO, if the user chose it.
    pub fn new(
        rank: usize,
        placement: Arc<Placement>,
        lanes: u32,
        fifo_bytes: Option<u64>,
        choices: Choices,
    ) -> Self {
        let (ranks, most_near) = (placement.ranks() as u32, placement.most_near() as u32);
        let needs =
            Needs { ranks, most_near, lanes, on_cpus: choices.fabric == Fabric::Cpu, fifo_bytes };
        let (host, seat) = placement.seat_of(rank);
        let near = geometry::geometry(seat as u32, placement.members(host).len() as u32, needs);
        let far = geometry::far_geometries(&near, needs);
        Self { rank, placement, near, far, choices, rings: 0, scratch: 0 }
    }

    /// The ranks that share memory with this one, itself included, by seat.
    pub fn near_ranks(&self) -> &[u16] {
        self.placement.members(self.placement.seat_of(self.rank).0)
    }

    /// The seat of `rank`, if it is near.
    pub fn seat_of(&self, rank: usize) -> Option<usize> {
        let (host, seat) = self.placement.seat_of(rank);
        (host == self.placement.seat_of(self.rank).0).then_some(seat)
    }

    /// The size of the largest buffer that any rank has in `call`.
    pub(super) fn whole_bytes(&self, call: &Call) -> u64 {
        let (inputs, outputs) = call.collective.extents(self.placement.ranks() as u64, true);
        call.bytes() * inputs.max(outputs)
    }
}
