//! The one transport that all of a communicator's ranks use.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use oxccl_net::Net;

use crate::control::Tree;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::log;
use crate::os::{self, PerProcess};
use crate::settings::{self, Backend, Settings};
use crate::topo::{self, GpuId, Topology};
use crate::transport::net::plugin::{self, Kind};

/// Read once, after the first plugin has started, since later inits may be on threads of ours.
static PLUGINS_FILE: PerProcess<OnceLock<Option<PathBuf>>> = PerProcess::new();

pub struct NetTransport {
    pub(super) net: Arc<dyn Net>,
    pub(super) kind: Kind,
}

impl NetTransport {
    pub fn new(net: Arc<dyn Net>) -> Self {
        Self { kind: Kind::named(net.name()), net }
    }

    /// Collective. Takes the first of rank 0's transports that every rank has.
    pub fn agree(tree: &mut Tree, device: &Arc<dyn Device>, settings: &Settings) -> Result<Self> {
        let own = plugin::open(settings, device).map_err(|error| {
            let is_config = settings.net_is_from_config;
            if is_config { error.within("config.netName acts as NCCL_NET") } else { error }
        })?;
        let names: Vec<_> = own.iter().map(|net| net.name().to_owned()).collect();
        let notices = plugin::notices(&plugin::survey(settings));
        let gathered = tree.all_gather((names, notices.digests()))?;
        let (all, digests): (Vec<_>, Vec<_>) = gathered.into_iter().unzip();
        notices.give_once(tree.rank, &digests);
        let rank_without = |name: &String| all.iter().position(|names| !names.contains(name));
        let common = all[0].iter().find(|name| rank_without(name).is_none());
        let net = own.iter().find(|net| common.is_some_and(|name| name == net.name()));
        let Some(net) = net.cloned() else {
            let other = all[0].first().and_then(rank_without).unwrap_or(0);
            return Err(Error::usage(format!(
                "the ranks have no network transport in common: rank 0 has {:?} and rank {other} \
                 has {:?}; set NCCL_NET or config.netName, NCCL_NET_PLUGIN and NCCL_IB_DISABLE \
                 alike on every rank",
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
        // The verbs transport has it among its variables.
        let class = settings.traffic_class.filter(|_| Kind::named(net.name()) != Kind::Verbs);
        let with_class = class.map_or(Ok(None), |class| net.with_traffic_class(class));
        let with_class =
            with_class.map_err(|error| Error::from(error).within("for config.trafficClass"))?;
        let drops_class = class.is_some() && with_class.is_none();
        if drops_class && tree.rank == 0 && log::first_time("traffic class") {
            log::alert!(
                "set, but without effect in oxccl: config.trafficClass (the {} network does not \
                 get it)",
                net.name()
            );
        }
        plugin::warn_if_slow(&*net, settings);
        Ok(Self::new(with_class.unwrap_or(net)))
    }

    /// The machine, with the topology file that a plugin has set for itself.
    pub fn topology(&self, settings: &Settings) -> Arc<Topology> {
        if self.kind != Kind::Plugin || settings.topo_file.is_some() {
            return Topology::read(settings);
        }
        let topo_file = PLUGINS_FILE.get().get_or_init(settings::topo_file_of_plugin).clone();
        let settings = Settings { topo_file, ..settings.clone() };
        let warning = settings.topo_file.as_ref().and_then(|_| topo::file_warning(&settings));
        if let Some(warning) = warning.filter(|warning| log::first_time(warning)) {
            log::alert!("{warning}");
        }
        Topology::read(&settings)
    }

    /// Lets each GPU that has several cards to itself use them together, if the transport can.
    pub fn with_merged_nics(self, gpus: &[GpuId], settings: &Settings) -> Self {
        let groups = self.topology(settings).nic_groups(gpus, self.net.devices());
        self.net.with_merged(&groups).map_or(self, Self::new)
    }

    /// The NICs that carry the traffic of a rank on `nic`, with that one first.
    pub fn merged_with(&self, nic: usize) -> Vec<usize> {
        self.net.merged_with(nic)
    }

    pub fn merged_names(&self, nic: usize) -> String {
        let name = |nic: usize| self.net.devices()[nic].name.as_str();
        Vec::from_iter(self.merged_with(nic).into_iter().map(name)).join("+")
    }

    /// Writes `NCCL_TOPO_DUMP_FILE`, if that is set. A communicator on one host has no `transport`,
    /// and lists the NICs of the one that it would prefer.
    pub fn dump_topology(
        transport: Option<&Self>,
        backend: Backend,
        gpus: &[GpuId],
        settings: &Settings,
    ) {
        let Some(path) = &settings.topo_dump_file else { return };
        let preferred = || plugin::survey(settings).iter().find_map(|it| it.net.clone().ok());
        let transport = transport.map(|it| it.net.clone()).or_else(preferred).map(Self::new);
        let text = match transport {
            Some(it) => it.topology(settings).to_xml(backend, gpus, it.net.devices()),
            None => Topology::read(settings).to_xml(backend, gpus, &[]),
        };
        let mut options = File::options();
        // Opening a FIFO would wait for a reader.
        options.write(true).create(true).truncate(true).custom_flags(libc::O_NONBLOCK);
        let written = os::check_file_size(text.len() as u64)
            .and_then(|()| options.open(path)?.write_all(text.as_bytes()));
        if let Some(cause) = written.err().filter(|_| log::first_time("topology dump")) {
            log::alert!("cannot write NCCL_TOPO_DUMP_FILE={}: {cause}", path.display());
        }
    }

    /// What the NICs of a host's ranks carry together, or 0 over TCP, which any block outruns.
    pub fn gigabytes_a_second(&self, gpus: &[GpuId], settings: &Settings) -> u32 {
        let nics = self.net.devices();
        let chosen = self.topology(settings).choose_nics(gpus, nics);
        let used = BTreeSet::from_iter(chosen.into_iter().flat_map(|nic| self.merged_with(nic)));
        let megabits: u64 = used.into_iter().map(|nic| u64::from(nics[nic].megabits)).sum();
        if self.kind == Kind::Tcp { 0 } else { (megabits / 8000) as u32 }
    }
}
