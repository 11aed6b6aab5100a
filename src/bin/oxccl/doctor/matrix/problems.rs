//! Faults in words, with their remedies.

use oxccl::tools::machine::{Problem, Severity};

use super::judge::usual_rate;
use super::results::{Fault, FaultKind, Host, Matrix};

/// The JSON has the rest.
pub const MOST_NAMED: usize = 6;

pub fn list(items: impl IntoIterator<Item = String>) -> String {
    let items = Vec::from_iter(items);
    match items.split_at_checked(MOST_NAMED) {
        Some((named, rest @ [_, ..])) => format!("{} and {} more", named.join(", "), rest.len()),
        _ => items.join(", "),
    }
}

/// Three digits, or as near as Gb/s to three places allow.
pub fn rate(gigabits: f64) -> String {
    let places = [100.0, 10.0, 1.0].iter().filter(|&&step| gigabits < step).count();
    format!("{gigabits:.places$}")
}

pub fn host(hosts: &[Host], index: usize) -> String {
    let name = hosts[index].name.as_ref().map(|name| format!(" ({name})"));
    format!("host {index}{}", name.unwrap_or_default())
}

pub fn on_hosts(hosts: &[Host], some: &[usize]) -> String {
    match some.len() == hosts.len() {
        true => "on every host".into(),
        false => format!("on {}", list(some.iter().map(|&index| host(hosts, index)))),
    }
}

pub fn describe(matrix: &Matrix, fault: &Fault) -> Problem {
    let (rail, hosts) = (&matrix.rails[fault.rail], &fault.hosts);
    let name = &rail.name;
    let own_name = |index: usize| rail.ports[index].as_ref().map_or(name, |port| &port.info.name);
    let port = |index: usize| format!("{} on {}", own_name(index), host(&matrix.hosts, index));
    let ports = match hosts.iter().all(|&index| own_name(index) == name) {
        true => format!("{name} {}", on_hosts(&matrix.hosts, hosts)),
        false => list(hosts.iter().map(|&index| port(index))),
    };
    let first = hosts.first().and_then(|&host| rail.ports[host].as_ref());
    let cause = first.and_then(|port| port.info.unusable.as_ref().or(port.failure.as_ref()));
    let cause = cause.map_or("the host has no such port", String::as_str);
    let others = |rails: &[usize]| list(rails.iter().map(|&it| matrix.rails[it].name.clone()));
    let reaches = match &fault.reaches[..] {
        [] => "no other rail".into(),
        rails => format!("rail {}", others(rails)),
    };
    let usual = usual_rate(matrix, rail).map_or("?".into(), rate);
    let slow = |&index: &usize| {
        let link = rail.usable(index).and_then(|port| port.info.megabits).zip(rail.megabits());
        let [sent, received] = rail.best_rates(index).map(rate);
        match link.filter(|(own, usual)| own < usual).map(|(a, b)| [a, b].map(f64::from)) {
            Some([own, usual]) => {
                let (own, usual) = (own / 1e3, usual / 1e3);
                format!("{} has a link of {own} Gb/s, and its fellows of {usual}", port(index))
            }
            None => format!(
                "{} sends {sent} and receives {received} Gb/s at best, where {usual} is usual",
                port(index)
            ),
        }
    };
    let (what, remedy) = match fault.id {
        FaultKind::PortDown => (
            format!("{ports}: unusable, unlike the rest of rail {name}: {cause}"),
            "bring the port up, or run jobs without that host",
        ),
        FaultKind::PortIsolated => (
            format!("{ports}: up, but reached no other port: {cause}"),
            "check its cable, its port on the switch, its address and its MTU",
        ),
        FaultKind::PortMiscabled => (
            format!("{ports}: reached {reaches}, and not rail {name}"),
            "move the cable to its own rail's switch, or correct the port's address or VLAN",
        ),
        FaultKind::RailDead => (
            format!("{ports}: none reached another, and they reached {reaches}: {cause}"),
            "check its switch, cables and addresses; if jobs should not use it, leave it out \
             with NCCL_IB_HCA or NCCL_SOCKET_IFNAME",
        ),
        FaultKind::RailSplit => (
            format!("{ports}: cut off together from the rest of rail {name}: {cause}"),
            "check the uplinks and routes of the switch that they share",
        ),
        FaultKind::PairsFailed => {
            let failed = |index: usize| rail.failed_pairs().filter(move |it| it.contains(&index));
            let missed = |&index: &usize| {
                let peers = failed(index).map(|[a, b]| host(&matrix.hosts, a + b - index));
                format!("{} did not reach {}", port(index), list(peers))
            };
            let more = if hosts.len() > 2 { "; the matrix has more" } else { "" };
            let missed = Vec::from_iter(hosts.iter().take(2).map(missed)).join("; ");
            (
                format!("{missed}{more}: {cause}"),
                "check the routes and switches between them, and the port's error counters; on \
                 busy hosts, raise --pair-timeout",
            )
        }
        FaultKind::RailPartial => (
            format!("rail {name} is up only {}", on_hosts(&matrix.hosts, hosts)),
            "check its switch; if jobs should not use it, leave it out with NCCL_IB_HCA or \
             NCCL_SOCKET_IFNAME",
        ),
        FaultKind::PortRoutes => (
            format!("{ports}: reached {reaches}, unlike the rest of rail {name}"),
            "compare its routes and its port on the switch with its fellows'",
        ),
        FaultKind::PortSlow => (
            list(hosts.iter().map(slow)),
            "check its cable, its error counters, and the width of its PCIe link (lspci -vv)",
        ),
        FaultKind::RailSlow => {
            let best = hosts.iter().flat_map(|&host| rail.best_rates(host));
            let slowest = rate(best.fold(f64::INFINITY, f64::min));
            (
                format!("{ports}: as little as {slowest} Gb/s, where {usual} is usual"),
                "check its switch, and its ports' cables and PCIe links (lspci -vv)",
            )
        }
    };
    let id = serde_json::to_value(fault.id).unwrap_or_default();
    let is_error = fault.id <= FaultKind::PairsFailed;
    Problem {
        severity: if is_error { Severity::Error } else { Severity::Warning },
        ..Problem::error(id.as_str().unwrap_or_default(), what, remedy)
    }
}
