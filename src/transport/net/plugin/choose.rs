//! Which transports this process has, and why it lacks the others.

#![forbid(unsafe_code)]

use std::path::PathBuf;
use std::sync::Arc;

use oxccl_net::{Host, Level, Net};
use rustix_futex_sync::Mutex;

use super::candidate::{Candidate, Kind, TCP, Unusable, VERBS, admit};
use super::{loader, threads};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::os::PerProcess;
use crate::settings::{Notices, Settings, Variables};
use crate::transport::net::affinity::Affinity;

type Surveys = Vec<((Variables, PathBuf), Arc<[Candidate]>)>;

static SURVEYS: PerProcess<Mutex<Surveys>> = PerProcess::new();

/// Every transport that was considered, in order of preference.
pub(crate) fn survey(settings: &Settings) -> Arc<[Candidate]> {
    let key = (settings.network.clone(), settings.sysfs_root.clone());
    let mut surveys = SURVEYS.get().lock();
    if let Some((_, known)) = surveys.iter().find(|(known, _)| *known == key) {
        return Arc::clone(known);
    }
    let candidates: Arc<[_]> = consider(settings).into();
    // With nothing usable the cause may be a passing one, such as a lack of descriptors.
    if candidates.iter().any(|candidate| candidate.net.is_ok()) {
        surveys.push((key, Arc::clone(&candidates)));
    }
    candidates
}

/// What the transports said of the settings.
pub(crate) fn notices(candidates: &[Candidate]) -> Notices {
    let mut notices = Notices::default();
    candidates.iter().flat_map(|it| it.warnings.clone()).for_each(|it| notices.add_warning(it));
    notices
}

/// The usable transports for one communicator, in order of preference. There is at least one.
pub(crate) fn open(settings: &Settings, device: &Arc<dyn Device>) -> Result<Vec<Arc<dyn Net>>> {
    let candidates = survey(settings);
    let own = |net: Arc<dyn Net>| match Kind::named(net.name()) {
        Kind::Plugin => threads::wrap(net, Affinity::new(device, true, settings)),
        Kind::Verbs | Kind::Tcp => net,
    };
    let usable: Vec<_> = candidates.iter().flat_map(|it| it.net.clone()).map(own).collect();
    if usable.is_empty() {
        notices(&candidates).give();
        let all: Vec<_> = candidates.iter().map(Candidate::to_string).collect();
        let (kind, summary) = match settings.network.get("NCCL_NET") {
            Some(name) => (ErrorKind::InvalidUsage, format!("NCCL_NET={name} cannot be used")),
            None => (ErrorKind::System, "no network can be used".into()),
        };
        return Err(Error::new(kind, format!("{summary} ({})", all.join("; "))));
    }
    for candidate in candidates.iter() {
        let line = format!("NET/{candidate}");
        match candidate.net {
            Err(Unusable::Failed(_)) if log::first_time(&line) => {
                log::alert!("{line}; going on without it. NCCL_NET_PLUGIN=none skips plugins");
            }
            _ if log::wants_info(log::Subsystem::Init) && log::first_time(&line) => {
                log::info!(Init, "{line}");
            }
            _ => {}
        }
    }
    Ok(usable)
}

/// The built-in TCP transport, even if `NCCL_NET` names another.
pub(crate) fn open_tcp(settings: &Settings) -> Result<Arc<dyn Net>> {
    let tcp = built_in(TCP, Ok(()), &settings.network, oxccl_net_socket::open);
    tcp.net.map_err(|why| Error::new(ErrorKind::System, why.to_string()))
}

/// Says so if `NCCL_NET_PLUGIN` names nothing that this host has. Only the first communicator's
/// rank 0 does: if that has the plugin, it has warned of the ranks that lack it.
pub(crate) fn warn_if_missing(chosen: &dyn Net, rank: usize, settings: &Settings) {
    let variables = &settings.network;
    let Some(named) = variables.get("NCCL_NET_PLUGIN") else { return };
    let candidates = survey(settings);
    let plugins = || candidates.iter().filter(|it| ![VERBS, TCP].contains(&it.name.as_str()));
    let is_wanted = loader::names_any(&named) && variables.get("NCCL_NET").is_none();
    let is_missing = plugins().all(|plugin| matches!(plugin.net, Err(Unusable::Absent(_))));
    if is_wanted && is_missing && log::first_time("the plugin is missing") && rank == 0 {
        log::alert!(
            "NCCL_NET_PLUGIN={named} cannot be used ({}), so the network is {}; install the plugin \
             where the dynamic loader finds it, or set NCCL_NET_PLUGIN=none",
            Vec::from_iter(plugins().map(Candidate::to_string)).join("; "),
            chosen.name()
        );
    }
}

