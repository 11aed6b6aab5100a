//! One interface over HIP, CUDA and the host. Nothing above this module knows a vendor.
//!
//! Addresses pass through here as numbers. Those of user buffers are vouched for at the API
//! boundary; all others come from a [`Region`] that the communicator keeps alive.

mod choose;
mod gpu;
mod hdp;
mod host;
mod kernel;
pub mod staged;

use std::any::Any;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

pub use choose::{absences, runtime};
pub use hdp::HdpRegister;
pub use kernel::{Arguments, Kernel, Launch};

use crate::error::Result;
use crate::kernel_abi::{self, Address};
use crate::os::{Mapping, SharedFile};
use crate::settings::Backend;

/// A back end, with all its devices.
pub trait Runtime: Send + Sync {
    fn backend(&self) -> Backend;
    /// The runtime's release, where it has one.
    fn version(&self) -> Option<String>;
    fn device_count(&self) -> i32;
    /// The calling thread's device.
    fn current(&self) -> Result<i32>;
    fn open(&self, ordinal: i32) -> Result<Arc<dyn Device>>;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceInfo {
    pub backend: Backend,
    pub ordinal: i32,
    /// The same for one GPU in every process. The host has none: its cores are not taken over.
    pub identity: Option<String>,
    /// The PCI address, as sysfs spells it. Partitions of a GPU differ in `identity`; depending on
    /// the driver they share this address or put their number in its last digit.
    pub bus: Option<String>,
    /// As in `gfx942` or `sm_90`.
    pub target: Option<String>,
    /// How many of our blocks can run at once.
    pub resident_blocks: u32,
    /// The rate of the clock by which kernels time their calls.
    pub clock_khz: u64,
    pub fp8: Fp8Encoding,
    /// What is usual for its target. Init corrects that by [`PeerMemory::is_linked_to`].
    pub peering: Peering,
}

/// How a kind of device reaches others of its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Peering {
    Pcie,
    /// By links of their own.
    Linked,
    /// The same, and a fence in a kernel also orders a peer's accesses to plain memory.
    Coherent,
}

/// What a device's kernels take the bits of both fp8 types to mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fp8Encoding {
    Ocp,
    Fnuz,
}

/// Every method leaves the thread's current device as it was, and may be called during a capture.
pub trait Device: Send + Sync {
    fn info(&self) -> &DeviceInfo;

    /// Runs `work` with this device current, as vendors' plugins expect. If the runtime refuses,
    /// `work` runs all the same.
    fn bind_thread(&self, work: &mut dyn FnMut());

    /// Plain memory.
    fn allocate(&self, bytes: u64) -> Result<Region>;
    /// Zeroed memory in which writes from other devices show while a kernel runs.
    fn allocate_coherent(&self, bytes: u64) -> Result<Region>;
    /// Returns when that is done.
    fn zero(&self, target: Address, bytes: u64) -> Result<()>;
    /// Frees plain memory of the application's, as RCCL's `ncclMemFree` does and NCCL's does not.
    /// It waits for every running kernel.
    fn free_foreign(&self, address: Address) -> Result<()>;
    /// Lets kernels reach host memory.
    fn attach(&self, mapping: Arc<Mapping>) -> Result<Region>;

    /// Runs a kernel beside the application's work, and returns when it has ended.
    fn run(&self, launch: &Launch) -> Result<()>;
    /// Returns when the words have landed. A kernel writes them, so peers' memory will do.
    fn write(&self, target: Address, words: &[u64]) -> Result<()>;

    /// Copies from and to host memory, and returns when that is done.
    fn upload(&self, target: Address, bytes: &[u8]) -> Result<()>;
    fn download(&self, bytes: &mut [u8], source: Address) -> Result<()>;

    /// Enqueues a kernel on a GPU; runs it to its end on the host. `ended`, which must be from
    /// [`Streams::launch_event`], then stands for the kernel. A captured launch can have none.
    fn launch(&self, launch: &Launch, stream: Stream, ended: Option<&Event>) -> Result<()>;

    fn peer_memory(&self) -> Option<&dyn PeerMemory>;
    fn streams(&self) -> Option<&dyn Streams>;
    fn virtual_memory(&self) -> &dyn VirtualMemory;
    /// The error says why there are none to be had.
    fn copy_engines(&self) -> Result<&dyn CopyEngines>;
}

