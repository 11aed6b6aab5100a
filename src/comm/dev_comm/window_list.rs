//! The list in device memory in which `ncclFindWindow` looks an address up.

use std::sync::Arc;

use zerocopy::IntoBytes;

use crate::device::{Device, Region};
use crate::error::Result;
use crate::kernel_abi::Address;

const ENTRIES: usize = 32;
const ENTRY_BYTES: usize = 24;
/// The address of the next block follows the entries.
const NEXT_AT: u64 = (ENTRIES * ENTRY_BYTES) as u64;

/// A window's buffer, its size and its handle.
pub type TableEntry = [u64; 3];

pub struct DeviceWindowList {
    device: Arc<dyn Device>,
    pub blocks: Vec<Region>,
    /// As the device has them. An entry never moves, since a kernel may be searching.
    entries: Vec<TableEntry>,
}

impl DeviceWindowList {
    /// It has no address before its first update.
    pub fn new(device: Arc<dyn Device>) -> Self {
        Self { device, blocks: Vec::new(), entries: Vec::new() }
    }

    pub fn address(&self) -> Address {
        self.blocks.first().map_or(0, Region::address)
    }

    pub fn update(&mut self, live: &[TableEntry]) -> Result<()> {
        for index in 0..self.entries.len() {
            if self.entries[index] != [0; 3] && !live.contains(&self.entries[index]) {
                self.set(index, [0; 3])?;
            }
        }
        while self.entries.len() < live.len().max(1) {
            self.grow()?;
        }
        for entry in live {
            let free = self.entries.iter().position(|it| *it == [0; 3]);
            if let Some(index) = free.filter(|_| !self.entries.contains(entry)) {
                self.set(index, *entry)?;
            }
        }
        Ok(())
    }

    fn grow(&mut self) -> Result<()> {
        let block = self.device.allocate(NEXT_AT + 8)?;
        let (start, last) = (block.address(), self.blocks.last().map(Region::address));
        // Kept at once, since freeing it here could wait for a kernel.
        self.blocks.push(block);
        self.entries.extend([[0; 3]; ENTRIES]);
        self.device.zero(start, NEXT_AT + 8)?;
        last.map_or(Ok(()), |last| self.device.upload(last + NEXT_AT, start.as_bytes()))
    }

    fn set(&mut self, index: usize, entry: TableEntry) -> Result<()> {
        let at = self.blocks[index / ENTRIES].address() + (index % ENTRIES * ENTRY_BYTES) as u64;
        self.device.upload(at, entry.as_bytes()).map(|()| self.entries[index] = entry)
    }
}
