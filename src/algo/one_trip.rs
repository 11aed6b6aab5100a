//! Small calls that take one trip to remote ranks, in the form that `exec/short_remote.h` runs.

use super::{Call, Class, Collective, OneTrip, Plan, PlanContext};
use crate::kernel_abi::{self, Address, MAX_SHORT_MESSAGES, Operand, P2pOp};

/// A block moves so much in about the time that the general kernels take to start.
const MOST_BYTES: u64 = 128 << 10;

/// Whether the shortcut can move it.
pub fn is_short_message(op: &P2pOp) -> bool {
    (op.source | op.target | op.bytes).is_multiple_of(16)
        && op.bytes <= u64::from(op.chunk_bytes).min(MOST_BYTES / 4)
}

impl Plan {
    /// For a plan on the tree of the hosts that cuts no message further.
    pub(super) fn note_one_trip(&mut self, call: &Call, context: &PlanContext) {
        let (placement, op) = (&context.placement, &self.op);
        let is_small = |it: &super::Schedule| {
            it.class == Class::Small
                && 2 * it.remote.len() <= MAX_SHORT_MESSAGES
                && it.remote.len() as u64 * call.bytes() <= MOST_BYTES
        };
        let suits = placement.most_local() == 1
            && placement.tree().radices() == [placement.hosts()]
            && self.schedule.as_ref().is_some_and(is_small)
            && op.part_bytes <= op.chunk_bytes.into()
            && op.reduction.is_common()
            && op.reduction.operand == Operand::Common
            && (call.input | call.output | call.bytes()).is_multiple_of(16);
        self.one_trip = (suits && call.count > 0).then_some(OneTrip(*call));
    }
}

impl OneTrip {
    fn part(self, buffer: Address, rank: usize, has_parts: Collective) -> Address {
        buffer + if self.0.collective == has_parts { rank as u64 * self.0.bytes() } else { 0 }
    }

    pub fn message(self, peer: usize, sending: bool) -> P2pOp {
        let (source, target) = match sending {
            true => (self.part(self.0.input, peer, Collective::ReduceScatter), 0),
            false => (0, self.part(self.0.output, peer, Collective::AllGather)),
        };
        let (bytes, signature, port) =
            (self.0.bytes(), self.0.signature(), kernel_abi::port(peer, sending));
        P2pOp { source, target, bytes, signature, port, ..P2pOp::default() }
    }

    /// What `rank` takes from its own input.
    pub fn own(self, rank: usize) -> Option<P2pOp> {
        let (source, target) = (self.message(rank, true).source, self.message(rank, false).target);
        let has_part = !self.0.collective.has_root() || self.0.root == rank;
        let moves = self.0.collective.reduces() || source != target;
        (has_part && moves).then_some(P2pOp { source, target, ..self.message(rank, true) })
    }
}