/// Work on a stream that takes no compute units.
pub trait CopyEngines {
    /// They may run in any order. The runtime must know their memory.
    fn copy(&self, copies: &[DeviceCopy], stream: Stream, is_captured: bool) -> Result<()>;
    /// Whether there is [`Self::enqueue_gate_ops`]. If not, kernels must do the same.
    fn has_gate_ops(&self) -> bool;
    /// They run in order, and a graph can replay them.
    fn enqueue_gate_ops(&self, ops: &[GateOp], stream: Stream) -> Result<()>;
}

#[derive(Clone, Copy)]
pub struct DeviceCopy {
    pub target: Address,
    pub source: Address,
    pub bytes: u64,
}

/// On a word of attached host memory.
#[derive(Clone, Copy)]
pub enum GateOp {
    AwaitValue(Address, u32),
    AwaitAnyBit(Address, u32),
    Write(Address, u64),
}

/// Memory that other ranks can map at addresses of their choice.
pub trait VirtualMemory {
    /// Whether shared buffers are of this kind unless the user says so. If not, they are plain.
    fn is_default(&self) -> bool;
    /// Sizes and addresses of mappings are multiples of this.
    fn granule(&self) -> Result<u64>;
    fn allocate_shareable(&self, bytes: u64) -> Result<Region>;
    /// The shareable allocation that holds `address`.
    fn share(&self, address: Address) -> Result<Shareable>;
    /// The serial number of the allocation that begins at `start`, if it has one now. It is quick.
    fn serial(&self, start: Address) -> Option<u64>;
    /// Addresses with no memory behind them.
    fn reserve(&self, bytes: u64) -> Result<Region>;
    /// Maps a whole allocation into a reservation, which must outlive the result.
    fn map(&self, at: Address, file: &SharedFile, bytes: u64) -> Result<Region>;
}

pub struct Shareable {
    pub file: SharedFile,
    pub start: Address,
    pub bytes: u64,
    /// No other allocation of this process has it, even one that later takes the same address.
    pub serial: u64,
    /// If there is one, the allocation keeps its serial number only while such a hold lives.
    pub hold: Option<Region>,
}

/// For [`Shareable::serial`].
pub fn new_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Who will use a mapping of another process's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IpcUser {
    /// The runtime may not know the addresses. Ending it may not wait for those kernels.
    OurKernels,
    /// The runtime's copies work on it too. Ending it may hold up the application's streams, so
    /// only a call of the application's that frees may do that.
    Application,
}

/// Direct access to other GPUs' memory.
pub trait PeerMemory {
    /// Plain memory that the application may free behind our back, with its `identity`. The region
    /// then frees nothing.
    fn allocate_for_application(&self, bytes: u64) -> Result<(Region, u64)>;
    /// A number that no other allocation has had. `None` if `address` is in none.
    fn identity(&self, address: Address) -> Result<Option<u64>>;
    /// The allocation in this device's own memory that holds `address`, with its `identity`.
    fn find_foreign(&self, address: Address) -> Result<(Range<Address>, u64)>;
    /// Whether `address` lies in an expandable segment of PyTorch's allocator.
    fn is_expandable_segment(&self, address: Address) -> Result<bool>;

    /// Of a whole allocation.
    fn export(&self, start: Address, bytes: u64, user: IpcUser) -> Result<Vec<u8>>;
    /// Maps what another process exported for the same `user`.
    fn import(&self, handle: &[u8], user: IpcUser) -> Result<Region>;
    /// Makes the addresses of another device in this process usable.
    fn reach(&self, ordinal: i32) -> Result<()>;
    /// Whether links of their own join this device and another on its host, by the driver's word.
    fn is_linked_to(&self, peer: &DeviceInfo) -> Result<bool>;
    /// Where this device's kernels must store a 32-bit 1 between the data that they write to `peer`
    /// and its counter, if anywhere. After an error the peer's memory is not safe to use.
    fn flush_register(&self, peer: &DeviceInfo) -> Result<Option<Address>>;
    /// What to flush before a NIC reads `gpu`'s memory, if anything. After an error no NIC may.
    fn hdp_register(&self, gpu: &DeviceInfo) -> Result<Option<HdpRegister>>;
    /// As [`Device::allocate_coherent`], but with any contents, so it waits for no kernel.
    fn allocate_for_nic(&self, bytes: u64) -> Result<Region>;
    /// The first `bytes` of an allocation as a dma-buf, and their offset in it.
    fn dma_buf(&self, start: Address, bytes: u64) -> Result<(OwnedFd, u64)>;
}

