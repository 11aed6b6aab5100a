//! Creating and destroying a device communicator.

use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::communicator::Comm;
use super::dev_comm::{
    DevComm, DeviceWindowList, GinClient, GinLayout, GinQueues, Requirements, ResourcePlace,
    ResourcePlan,
};
use super::host_call::HostCall;
use crate::control::Tree;
use crate::device::Peering;
use crate::error::{Error, Result};
use crate::health::PeerNeed;
use crate::kernel_abi::Address;
use crate::mem::FreeBan;
use crate::os::SharedFile;
use crate::settings::Backend;

/// What kernels are told, whatever the layout of their header.
pub struct DevCommView {
    pub rank: u32,
    pub ranks: u32,
    pub lsa_rank: u32,
    pub lsa_size: u32,
    pub window_table: Address,
    pub resource_window: Address,
    /// That window's, or 0 on plain memory.
    pub flat_base: Address,
    pub stride_units: u32,
    pub abort_flag: Address,
    /// Each is a buffer's handle and a count.
    pub lsa_barrier: [u32; 2],
    pub hybrid_lsa_barrier: [u32; 2],
    pub resources: Vec<ResourcePlace>,
    pub gin: Option<GinView>,
}

pub struct GinView {
    pub contexts: u32,
    pub contexts_at: Address,
    pub shadows_at: Address,
    pub stride: u32,
    pub is_railed: bool,
    pub signals: u32,
    pub counters: u32,
    // A barrier's handle is its first signal.
    pub rail_barrier: u32,
    pub world_barrier: u32,
    pub hybrid_rail_barrier: u32,
    pub dense_barrier: u32,
}

fn no_stride() -> Error {
    Error::usage(
        "kernels from RCCL's nccl_device.h need windows on virtual memory; set NCCL_CUMEM_ENABLE=1, \
         which needs HIP 7.15, or compile the program against oxccl's headers",
    )
}

impl Comm {
    /// Says why there can be no device communicator, if that is known beforehand.
    pub fn check_device_api(&self, needs_stride: bool) -> Result<()> {
        let engine = self.ready_engine()?;
        let virtual_memory = engine.device.virtual_memory();
        let is_asked_for = || self.init.settings.virtual_memory && virtual_memory.granule().is_ok();
        if needs_stride && !virtual_memory.is_default() && !is_asked_for() {
            return Err(no_stride());
        }
        // Any team's, so that all ranks give one answer.
        for team in engine.profiles.chunks(engine.lsa_team().size) {
            let first = &team[0].device;
            if team.iter().any(|it| it.device.backend != first.backend) {
                return Err(Error::usage("ranks of one host have different back ends; split them"));
            }
            let is_one_gpu = team.iter().all(|it| it.device.identity == first.identity);
            let is_coherent = team.iter().all(|it| it.device.peering == Peering::Coherent);
            if first.backend == Backend::Hip && !is_one_gpu && !is_coherent {
                return Err(Error::usage(
                    "a kernel on these GPUs does not see what a peer stores in a window; use \
                     ncclPutSignal, or collectives",
                ));
            }
        }
        Ok(())
    }

    /// Collective.
    pub fn create_dev_comm(
        self: &Arc<Self>,
        requirements: Requirements,
        publish: impl FnOnce(&DevCommView) + Send + 'static,
    ) -> Result<HostCall> {
        let lsa_size = self.working_engine()?.lsa_team().size;
        self.check_device_api(requirements.needs_stride)?;
        let plan = ResourcePlan::new(&requirements, self.ranks as u32, lsa_size as u32)?;
        Ok(HostCall::new(self, false, move |comm, number| {
            let call = plan.describe();
            let (dev_comm, mut view) =
                comm.meet_all((number?, &call), PeerNeed::Working, |tree| {
                    let opened = comm.open_dev_comm(tree, plan, requirements.needs_stride)?;
                    // No kernel may signal a rank that is not ready.
                    tree.barrier().map(|()| opened)
                })?;
            view.window_table = comm.dev_comms.add(comm.identity(), dev_comm)?;
            comm.while_open(|| publish(&view)).inspect_err(|_| comm.dev_comms.close(false))
        }))
    }

