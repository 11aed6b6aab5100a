//! Where a rank's network threads run: on which CPUs, and with which GPU current.

use std::sync::Arc;
use std::thread::JoinHandle;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::device::Device;
use crate::error::Result;
use crate::settings::Settings;
use crate::topo::{GpuId, Topology, sysfs};
use crate::{log, os};

#[derive(Clone, Default)]
pub struct Affinity {
    cpus: Option<CpuSet>,
    /// Present for a plugin on a GPU. The built-in transports never call its runtime.
    gpu: Option<Arc<dyn Device>>,
}

impl Affinity {
    /// The CPUs near the device, of those that the calling thread may use.
    pub fn new(device: &Arc<dyn Device>, is_plugin: bool, settings: &Settings) -> Self {
        let place = Topology::read(settings).place(&GpuId::of(device.info()));
        let list = place.and_then(|place| sysfs::text(&place.folder.join("local_cpulist")).ok());
        let cpus = list.and_then(|list| among(&list, &sched_getaffinity(None).ok()?));
        Self { cpus, gpu: (is_plugin && device.streams().is_some()).then(|| device.clone()) }
    }

    /// Whether connecting and closing may wait for running kernels.
    pub fn may_wait_for_kernels(&self) -> bool {
        self.gpu.is_some()
    }

    pub fn has_gpu_of(&self, other: &Self) -> bool {
        let place = |it: &Self| it.gpu.as_ref().map(|gpu| (gpu.info().backend, gpu.info().ordinal));
        place(self) == place(other)
    }

    pub fn spawn(
        &self,
        name: &str,
        work: impl FnOnce() + Send + 'static,
    ) -> Result<JoinHandle<()>> {
        let (Self { cpus, gpu }, mut work) = (self.clone(), Some(work));
        os::spawn(name, move || {
            if let Some(Err(error)) = cpus.map(|cpus| sched_setaffinity(None, &cpus)) {
                log::info!(Init, "a network thread cannot move to its GPU's CPUs: {error}");
            }
            let mut run = || work.take().into_iter().for_each(|work| work());
            match gpu {
                Some(gpu) => gpu.bind_thread(&mut run),
                None => run(),
            }
        })
    }
}

/// The allowed CPUs of a list such as `0-3,8`, if there are any.
fn among(list: &str, allowed: &CpuSet) -> Option<CpuSet> {
    let mut cpus = CpuSet::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let range = first.parse().ok()?..=last.parse::<usize>().ok()?.min(CpuSet::MAX_CPU - 1);
        range.filter(|&cpu| allowed.is_set(cpu)).for_each(|cpu| cpus.set(cpu));
    }
    (cpus.count() > 0).then_some(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_keep_to_the_allowed_cpus() {
        let mut allowed = CpuSet::new();
        (2..10).for_each(|cpu| allowed.set(cpu));
        let chosen = |list| {
            let cpus = among(list, &allowed)?;
            Some(Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&cpu| cpus.is_set(cpu))))
        };
        assert_eq!(chosen("0-3,6,9-99999999999\n"), Some(vec![2, 3, 6, 9]));
        for list in ["0-1,10", "", "3-x", "5-3", "5000"] {
            assert_eq!(chosen(list), None, "{list}");
        }
    }
}