/// Says so, once, if a host with RDMA ports is about to use TCP.
pub(crate) fn warn_if_slow(chosen: &dyn Net, settings: &Settings) {
    if let Some(warning) = slowness(chosen, settings).filter(|warning| log::first_time(warning)) {
        log::alert!("{warning}");
    }
}

fn slowness(chosen: &dyn Net, settings: &Settings) -> Option<String> {
    let ports = (chosen.name() == TCP).then(|| oxccl_net_verbs::rdma_ports(&settings.sysfs_root));
    let ports = ports.filter(|ports| !ports.is_empty())?.join(", ");
    let why = match &survey(settings).iter().find(|candidate| candidate.name == VERBS)?.net {
        Ok(_) => {
            "another rank cannot use RDMA, and its host's log or `oxccl doctor` says why".into()
        }
        Err(why) => why.to_string(),
    };
    Some(format!(
        "using TCP, which is much slower, although this host has RDMA ports ({ports}): {why}"
    ))
}

fn admit_verbs(variables: &Variables) -> Result<(), Unusable> {
    match variables.get("NCCL_IB_DISABLE").filter(|value| oxccl_net::variables::is_on(value)) {
        Some(value) => Err(Unusable::Absent(format!("NCCL_IB_DISABLE={value} turns it off"))),
        None => admit(VERBS, variables),
    }
}

/// Holds back a transport's warnings about settings, until the ranks have settled who gives them.
struct DeferringHost {
    variables: Variables,
    warnings: Mutex<Vec<String>>,
}

impl Host for DeferringHost {
    fn variable(&self, name: &str) -> Option<String> {
        self.variables.get(name)
    }

    fn log(&self, level: Level, message: &str) {
        self.variables.log(level, message);
    }

    fn warn_of_setting(&self, message: &str) {
        self.warnings.lock().push(message.into());
    }
}

fn built_in(
    name: &str,
    admitted: Result<(), Unusable>,
    variables: &Variables,
    open: impl FnOnce(Arc<dyn Host>) -> oxccl_net::Result<Arc<dyn Net>>,
) -> Candidate {
    let host = Arc::new(DeferringHost { variables: variables.clone(), warnings: Mutex::default() });
    let absent = |error: oxccl_net::Error| Unusable::Absent(error.message);
    let net = admitted.and_then(|()| open(host.clone()).map_err(absent));
    Candidate { name: name.into(), net, warnings: std::mem::take(&mut host.warnings.lock()) }
}

fn consider(settings: &Settings) -> Vec<Candidate> {
    let variables = &settings.network;
    let mut candidates = loader::consider(variables);
    let open_verbs = |host| oxccl_net_verbs::open(host, &settings.sysfs_root);
    candidates.push(built_in(VERBS, admit_verbs(variables), variables, open_verbs));
    candidates.push(built_in(TCP, admit(TCP, variables), variables, oxccl_net_socket::open));
    candidates
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_0_disables_verbs() {
        let admits = |value| {
            let settings = Settings::parse_file(format!("NCCL_IB_DISABLE={value}").as_bytes());
            admit_verbs(&settings.unwrap().network).is_ok()
        };
        assert_eq!(["", "0", "0x0", "false", "OFF", "no"].map(admits), [true; 6]);
        assert_eq!(["1", "2", "true"].map(admits), [false; 3]);
    }

    #[test]
    fn rccls_names_for_verbs_select_it() {
        for name in ["IB", "IB-CAST", "ib-cast", "ROCM-IB"] {
            let settings = Settings::parse_file(format!("NCCL_NET={name}").as_bytes()).unwrap();
            assert_eq!(admit_verbs(&settings.network), Ok(()), "{name}");
            assert!(admit(TCP, &settings.network).is_err(), "{name}");
        }
    }
}
