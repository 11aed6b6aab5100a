#[path = "../../tests/verbs/fake_host.rs"]
mod fake_host;

use std::fs;

use oxccl_net::Level;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use self::fake_host::{NO_GID, Sysfs, TestHost};
use super::*;

fn settings(variables: &str) -> Settings {
    Settings::read(&*TestHost::new(variables))
}

fn chosen(sysfs: &Sysfs, variables: &str) -> Vec<Result<u16, String>> {
    let settings = settings(variables);
    let choose = |port: &SysfsPort| {
        Ok(gid::choose(&port.source_gids(), admit(port, &settings)?, &settings.gid)?.index)
    };
    ports(sysfs.root()).iter().map(choose).collect()
}

fn failure_to_open(sysfs: &Sysfs, host: &std::sync::Arc<TestHost>) -> String {
    crate::open(host.clone(), sysfs.root()).err().unwrap().message
}

#[test]
fn each_port_gets_its_own_gid_and_a_wrong_index_lists_the_choices() {
    let sysfs = Sysfs::new();
    for (device, usable) in [("mlx5_0", 5), ("mlx5_1", 7)] {
        sysfs.add(device, "Ethernet");
        (0..12).for_each(|index| sysfs.set_gid(device, index, NO_GID, 2));
        sysfs.set_gid(device, 1, "fe80::1", 2);
        sysfs.set_gid(device, usable - 1, "::ffff:192.0.2.1", 1);
        sysfs.set_gid(device, usable, "::ffff:192.0.2.1", 2);
    }
    assert_eq!(chosen(&sysfs, ""), [Ok(5), Ok(7)]);
    assert_eq!(chosen(&sysfs, "NCCL_IB_GID_INDEX=-1 NCCL_IB_ROCE_VERSION_NUM=1"), [Ok(4), Ok(6)]);
    let forced = chosen(&sysfs, "NCCL_IB_GID_INDEX=5");
    assert_eq!(forced[0], Ok(5));
    let why = forced[1].as_ref().unwrap_err();
    assert!(why.contains("NCCL_IB_GID_INDEX=5") && why.contains("7 (192.0.2.1, RoCE v2)"), "{why}");
}

#[test]
fn a_routable_gid_beats_a_link_local_one_of_any_family() {
    let sysfs = Sysfs::new();
    sysfs.add("bnxt_re0", "Ethernet");
    for (index, address) in (0..).zip(["fe80::1", "fe80::1", "fd00::1", "fd00::1"]) {
        sysfs.set_gid("bnxt_re0", index, address, 1 + index as u8 % 2);
    }
    assert_eq!(chosen(&sysfs, ""), [Ok(3)]);
    sysfs.set_gid("bnxt_re0", 4, "::ffff:169.254.0.1", 2);
    assert_eq!(chosen(&sysfs, ""), [Ok(3)]);
    sysfs.set_gid("bnxt_re0", 5, "::ffff:192.0.2.1", 2);
    sysfs.set_gid("bnxt_re0", 200, "::ffff:198.51.100.9", 2);
    assert_eq!(chosen(&sysfs, ""), [Ok(5)]);
    assert_eq!(chosen(&sysfs, "NCCL_IB_ADDR_FAMILY=AF_INET6"), [Ok(3)]);
    assert_eq!(chosen(&sysfs, "NCCL_IB_ADDR_RANGE=198.51.100.8/29"), [Ok(200)]);
    assert_eq!(chosen(&sysfs, "NCCL_IB_ADDR_RANGE=fd00::/8"), [Ok(3)]);
    assert!(chosen(&sysfs, "NCCL_IB_ADDR_RANGE=198.51.100.0/29")[0].is_err());
}

#[test]
fn infiniband_takes_its_first_gid_whatever_is_set_for_roce() {
    let sysfs = Sysfs::new();
    sysfs.add("mlx5_0", "InfiniBand");
    sysfs.set_gid("mlx5_0", 0, "fe80::c42:a103:65:ac02", 1);
    sysfs.set_gid("mlx5_0", 3, "fe80::", 1);
    assert_eq!(chosen(&sysfs, "NCCL_IB_GID_INDEX=3 NCCL_IB_ADDR_RANGE=192.0.2.0/24"), [Ok(0)]);
}

