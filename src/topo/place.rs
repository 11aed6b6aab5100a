//! Where devices sit, whether sysfs or a topology file says so, and how far apart they are.

/// The order keeps NUMA nodes together, and switches within them.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub numa: Option<u32>,
    /// The PCI switches from the CPU down, by the bus ids of their upstream ports.
    pub switches: Vec<String>,
    /// `None` for a NIC that is no PCI device.
    pub bus: Option<String>,
}

/// What lies between two devices, by the names and numbers that `NCCL_NET_GDR_LEVEL` uses.
#[derive(Clone, Copy, Debug, derive_more::Display, PartialEq, Eq, PartialOrd, Ord)]
#[display(rename_all = "UPPERCASE")]
pub enum Distance {
    /// One switch.
    Pix = 1,
    /// Several switches.
    Pxb,
    /// A CPU.
    Phb,
    /// The link between NUMA nodes, or nobody knows.
    Sys,
}

impl Distance {
    pub(super) fn between(a: Option<&Place>, b: Option<&Place>) -> Self {
        match (a, b) {
            (Some(a), Some(b)) if a.numa == b.numa => {
                if a.switches.is_empty() || a.switches.first() != b.switches.first() {
                    Self::Phb
                } else if a.switches == b.switches {
                    Self::Pix
                } else {
                    Self::Pxb
                }
            }
            _ => Self::Sys,
        }
    }
}
