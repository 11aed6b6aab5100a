//! Memory that a collective can use, and stream-ordered transfers to and from it.

use std::ffi::c_void;
use std::ptr;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use super::backend::Runtime;
use super::driver::call;
use super::stream::Stream;
use crate::error::{Error, Result};

/// Device memory, or ordinary memory on the host. An allocation is aligned to at least 256 bytes,
/// and its first contents are unspecified.
pub struct Buffer {
    runtime: Runtime,
    base: *mut c_void,
    len: usize,
    is_owned: bool,
}

// SAFETY: an allocation belongs to no thread. It is not `Sync`, since `&self` methods write to it.
unsafe impl Send for Buffer {}

impl Runtime {
    /// Allocates `len` bytes on the current device.
    pub fn alloc(&self, len: usize) -> Result<Buffer> {
        let failed =
            |reason: String| Error::Runtime(format!("cannot allocate {len} bytes: {reason}"));
        let mut base = ptr::null_mut();
        if let Some(driver) = &self.driver {
            // SAFETY: the pointer is valid for the call.
            unsafe { call!(driver, alloc(&mut base, len.max(1))) }
                .map_err(|error| failed(error.to_string()))?;
        } else {
            let access = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: the kernel chooses the address, so nothing is replaced.
            base = unsafe { mmap_anonymous(base, len.max(1), access, MapFlags::PRIVATE) }
                .map_err(|error| failed(error.to_string()))?;
        }
        Ok(Buffer { runtime: self.clone(), base, len, is_owned: true })
    }

    /// Memory that someone else allocated, and frees.
    ///
    /// # Safety
    /// The range must be this back end's memory whenever the buffer is used.
    pub unsafe fn view(&self, base: *mut c_void, len: usize) -> Buffer {
        Buffer { runtime: self.clone(), base, len, is_owned: false }
    }
}

impl Buffer {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address of the byte at `offset`, to pass to a library.
    pub fn at(&self, offset: usize) -> *mut c_void {
        self.base.wrapping_byte_add(offset)
    }

    /// Writes `data` at `offset` after the stream's earlier work, and waits until it has landed.
    pub fn upload(&self, offset: usize, data: &[u8], stream: &Stream) -> Result<()> {
        let Some(target) = self.span(offset, data.len())? else { return Ok(()) };
        let Some(driver) = &self.runtime.driver else {
            // SAFETY: the span is inside this buffer, to which no reference exists.
            unsafe { ptr::copy_nonoverlapping(data.as_ptr(), target.cast(), data.len()) };
            return Ok(());
        };
        // A copy with pageable memory may wait for the stream inside the driver, holding a lock
        // that other threads need to launch. So drain the stream first.
        stream.synchronize()?;
        // SAFETY: the span is inside this buffer, and `data` outlives the wait that follows.
        unsafe { call!(driver, upload(target, data.as_ptr().cast(), data.len(), stream.raw())) }?;
        stream.synchronize()
    }

    /// Waits for the stream's earlier work, then reads from `offset`.
    pub fn download(&self, offset: usize, data: &mut [u8], stream: &Stream) -> Result<()> {
        // See `upload` for why this wait is not left to the copy.
        stream.synchronize()?;
        let len = data.len();
        let Some(source) = self.span(offset, len)? else { return Ok(()) };
        let Some(driver) = &self.runtime.driver else {
            // SAFETY: the span is inside this buffer, to which no reference exists.
            unsafe { ptr::copy_nonoverlapping(source.cast(), data.as_mut_ptr(), len) };
            return Ok(());
        };
        // SAFETY: the span is inside this buffer, and `data` outlives the wait that follows.
        unsafe { call!(driver, download(data.as_mut_ptr().cast(), source, len, stream.raw())) }?;
        stream.synchronize()
    }

    /// Enqueues setting `len` bytes to `byte`. It does not wait, and may be captured.
    pub fn fill(&self, offset: usize, len: usize, byte: u8, stream: &Stream) -> Result<()> {
        let Some(target) = self.span(offset, len)? else { return Ok(()) };
        match &self.runtime.driver {
            // SAFETY: the span is inside this buffer, and freeing it waits for the device.
            Some(driver) => unsafe { call!(driver, fill(target, byte, len, stream.raw())) }?,
            // SAFETY: the span is inside this buffer, to which no reference exists.
            None => unsafe { ptr::write_bytes(target.cast::<u8>(), byte, len) },
        }
        Ok(())
    }

    /// Enqueues a copy from `source`, which may be another part of this buffer. It does not wait,
    /// and may be captured.
    pub fn copy_from(
        &self,
        offset: usize,
        source: &Buffer,
        source_offset: usize,
        len: usize,
        stream: &Stream,
    ) -> Result<()> {
        let spans = self.span(offset, len)?.zip(source.span(source_offset, len)?);
        let Some((to, from)) = spans else { return Ok(()) };
        if self.runtime.backend() != source.runtime.backend()
            || to.addr().abs_diff(from.addr()) < len
        {
            return Err(Error::Runtime("a copy needs disjoint ranges on one back end".into()));
        }
        match &self.runtime.driver {
            // SAFETY: both spans are inside their buffers, and freeing waits for the device.
            Some(driver) => unsafe { call!(driver, copy(to, from, len, stream.raw())) }?,
            // SAFETY: both spans are inside their buffers, and are disjoint.
            None => unsafe { ptr::copy_nonoverlapping(from.cast::<u8>(), to.cast(), len) },
        }
        Ok(())
    }

    /// The start of a range that lies inside the buffer, or `None` if the range is empty.
    fn span(&self, offset: usize, len: usize) -> Result<Option<*mut c_void>> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            let message = format!("{len} bytes at {offset} overrun a buffer of {}", self.len);
            return Err(Error::Runtime(message));
        }
        Ok((len > 0).then(|| self.at(offset)))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        match &self.runtime.driver {
            _ if !self.is_owned => {}
            // SAFETY: this is the allocation that `alloc` made, freed once.
            Some(driver) => _ = unsafe { call!(driver, free(self.base)) },
            // SAFETY: this is the mapping that `alloc` made, unmapped once.
            None => _ = unsafe { munmap(self.base, self.len.max(1)) },
        }
    }
}