    fn open_dev_comm(
        &self,
        tree: &mut Tree,
        plan: ResourcePlan,
        needs_stride: bool,
    ) -> Result<(DevComm, DevCommView)> {
        let engine = self.engine()?;
        let (device, team) = (&engine.device, engine.lsa_team());
        let layout = plan.gin.map(|shape| GinLayout { shape, start: plan.buffer_bytes });
        // It owns each part as soon as that exists, so that no failure frees one on this thread.
        let mut dev_comm = DevComm::new(DeviceWindowList::new(device.clone()));

        // The window's handle names the device communicator, so there always is one.
        let bytes = layout.map_or(plan.buffer_bytes, |it| it.end()).max(1);
        let window = engine.open_internal_window(tree, bytes, &self.init.settings)?;
        dev_comm.resources = Some(window.clone());
        let flat = window.flat().or((!needs_stride).then_some((0, 0)));
        let (flat_base, stride_units) = flat.ok_or_else(no_stride)?;

        let bytes = 8 * layout.map_or(1, |it| it.host_words()) as u64;
        let bytes = bytes.next_multiple_of(rustix::param::page_size() as u64);
        let mapping = Arc::new(SharedFile::new("oxccl-dev-comm", bytes)?.map(0, bytes)?);
        let attached = device.attach(mapping.clone())?;
        let host = attached.address();
        dev_comm.host = Some((mapping.clone(), attached));

        let mut gin = None;
        if let Some(layout) = layout {
            let signals = engine.open_host_window(tree, layout.signal_bytes().max(8))?;
            let signals = dev_comm.signals.insert(signals);
            let contexts_at = window.buffer + layout.contexts_at();
            device
                .upload(contexts_at, &layout.context_table(window.buffer, host, signals.address))?;
            let tag = engine.windows.table.gin_tag;
            let queues = GinQueues::new(layout, mapping, signals.id, tag, self.rank);
            let queues = Arc::new(Mutex::new(queues));
            dev_comm.queues = Some(queues.clone());
            dev_comm.no_frees = engine.has_streams().then(|| FreeBan::new(device.clone()));
            engine.puts.prepare(&engine.memory)?;
            engine
                .puts
                .add_client(Box::new(GinClient { queues, health: engine.health.clone() }))?;
            let [rail_barrier, world_barrier, hybrid_rail_barrier, dense_barrier] =
                plan.gin_barriers;
            gin = Some(GinView {
                contexts: layout.shape.contexts,
                contexts_at,
                shadows_at: window.buffer + layout.shadows_at(),
                stride: layout.shape.stride,
                is_railed: layout.shape.is_railed,
                signals: layout.shape.signals,
                counters: layout.shape.counters,
                rail_barrier,
                world_barrier,
                hybrid_rail_barrier,
                dense_barrier,
            });
        }
        let view = DevCommView {
            rank: self.rank as u32,
            ranks: self.ranks as u32,
            lsa_rank: (self.rank - team.first) as u32,
            lsa_size: team.size as u32,
            window_table: 0,
            resource_window: window.handle,
            flat_base,
            stride_units,
            abort_flag: host,
            lsa_barrier: plan.lsa_barrier,
            hybrid_lsa_barrier: plan.hybrid_lsa_barrier,
            resources: plan.resources,
            gin,
        };
        Ok((dev_comm, view))
    }

    /// For one device communicator's proxy, or for all.
    pub fn await_gin(&self, resource_window: Option<Address>) {
        self.dev_comms.await_sent(resource_window, || self.check_open().and(self.status()).is_ok());
    }

    /// Not collective. It waits only until what the kernels have put is on its way.
    pub fn destroy_dev_comm(&self, resource_window: Address) -> Result<()> {
        self.await_gin(Some(resource_window));
        self.dev_comms.remove(resource_window).map(drop).ok_or_else(|| {
            Error::argument("devComm is not a live device communicator of this communicator")
        })
    }
}