#[test]
fn ports_are_named_as_in_nccl() {
    let all = [("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_11", 1), ("mlx4_0", 1)];
    for (value, admitted) in [
        ("", "1111"),
        ("mlx5_1", "1110"),
        ("=mlx5_1", "1100"),
        ("^mlx5_1", "0001"),
        ("^=mlx5_1", "0011"),
        ("mlx5_1:2,mlx4", "0101"),
        ("=mlx5_1:1:0:3,,mlx5_11", "1010"),
        ("mlx5_1:one", "1111"),
    ] {
        let filter = settings(&format!("NCCL_IB_HCA={value}")).ports;
        let digits = all.map(|(device, port)| u8::from(filter.admits(device, port)).to_string());
        assert_eq!(digits.concat(), admitted, "{value}");
    }
}

#[test]
fn bad_values_are_warned_of_and_ignored() {
    let bad = "NCCL_IB_HCA=a:b NCCL_IB_TIMEOUT=32 NCCL_IB_SL=x NCCL_IB_ADDR_RANGE=192.0.2.0/33 \
               NCCL_IB_ADDR_FAMILY=4 OXCCL_IB_RAILS=0";
    let host = TestHost::new(&format!("{bad} NCCL_IB_TC=0x6a NCCL_IB_PKEY=010"));
    let read = Settings::read(&*host);
    assert_eq!((read.timeout, read.service_level, read.rails), (20, 0, 2));
    assert_eq!(
        (read.traffic_class, read.credit_traffic_class, read.partition_index),
        (106, 106, 8)
    );
    let warnings = host.said(Level::Warning);
    assert_eq!(warnings.lines().count(), 6);
    assert!(bad.split_whitespace().all(|word| warnings.contains(word)), "{warnings}");
}

#[test]
fn opening_says_why_each_port_is_of_no_use() {
    let sysfs = Sysfs::new();
    assert!(failure_to_open(&sysfs, &TestHost::new("")).contains("no RDMA device"));
    for device in ["down", "iwarp", "unlisted", "unwanted"] {
        sysfs.add_roce(device, "192.0.2.1");
    }
    sysfs.add("bare", "Ethernet");
    sysfs.set("down", "ports/1/state", "1: DOWN");
    sysfs.set("iwarp", "node_type", "4: RNIC");
    let host = TestHost::new("NCCL_IB_HCA=^unwanted,mispelt");
    let why = failure_to_open(&sysfs, &host);
    for words in ["GID table is empty", "it is DOWN", "net plugin", "libibverbs", "NCCL_IB_HCA"] {
        assert!(why.contains(words), "{why}");
    }
    assert!(host.said(Level::Warning).contains("NCCL_IB_HCA names mispelt, but"));
    for on in ["NCCL_IB_DISABLE=1", "NCCL_IB_DISABLE=true"] {
        assert_eq!(failure_to_open(&sysfs, &TestHost::new(on)), "NCCL_IB_DISABLE=1");
    }
}

#[test]
fn the_nearest_port_of_the_same_kind_is_preferred() {
    let sysfs = Sysfs::new();
    let devices = [("a", "0/1"), ("b", "0/2"), ("c", "0/3"), ("d", "1/1"), ("e", "0/4")];
    for (device, place) in devices {
        sysfs.add(device, if device == "b" { "InfiniBand" } else { "Ethernet" });
        sysfs.plug(device, place);
    }
    sysfs.set("c", "ports/1/rate", "2.5 Gb/sec (1X SDR)");
    let found = ports(sysfs.root());
    let found: Vec<_> = found.iter().collect();
    assert_eq!(found[2].megabits, Some(2500));
    assert_eq!(preference(&found, 0), [0, 4, 3, 2, 1]);
}

#[test]
fn only_the_functions_of_one_device_are_on_one_card() {
    let sysfs = Sysfs::new();
    ["a", "b", "c", "d", "e"].iter().for_each(|device| sysfs.add(device, "Ethernet"));
    for (device, place) in [("a", "0000:3b:00.0"), ("b", "0000:3b:00.1"), ("c", "0000:3b:01.0")] {
        sysfs.plug(device, &format!("pci0000:00/{place}"));
    }
    let found = ports(sysfs.root());
    let siblings = [(0, 1), (0, 2), (3, 4)].map(|(a, b)| are_on_one_card(&found[a], &found[b]));
    assert_eq!(siblings, [true, false, false]);
}

