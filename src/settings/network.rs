//! The variables that transports parse themselves, since they also run as plugins of NCCL's.

use std::collections::BTreeMap;

use super::reader::Reader;
use super::text;

/// What a transport may ask for. A final `*` stands for any ending.
const PATTERNS: [&str; 10] = [
    "NCCL_NET",
    "NCCL_NET_PLUGIN",
    "NCCL_SOCKET_*",
    "NCCL_NSOCKS_PERTHREAD",
    "NCCL_CROSS_NIC",
    "NCCL_IB_*",
    "OXCCL_IB_*",
    "RCCL_IB_QPS_PER_P2P",
    "NCCL_DMABUF_ENABLE",
    "RCCL_FORCE_ENABLE_*",
];

/// Those of them that have an effect. A test checks docs/configuration.md against this.
pub(super) const HONOURED: &[&str] = &[
    "NCCL_NET",
    "NCCL_NET_PLUGIN",
    "NCCL_SOCKET_IFNAME",
    "NCCL_SOCKET_FAMILY",
    "NCCL_SOCKET_NTHREADS",
    "NCCL_NSOCKS_PERTHREAD",
    "NCCL_SOCKET_MIN_TASKSIZE",
    "NCCL_SOCKET_RETRY_CNT",
    "NCCL_SOCKET_RETRY_SLEEP_MSEC",
    "NCCL_IB_DISABLE",
    "NCCL_IB_HCA",
    "NCCL_IB_GID_INDEX",
    "NCCL_IB_ROCE_VERSION_NUM",
    "NCCL_IB_ADDR_FAMILY",
    "NCCL_IB_ADDR_RANGE",
    "NCCL_IB_TC",
    "NCCL_IB_FIFO_TC",
    "NCCL_IB_SL",
    "NCCL_IB_PKEY",
    "NCCL_IB_TIMEOUT",
    "NCCL_IB_RETRY_CNT",
    "NCCL_IB_QPS_PER_CONNECTION",
    "RCCL_IB_QPS_PER_P2P",
    "NCCL_IB_SPLIT_DATA_ON_QPS",
    "NCCL_IB_ADAPTIVE_ROUTING",
    "NCCL_IB_AR_THRESHOLD",
    "NCCL_IB_ECE_ENABLE",
    "NCCL_IB_PCI_RELAXED_ORDERING",
    "NCCL_CROSS_NIC",
    "NCCL_IB_SUBNET_PREFIX_LEN",
    "NCCL_IB_MERGE_NICS",
    "OXCCL_IB_RAILS",
    "OXCCL_IB_PATIENCE",
    "NCCL_DMABUF_ENABLE",
    "RCCL_FORCE_ENABLE_GDRDMA",
];

/// Their text, from the environment and the files, without blanks or quotes around it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Variables(BTreeMap<String, String>);

impl Variables {
    pub(super) fn read(reader: &mut Reader) -> Self {
        let sources = reader.sources;
        let mut values = BTreeMap::new();
        for (name, entry) in sources.iter().filter(|(name, _)| text::matches_any(&PATTERNS, name)) {
            if HONOURED.contains(&name) {
                reader.note_applied(name, entry);
            }
            values.insert(name.into(), text::decode(&entry.value));
        }
        Self(values)
    }

    /// Sets a variable unless the user has, and says whether it did. NCCL takes -1 for unset.
    pub(super) fn add(&mut self, name: &str, value: &str) -> bool {
        let is_unset = self.0.get(name).is_none_or(|old| old == "-1");
        if is_unset {
            self.0.insert(name.into(), value.into());
        }
        is_unset
    }

    /// `None` for a variable that is unset or empty.
    pub(crate) fn get(&self, name: &str) -> Option<String> {
        self.0.get(name).cloned()
    }
}
