//! What a rank's calls and its proxy of puts share.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use oxccl_net::Net;
use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};

use super::copier::Copier;
use super::operation::WindowPlace;
use super::staging;
use crate::algo::Class;
use crate::control::ControlEndpoint;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::health::Health;
use crate::mem::{RankMemory, WindowMemory, WindowTable};
use crate::settings::Settings;
use crate::transport::net::host_block::HostBlock;
use crate::transport::net::links::{PoolPlace, RemoteLinks};
use crate::transport::net::net_fifo::FifoKey;
use crate::transport::net::plugin::{self, Kind};

/// The receiver listens, on its own or because the sender asks.
#[derive(Serialize, Deserialize)]
pub enum PutMessage {
    Wanted,
    Listening(Vec<u8>),
}

pub struct PutContext {
    pub device: Arc<dyn Device>,
    pub health: Arc<Health>,
    pub copier: Copier,
    pub windows: Arc<WindowTable>,
    pub network: Option<Arc<RemoteLinks>>,
    pub settings: Settings,
    pub endpoint: OnceLock<ControlEndpoint>,
    /// For the ranks of this host.
    pub tcp: OnceLock<Result<Arc<dyn Net>>>,
    pub staging: Mutex<Option<Arc<HostBlock>>>,
    /// By peer and direction: whether the link has connected or failed yet.
    pub links: Mutex<HashMap<(usize, bool), bool>>,
    /// Counts the proxy's passes that left nothing to send.
    pub idle_passes: AtomicU64,
}

/// How puts reach one peer, or come from it.
pub struct PutPath {
    pub net: Arc<dyn Net>,
    pub nic: usize,
    /// Whether the transport may touch windows.
    pub is_direct: bool,
}

impl PutContext {
    pub fn staging(&self, memory: Option<&RankMemory>) -> Result<Arc<HostBlock>> {
        let mut staging = self.staging.lock();
        match &*staging {
            Some(known) => Ok(known.clone()),
            None => Ok(staging.insert(Arc::new(HostBlock::new(staging::BYTES, memory)?)).clone()),
        }
    }

    /// `None` for a rank of this host.
    pub fn network_to(&self, peer: usize) -> Option<&RemoteLinks> {
        self.network.as_deref().filter(|_| self.health.local_rank_of(peer).is_none())
    }

    pub fn kind_for(&self, peer: usize) -> Kind {
        self.network_to(peer).map_or(Kind::Tcp, |links| links.transport.kind)
    }

    pub fn path(&self, peer: usize, sending: bool) -> Result<PutPath> {
        let is_on_host = self.device.peer_memory().is_none();
        let Some(links) = self.network_to(peer) else {
            let net = self.tcp.get_or_init(|| plugin::open_tcp(&self.settings)).clone()?;
            return Ok(PutPath { net, nic: 0, is_direct: is_on_host });
        };
        let key = FifoKey { peer, class: Class::Pooled, sending };
        let reaches = is_on_host || links.place_for(key) == Ok(PoolPlace::OwnGpu);
        // A plugin lets go of a buffer only when it closes, which an abort cannot wait for.
        let is_direct = reaches && links.transport.kind != Kind::Plugin;
        Ok(PutPath { net: links.transport.net.clone(), nic: links.nic_for(key), is_direct })
    }

    /// The window, if the data lies in the part of `rank`.
    pub fn data_at(
        &self,
        rank: usize,
        place: WindowPlace,
        bytes: u64,
    ) -> Result<Arc<WindowMemory>> {
        let window = self.windows.find(place.window)?;
        if window.on_host.is_some() {
            return Err(Error::argument(format!("window {} holds only signals", place.window)));
        }
        window.check(rank, place.offset, bytes).map(|()| window)
    }

    /// The same for a signal.
    pub fn signal_at(&self, rank: usize, place: WindowPlace) -> Result<Arc<WindowMemory>> {
        let (window, offset) = (self.windows.find(place.window)?, place.offset);
        if !offset.is_multiple_of(8) {
            return Err(Error::argument(format!(
                "a signal lies at offset {offset}; align it to 8"
            )));
        }
        window.check(rank, offset, 8).map(|()| window)
    }
}
