//! A GPU's access to the plain memory of other GPUs and processes.

use std::ops::Range;
use std::os::fd::OwnedFd;

use super::api::{self, IpcHandle, call, get};
use super::device::Gpu;
use super::driver::Api;
use super::hsa::Ipc;
use super::{hip, hip_targets, nvml};
use crate::device::{Device, DeviceInfo, HdpRegister, IpcUser, PeerMemory, Region};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;

impl Gpu {
    /// HIP closes an import on the NULL stream, where it holds up every blocking stream. HSA, on
    /// which its handles rest, involves no stream.
    fn hsa_for(&self, user: IpcUser) -> Option<&'static Ipc> {
        let hip = self.binding.driver.hip.as_ref();
        hip.filter(|_| user == IpcUser::OurKernels).map(|hip| &hip.ipc)
    }
}

fn identity(api: &Api, address: Address) -> Result<Option<u64>> {
    let (mut id, function) = (0, api.pointer_attribute);
    // SAFETY: the runtime checks the address, and writes at most 64 bits.
    let code = unsafe { (function.call)(&mut id, api::BUFFER_ID, address) };
    let outcome = api.check(function.name, code);
    if code == api::INVALID_VALUE { Ok(None) } else { outcome.map(|()| Some(id)) }
}

impl PeerMemory for Gpu {
    fn allocate_for_application(&self, bytes: u64) -> Result<(Region, u64)> {
        // SAFETY: the allocation is freed once, and only while it is the same one.
        self.binding.with_relaxed(|api| unsafe {
            let address = get!(api.allocate(bytes as usize))?;
            let id = identity(api, address).inspect_err(|_| drop(call!(api.free(address))))?;
            let free = move |api: &Api| match identity(api, address) {
                Ok(now) if now != id => Ok(()),
                _ => call!(api.free(address)),
            };
            Ok((self.region(address, free), id.unwrap_or(0)))
        })
    }

    fn identity(&self, address: Address) -> Result<Option<u64>> {
        self.binding.with_relaxed(|api| identity(api, address))
    }

    fn find_foreign(&self, address: Address) -> Result<(Range<Address>, u64)> {
        // SAFETY: the runtime checks the address, and writes at most 64 bits to each local.
        self.binding.with_relaxed(|api| unsafe {
            let (mut start, mut bytes) = (0, 0);
            call!(api.range(&mut start, &mut bytes, address))?;
            let attribute = |which| get!(api.pointer_attribute(which, address));
            if attribute(api::MEMORY_TYPE)? != u64::from(api::DEVICE_MEMORY)
                || attribute(api::DEVICE_ORDINAL)? != self.info().ordinal as u64
            {
                return Err(Error::argument("it is not in this GPU's memory"));
            }
            Ok((start..start + bytes as u64, attribute(api::BUFFER_ID)?))
        })
    }

    fn is_expandable_segment(&self, address: Address) -> Result<bool> {
        let ordinal = self.info().ordinal;
        self.binding.with_relaxed(|api| api.vendor.is_expandable_segment(api, ordinal, address))
    }

    fn export(&self, start: Address, bytes: u64, user: IpcUser) -> Result<Vec<u8>> {
        if let Some(hsa) = self.hsa_for(user) {
            return hsa.export(start, bytes);
        }
        let mut handle = IpcHandle([0; _]);
        // SAFETY: the pointer is to a local, and the runtime checks the address.
        self.binding.with_relaxed(|api| unsafe { call!(api.ipc_export(&mut handle, start)) })?;
        Ok(handle.0.to_vec())
    }

    fn import(&self, handle: &[u8], user: IpcUser) -> Result<Region> {
        if let Some(hsa) = self.hsa_for(user) {
            let address = hsa.attach(handle, self.info().bus.as_deref().unwrap_or_default())?;
            // SAFETY: the region detaches the mapping once.
            return Ok(self.region(address, move |_| unsafe { hsa.detach(address) }));
        }
        let handle = IpcHandle(handle.try_into().map_err(|_| Error::internal("a bad IPC handle"))?);
        // SAFETY: the runtime checks the handle, and the region closes the mapping once.
        unsafe {
            let open = |api: &Api| get!(api.ipc_open(handle, api::IPC_LAZY_PEER_ACCESS));
            let address = self.binding.with_relaxed(open)?;
            Ok(self.region(address, move |api| call!(api.ipc_close(address))))
        }
    }

    fn reach(&self, ordinal: i32) -> Result<()> {
        if ordinal == self.info().ordinal {
            return Ok(());
        }
        self.binding.with_relaxed(|api| {
            let (name, code) = api.vendor.enable_peer(api.vendor.context(ordinal)?);
            let result = api.check(name, code);
            if code == api::PEER_ACCESS_ALREADY_ENABLED { Ok(()) } else { result }
        })
    }

    fn is_linked_to(&self, peer: &DeviceInfo) -> Result<bool> {
        match (&self.binding.driver.hip, &self.info().bus, &peer.bus) {
            (None, Some(own), Some(other)) => nvml::has_nvlink(own, other),
            _ => Err(Error::device("only NVIDIA's driver is asked")),
        }
    }

    fn flush_register(&self, peer: &DeviceInfo) -> Result<Option<Address>> {
        if peer.identity == self.info().identity {
            return Ok(None);
        }
        let (driver, own) = (self.binding.driver, self.info().ordinal);
        self.binding.with_relaxed(|api| api.vendor.flush_register(driver, own, peer))
    }

    fn hdp_register(&self, gpu: &DeviceInfo) -> Result<Option<HdpRegister>> {
        let has_hdp = gpu.target.as_deref().is_none_or(hip_targets::buffers_pcie_writes);
        if self.binding.driver.hip.is_none() || !has_hdp {
            return Ok(None);
        }
        let ordinal = if gpu.identity == self.info().identity {
            self.info().ordinal
        } else {
            self.binding.driver.ordinal_of(gpu)?.ok_or_else(|| {
                Error::device(
                    "that GPU is hidden from this process, which must flush it for the NIC; let \
                     every rank see all the GPUs, through the *_VISIBLE_DEVICES variables",
                )
            })?
        };
        match self.binding.with_relaxed(|api| hip::hdp_register(api, ordinal))? {
            0 => Err(Error::device("the driver offers no HDP flush register, which a NIC needs")),
            // SAFETY: the runtime gave the address.
            address => Ok(Some(unsafe { HdpRegister::at(address) })),
        }
    }

    fn allocate_for_nic(&self, bytes: u64) -> Result<Region> {
        let allocate = |api: &Api| api.vendor.allocate_coherent(api, bytes as usize);
        Ok(self.allocation(self.binding.with_relaxed(allocate)?))
    }

    fn dma_buf(&self, start: Address, bytes: u64) -> Result<(OwnedFd, u64)> {
        self.binding.with_relaxed(|api| api.vendor.dma_buf(start, bytes as usize))
    }
}
