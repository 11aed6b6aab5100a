//! Keeps a failed attempt under `torchrun` from ending the next one, with which it shares the
//! agent's store. See docs/pytorch.md.

mod store;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, io};

use self::store::Store;
use crate::control::BootstrapId;
use crate::{log, settings};

/// PyTorch sets this key when a collective fails, and never deletes it. A worker that finds it
/// writes a dump and is then ended.
const DUMP_SIGNAL: &[u8] = b"/exception_dump";

/// The host and port of the agent's store, if this process runs under an agent that shares it.
fn agent_store() -> Option<(String, u16)> {
    env::var("TORCHELASTIC_USE_AGENT_STORE").ok().filter(|shared| shared == "True")?;
    Some((env::var("MASTER_ADDR").ok()?, env::var("MASTER_PORT").ok()?.parse().ok()?))
}

/// Call this from `ncclGetVersion`. PyTorch asks for the version when it makes its first process
/// group, before it starts to watch for the signal; a worker's children, which only load the
/// library, never ask.
///
/// The restart count cannot tell us to skip this: each host has its own, and a change of
/// membership does not raise it.
pub fn delete_stale_dump_signal() {
    static WAS_TRIED: AtomicBool = AtomicBool::new(false);
    let Some((host, port)) = agent_store() else { return };
    // By a later call, the signal may be this attempt's own.
    if WAS_TRIED.swap(true, Relaxed) {
        return;
    }
    settings::reread_debug();
    match Store::connect(&host, port).and_then(|mut store| store.delete(DUMP_SIGNAL)) {
        Ok(false) => {}
        Ok(true) => {
            log::info!(Init, "deleted an earlier attempt's dump signal from torchrun's store")
        }
        Err(cause) => log::warning!(
            "cannot use torchrun's store at {host}:{port} ({cause}); if an earlier attempt left \
             its dump signal there, PyTorch will end this one"
        ),
    }
}

/// Call this on one rank, once all have joined. The next attempt passes its id under the same key,
/// and a rank that came early would read this one and never meet the others.
pub fn delete_used_id(id: BootstrapId) {
    // Listing the keys is too much to ask of a large job's store for nothing.
    if env::var("TORCHELASTIC_MAX_RESTARTS").is_ok_and(|most| most == "0") {
        return;
    }
    let (Some((host, port)), Ok(id)) = (agent_store(), id.to_bytes()) else { return };
    let deleted = Store::connect(&host, port).and_then(|mut store| delete_value(&mut store, &id));
    if let Err(cause) = deleted {
        log::info!(Init, "the unique id stays in torchrun's store at {host}:{port}: {cause}");
    }
}

fn delete_value(store: &mut Store, value: &[u8]) -> io::Result<()> {
    // The keys of PyTorch's GPU back ends, also on ROCm. The program's own may hold much data.
    const PART: &[u8] = b"/cuda/";
    let mut keys = store.keys()?;
    keys.retain(|key| key.windows(PART.len()).any(|part| part == PART));
    for (key, found) in keys.iter().zip(store.values(&keys)?) {
        if found == value {
            store.delete(key)?;
        }
    }
    Ok(())
}
