//! Reads a plugin's devices, and checks that their properties make sense.

use std::ffi::c_int;
use std::path::PathBuf;

use super::plugin::{Plugin, text};
use crate::c::{self, Device, Layout, Version};
use crate::{GpuDirect, Properties, Result};

/// No host has more; a count above this is an uninitialised variable.
const MOST_DEVICES: c_int = 4096;
/// 100 Tbit/s.
const MOST_MEGABITS: c_int = 100_000_000;
/// `test` reports a length as an `int`.
const LONGEST_MESSAGE: usize = c_int::MAX as usize;

/// The devices, and the longest message that all of them carry.
pub fn enumerate<V: Version>(plugin: &Plugin<V>) -> Result<(Vec<Properties>, usize)> {
    let mut count = 0;
    // SAFETY: the plugin is initialised, and the pointer is valid.
    plugin.call("devices", plugin.table.devices, |f| unsafe { f(&raw mut count) })?;
    if !(0..=MOST_DEVICES).contains(&count) {
        return Err(plugin.error(format_args!("it reports {count} devices")));
    }
    let (mut devices, mut max_message) = (Vec::new(), LONGEST_MESSAGE);
    for index in 0..count {
        let mut raw = V::Properties::new(index, Device::default());
        // SAFETY: the index is in range, and the struct is this version's.
        let get = |f: unsafe extern "C" fn(_, _) -> _| unsafe { f(index, &raw mut raw) };
        plugin.call("getProperties", plugin.table.get_properties, get)?;
        let device = raw.device();
        if let Some(flaw) = flaw(&device) {
            return Err(plugin.error(format_args!("device {index} {flaw}")));
        }
        max_message = max_message.min(device.max_message);
        devices.push(describe(plugin, index, &device));
    }
    Ok((devices, max_message))
}

fn flaw(device: &Device) -> Option<String> {
    let &Device { memory_kinds, megabits, max_comms, max_recvs, offload, max_message, .. } = device;
    Some(if device.name.is_null() {
        "has no name".into()
    } else if memory_kinds < 0 || memory_kinds & c::HOST == 0 {
        format!("reports ptrSupport {memory_kinds:#x}, so it cannot reach host memory")
    } else if !(-1..=MOST_MEGABITS).contains(&megabits) {
        // Linux gives -1 for a speed that it does not know.
        format!("reports a speed of {megabits} Mbit/s")
    } else if max_comms < 1 {
        format!("reports maxComms {max_comms}")
    } else if max_recvs < 1 {
        format!("reports maxRecvs {max_recvs}")
    } else if max_message == 0 {
        "reports maxP2pBytes 0".into()
    } else if offload != 0 {
        format!("needs kernels for netDeviceType {offload}, which oxccl does not have")
    } else {
        return None;
    })
}

fn describe<V: Version>(plugin: &Plugin<V>, index: c_int, device: &Device) -> Properties {
    let peer_memory = device.memory_kinds & c::GPU != 0;
    let dma_buf = device.memory_kinds & c::DMA_BUF != 0 && plugin.table.reg_mr_dma_buf.is_some();
    let offer = match (peer_memory, dma_buf) {
        (true, true) => "GPU pointers and dma-bufs",
        (true, false) => "GPU pointers",
        (false, true) => "dma-bufs",
        (false, false) => "host memory only",
    };
    let reason = format!("net plugin {} takes {offer}", plugin.name);
    // SAFETY: a plugin's strings are terminated.
    let (name, pci_path) = unsafe { (text(device.name), text(device.pci_path)) };
    Properties {
        name: name.unwrap_or_else(|| index.to_string()),
        pci_path: pci_path.map(PathBuf::from),
        guid: device.guid,
        port: device.port.try_into().unwrap_or(0),
        megabits: device.megabits.try_into().unwrap_or(0),
        gpu_direct: GpuDirect { peer_memory, dma_buf, reason },
    }
}
