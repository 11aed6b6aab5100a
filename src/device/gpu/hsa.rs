//! What is better asked of the HSA runtime under HIP: memory for a NIC, and for other processes.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};

use super::api::{self, Code, RawHandle, call, table};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::os::{Library, loaded_path};

const PREFIX: &str = "libhsa-runtime64";

/// `hsa_amd_ipc_memory_t`.
#[repr(C, align(4))]
pub struct HsaHandle([u8; api::HSA_IPC_HANDLE_BYTES]);

table!(DmaBuf {
    export = "hsa_amd_portable_export_dmabuf" (*const c_void, usize, *mut c_int, *mut u64);
    status_string = "hsa_status_string" (Code, *mut *const c_char);
});

table!(Ipc {
    create = "hsa_amd_ipc_memory_create" (u64, usize, *mut HsaHandle);
    attach = "hsa_amd_ipc_memory_attach" (*const HsaHandle, usize, u32, *const RawHandle, *mut u64);
    detach = "hsa_amd_ipc_memory_detach" (u64);
    agents = "hsa_iterate_agents" (AgentVisitor, *mut c_void);
    agent_info = "hsa_agent_get_info" (RawHandle, c_uint, *mut c_void);
    status_string = "hsa_status_string" (Code, *mut *const c_char);
});

type AgentVisitor = unsafe extern "C" fn(RawHandle, *mut c_void) -> Code;
type StatusString = api::Function<unsafe extern "C" fn(Code, *mut *const c_char) -> Code>;

fn failure(status_string: StatusString, name: &str, code: Code, remedy: &str) -> Error {
    let mut text = std::ptr::null();
    // SAFETY: the runtime leaves NULL or a static string.
    let cause = unsafe {
        (status_string.call)(code, &mut text);
        api::string(text)
    };
    Error::device(format!("{name} failed: {cause} (error {code:#x}){remedy}"))
}

pub fn dma_buf(address: Address, bytes: usize) -> Result<(OwnedFd, u64)> {
    // Another copy would know none of HIP's allocations.
    let path = loaded_path(PREFIX).ok_or_else(|| {
        Error::device(format!("HIP has not loaded {PREFIX}, which makes dma-bufs"))
    })?;
    let DmaBuf { export, status_string } = DmaBuf::load(Library::open(&[&path])?, 0)?;
    let (mut descriptor, mut offset) = (-1, 0);
    // SAFETY: the runtime checks the range. The descriptor is ours, and HSA's own way to release it
    // is `close`.
    unsafe {
        match (export.call)(address as *const c_void, bytes, &mut descriptor, &mut offset) {
            api::SUCCESS => Ok((OwnedFd::from_raw_fd(descriptor), offset)),
            code => {
                Err(failure(status_string, export.name, code, "; a newer amdgpu driver may help"))
            }
        }
    }
}

impl Ipc {
    fn check(&self, name: &str, code: Code) -> Result<()> {
        Err(failure(self.status_string, name, code, ""))
    }

    /// The handle of a whole allocation, and then its size.
    pub fn export(&self, start: Address, bytes: u64) -> Result<Vec<u8>> {
        let mut handle = HsaHandle([0; _]);
        // SAFETY: the pointer is to a local, and the runtime checks the range.
        unsafe { call!(self.create(start, bytes as usize, &mut handle)) }?;
        Ok([&handle.0[..], &bytes.to_ne_bytes()].concat())
    }

    /// Maps what `export` gave for the GPU at `bus`.
    pub fn attach(&self, exported: &[u8], bus: &str) -> Result<Address> {
        let parts =
            exported.split_first_chunk().and_then(|(it, rest)| Some((*it, rest.try_into().ok()?)));
        let (handle, bytes) = parts.ok_or_else(|| Error::internal("a bad IPC handle"))?;
        let (handle, bytes) = (HsaHandle(handle), u64::from_ne_bytes(bytes) as usize);
        let (agents, mut address) = (self.agents_at(bus)?, 0);
        // SAFETY: the pointers are to locals. With no agent given, it is mapped for all of them.
        unsafe {
            call!(self.attach(&handle, bytes, agents.len() as u32, agents.as_ptr(), &mut address))
        }?;
        Ok(address)
    }

    /// # Safety
    /// `address` must be from `attach`, and no kernel may use it any more.
    pub unsafe fn detach(&self, address: Address) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.detach(address)) }
    }

    /// The GPU at that PCI address, or all its partitions.
    fn agents_at(&self, bus: &str) -> Result<Vec<RawHandle>> {
        unsafe extern "C" fn collect(agent: RawHandle, agents: *mut c_void) -> Code {
            // SAFETY: `agents` is the vector below.
            unsafe { (*agents.cast::<Vec<RawHandle>>()).push(agent) };
            api::SUCCESS
        }
        let mut all = Vec::<RawHandle>::new();
        // SAFETY: the callback matches the pointer passed with it.
        unsafe { call!(self.agents(collect, (&raw mut all).cast())) }?;
        let mut found = Vec::new();
        for agent in all {
            let info = |attribute| {
                let mut value = 0_u32;
                // SAFETY: each attribute below has 32 bits.
                unsafe { call!(self.agent_info(agent, attribute, (&raw mut value).cast())) }
                    .map(|()| value)
            };
            if info(api::HSA_AGENT_KIND)? == api::HSA_GPU {
                let (domain, place) = (info(api::HSA_AGENT_DOMAIN)?, info(api::HSA_AGENT_PLACE)?);
                let name =
                    format!("{domain:04x}:{:02x}:{:02x}.", place >> 8 & 0xff, place >> 3 & 0x1f);
                found.extend(bus.starts_with(&name).then_some(agent));
            }
        }
        Ok(found)
    }
}
