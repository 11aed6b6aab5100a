//! The flush of an AMD GPU's host data path (HDP), through which PCIe devices reach its memory.

use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{Ordering, fence};

use crate::kernel_abi::Address;

#[derive(Clone, Copy)]
pub struct HdpRegister(Address);

impl HdpRegister {
    /// # Safety
    /// `address` must be that of the register, which the runtime maps for the process's life.
    pub(super) unsafe fn at(address: Address) -> Self {
        Self(address)
    }

    /// This calls no runtime.
    pub fn flush(self) {
        let register = with_exposed_provenance_mut::<u32>(self.0 as usize);
        // SAFETY: the constructor's promise.
        unsafe {
            register.write_volatile(1);
            fence(Ordering::SeqCst);
            // The write is posted, so a NIC's doorbell could pass it. HIP reads back too.
            register.read_volatile();
        }
    }
}
