//! An open device with its protection domain, and memory registered on it.

use std::ffi::c_void;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use oxccl_net::{Memory, MemoryKind};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use super::abi::{
    self, ibv_async_event, ibv_context, ibv_context_ops, ibv_mr, ibv_port_attr, ibv_sge,
};
use super::errors::{done, failure, made, string};
use super::ionic::Pipelines;
use super::library::Library;

pub struct Device {
    pub(super) library: &'static Library,
    pub(super) context: NonNull<ibv_context>,
    pub(super) domain: *mut c_void,
    pub(super) pipelines: Option<Arc<Pipelines>>,
    /// Whose context it is, if only the domain is this one's.
    owner: Option<Arc<Device>>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

pub struct DeviceEvent {
    pub kind: u32,
    /// Meaningful only in a port's event.
    pub port: u8,
    pub words: String,
}

impl Device {
    pub fn open(library: &'static Library, name: &str) -> Result<Arc<Self>, String> {
        let mut count = 0;
        // SAFETY: the list holds `count` devices until it is freed, and an open one outlives that.
        let context = unsafe {
            let list = made("ibv_get_device_list", (library.get_device_list)(&mut count))?.as_ptr();
            let mut devices = (0..count as isize).map(|index| *list.offset(index));
            let found = devices.find(|&device| string((library.get_device_name)(device)) == name);
            let context = found.map(|found| made("ibv_open_device", (library.open_device)(found)));
            (library.free_device_list)(list);
            context
        };
        let context = context.ok_or(
            "libibverbs does not list it; install its provider, and in a container pass in \
             /dev/infiniband",
        )??;
        let mut device =
            Self { library, context, domain: ptr::null_mut(), pipelines: None, owner: None };
        // SAFETY: the context is open.
        let domain = unsafe { (library.alloc_pd)(context.as_ptr()) };
        device.domain = made("ibv_alloc_pd", domain)?.as_ptr();
        if let Some(function) = device.operations().post_send {
            // SAFETY: the domain has just been made, and the function is its provider's.
            let found = unsafe { Pipelines::find(device.domain, function as *const c_void) };
            device.pipelines = found.map(Arc::new);
        }
        fcntl_getfl(&device)
            .and_then(|flags| fcntl_setfl(&device, flags | OFlags::NONBLOCK))
            .map_err(|error| failure("fcntl on its event queue", error.into()))?;
        Ok(Arc::new(device))
    }

    /// The same device with a new domain, whose registrations no other's queue pairs can reach.
    pub fn with_own_domain(self: &Arc<Self>) -> Result<Arc<Self>, String> {
        let &Self { library, context, .. } = &**self;
        // SAFETY: the context is open.
        let domain =
            made("ibv_alloc_pd", unsafe { (library.alloc_pd)(context.as_ptr()) })?.as_ptr();
        let (pipelines, owner) = (self.pipelines.clone(), Some(self.clone()));
        Ok(Arc::new(Self { library, context, domain, pipelines, owner }))
    }

    pub fn is_ionic(&self) -> bool {
        self.pipelines.is_some()
    }

    /// The data path's calls are inline in `verbs.h`, and go through this table.
    pub(super) fn operations(&self) -> &ibv_context_ops {
        // SAFETY: the context is open, and the table never changes.
        unsafe { &(*self.context.as_ptr()).ops }
    }

    pub fn port(&self, number: u8) -> Result<ibv_port_attr, String> {
        // The second is spare room, since later versions of the library add fields.
        let mut port = [ibv_port_attr::default(); 2];
        // SAFETY: the context is open, and `port` is no smaller than the library's type.
        let code =
            unsafe { (self.library.query_port)(self.context.as_ptr(), number, port.as_mut_ptr()) };
        done("ibv_query_port", code).map(|()| port[0])
    }

    /// Does not wait.
    pub fn next_event(&self) -> Option<DeviceEvent> {
        let mut event = ibv_async_event::default();
        // SAFETY: the context is open, and the event is acknowledged once.
        unsafe {
            if (self.library.get_async_event)(self.context.as_ptr(), &mut event) != 0 {
                return None;
            }
            (self.library.ack_async_event)(&mut event);
            let words = string((self.library.event_type_str)(event.event_type));
            Some(DeviceEvent { kind: event.event_type, port: event.element.port_num as u8, words })
        }
    }

