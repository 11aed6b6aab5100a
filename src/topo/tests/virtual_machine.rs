//! A cloud machine whose PCI tree is flat: each device is alone in its domain.

use std::os::unix::fs::symlink;

use tempfile::TempDir;

use super::*;

/// The GPUs' domains. Four GPUs and four ports are on each of two NUMA nodes.
const GPU_DOMAINS: [usize; 8] = [1, 2, 3, 8, 9, 10, 11, 12];
/// The port that shares a switch with each GPU. The order on the bus does not give it away.
pub const PAIRED: [usize; 8] = [3, 4, 1, 2, 8, 7, 6, 5];

pub struct VirtualMachine {
    pub root: TempDir,
    pub gpus: Vec<GpuId>,
    /// Management Ethernet on node 0, and then eight InfiniBand ports.
    pub nics: Vec<Properties>,
}

impl VirtualMachine {
    pub fn new() -> Self {
        let mut machine = Self { root: tempfile::tempdir().unwrap(), gpus: vec![], nics: vec![] };
        machine.add_port("mlx5_an0", "0000:00:02.0", 0, "Ethernet", 100_000);
        for (index, domain) in GPU_DOMAINS.into_iter().enumerate() {
            let bus = format!("{domain:04x}:00:00.0");
            let folder = machine.add_device(&bus, index / 4);
            let driver = machine.root.path().join("sys/bus/pci/drivers/amdgpu");
            put(&driver.join(&bus), "");
            symlink(driver, folder.join("driver")).unwrap();
            machine.gpus.push(GpuId { bus: Some(bus) });
            let (name, bus) = (format!("mlx5_ib{index}"), format!("010{}:00:00.0", index + 1));
            machine.add_port(&name, &bus, index / 4, "InfiniBand", 400_000);
        }
        machine
    }

    fn add_device(&self, bus: &str, numa: usize) -> PathBuf {
        let sys = self.root.path().join("sys");
        let folder = sys.join(format!("devices/VMBUS:00/pci{}/{bus}", &bus[..7]));
        put(&folder.join("numa_node"), format!("{numa}\n"));
        fs::create_dir_all(sys.join("bus/pci/devices")).unwrap();
        symlink(&folder, sys.join("bus/pci/devices").join(bus)).unwrap();
        folder
    }

    pub fn add_port(&mut self, name: &str, bus: &str, numa: usize, layer: &str, megabits: u32) {
        let file = format!("sys/class/infiniband/{name}/ports/1/link_layer");
        put(&self.root.path().join(file), format!("{layer}\n"));
        let nic = nic_at(self.add_device(bus, numa));
        self.nics.push(Properties { name: name.into(), port: 1, megabits, ..nic });
    }

    /// Puts each GPU and its port under a made-up switch.
    pub fn provider_file() -> String {
        let switch = |gpu: usize| {
            let (domain, port) = (GPU_DOMAINS[gpu], PAIRED[gpu]);
            format!(
                r#"    <pci busid="ffff:ff:{gpu}0.0" class="0x060400" link_width="16">
      <pci busid="{domain:04x}:00:00.0" class="0x120000"/>
      <pci busid="010{port}:00:00.0" class="0x020700"/>
    </pci>
"#
            )
        };
        let cpu = |node: usize| {
            let switches: String = (4 * node..4 * node + 4).map(switch).collect();
            format!("  <cpu numaid=\"{node}\" arch=\"x86_64\">\n{switches}  </cpu>\n")
        };
        format!("<system version=\"1\">\n{}{}</system>\n", cpu(0), cpu(1))
    }

    pub fn settings(&self, file: impl AsRef<[u8]>) -> Settings {
        let path = self.root.path().join("topo.xml");
        put(&path, file);
        Settings { topo_file: Some(path), ..settings_at(self.root.path()) }
    }

    pub fn without_file(&self) -> Topology {
        Topology::read_afresh(&settings_at(self.root.path()))
    }

    pub fn with_file(&self, file: impl AsRef<[u8]>) -> Topology {
        let settings = self.settings(file);
        assert_eq!(file_warning(&settings), None);
        Topology::read_afresh(&settings)
    }

    /// Each GPU's NIC, and its distance.
    pub fn choices(&self, topology: &Topology) -> Vec<(usize, Distance)> {
        let chosen = topology.choose_nics(&self.gpus, &self.nics).into_iter().zip(&self.gpus);
        chosen.map(|(nic, gpu)| (nic, topology.distance(gpu, &self.nics[nic]))).collect()
    }
}
