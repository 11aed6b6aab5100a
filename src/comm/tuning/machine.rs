//! What a profile's times depend on. A communicator uses only a profile for which all of it is equal.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::algo::{self, Fabric};
use crate::comm::agree::{Agreement, Profile};
use crate::kernel_abi::Traffic;
use crate::settings::Settings;

/// These names are stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TunedMachine {
    /// As in `gfx942`, `sm_90` or `host`.
    pub device: String,
    /// The GPUs' model, where sysfs tells it.
    pub pci_id: String,
    pub compute_units: u32,
    /// Empty where the GPUs have links of their own.
    pub cpu: String,
    pub links: String,
    /// Whether calls on registered buffers can be direct.
    pub direct: bool,
    pub ranks: u32,
    pub ranks_a_gpu: u32,
    pub channels: u32,
    pub slot_bytes: u32,
}

impl TunedMachine {
    /// For ranks on one host.
    pub(in crate::comm) fn of(agreement: &Agreement, all: &[Profile], settings: &Settings) -> Self {
        let (context, root) = (&agreement.context, &settings.sysfs_root);
        let (choices, placement) = (&context.choices, &context.placement);
        let uses_host_memory = agreement.fell_back || all.iter().any(|it| it.p2p_disable);
        let (mut links, passes_the_cpu) = match choices.fabric {
            Fabric::Cpu => ("shared memory".into(), true),
            _ if uses_host_memory => ("host memory".into(), true),
            Fabric::Pcie => ("PCIe".into(), true),
            Fabric::NvLink => ("NVLink".into(), false),
            Fabric::Xgmi => {
                (format!("xGMI, {} GB/s", choices.hardware.xgmi_gigabytes_a_second), false)
            }
        };
        if placement.is_partial_mesh() {
            links += &format!(", {} rings", placement.rings().len());
        }
        let devices = || all.iter().map(|profile| &profile.device);
        let gpus = devices().filter(|device| device.identity.is_some());
        Self {
            device: distinct(devices().map(|it| it.target.clone().unwrap_or("host".into()))),
            pci_id: distinct(devices().filter_map(|it| pci_id(root, it.bus.as_deref()?))),
            compute_units: gpus.map(|device| device.resident_blocks).min().unwrap_or(0),
            cpu: passes_the_cpu.then(|| cpu_model(root)).flatten().unwrap_or_default(),
            links,
            direct: algo::allows_direct(context) && !agreement.fell_back,
            ranks: context.local.ranks,
            ranks_a_gpu: choices.ranks_a_gpu,
            channels: context.local.channels,
            slot_bytes: context.local.slot_bytes[Traffic::Collectives as usize],
        }
    }

    /// In a folder that unlike machines share, none reads or replaces another's profile.
    pub fn file_name(&self) -> String {
        // A release with other slots should find the old profile, and say that it is stale.
        let named = serde_json::to_vec(&Self { slot_bytes: 0, ..self.clone() }).unwrap_or_default();
        let device = self.device.replace(|it: char| !it.is_ascii_alphanumeric(), "_");
        format!("{device}-{}-ranks-{}.json", self.ranks, &blake3::hash(&named).to_hex()[..12])
    }

    /// How a profile for `self` does not suit `here`, in words.
    pub(super) fn differences(&self, here: &Self) -> String {
        let [then, now] = [self, here].map(|it| serde_json::to_value(it).unwrap_or_default());
        let fields = then.as_object().into_iter().flatten();
        let differing = fields.filter(|(name, value)| now[name] != **value);
        Vec::from_iter(differing.map(|(name, value)| format!("{name} {value}, not {}", now[name])))
            .join("; ")
    }
}

fn distinct(names: impl Iterator<Item = String>) -> String {
    Vec::from_iter(BTreeSet::from_iter(names)).join(" and ")
}

/// Reading all of `cpuinfo` asks every core for its clock.
fn read_start(path: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(1024).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

fn pci_id(root: &Path, bus: &str) -> Option<String> {
    let id = read_start(&root.join("sys/bus/pci/devices").join(bus).join("device"))?;
    Some(id.trim().to_owned())
}

fn cpu_model(root: &Path) -> Option<String> {
    let text = read_start(&root.join("proc/cpuinfo"))?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    let (_, model) = fields.find(|(name, _)| ["model name", "CPU part"].contains(&name.trim()))?;
    Some(model.trim().to_owned())
}
