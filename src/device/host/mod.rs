//! The host back end: the same kernels, built for the CPU, on ordinary memory.

mod kernels;
mod scheduler;
mod threads;
mod virtual_memory;

use std::alloc::{self, Layout};
use std::sync::Arc;

use self::scheduler::Interleaving;
use super::{
    Device, DeviceInfo, Event, Fp8Encoding, Launch, PeerMemory, Peering, Region, Runtime, Stream,
    Streams, VirtualMemory,
};
use crate::error::{Error, ErrorKind, Result};
use crate::kernel_abi::Address;
use crate::os::Mapping;
use crate::settings::{Backend, Settings};

/// Every ordinal names the same device, so the ranks of one thread's group share a launch.
#[derive(Clone)]
struct Host {
    info: DeviceInfo,
    interleaving: Option<Interleaving>,
}

pub fn runtime(settings: &Settings) -> Arc<dyn Runtime> {
    let seed = settings.host_seed;
    Arc::new(Host {
        info: DeviceInfo {
            backend: Backend::Host,
            ordinal: 0,
            identity: None,
            bus: None,
            target: None,
            resident_blocks: u32::MAX,
            clock_khz: 1_000_000,
            fp8: Fp8Encoding::Ocp,
            peering: Peering::Coherent,
        },
        interleaving: settings.host_threads.map(|threads| Interleaving { threads, seed }),
    })
}

impl Runtime for Host {
    fn backend(&self) -> Backend {
        Backend::Host
    }

    fn version(&self) -> Option<String> {
        None
    }

    fn device_count(&self) -> i32 {
        0
    }

    fn current(&self) -> Result<i32> {
        Ok(0)
    }

    fn open(&self, ordinal: i32) -> Result<Arc<dyn Device>> {
        if ordinal < 0 {
            return Err(Error::argument(format!(
                "there is no device {ordinal}; they count from 0"
            )));
        }
        Ok(Arc::new(self.clone()))
    }
}

impl Device for Host {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn bind_thread(&self, work: &mut dyn FnMut()) {
        work();
    }

    fn allocate(&self, bytes: u64) -> Result<Region> {
        let refused = || {
            Error::new(ErrorKind::System, format!("cannot allocate {bytes} bytes: out of memory"))
        };
        let layout = Layout::from_size_align(bytes.max(1) as usize, 4096).map_err(|_| refused())?;
        // SAFETY: the layout is not empty.
        let address = unsafe { alloc::alloc(layout) } as Address;
        if address == 0 {
            return Err(refused());
        }
        // SAFETY: this frees the allocation above, once.
        Ok(Region::new(address, move || unsafe { alloc::dealloc(address as *mut u8, layout) }))
    }

    fn allocate_coherent(&self, bytes: u64) -> Result<Region> {
        let region = self.allocate(bytes)?;
        self.zero(region.address, bytes).map(|()| region)
    }

    fn zero(&self, target: Address, bytes: u64) -> Result<()> {
        // SAFETY: the target lies in a live region; see the parent module.
        unsafe { (target as *mut u8).write_bytes(0, bytes as usize) };
        Ok(())
    }

    fn free_foreign(&self, _: Address) -> Result<()> {
        Err(Error::argument("the memory is not from ncclMemAlloc"))
    }

    fn attach(&self, mapping: Arc<Mapping>) -> Result<Region> {
        Ok(Region::new(mapping.start() as Address, move || drop(mapping)))
    }

    fn run(&self, launch: &Launch) -> Result<()> {
        self.launch(launch, Stream::NULL, None)
    }

    fn write(&self, target: Address, words: &[u64]) -> Result<()> {
        super::store(self, target, words, Stream::NULL)
    }

    fn upload(&self, target: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: the target lies in a live region; see the parent module.
        unsafe { (target as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    fn download(&self, bytes: &mut [u8], source: Address) -> Result<()> {
        // SAFETY: the source lies in a live region; see the parent module.
        unsafe { bytes.as_mut_ptr().copy_from(source as *const u8, bytes.len()) };
        Ok(())
    }

    fn launch(&self, launch: &Launch, _: Stream, _: Option<&Event>) -> Result<()> {
        match self.interleaving {
            Some(interleaving) => scheduler::run(launch, interleaving),
            None => threads::run(launch),
        }
    }

    fn peer_memory(&self) -> Option<&dyn PeerMemory> {
        None
    }

    fn streams(&self) -> Option<&dyn Streams> {
        None
    }

    fn virtual_memory(&self) -> &dyn VirtualMemory {
        self
    }

    fn copy_engines(&self) -> Result<&dyn super::CopyEngines> {
        Err(Error::usage("the host back end has none"))
    }
}
