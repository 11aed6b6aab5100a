//! Takes a queue pair from reset to ready.

#![forbid(unsafe_code)]

use serde::{Deserialize, Serialize};

use crate::discovery::LinkLayer;
use crate::fabric::{Fabric, Port, Source};
use crate::ibv::abi::{self, ibv_ah_attr, ibv_global_route, ibv_qp_attr};
use crate::ibv::{CompletionQueue, EceOptions, PairUse, QueuePair};
use crate::protocol::Role;
use crate::settings::Settings;

/// 0.64 ms.
const RNR_PAUSE: u8 = 12;
/// A receiver that is not ready is waited for without end.
const RNR_RETRY_FOR_EVER: u8 = 7;

/// One end of one generation of a rail.
#[derive(Clone, Serialize, Deserialize)]
pub struct Address {
    pub gid: [u8; 16],
    pub lid: u16,
    pub mtu: u32,
    /// Random, so that a stray packet for an earlier pair of the same number does not fit.
    pub first_packet: u32,
    pub pairs: Vec<u32>,
    /// The sender's holds what it offers, and the receiver's what both are to use.
    pub ece: Option<EceOptions>,
}

pub struct QpSetup<'a> {
    pub settings: &'a Settings,
    pub port: &'a Port,
    pub source: &'a Source,
    pub traffic_class: u8,
}

impl QpSetup<'_> {
    /// After this, receives can be posted.
    pub fn prepare(&self, pair: &QueuePair, access: u32) -> Result<(), String> {
        let attributes = ibv_qp_attr {
            qp_state: abi::QPS_INIT,
            pkey_index: self.settings.partition_index,
            port_num: self.port.sysfs.number,
            qp_access_flags: access,
            ..ibv_qp_attr::default()
        };
        pair.modify(attributes, abi::QP_PKEY_INDEX | abi::QP_PORT | abi::QP_ACCESS_FLAGS)
    }

    /// The ECE options that `pair` can use. mlx5 answers a query even if the card or the kernel
    /// lacks ECE, and refuses only to set options. The sender must learn that before it offers any,
    /// since the receiver has them in force by the time it answers. Setting none changes nothing.
    pub fn usable_ece(pair: &QueuePair) -> Option<EceOptions> {
        pair.ece().filter(|&ece| pair.set_ece(EceOptions { options: 0, ..ece }).is_ok())
    }

    /// Returns the ECE options that are in force. A device reduces the peer's to those that it has
    /// too, as it connects. The receiver connects first, and may decline, as with another vendor's.
    pub fn connect_all(
        &self,
        pairs: &[QueuePair],
        own: &Address,
        peer: &Address,
        role: Role,
    ) -> Result<Option<EceOptions>, String> {
        let mut ece = own.ece.and(peer.ece);
        for (index, (pair, &number)) in pairs.iter().zip(&peer.pairs).enumerate() {
            match ece.map(|options| pair.set_ece(options)) {
                Some(Err(_)) if role == Role::Receiver && index == 0 => ece = None,
                Some(Err(cause)) => return Err(format!("{cause}; set NCCL_IB_ECE_ENABLE=0")),
                _ => {}
            }
            self.connect(pair, own, peer, number)?;
        }
        Ok(ece.and_then(|_| pairs.first()?.ece()))
    }

    pub fn connect(
        &self,
        pair: &QueuePair,
        own: &Address,
        peer: &Address,
        peer_pair: u32,
    ) -> Result<(), String> {
        let other_subnet = own.gid[..8] != peer.gid[..8];
        let ah_attr = ibv_ah_attr {
            grh: ibv_global_route {
                dgid: abi::ibv_gid { raw: peer.gid },
                flow_label: 0,
                sgid_index: self.source.gid.index as u8,
                hop_limit: 255,
                traffic_class: self.traffic_class,
            },
            dlid: peer.lid,
            sl: self.settings.service_level,
            is_global: (self.source.needs_global_route || other_subnet).into(),
            port_num: self.port.sysfs.number,
            ..ibv_ah_attr::default()
        };
        let receiving = ibv_qp_attr {
            qp_state: abi::QPS_RTR,
            ah_attr,
            path_mtu: own.mtu.min(peer.mtu),
            dest_qp_num: peer_pair,
            rq_psn: peer.first_packet,
            max_dest_rd_atomic: 1,
            min_rnr_timer: RNR_PAUSE,
            ..ibv_qp_attr::default()
        };
        let path = abi::QP_AV | abi::QP_PATH_MTU | abi::QP_DEST_QPN | abi::QP_RQ_PSN;
        let mask = path | abi::QP_MAX_DEST_RD_ATOMIC | abi::QP_MIN_RNR_TIMER;
        self.port.resolve(peer.gid, || pair.modify(receiving, mask))?;
        let sending = ibv_qp_attr {
            qp_state: abi::QPS_RTS,
            timeout: self.settings.timeout,
            retry_cnt: self.settings.retries,
            rnr_retry: RNR_RETRY_FOR_EVER,
            sq_psn: own.first_packet,
            max_rd_atomic: 1,
            ..ibv_qp_attr::default()
        };
        let retries = abi::QP_TIMEOUT | abi::QP_RETRY_CNT | abi::QP_RNR_RETRY;
        pair.modify(sending, retries | abi::QP_SQ_PSN | abi::QP_MAX_QP_RD_ATOMIC)
    }
}

/// On RoCE, connecting a queue pair waits for the neighbour's MAC address, for a second if it does
/// not answer. This takes that wait on a spare pair, so that the real connect is quick: the kernel
/// caches a success, and [`Port::resolve`] a failure.
pub fn resolve_neighbour(fabric: &Fabric, port: usize, peer: &[u8]) {
    let (port, settings) = (&fabric.ports[port], &fabric.settings);
    let connect = || {
        let peer: Address = postcard::from_bytes(peer).ok()?;
        let source = port.source(settings).ok()?;
        let queue = CompletionQueue::new(&port.device, 1).ok()?;
        let pair = QueuePair::new(&queue, PairUse::Other, 0, 0).ok()?;
        let setup = QpSetup { settings, port, source: &source, traffic_class: 0 };
        let own = Address { mtu: source.mtu, ..peer.clone() };
        setup.prepare(&pair, 0).and_then(|()| setup.connect(&pair, &own, &peer, pair.number)).ok()
    };
    if port.layer == LinkLayer::Roce {
        connect();
    }
}
