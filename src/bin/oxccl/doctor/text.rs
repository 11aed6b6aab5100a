//! The report, for people.

use std::fmt::{Display, Formatter, Result};

use oxccl::tools::machine::{Gpus, Network, Severity, System};

use super::report::{Report, SelfTest, Verdict};

impl Display for Report {
    fn fmt(&self, out: &mut Formatter) -> Result {
        let is_one_of_many = self.pairs.as_ref().is_some_and(|pairs| pairs.hosts.len() > 1);
        let place = if is_one_of_many { ", on host 0" } else { "" };
        writeln!(out, "oxccl {}{place}", self.oxccl_version)?;
        self.machine.system.iter().try_for_each(|part| system(out, part))?;
        self.environment.iter().try_for_each(|(name, value)| writeln!(out, "  {name}={value}"))?;
        self.machine.gpus.iter().try_for_each(|part| gpus(out, part))?;
        self.machine.network.iter().try_for_each(|part| network(out, part))?;
        match &self.self_test {
            Some(part) => self_test(out, part)?,
            None => writeln!(out, "\nSelf-test: not run")?,
        }
        self.pairs.iter().try_for_each(|part| write!(out, "{part}"))?;
        if !self.messages.is_empty() {
            writeln!(out, "\nMessages")?;
            self.messages.iter().try_for_each(|message| writeln!(out, "  {message}"))?;
        }
        let problems = &self.machine.problems;
        writeln!(out, "\nProblems{}", if problems.is_empty() { ": none" } else { "" })?;
        problems.iter().try_for_each(|problem| {
            let label = if problem.severity == Severity::Error { "ERROR" } else { "warning" };
            writeln!(out, "  {label}: {}\n    remedy: {}", problem.what, problem.remedy)
        })
    }
}

fn or(value: Option<impl Display>, otherwise: &str) -> String {
    value.map_or_else(|| otherwise.into(), |value| value.to_string())
}

fn system(out: &mut Formatter, system: &System) -> Result {
    let driver = system.driver.as_ref().map(|driver| format!(", {driver}"));
    writeln!(out, "  Linux {}{}", system.kernel, or(driver, ""))?;
    let locked = system.locked_bytes.map(|bytes| format!("{} KiB", bytes >> 10));
    let (locked, files) = (or(locked, "unlimited"), or(system.descriptors, "unlimited"));
    writeln!(out, "  Locked memory: {locked}. Descriptors: {files}")
}

fn gpus(out: &mut Formatter, gpus: &Gpus) -> Result {
    let version = gpus.runtime_version.as_ref().map(|version| format!(" {version}"));
    writeln!(out, "\nBack end: {}{}", or(gpus.backend.as_ref(), "none"), or(version, ""))?;
    if gpus.devices.is_empty() {
        return Ok(());
    }
    writeln!(out, "  GPU  target   PCI address   units  NUMA  IOMMU     large BAR")?;
    for (index, gpu) in gpus.devices.iter().enumerate() {
        let (target, bus) = (or(gpu.target.as_ref(), "?"), or(gpu.bus.as_ref(), "?"));
        let (numa, iommu) = (or(gpu.numa_node, "-"), or(gpu.iommu.as_ref(), "-"));
        let bar = or(gpu.large_bar.map(|large| if large { "yes" } else { "no" }), "?");
        let units = gpu.compute_units;
        writeln!(out, "  {index:<4} {target:<8} {bus:<13} {units:<6} {numa:<5} {iommu:<9} {bar}")?;
    }
    if gpus.devices.len() < 2 {
        return Ok(());
    }
    if let Some(cause) = &gpus.flat {
        return writeln!(out, "\nLinks: taken for a mesh ({cause})");
    }
    writeln!(out, "\nLinks")?;
    let mut row = |head: String, cells: Vec<String>| {
        let cells: String = cells.iter().map(|cell| format!("{cell:<8}")).collect();
        writeln!(out, "  {head:<4} {}", cells.trim_end())
    };
    row("GPU".into(), (0..gpus.devices.len()).map(|index| index.to_string()).collect())?;
    for (index, gpu) in gpus.devices.iter().enumerate() {
        row(index.to_string(), gpu.links.iter().map(|link| or(link.as_ref(), "-")).collect())?;
    }
    gpus.rings.iter().try_for_each(|ring| writeln!(out, "  Ring {ring:?}"))
}

fn network(out: &mut Formatter, network: &Network) -> Result {
    writeln!(out, "\nNetwork, in order of preference")?;
    for transport in &network.transports {
        writeln!(out, "  {}: {}", transport.name, or(transport.unusable.as_ref(), "usable"))?;
        for nic in &transport.nics {
            write!(out, "    {}, {} Gb/s", nic.name, f64::from(nic.megabits) / 1e3)?;
            for (gpu, distance) in &nic.gpus {
                write!(out, ", GPU {gpu} at {distance}")?;
            }
            let answer = if nic.gpu_direct { "yes" } else { "no" };
            writeln!(out, "\n      GPUDirect: {answer} ({})", nic.gpu_direct_reason)?;
        }
    }
    for port in &network.rdma_ports {
        let unusable = port.unusable.as_ref().map(|cause| format!("; unused: {cause}"));
        let (name, layer, state) = (&port.name, &port.link_layer, &port.state);
        writeln!(out, "  RDMA port {name}: {layer}, {state}{}", or(unusable, ""))?;
        for gid in &port.gids {
            let mark = if port.gid.as_ref() == Some(gid) { ", chosen" } else { "" };
            writeln!(out, "    GID {gid}{mark}")?;
        }
    }
    Ok(())
}

fn self_test(out: &mut Formatter, test: &SelfTest) -> Result {
    writeln!(out, "\nSelf-test, with {} ranks", test.ranks)?;
    for trial in &test.trials {
        let verdict = match trial.verdict {
            Verdict::Passed => "passed",
            Verdict::FellBack => "fell back",
            Verdict::Failed => "FAILED",
        };
        writeln!(out, "  {verdict:<10} {}: {}", trial.name, trial.detail)?;
    }
    test.all_reduce.iter().try_for_each(|speed| {
        let (size, time, rate) = (speed.bytes >> 10, speed.time_us, speed.busbw_gb_s);
        writeln!(out, "  All-reduce of {size} KiB: {time:.1} us, bus bandwidth {rate:.2} GB/s")
    })
}