/// Ordering between streams, and in the graphs that capture them.
pub trait Streams {
    /// A stream that does not wait for the NULL one. The region's address is its handle.
    fn stream(&self) -> Result<Region>;
    fn synchronize(&self, stream: Stream) -> Result<()>;
    /// Waits for all the device's streams. It spoils any capture that is under way there.
    fn synchronize_all(&self) -> Result<()>;

    /// Makes `later` wait for what `earlier` holds now, by an event that is used for nothing else.
    fn chain(&self, event: &Event, earlier: Stream, later: Stream) -> Result<()>;
    fn chain_event(&self) -> Result<Event>;
    /// Records an event of the application's.
    fn record_foreign(&self, event: usize, stream: Stream) -> Result<()>;

    /// An event that stands for launches. No capture can make the calls below fail, or fail by
    /// them.
    fn launch_event(&self) -> Result<Event>;
    fn record(&self, event: &Event, stream: Stream) -> Result<()>;
    fn wait(&self, stream: Stream, event: &Event) -> Result<()>;
    fn has_passed(&self, event: &Event) -> Result<bool>;
    /// Whether `has_passed` is safe while another thread replays a graph that records the event.
    fn can_query_beside_replays(&self) -> bool;
    /// Makes what the launches of passed events wrote visible to copies and to the host.
    fn write_back(&self) -> Result<()>;

    fn capture(&self, stream: Stream) -> Result<Option<Capture>>;
    /// Makes each replay wait for `event` at this point of the capture.
    fn wait_in_graph(&self, capture: Capture, event: &Event) -> Result<()>;
    /// Makes the capture's next node follow the launch that `record` does.
    fn follow(&self, capture: Capture, record: &GraphRecord) -> Result<()>;
    /// Makes each replay record `event` at this point, and no longer at `earlier`. `after_kernel`
    /// says that the last node is a kernel of ours, which nobody else has heard of.
    fn record_in_graph(
        &self,
        capture: Capture,
        event: &Event,
        earlier: Option<GraphRecord>,
        after_kernel: bool,
    ) -> Result<GraphRecord>;
    /// Keeps `owner` until the graph and its copies are gone. Its drop must not call the runtime.
    fn keep(&self, capture: Capture, owner: Arc<dyn Any + Send + Sync>) -> Result<()>;
}

/// A `hipStream_t` or `cudaStream_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(pub usize);

impl Stream {
    pub const NULL: Self = Self(0);
    /// In both runtimes, this one handle names a different stream on each thread.
    pub const PER_THREAD: Self = Self(2);
}

/// A capture, as one of its streams sees it.
#[derive(Clone, Copy, Debug)]
pub struct Capture {
    pub id: u64,
    graph: usize,
    stream: Stream,
}

/// The nodes by which a graph records an event after a launch.
pub struct GraphRecord {
    record: usize,
    /// What later launches must follow.
    end: usize,
    /// The launch's kernel, if `end` is an empty one that stands in for it.
    kernel: Option<usize>,
}

pub struct Event(Region);

impl Event {
    fn handle(&self) -> usize {
        self.0.address as usize
    }
}

/// Memory, or another object of a runtime. Dropping it may wait for every running kernel.
pub struct Region {
    address: Address,
    release: Option<Box<dyn FnOnce() + Send + Sync>>,
}

impl Region {
    fn new(address: Address, release: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self { address, release: Some(Box::new(release)) }
    }

    /// One holder's share of a region, which the last to go releases.
    pub fn share(region: Arc<Self>) -> Self {
        Self::new(region.address, move || drop(region))
    }

    #[cfg(test)]
    pub fn without_memory() -> Self {
        Self::new(0, || ())
    }

    pub fn address(&self) -> Address {
        self.address
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Some(release) = self.release.take() {
            release();
        }
    }
}

/// Writes `words` in stream order, from kernel arguments alone, so that a graph can replay it.
pub fn store(device: &dyn Device, target: Address, words: &[u64], stream: Stream) -> Result<()> {
    let mut arguments: Arguments = [0; kernel_abi::ARGUMENT_WORDS + 2];
    for (index, piece) in words.chunks(kernel_abi::ARGUMENT_WORDS).enumerate() {
        let used_words = 2 + piece.len();
        arguments[0] = target + (8 * index * kernel_abi::ARGUMENT_WORDS) as u64;
        arguments[1] = piece.len() as u64;
        arguments[2..used_words].copy_from_slice(piece);
        device.launch(&Launch::one_block(Kernel::Store, &arguments, used_words), stream, None)?;
    }
    Ok(())
}
