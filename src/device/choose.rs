//! Picks the back end.

use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::gpu::{self, Absent};
use super::{Runtime, host};
use crate::error::Result;
use crate::log;
use crate::os::PerProcess;
use crate::settings::{Backend, Settings};

/// The GPU runtimes that were tried, with the outcome.
type Tried = Vec<(Backend, Result<Arc<dyn Runtime>, Absent>)>;

static TRIED: PerProcess<Mutex<Tried>> = PerProcess::new();

fn load(backend: Backend, settings: &Settings) -> Result<Arc<dyn Runtime>, Absent> {
    let mut tried = TRIED.get().lock();
    if let Some((_, outcome)) = tried.iter().find(|entry| entry.0 == backend) {
        return outcome.clone();
    }
    let outcome = gpu::load(backend, settings);
    if let Err(absent) = &outcome {
        log::info!(Init, "no {backend} back end: {}", absent.error);
    }
    tried.push((backend, outcome.clone()));
    outcome
}

/// The forced back end; else the GPU runtime that the process has loaded; else HIP, CUDA, host.
pub fn runtime(settings: &Settings) -> Result<Arc<dyn Runtime>> {
    let runtime = match settings.backend {
        Some(Backend::Host) => host::runtime(settings),
        Some(forced) => load(forced, settings)
            .map_err(|absent| absent.error.within(format!("OXCCL_BACKEND={forced}")))?,
        None => best_gpu(settings)?.unwrap_or_else(|| host::runtime(settings)),
    };
    log::banner(runtime.backend());
    Ok(runtime)
}

/// Why each GPU runtime that was tried cannot be used.
pub fn absences() -> Vec<String> {
    let cause = |(backend, outcome): &(Backend, Result<_, Absent>)| {
        Some(format!("{backend}: {}", outcome.as_ref().err()?.error))
    };
    TRIED.get().lock().iter().filter_map(cause).collect()
}

fn best_gpu(settings: &Settings) -> Result<Option<Arc<dyn Runtime>>> {
    let mut candidates = [Backend::Hip, Backend::Cuda];
    candidates.sort_by_key(|&backend| !gpu::is_loaded(backend));
    for backend in candidates {
        match load(backend, settings) {
            Ok(runtime) => return Ok(Some(runtime)),
            // The program's buffers are on that GPU, so another back end would crash on them.
            Err(absent) if absent.broken => return Err(absent.error),
            Err(_) => {}
        }
    }
    Ok(None)
}
