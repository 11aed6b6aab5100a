//! The one transport that all of a communicator's ranks use.

use std::sync::Arc;

use oxccl_net::Net;

use crate::control::Tree;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::log;
use crate::settings::Settings;
use crate::transport::net::plugin::{self, Kind};

pub struct NetTransport {
    pub(super) net: Arc<dyn Net>,
    pub(super) kind: Kind,
}

impl NetTransport {
    pub(super) fn new(net: Arc<dyn Net>) -> Self {
        Self { kind: Kind::named(net.name()), net }
    }

    /// Collective. Takes the first of rank 0's transports that every rank has.
    pub fn agree(tree: &mut Tree, device: &Arc<dyn Device>, settings: &Settings) -> Result<Self> {
        let own = plugin::open(settings, device)?;
        let all =
            tree.all_gather(own.iter().map(|net| net.name().to_owned()).collect::<Vec<_>>())?;
        let rank_without = |name: &String| all.iter().position(|names| !names.contains(name));
        let common = all[0].iter().find(|name| rank_without(name).is_none());
        let net = own.iter().find(|net| common.is_some_and(|name| name == net.name()));
        let Some(net) = net.cloned() else {
            let other = all[0].first().and_then(rank_without).unwrap_or(0);
            return Err(Error::usage(format!(
                "the ranks have no network transport in common: rank 0 has {:?} and rank {other} \
                 has {:?}; set NCCL_NET, NCCL_NET_PLUGIN and NCCL_IB_DISABLE alike on every rank",
                all[0], all[other]
            )));
        };
        let prefers_another = |names: &Vec<String>| names.first() != common;
        if let Some(rank) = all.iter().position(prefers_another)
            && let Some(best) = all[rank].first().filter(|_| tree.rank == 0)
            && let Some(other) = rank_without(best)
        {
            log::alert!(
                "rank {rank} could use the {best} network but rank {other} cannot, so all use {}; \
                 check NCCL_IB_DISABLE, NCCL_NET_PLUGIN and the ports on that rank's host",
                net.name()
            );
        }
        plugin::warn_if_slow(&*net, settings);
        Ok(Self::new(net))
    }

    /// A few channels keep TCP busy, and each is a connection for the proxy to poll.
    pub fn most_channels(&self) -> u32 {
        match self.kind {
            Kind::Tcp => 4,
            Kind::Verbs | Kind::Plugin => 16,
        }
    }
}
