//! Registering buffers and windows with a communicator.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::communicator::Comm;
use super::engine::Engine;
use super::host_call::HostCall;
use crate::device::Stream;
use crate::error::{Error, Result};
use crate::health::PeerNeed;
use crate::kernel_abi::Address;
use crate::log;
use crate::mem::registry::{self, CallBuffers, RegisteredBuffers};
use crate::mem::{LsaTeam, RegCache, Window, WindowFlags, WindowRequest, reaper};

impl Comm {
    /// Not collective, though it gives the peers a second to map the buffer. Any buffer gets a
    /// handle, but only a shareable one spares calls their staging.
    pub fn register(&self, buffer: Address, bytes: u64) -> Result<Address> {
        // No address has these bits, so no window has such a handle.
        static NEXT: AtomicU64 = AtomicU64::new(0x0cc2 << 48);
        let (range, handle) = (range_of(buffer, bytes)?, NEXT.fetch_add(1, Relaxed));
        let network = self.working_engine().ok().and_then(|engine| engine.network.as_ref());
        let (registration, for_network) = match network {
            Some(network) => (None, self.unless_staged(buffer, network.register(&range))),
            None => (self.with_reg_cache(buffer, |cache| cache.register(&range)), None),
        };
        let add = || registry::add(self.identity(), handle, range, None, registration, for_network);
        // A closed communicator has forgotten its handles, and must not get another.
        let _ = self.while_open(add);
        Ok(handle)
    }

    /// The registrations of a call's buffers: the application's, or else those that a capture on
    /// `stream` makes. An eager call makes none, since nothing would say when they should end.
    pub fn registered(
        &self,
        engine: &Engine,
        buffers: &CallBuffers,
        stream: Stream,
    ) -> Option<RegisteredBuffers> {
        RegisteredBuffers::find(self.identity(), buffers, &*engine.device).or_else(|| {
            // The launch asks again, and reports any error.
            engine.device.streams()?.capture(stream).ok()??;
            let cache = engine.reg_cache().ok().filter(|cache| cache.serves_graphs())?;
            Some(RegisteredBuffers::capture(cache, buffers, |at, why| self.log_staged(at, why)))
        })
    }

    fn with_reg_cache<'a, T>(
        &'a self,
        buffer: Address,
        work: impl FnOnce(&'a RegCache) -> Result<T>,
    ) -> Option<T> {
        let outcome = self.working_engine().and_then(|engine| work(engine.reg_cache()?));
        self.unless_staged(buffer, outcome)
    }

    /// Gives nothing, and logs why, if calls on `buffer` stay staged.
    fn unless_staged<T>(&self, buffer: Address, outcome: Result<T>) -> Option<T> {
        outcome.inspect_err(|reason| self.log_staged(buffer, reason)).ok()
    }

    fn log_staged(&self, buffer: Address, reason: &Error) {
        log::info!(Reg, "rank {}: calls on {buffer:#x} stay staged: {reason}", self.rank);
    }

    /// Waits for nothing. Calls that were made before it, and their graphs, still work. It takes
    /// NULL, and a window too, since PyTorch passes those here before it aborts.
    pub fn deregister(&self, handle: Address) -> Result<()> {
        if handle != 0 && !registry::remove(self.identity(), handle) {
            return Err(Error::argument(format!(
                "{handle:#x} is not a live registration of this communicator"
            )));
        }
        Ok(())
    }

    /// Collective. If some rank's buffer cannot be shared, every rank says why and gets no window.
    pub fn register_window(
        self: &Arc<Self>,
        buffer: Address,
        bytes: u64,
        flags: WindowFlags,
        publish: impl FnOnce(Address) + Send + 'static,
    ) -> Result<HostCall> {
        self.working_engine()?;
        let range = range_of(buffer, bytes)?;
        Ok(HostCall::new(self, false, move |comm, number| {
            let (call, engine) = ((number?, "a window's registration"), comm.engine()?);
            let opened = comm.meet_all(call, PeerNeed::Working, |tree| {
                let is_local = engine.network.is_none();
                let reg_cache = is_local.then(|| comm.with_reg_cache(buffer, Ok)).flatten();
                let needs_peers =
                    reg_cache.is_some() || engine.local_peers().any(|it| engine.puts_directly(it));
                let request = engine.window_request(&range, flags);
                let request = WindowRequest { reg_cache, needs_peers, ..request };
                let opened = engine.windows.open(tree, request, |error| comm.blame(error))?;
                if opened.is_ok() {
                    engine.prepare_puts(tree)?;
                }
                Ok(opened)
            })?;
            match opened {
                Ok((window, registration)) => comm.while_open(|| {
                    let handle = window.handle;
                    registry::add(comm.identity(), handle, range, Some(window), registration, None);
                    publish(handle);
                    comm.dev_comms.note_windows(comm.identity())
                })??,
                Err(reason) => log::warning!(
                    "no window: {reason}; allocate every rank's buffer with ncclMemAlloc"
                ),
            }
            Ok(())
        }))
    }

    /// Local, and waits only where there is GIN: the reaper unmaps later. It takes NULL.
    pub fn deregister_window(&self, handle: Address) -> Result<()> {
        // Held until kernels can no longer find it.
        let window = (handle != 0).then(|| self.window(handle)).transpose()?;
        self.await_gin(None);
        self.deregister(handle)?;
        self.dev_comms.note_windows(self.identity())?;
        drop(window);
        reaper::free_backlog(false);
        Ok(())
    }

    pub fn window_buffer(&self, handle: Address) -> Result<Address> {
        self.window(handle).map(|window| window.buffer)
    }

    pub fn window(&self, handle: Address) -> Result<Arc<Window>> {
        let own = registry::window(handle).filter(|(_, comm)| *comm == self.identity());
        own.map(|(window, _)| window).ok_or_else(|| unknown_window(handle))
    }
}

/// Where this rank sees byte `offset` of the buffer of `rank` in a window, or 0 if it does not.
pub fn peer_address(handle: Address, offset: u64, rank: i64) -> Result<Address> {
    let (window, _) = registry::window(handle).ok_or_else(|| unknown_window(handle))?;
    window.peer_address(offset, rank)
}

/// The same for a rank by its number in the LSA team.
pub fn lsa_address(handle: Address, offset: u64, member: i64) -> Result<Address> {
    let (window, _) = registry::window(handle).ok_or_else(|| unknown_window(handle))?;
    let LsaTeam { first, size } = window.team;
    if !(0..size as i64).contains(&member) {
        let last = size - 1;
        return Err(Error::argument(format!("LSA rank {member} is out of range; use 0 to {last}")));
    }
    window.peer_address(offset, first as i64 + member)
}

fn unknown_window(handle: Address) -> Error {
    Error::argument(format!("{handle:#x} is not a live window of this communicator"))
}

fn range_of(buffer: Address, bytes: u64) -> Result<Range<Address>> {
    let end = buffer.checked_add(bytes).filter(|_| buffer != 0 && bytes != 0);
    end.map(|end| buffer..end).ok_or_else(|| {
        Error::argument(format!("{bytes} bytes at {buffer:#x} are no buffer; pass a real one"))
    })
}
