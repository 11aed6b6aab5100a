//! What windows and one-sided calls need to know of a communicator, and the library's own windows.

use std::ops::Range;
use std::sync::Arc;

use super::communicator::Comm;
use super::engine::Engine;
use crate::algo::Fabric;
use crate::control::Tree;
use crate::device::Peering;
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::mem::{HostWindow, LsaTeam, Window, WindowFlags, WindowRequest, allocator};
use crate::settings::{Backend, Settings};

impl Engine {
    /// All teams have one size, as in NCCL: the greatest that divides every run of ranks on a host.
    pub fn lsa_team(&self) -> LsaTeam {
        let placement = &self.agreement.context.placement;
        let host = |rank| placement.local_rank_of(rank).0;
        let starts = (1..placement.ranks()).filter(|&rank| host(rank) != host(rank - 1));
        let size = starts.fold(placement.ranks(), greatest_common_divisor);
        LsaTeam { first: self.rank / size * size, size }
    }

    pub(super) fn window_request(
        &self,
        buffer: &Range<Address>,
        flags: WindowFlags,
    ) -> WindowRequest<'_> {
        WindowRequest {
            buffer: buffer.clone(),
            flags,
            local: self.agreement.context.ranks_on_host(),
            team: self.lsa_team(),
            reg_cache: None,
            needs_peers: true,
            expose: Box::new(|buffer, start, share| self.puts.expose(buffer, start, share)),
            owned: None,
        }
    }

    /// Collective. A zeroed window that lasts as long as the result.
    pub fn open_internal_window(
        &self,
        tree: &mut Tree,
        bytes: u64,
        settings: &Settings,
    ) -> Result<Arc<Window>> {
        let bytes = bytes.max(1);
        let (start, memory) = allocator::allocate_own(&self.device, bytes, settings)?;
        let request = self.window_request(&(start..start + bytes), WindowFlags::default());
        let request = WindowRequest { owned: Some(memory), ..request };
        let name_rank = |error: Error| error.within(format_args!("rank {}", self.rank));
        Ok(Arc::new(self.windows.open(tree, request, name_rank)??.0))
    }

    /// Collective. The same in host memory, for signals alone.
    pub fn open_host_window(&self, tree: &mut Tree, bytes: u64) -> Result<HostWindow> {
        self.windows.open_on_host(tree, bytes)
    }

    /// Whether this rank's kernels write into the windows of `peer` themselves, and that one's into
    /// this rank's. If not, the proxies carry their puts.
    pub fn puts_directly(&self, peer: usize) -> bool {
        let (own, other) = (&self.profiles[self.rank], &self.profiles[peer]);
        if peer == self.rank {
            return true;
        }
        let is_shared = self.health.local_rank_of(peer).is_some()
            && own.device.backend == other.device.backend
            && !(own.p2p_disable || other.p2p_disable || self.fell_back());
        // The signal goes through host memory, so a fence must have waited for the data to land.
        let is_ordered = own.device.backend != Backend::Hip
            || own.device.identity == other.device.identity
            || (self.agreement.context.choices.fabric != Fabric::Pcie
                && [own, other].iter().all(|it| it.device.peering == Peering::Coherent));
        is_shared && is_ordered
    }

    pub(super) fn local_peers(&self) -> impl Iterator<Item = usize> {
        let local = self.agreement.context.ranks_on_host().iter().map(|&rank| usize::from(rank));
        local.filter(|&peer| peer != self.rank)
    }

    /// Where kernels see the status page of a local rank.
    pub fn page_of(&self, rank: usize) -> Result<Address> {
        self.health.page_of(rank).map_or(Ok(self.status_page), |page| self.memory.attach_page(page))
    }

    /// Collective. Does what might wait for running kernels, before any can wait for a put.
    pub(super) fn prepare_puts(&self, tree: &mut Tree) -> Result<()> {
        if self.health.signals.shape.slots() == 0 {
            return Ok(());
        }
        let mut needs_proxy = self.network.is_some();
        for peer in self.local_peers() {
            match self.puts_directly(peer) {
                true => _ = self.page_of(peer)?,
                false => needs_proxy = true,
            }
        }
        if needs_proxy {
            self.puts.prepare(&self.memory)?;
        }
        tree.barrier()
    }
}

impl Comm {
    /// The most blocks that copy a put of so many `bytes` into the window of a local `peer`.
    pub fn put_blocks(&self, engine: &Engine, peer: usize, bytes: u64) -> u32 {
        /// With one long share for each compute unit, 256 MiB measured about 2% slower.
        const LONGEST_SHARE: u64 = 256 << 10;
        let is_limited = self.init.settings.max_ctas.or(self.init.config.max_ctas).is_some();
        let gpu = |rank: usize| &engine.profiles[rank].device.identity;
        match () {
            () if !engine.has_streams() => 1,
            // No link bounds a copy within one GPU, and these blocks need not all run at once.
            () if gpu(peer) == gpu(self.rank) && !is_limited => {
                let units = engine.device.info().resident_blocks;
                units * bytes.div_ceil(u64::from(units) * LONGEST_SHARE).max(1) as u32
            }
            () => engine.agreement.blocks,
        }
    }
}

fn greatest_common_divisor(one: usize, other: usize) -> usize {
    if other == 0 { one } else { greatest_common_divisor(other, one % other) }
}