#[test]
fn a_subnet_is_as_wide_as_its_interface_says() {
    let prefix = |address: &str, bits| gid::prefix(address.parse().unwrap(), bits);
    assert_eq!(prefix("::ffff:127.0.0.1", None), 96 + 8);
    assert_eq!(prefix("::ffff:127.0.0.1", Some(31)), 96 + 31);
    assert_eq!(
        [prefix("::ffff:203.0.113.9", None), prefix("2001:db8::9", Some(31))],
        [96 + 24, 64]
    );
}

/// RCCL 2.21.5 ran off the end of its list of `memory_peers` folders on such a machine.
#[test]
fn nixos_with_no_peer_memory_folder_and_no_kernel_configuration() {
    let sysfs = Sysfs::new();
    sysfs.add_roce("rocep65s0", "192.0.2.1");
    sysfs.write("sys/module/amdgpu/refcnt", "1");
    sysfs.write("proc/kallsyms", "0 T ib_register_client\t[ib_core]");
    let settings = settings("NCCL_DMABUF_ENABLE=1");
    assert_eq!(chosen(&sysfs, ""), [Ok(3)]);
    let peers = gpu_direct::peer_memory(sysfs.root(), &settings);
    let found = gpu_direct::conclude(&peers, &settings, || Ok("taken".into()));
    assert!(found.dma_buf && !found.peer_memory);
    assert!(found.reason.contains("taken") && found.reason.contains("no peer memory client"));
}

#[test]
fn each_sign_of_peer_memory_is_found() {
    for (file, content) in [
        ("sys/kernel/mm/memory_peers/amdkfd/version", "1.0"),
        ("sys/kernel/memory_peers/amdkfd/version", "1.0"),
        ("sys/memory_peers/nv_mem/version", "1.0"),
        ("sys/module/nvidia_peermem/version", "550"),
        ("proc/kallsyms", "0 t a\n0 T ib_register_peer_memory_client\t[ib_uverbs]"),
    ] {
        let sysfs = Sysfs::new();
        sysfs.write("sys/module/amdgpu/refcnt", "1");
        let found = |variables| gpu_direct::peer_memory(sysfs.root(), &settings(variables)).is_ok();
        assert!(!found("") && found("RCCL_FORCE_ENABLE_GDRDMA=1"));
        sysfs.write(file, content);
        assert!(found("") && !found("RCCL_FORCE_ENABLE_GDRDMA=0"), "{file}");
    }
}

/// The first three are those without which a port is of no use.
const FILES: [&str; 7] = [
    "ports/1/state",
    "ports/1/link_layer",
    "ports/1/gids/0",
    "ports/1/gid_attrs/types/0",
    "ports/1/rate",
    "node_guid",
    "node_type",
];

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 8,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 20,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_device_is_dropped_and_damage_stays_with_its_own(
        count in prop_oneof![Just(0usize), Just(300), 0..=300usize],
        damage in prop::collection::vec((0..300usize, 0..FILES.len(), 0..5), 0..100),
    ) {
        let sysfs = Sysfs::new();
        let names: Vec<_> = (0..count).map(|index| format!("mlx5_{index}")).collect();
        for name in &names {
            sysfs.add(name, "Ethernet");
            sysfs.set_gid(name, 0, "::ffff:192.0.2.1", 2);
        }
        let mut usable = vec![true; count];
        for (index, file, kind) in damage.into_iter().filter(|damage| damage.0 < count) {
            let path = sysfs.device(&names[index]).join(FILES[file]);
            let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir(&path));
            match kind {
                0 => Ok(()),
                1 => fs::write(path, ""),
                2 => fs::File::create(path).and_then(|file| file.set_len(1 << 36)),
                3 => fs::write(path, b"4: \xff\xfe Gb/sec"),
                _ => fs::create_dir(path),
            }.unwrap();
            usable[index] &= file >= 3;
        }
        let expected: Vec<_> = names.iter().map(|name| format!("{name}:1")).collect();
        prop_assert_eq!(crate::rdma_ports(sysfs.root()), expected);
        prop_assert_eq!(chosen(&sysfs, "").iter().map(Result::is_ok).collect::<Vec<_>>(), usable);
    }
}
