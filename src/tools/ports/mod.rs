//! One host's end of the tests between two ports, for `oxccl doctor` under a launcher.

mod endpoint;
mod inventory;
mod messages;
mod tcp;
mod tester;

use serde::{Deserialize, Serialize};

pub use self::endpoint::{PairTiming, PortHandle};
pub use self::inventory::{PortInfo, TransportPorts};
pub use self::tester::{PairOrder, PortTester};
use crate::os;
use crate::settings::Settings;

/// Equal for processes that the library would take for local to each other.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HostKey {
    machine: u64,
    network: u64,
    /// `NCCL_HOSTID`.
    pub id: Option<String>,
}

impl HostKey {
    pub fn own() -> Self {
        let id = Settings::read().ok().and_then(|settings| settings.host_id.clone());
        Self { machine: os::host_identity(), network: os::network_identity(), id }
    }
}
