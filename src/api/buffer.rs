//! Typed memory on a communicator's device.

use std::marker::PhantomData;

use super::communicator::Communicator;
use super::element::Element;
use super::owned::{Owned, inherited};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernel_abi::Address;

/// The most host memory that zeroing a buffer takes.
const ZEROS_AT_ONCE: usize = 4 << 20;

/// A fixed number of elements in a device's memory.
///
/// It serves every communicator on that device, and may outlive them.
///
/// ```
/// # use oxccl::{Buffer, Communicator, UniqueId};
/// # let comm = Communicator::new(UniqueId::new()?, 0, 1, 0)?;
/// let mut buffer = Buffer::<u32>::zeroed(&comm, 3)?;
/// assert_eq!(buffer.download()?, [0, 0, 0]);
/// buffer.upload(&[1, 2, 3])?;
/// assert_eq!(buffer.download()?, [1, 2, 3]);
/// # Ok::<(), oxccl::Error>(())
/// ```
#[derive(derive_more::Debug)]
pub struct Buffer<T> {
    #[debug(skip)]
    memory: Owned,
    len: usize,
    #[debug(skip)]
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    /// Allocates `len` zeros on the device of `comm`.
    pub fn zeroed(comm: &Communicator, len: usize) -> Result<Self> {
        let buffer = Self::uninitialised(comm, len)?;
        let (memory, bytes) = (&buffer.memory, len * size_of::<T>());
        let zeros = vec![0; bytes.min(ZEROS_AT_ONCE)];
        for offset in (0..bytes).step_by(ZEROS_AT_ONCE) {
            let piece = &zeros[..zeros.len().min(bytes - offset)];
            memory.device.upload(memory.address() + offset as u64, piece)?;
        }
        Ok(buffer)
    }

    /// Allocates a copy of `elements` on the device of `comm`.
    pub fn from_slice(comm: &Communicator, elements: &[T]) -> Result<Self> {
        let mut buffer = Self::uninitialised(comm, elements.len())?;
        buffer.upload(elements)?;
        Ok(buffer)
    }

    fn uninitialised(comm: &Communicator, len: usize) -> Result<Self> {
        let device = comm.device()?.clone();
        let bytes = len.checked_mul(size_of::<T>()).ok_or_else(|| {
            Error::argument(format!("the size of {len} elements overflows; check the length"))
        })?;
        // GPU runtimes refuse to allocate nothing.
        let allocate = || device.allocate(bytes.max(1) as u64);
        // A dropped GPU buffer is freed in the background, so its memory may be about to return.
        let retries = if device.streams().is_some() { 20 } else { 0 };
        let region = (0..retries).fold(allocate(), |region, _| {
            region.or_else(|_| {
                std::thread::sleep(std::time::Duration::from_millis(50));
                allocate()
            })
        })?;
        Ok(Self { memory: Owned::new(device, Some(region)), len, element: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Replaces the contents with `elements`, which must be as many.
    pub fn upload(&mut self, elements: &[T]) -> Result<()> {
        let address = self.address_on(&*self.memory.device)?;
        if elements.len() != self.len {
            return Err(Error::argument(format!(
                "cannot upload {} elements to a buffer of {}; make them equal",
                elements.len(),
                self.len
            )));
        }
        self.memory.device.upload(address, T::bytes_of(elements))
    }

    /// Copies the contents to the host.
    pub fn download(&self) -> Result<Vec<T>> {
        let address = self.address_on(&*self.memory.device)?;
        let mut elements = vec![T::default(); self.len];
        self.memory.device.download(T::bytes_of_mut(&mut elements), address)?;
        Ok(elements)
    }

    /// The address on the device, for kernels of your own. They must have ended before the buffer
    /// is next used or dropped.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.memory.address() as *mut T
    }

    /// The address, if this process may use it on `device`.
    pub(super) fn address_on(&self, device: &dyn Device) -> Result<Address> {
        if !self.memory.is_ours() {
            return Err(inherited("buffer"));
        }
        let (own, wanted) = (self.memory.device.info(), device.info());
        if (own.backend, own.ordinal) != (wanted.backend, wanted.ordinal) {
            return Err(Error::argument(format!(
                "a buffer is on {} device {} and the communicator on {} device {}; allocate it \
                 with this communicator",
                own.backend, own.ordinal, wanted.backend, wanted.ordinal
            )));
        }
        Ok(self.memory.address())
    }
}
