//! A communicator's device communicators: their memory, and how they end.

use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use rustix_futex_sync::Mutex;

use super::gin_queues::{self, GinQueues};
use super::window_list::{DeviceWindowList, TableEntry};
use crate::device::Region;
use crate::error::Result;
use crate::kernel_abi::Address;
use crate::log;
use crate::mem::{FreeBan, HostWindow, Window, reaper, registry};
use crate::os::{self, Mapping};

/// Dropping it calls no runtime and never waits.
pub struct DevComm {
    pub table: DeviceWindowList,
    pub resources: Option<Arc<Window>>,
    /// Its first word is the abort flag. GIN's queues follow.
    pub host: Option<(Arc<Mapping>, Region)>,
    pub signals: Option<HostWindow>,
    pub queues: Option<Arc<Mutex<GinQueues>>>,
    /// Present with GIN on a GPU, whose kernels wait for the proxy's copies.
    pub no_frees: Option<Arc<FreeBan>>,
}

impl DevComm {
    pub fn new(table: DeviceWindowList) -> Self {
        Self { table, resources: None, host: None, signals: None, queues: None, no_frees: None }
    }

    /// `comm` is the communicator's identity.
    fn update_table(&mut self, comm: usize) -> Result<()> {
        let entry = |window: &Arc<Window>| -> TableEntry {
            [window.buffer, window.end() - window.buffer, window.handle]
        };
        self.table.update(&Vec::from_iter(registry::windows_of(comm).iter().map(entry)))
    }

    /// Has the waits of the application's kernels give up.
    fn release_kernels(&mut self) {
        self.host.iter().for_each(|(mapping, _)| mapping.words()[0].store(1, Release));
        self.no_frees = None;
        let Some(queues) = self.queues.take() else { return };
        queues.lock().stop();
        if let Err(error) = os::spawn("gin", move || gin_queues::discard_while_mapped(&queues)) {
            log::warning!("kernels that use GIN may not end: {error}");
        }
    }
}

impl Drop for DevComm {
    fn drop(&mut self) {
        self.queues.iter().for_each(|queues| queues.lock().stop());
        // In this order: the table's free waits for the kernels that may still use the rest.
        let memory = (
            take(&mut self.table.blocks),
            self.host.take(),
            self.signals.take(),
            self.resources.take(),
        );
        reaper::close_later(move || drop(memory));
    }
}

#[derive(Default)]
pub struct DevComms(Mutex<Vec<DevComm>>);

impl DevComms {
    /// The table is filled under the lock, so that it misses no window.
    pub(in crate::comm) fn add(&self, comm: usize, mut dev_comm: DevComm) -> Result<Address> {
        let mut all = self.0.lock();
        dev_comm.update_table(comm)?;
        let table = dev_comm.table.address();
        all.push(dev_comm);
        Ok(table)
    }

    pub(in crate::comm) fn remove(&self, resource_window: Address) -> Option<DevComm> {
        let mut all = self.0.lock();
        let is_it =
            |it: &DevComm| it.resources.as_ref().is_some_and(|it| it.handle == resource_window);
        all.iter().position(is_it).map(|index| all.remove(index))
    }

    /// After a window was registered or deregistered.
    pub fn note_windows(&self, comm: usize) -> Result<()> {
        self.0.lock().iter_mut().try_for_each(|it| it.update_table(comm))
    }

    /// A kernel may end before the proxy has sent what it posted, and a peer may be waiting for
    /// that.
    pub(in crate::comm) fn await_sent(
        &self,
        resource_window: Option<Address>,
        is_worthwhile: impl Fn() -> bool,
    ) {
        let is_meant = |it: &&DevComm| {
            resource_window.is_none()
                || resource_window == it.resources.as_ref().map(|it| it.handle)
        };
        let all =
            Vec::from_iter(self.0.lock().iter().filter(is_meant).flat_map(|it| it.queues.clone()));
        for queues in all {
            // Other kernels may go on posting.
            let posted = queues.lock().posted();
            while !queues.lock().has_settled(&posted) && is_worthwhile() {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }

    /// For an abort or a revoke.
    pub fn release_kernels(&self) {
        self.0.lock().iter_mut().for_each(DevComm::release_kernels);
    }

    pub fn close(&self, is_abort: bool) {
        if is_abort {
            self.release_kernels();
        }
        drop(take(&mut *self.0.lock()));
    }
}
