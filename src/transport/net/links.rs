//! One rank's remote links, as its own threads, the connector and the proxy share them.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};
use std::thread::Thread;

use rustix_futex_sync::Mutex;

use super::gpu_direct::Arena;
use super::net_fifo::{FifoKey, NetFifo};
use super::transport::NetTransport;
use crate::algo::Class;
use crate::control::ControlEndpoint;
use crate::device::Device;
use crate::error::Result;
use crate::health::{FlowCounts, FlowSource, Health};
use crate::kernel_abi::{RemoteGeometry, Traffic, remote_control};
use crate::mem::RankMemory;

pub struct RemoteLinks {
    pub(super) transport: NetTransport,
    pub(super) nic: usize,
    pub(super) arena: Option<Arc<Arena>>,
    pub(super) ranks: usize,
    /// By class.
    pub(super) geometries: [RemoteGeometry; 3],
    pub(super) first_sequence: u64,
    pub(super) device: Arc<dyn Device>,
    pub(super) health: Arc<Health>,
    pub(super) endpoint: OnceLock<ControlEndpoint>,
    pub(super) proxy: Thread,
    pub(super) fifos: Mutex<HashMap<FifoKey, Arc<NetFifo>>>,
    /// Weak, since the proxy holds the links until dropping the memory has ended the rank.
    pub(super) memory: Weak<RankMemory>,
    pub(super) this: Weak<Self>,
}

impl RemoteLinks {
    /// Tells the proxy that a kernel is on its way.
    pub fn wake(&self) {
        self.proxy.unpark();
    }

    pub(super) fn new_fifo(&self, key: FifoKey) -> Result<NetFifo> {
        // A small message would lose more to the flush than it gains.
        let arena = self.arena.clone().filter(|_| key.class != Class::Small);
        let (geometry, memory) = (self.geometries[key.class as usize], self.memory.upgrade());
        NetFifo::new(key, geometry, arena, memory.as_deref(), self.first_sequence)
    }
}

impl FlowSource for RemoteLinks {
    /// How many chunks have crossed the links to one peer.
    fn flow(&self, peer: usize, traffic: Traffic) -> FlowCounts {
        let classes: &[Class] = match traffic {
            Traffic::Collectives => &[Class::Small, Class::Bulk],
            Traffic::P2p => &[Class::P2p],
        };
        let (fifos, mut flow) = (self.fifos.lock(), FlowCounts::default());
        for &class in classes {
            let fifo = |sending| fifos.get(&FifoKey { peer, class, sending });
            let total =
                |sending, word| fifo(sending).map_or(0, |it| it.total(word, self.first_sequence));
            flow.sent = flow.sent.wrapping_add(total(true, remote_control::POSTED));
            let arrived = total(false, remote_control::POSTED);
            let landed = fifo(false).map_or(0, |it| it.total(remote_control::LANDED, 0));
            flow.arrived = flow.arrived.wrapping_add(arrived);
            flow.landed = flow.landed.wrapping_add(landed.max(arrived));
            flow.taken = flow.taken.wrapping_add(total(false, remote_control::FREED));
            flow.is_broken |= fifo(false).is_some_and(|it| it.total(remote_control::BROKEN, 0) > 0);
            flow.receiving |= fifo(false).is_some();
        }
        flow
    }
}
