//! The device memory in which a communicator keeps copies of sends; see `overlap.rs`.

use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::engine::Engine;
use super::reaper;
use crate::device::Region;
use crate::error::Result;
use crate::wire::Address;

/// Small areas double as they grow, and large ones grow by this.
const STEP_BYTES: u64 = 64 << 20;

/// Launches run one after another, so one area serves them all. Graphs keep an outgrown one.
#[derive(Default)]
pub struct Staging(Mutex<Option<Arc<StagingArea>>>);

pub struct StagingArea {
    memory: Vec<Region>,
    bytes: u64,
}

impl StagingArea {
    pub fn address(&self) -> Address {
        self.memory[0].address()
    }
}

impl Drop for StagingArea {
    fn drop(&mut self) {
        reaper::release_later(std::mem::take(&mut self.memory));
    }
}

impl Staging {
    pub fn area(&self, engine: &Arc<Engine>, bytes: u64) -> Result<Arc<StagingArea>> {
        let mut current = self.0.lock();
        if let Some(area) = current.as_ref().filter(|area| area.bytes >= bytes) {
            return Ok(area.clone());
        }
        let rounded = bytes.next_multiple_of(bytes.min(STEP_BYTES).next_power_of_two());
        let memory = engine.device.allocate(rounded).map_err(|error| {
            error.within(format_args!(
                "a group receives into {bytes} bytes that it also sends, and cannot copy them \
                 first (separate buffers need no copy)"
            ))
        })?;
        let area = StagingArea { memory: vec![memory], bytes: rounded };
        Ok(current.insert(Arc::new(area)).clone())
    }

    pub fn bytes(&self) -> u64 {
        self.0.lock().as_ref().map_or(0, |area| area.bytes)
    }
}
