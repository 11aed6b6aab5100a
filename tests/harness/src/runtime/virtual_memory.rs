//! Memory as PyTorch's expandable segments make it: several allocations, mapped side by side.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;

use super::backend::{Backend, Runtime};
use super::buffer::Buffer;
use super::driver::{Driver, Handle};
use crate::error::Result;

/// Pinned memory on a device, which can be exported as a file descriptor.
#[repr(C, align(8))]
struct Properties([c_int; 8]);

/// Calls a function that not every release of HIP has.
macro_rules! call_by_name {
    ($pieces:expr, $name:literal, $($argument:expr => $type:ty),*) => {{
        let (driver, name) = match $pieces.backend {
            Backend::Hip => (&$pieces.driver, concat!("hip", $name)),
            _ => (&$pieces.driver, concat!("cu", $name)),
        };
        let function = driver.symbols.required::<unsafe extern "C" fn($($type),*) -> c_int>(name);
        function.and_then(|function| driver.check(name, function($($argument),*)))
    }};
}

/// Dropping it frees the memory, which no work may use by then.
pub struct MappedPieces {
    driver: Arc<Driver>,
    backend: Backend,
    device: c_int,
    base: *mut c_void,
    len: usize,
    /// Each piece's address and handle.
    pieces: Vec<(*mut c_void, Handle)>,
}

impl Runtime {
    /// Maps `count` allocations on the current GPU. The buffer is a view of them all. On CUDA, an
    /// `expandable` one has as many addresses as PyTorch would reserve.
    ///
    /// # Safety
    /// The buffer must not be used once the pieces are dropped.
    pub unsafe fn map_pieces(
        &self,
        count: usize,
        expandable: bool,
    ) -> Result<(MappedPieces, Buffer)> {
        let (driver, device) =
            (self.gpu("virtual memory")?.clone(), self.current_device()? as c_int);
        let (bytes, null) = (MappedPieces::PIECE_BYTES, ptr::null_mut());
        let (backend, mut len, mut base) = (self.backend(), count * bytes, null);
        let mut all = MappedPieces { driver, backend, device, base, len, pieces: Vec::new() };
        // SAFETY: the types follow both vendors' headers, and the pieces lie in the reservation.
        unsafe {
            if expandable && backend == Backend::Cuda {
                call_by_name!(all, "DeviceTotalMem_v2", &mut len => *mut usize, device => c_int)?;
                len = (len + len / 8).next_multiple_of(bytes);
            }
            call_by_name!(all, "MemAddressReserve",
                &mut base => *mut Handle, len => usize, bytes => usize, null => Handle, 0 => u64)?;
            (all.base, all.len) = (base, len);
            all.map(count)?;
            Ok((all, self.view(base, count * bytes)))
        }
    }
}

impl MappedPieces {
    pub const PIECE_BYTES: usize = 2 << 20;

    /// Puts new memory at the same addresses. No work may be using the old.
    pub fn replace(&mut self) -> Result<()> {
        let count = self.pieces.len();
        self.unmap();
        self.map(count)
    }

    fn map(&mut self, count: usize) -> Result<()> {
        const PINNED: c_int = 1;
        const FILE_DESCRIPTOR: c_int = 1;
        const ON_DEVICE: c_int = 1;
        const READ_WRITE: c_int = 3;
        let properties = Properties([PINNED, FILE_DESCRIPTOR, ON_DEVICE, self.device, 0, 0, 0, 0]);
        let (access, bytes) = ([ON_DEVICE, self.device, READ_WRITE], Self::PIECE_BYTES);
        // SAFETY: the types follow both vendors' headers, and the runtime checks each range.
        unsafe {
            for index in 0..count {
                let (at, mut piece) = (self.base.wrapping_byte_add(index * bytes), ptr::null_mut());
                call_by_name!(self, "MemCreate", &mut piece => *mut Handle, bytes => usize,
                    &properties => *const Properties, 0 => u64)?;
                self.pieces.push((at, piece));
                call_by_name!(self, "MemMap",
                    at => Handle, bytes => usize, 0 => usize, piece => Handle, 0 => u64)?;
            }
            call_by_name!(self, "MemSetAccess", self.base => Handle, count * bytes => usize,
                &access => *const [c_int; 3], 1 => usize)
        }
    }

    fn unmap(&mut self) {
        for (at, piece) in std::mem::take(&mut self.pieces) {
            // SAFETY: each is released once, and the runtime refuses what was never mapped.
            unsafe {
                _ = call_by_name!(self, "MemUnmap", at => Handle, Self::PIECE_BYTES => usize);
                _ = call_by_name!(self, "MemRelease", piece => Handle);
            }
        }
    }
}

impl Drop for MappedPieces {
    fn drop(&mut self) {
        self.unmap();
        // SAFETY: it is freed once, and the runtime refuses what was never reserved.
        _ = unsafe {
            call_by_name!(self, "MemAddressFree", self.base => Handle, self.len => usize)
        };
    }
}