    /// Tries a bad descriptor, which only a driver that knows dma-buf gets far enough to refuse.
    pub fn takes_dma_buf(&self) -> Result<String, String> {
        let register = self.library.reg_dmabuf_mr.ok_or(NO_DMA_BUF)?;
        // SAFETY: the domain is live, and the call cannot succeed.
        unsafe { register(self.domain, 0, 0, 0, -1, 0) };
        match io::Error::last_os_error().raw_os_error() {
            Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::ENOTTY | libc::ENOSYS) => {
                Err("the kernel or the port's driver does not take it".into())
            }
            _ => Ok("the port's driver takes it".into()),
        }
    }
}

const NO_DMA_BUF: &str = "this libibverbs lacks ibv_reg_dmabuf_mr";

/// The queue of asynchronous events.
impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the context is.
        unsafe { BorrowedFd::borrow_raw((*self.context.as_ptr()).async_fd) }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: all that was made from the device held it, and so is gone.
        unsafe {
            if !self.domain.is_null() {
                (self.library.dealloc_pd)(self.domain);
            }
            if self.owner.is_none() {
                (self.library.close_device)(self.context.as_ptr());
            }
        }
    }
}

pub struct Registration {
    device: Arc<Device>,
    region: NonNull<ibv_mr>,
    pub local_key: u32,
    pub remote_key: u32,
}

// SAFETY: a memory region belongs to no thread.
unsafe impl Send for Registration {}

impl Registration {
    /// The device addresses the memory as the process does.
    ///
    /// # Safety
    /// The memory must outlive the registration.
    pub unsafe fn new(device: &Arc<Device>, memory: Memory, access: u32) -> Result<Self, String> {
        let (library, domain) = (device.library, device.domain);
        let Memory { address, bytes, kind } = memory;
        // SAFETY: the domain is live, and the kernel checks the range and the descriptor.
        let region = unsafe {
            match (kind, library.reg_mr_iova2) {
                (MemoryKind::DmaBuf { file, offset }, _) => {
                    let register = library.reg_dmabuf_mr.ok_or(NO_DMA_BUF)?;
                    let region = register(domain, offset, bytes, address as u64, file, access);
                    made("ibv_reg_dmabuf_mr", region)
                }
                (_, Some(register)) => {
                    made("ibv_reg_mr", register(domain, address, bytes, address as u64, access))
                }
                (_, None) => {
                    let access = access & !abi::ACCESS_RELAXED_ORDERING;
                    made("ibv_reg_mr", (library.reg_mr)(domain, address, bytes, access))
                }
            }
        }?;
        // SAFETY: it has just been made.
        let &ibv_mr { lkey, rkey, .. } = unsafe { region.as_ref() };
        Ok(Self { device: device.clone(), region, local_key: lkey, remote_key: rkey })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: it is ours, and is released once.
        unsafe { (self.device.library.dereg_mr)(self.region.as_ptr()) };
    }
}

/// A forked child may lose registered pages, so these are mapped apart from the heap.
struct Pages {
    address: usize,
    bytes: usize,
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no reference into it outlives a call.
        let _ = unsafe { munmap(self.address as *mut c_void, self.bytes) };
    }
}

/// Registered buffers of `SIZE` bytes each, for short messages.
pub struct SignalBuffers<const SIZE: usize> {
    registration: Registration,
    pages: Pages,
}

impl<const SIZE: usize> SignalBuffers<SIZE> {
    pub fn new(device: &Arc<Device>, count: usize) -> Result<Self, String> {
        let (bytes, access) = (count * SIZE, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping aliases nothing.
        let mapped = unsafe { mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE) };
        let address = mapped.map_err(|error| failure("mmap", error.into()))? as usize;
        let pages = Pages { address, bytes };
        let memory = Memory { address, bytes, kind: MemoryKind::Host };
        // SAFETY: the pages are dropped after the registration.
        let registration = unsafe { Registration::new(device, memory, abi::ACCESS_LOCAL_WRITE) }?;
        Ok(Self { registration, pages })
    }

    fn address(&self, index: usize) -> usize {
        assert!(index < self.pages.bytes / SIZE);
        self.pages.address + index * SIZE
    }

    pub fn entry(&self, index: usize, bytes: usize) -> ibv_sge {
        let (addr, length) = (self.address(index) as u64, bytes.min(SIZE) as u32);
        ibv_sge { addr, length, lkey: self.registration.local_key }
    }

    pub fn get(&self, index: usize) -> [u8; SIZE] {
        // SAFETY: it lies in the mapping, and any bytes will do.
        unsafe { (self.address(index) as *const [u8; SIZE]).read() }
    }

    pub fn set(&mut self, index: usize, bytes: [u8; SIZE]) {
        // SAFETY: it lies in the mapping.
        unsafe { (self.address(index) as *mut [u8; SIZE]).write(bytes) }
    }
}
