//! Copies between a device's memory and host memory that a transport also uses.

use std::ops::Range;
use std::slice;

use super::Device;
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::os::Mapping;

fn start_of(mapping: &Mapping, range: &Range<usize>) -> Result<*mut u8> {
    if range.start > range.end || range.end > mapping.bytes() {
        return Err(Error::internal("a staged copy exceeds its mapping"));
    }
    Ok(mapping.start().cast::<u8>().wrapping_add(range.start))
}

/// The caller must have `range` to itself. For `target` see the parent module.
pub fn copy_in(
    device: &dyn Device,
    target: Address,
    (mapping, range): (&Mapping, Range<usize>),
) -> Result<()> {
    // SAFETY: the range lies in the mapping, and nothing else touches it during the call.
    device.upload(target, unsafe { slice::from_raw_parts(start_of(mapping, &range)?, range.len()) })
}

/// The same in the other direction.
pub fn copy_out(
    device: &dyn Device,
    source: Address,
    (mapping, range): (&Mapping, Range<usize>),
) -> Result<()> {
    // SAFETY: as above.
    let bytes = unsafe { slice::from_raw_parts_mut(start_of(mapping, &range)?, range.len()) };
    device.download(bytes, source)
}
