//! Whether a launch can take the shortcut of `exec/short_remote.h`, and with what.

use super::work_list::WorkList;
use crate::algo::{self, PlanContext};
use crate::kernel_abi::{
    Format, MAX_SHORT_MESSAGES, Operand, P2pOp, RedOp, Reduction, RemoteEnd, ShortRemoteCall, Task,
    Traffic,
};

pub struct ShortRemoteLaunch<'a> {
    pub call: ShortRemoteCall,
    pub messages: &'a [P2pOp],
    pub own: P2pOp,
    pub ends: &'a [RemoteEnd],
    pub blocks: u32,
}

impl<'a> ShortRemoteLaunch<'a> {
    /// `task` is any of the rank's, and `most_blocks` what it may take.
    pub fn of(
        work: &'a WorkList,
        context: &PlanContext,
        task: Task,
        most_blocks: u32,
    ) -> Option<Self> {
        let (trip, collective) = (&work.one_trip, work.collectives.first());
        let (own, messages, ends) = match (&work.collectives[..], &work.remote_p2p[..]) {
            ([_], []) if !trip.messages.is_empty() && work.local_p2p.is_empty() => {
                (trip.own, &trip.messages, &trip.ends)
            }
            ([] | [_], [_, ..]) if has_only_short_messages(work, context) => {
                (work.local_p2p.first().copied(), &work.remote_p2p, &work.remote_ends)
            }
            _ => return None,
        };
        let p2p_count = work.remote_p2p.len() as u32;
        let blocks = if p2p_count == 0 { 1 } else { p2p_count + u32::from(own.is_some()) };
        let task = |traffic, count| Task { traffic, count, blocks, ..task };
        let p2p = Task {
            remote_ports: p2p_count as u16,
            counts_launch: 1,
            ..task(Traffic::P2p, if p2p_count == 0 { 0 } else { blocks })
        };
        let counts = Task {
            remote_ports: 0,
            counts_launch: 0,
            ..task(Traffic::Collectives, work.collectives.len() as u32)
        };
        let (format, op, operand) = (Format::Int8, RedOp::Copy, Operand::Common);
        let copy = Reduction { format, op, operand, unused: 0, divisor: 0 };
        let call = ShortRemoteCall {
            tasks: [counts, p2p],
            signature: collective.map_or(0, |op| op.signature),
            operand: collective.filter(|_| p2p_count == 0).map_or(0, |op| op.operand),
            reduction: collective.map_or(copy, |op| op.reduction),
            own_position: context.rank as u8,
            sends: messages.iter().filter(|it| it.is_send()).count() as u8,
            count: messages.len() as u64,
        };
        (blocks <= most_blocks).then_some(Self {
            call,
            messages,
            own: own.unwrap_or_default(),
            ends,
            blocks,
        })
    }
}

/// Beside them may be a copy within the rank, and the collective that they belong to if no local rank
/// must compare it.
fn has_only_short_messages(work: &WorkList, context: &PlanContext) -> bool {
    let is_own = |op: &P2pOp| op.peer() == context.local.rank as usize;
    work.remote_p2p.len() == work.remote_ends.len()
        && work.remote_p2p.len() <= MAX_SHORT_MESSAGES
        && (work.collectives.is_empty() || work.has_pairwise && context.local.ranks == 1)
        && work.local_p2p.len() <= 1
        && work.local_p2p.iter().all(is_own)
        && work.p2p_ops().all(algo::is_short_message)
}
