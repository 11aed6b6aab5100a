//! Memory and streams that the API's types own.

use std::sync::Arc;

use crate::device::{Device, Region};
use crate::error::Error;
use crate::kernel_abi::Address;
use crate::mem::reaper::release_later;
use crate::os;

/// A device's memory or stream. Dropping it does not wait for the device.
pub struct Owned {
    pub device: Arc<dyn Device>,
    region: Option<Region>,
    epoch: u32,
}

impl Owned {
    pub fn new(device: Arc<dyn Device>, region: Option<Region>) -> Self {
        Self { device, region, epoch: os::epoch() }
    }

    pub fn address(&self) -> Address {
        self.region.as_ref().map_or(0, Region::address)
    }

    pub fn is_ours(&self) -> bool {
        self.epoch == os::epoch()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if !self.is_ours() {
            // A GPU runtime does not survive a fork.
            std::mem::forget(self.region.take());
        } else if self.device.streams().is_some() {
            // A free waits for every kernel, and a peer's may be waiting for this thread.
            release_later(Vec::from_iter(self.region.take()));
        }
    }
}

pub fn inherited(what: &str) -> Error {
    Error::usage(format!("the {what} belongs to the parent of this forked process; make a new one"))
}
