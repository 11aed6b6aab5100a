//! What all connections of the transport share.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock, Weak};

use oxccl_net::{Error, ErrorKind, Host, Result};
use rustix_futex_sync::{Mutex, MutexGuard};

use crate::connection::Pollers;
use crate::interfaces::Interfaces;
use crate::listener::Listener;
use crate::settings::Settings;
use crate::sys;

/// A peer's network namespace, and its first address.
pub type Destination = (u64, IpAddr);

pub struct Context {
    pub host: Arc<dyn Host>,
    pub settings: Settings,
    pub interfaces: Interfaces,
    /// What reached each peer last time, so that a dead end is paid for once.
    pub known_addresses: Mutex<HashMap<Destination, SocketAddr>>,
    /// Set once a slow peer has been warned of.
    pub stuck: OnceLock<()>,
    shared: Mutex<Shared>,
}

/// Weak, so that descriptors and threads go with their last user.
#[derive(Default)]
struct Shared {
    process: u32,
    listener: Weak<Listener>,
    pollers: Weak<Pollers>,
}

impl Context {
    pub fn new(host: Arc<dyn Host>, settings: Settings, interfaces: Interfaces) -> Self {
        let (known_addresses, stuck, shared) = Default::default();
        Self { host, settings, interfaces, known_addresses, stuck, shared }
    }

    fn shared(&self) -> MutexGuard<'_, Shared> {
        let (mut shared, process) = (self.shared.lock(), std::process::id());
        // What a forked child inherits is dead, or its parent's.
        if shared.process != process {
            *shared = Shared { process, ..Shared::default() };
        }
        shared
    }

    pub fn listener(&self) -> Arc<Listener> {
        let mut shared = self.shared();
        let listener = shared.listener.upgrade().unwrap_or_default();
        shared.listener = Arc::downgrade(&listener);
        listener
    }

    pub fn pollers(&self) -> Result<Arc<Pollers>> {
        let mut shared = self.shared();
        let fresh = || Pollers::new(self.settings, self.host.clone()).map(Arc::new);
        let pollers = shared.pollers.upgrade().map_or_else(fresh, Ok).map_err(|error| {
            let message = format!("cannot begin a TCP connection: {}", sys::explain(&error));
            Error::new(ErrorKind::System, message)
        })?;
        shared.pollers = Arc::downgrade(&pollers);
        Ok(pollers)
    }
}
