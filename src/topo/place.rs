//! Where devices sit, whether sysfs or a topology file says so, and how far apart they are.

/// The order keeps NUMA nodes together, and switches within them.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciPlace {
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
    pub(super) fn between(a: Option<&PciPlace>, b: Option<&PciPlace>) -> Self {
        let (Some(a), Some(b)) = (a, b) else { return Self::Sys };
        // A file may give the made-up switches of two nodes one bus id.
        let are_apart = a.numa.zip(b.numa).is_some_and(|(a, b)| a != b);
        let top = a.switches.first().filter(|_| !are_apart);
        match top.is_some() && top == b.switches.first() {
            true if a.switches == b.switches => Self::Pix,
            true => Self::Pxb,
            false if a.numa == b.numa => Self::Phb,
            false => Self::Sys,
        }
    }
}
