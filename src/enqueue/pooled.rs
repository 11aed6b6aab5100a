//! A launch's long sends and receives with remote ranks, but for their first chunks.

use crate::algo::{self, Class, PlanContext, PooledPort};
use crate::comm::Engine;
use crate::error::Result;
use crate::kernel_abi::{P2pOp, PoolSlot, PooledOp};
use crate::transport::net::{FifoKey, PooledEnd};

/// Keeps its buffers between groups.
#[derive(Default)]
pub struct PooledOps {
    /// Each operation's place among the remote ones, with its link.
    long: Vec<(usize, PooledEnd)>,
    ports: Vec<PooledPort>,
    /// Places in `long`, in the kernels' order.
    order: Vec<usize>,
    pub slots: Vec<PoolSlot>,
}

impl PooledOps {
    /// Gets the long ones among `remote`, whose ports are together, their links and their slots.
    pub fn find(&mut self, remote: &[P2pOp], engine: &Engine) -> Result<()> {
        let context = &engine.agreement.context;
        let is_long = |(_, op): &(usize, &P2pOp)| algo::first_chunk(op, context).is_some();
        for (index, op) in remote.iter().enumerate().filter(is_long) {
            let (peer, sending, next) = (op.peer(), op.is_send(), self.long.len());
            let end = engine
                .network()?
                .pooled_end(FifoKey { peer, class: Class::Pooled, sending }, &engine.memory)?;
            if self.long.last().is_none_or(|last| remote[last.0].port != op.port) {
                let distance = algo::distance(op, context);
                self.ports.push(PooledPort {
                    pool: end.pool,
                    distance,
                    sending,
                    bytes: 0,
                    ops: next..next,
                });
            }
            if let Some(port) = self.ports.last_mut() {
                (port.ops.end, port.bytes) = (next + 1, port.bytes.saturating_add(op.bytes));
            }
            self.long.push((index, end));
        }
        let slot_bytes = context.remote[Class::Pooled as usize].slot_bytes;
        algo::share_pool(&mut self.ports, slot_bytes, &mut self.order, &mut self.slots);
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.order.len()
    }

    /// `remote` is what `find` was given, but its sends may have been pointed at copies since.
    pub fn ops(&self, remote: &[P2pOp], engine: &Engine) -> impl Iterator<Item = PooledOp> {
        let context: &PlanContext = &engine.agreement.context;
        self.order.iter().map(move |&at| {
            let (index, end) = self.long[at];
            let op = &remote[index];
            let first = algo::first_chunk(op, context).map_or(0, |first| first.bytes);
            let (buffer, bytes) = (op.source.max(op.target) + first, op.bytes - first);
            let is_registered = end.takes_buffers
                && engine.network.iter().any(|it| it.buffers.holds(buffer..buffer + bytes));
            let (rank, sending) = (op.peer() as u16, op.is_send().into());
            let (signature, control) = (op.signature, end.control);
            PooledOp { buffer, bytes, signature, control, rank, sending, is_registered, unused: 0 }
        })
    }

    pub fn clear(&mut self) {
        self.long.clear();
        self.ports.clear();
        self.order.clear();
        self.slots.clear();
    }
}
