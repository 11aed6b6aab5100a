//! Topology files: reading them, merging them with sysfs, and writing them.

use super::virtual_machine::{PAIRED, VirtualMachine};
use super::*;

fn paired() -> [(usize, Distance); 8] {
    PAIRED.map(|nic| (nic, Distance::Pix))
}

fn in_cpu(numa: i32, inside: &str) -> String {
    format!("<system version=\"1\">\n<cpu numaid=\"{numa}\">\n{inside}\n</cpu>\n</system>\n")
}

fn distances(topology: &Topology, gpus: &[GpuId], nics: &[Properties]) -> Vec<Distance> {
    gpus.iter().flat_map(|gpu| nics.iter().map(|nic| topology.distance(gpu, nic))).collect()
}

#[test]
fn a_providers_file_gives_each_gpu_its_own_port_on_its_switch() {
    let machine = VirtualMachine::new();
    let topology = machine.with_file(VirtualMachine::provider_file());
    assert_eq!(machine.choices(&topology), paired());
    assert_eq!(topology.choose_nics(&machine.gpus[4..5], &machine.nics), [PAIRED[4]]);
    let unlisted = [0, 4].map(|gpu| topology.distance(&machine.gpus[gpu], &machine.nics[0]));
    assert_eq!(unlisted, [Distance::Phb, Distance::Sys]);
}

#[test]
fn the_default_file_is_read_unless_another_is_named() {
    let machine = VirtualMachine::new();
    assert_eq!(file_warning(&settings_at(machine.root.path())), None);
    put(&machine.root.path().join(file::DEFAULT_PATH), VirtualMachine::provider_file());
    assert_eq!(machine.choices(&machine.without_file()), paired());
    let other = machine.with_file(in_cpu(0, r#"<pci busid="0001:00:00.0"/>"#));
    assert_eq!(machine.choices(&other)[0], (1, Distance::Phb));
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let (machine, plain) = (VirtualMachine::new(), VirtualMachine::provider_file());
    let utf16 = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        format!("\u{feff}{}", plain.replace('\n', "\r\n")),
        format!("<?xml version=\"1.0\"?>\n<!-- <cpu numaid=\"7\"> -->\n{plain}\n\n"),
        plain.replace('"', "'").replace("  ", "\t"),
        plain.replace('\n', ""),
        plain.replace("000a:", "0000000A:").replace("000b:", "000B:"),
        plain.replace("version=\"1\"", "version=\"2\""),
        plain.replace("0000\"/>", "0000\"><gpu dev=\"0\"><xgmi count=\"1\"/></gpu></pci>"),
    ];
    let latin1 = [b"<!-- \xa9 -->", plain.as_bytes()].concat();
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16, latin1]) {
        let shown = String::from_utf8_lossy(&bytes);
        assert_eq!(machine.choices(&machine.with_file(&bytes)), paired(), "{shown}");
    }
}

#[test]
fn a_file_speaks_for_what_is_under_a_switch_that_it_lists() {
    let fixture = Fixture::new(&mi300x());
    let both = r#"<pci busid="ffff:ff:01.0">
        <pci busid="f000:01:00.0"/><pci busid="f000:e1:00.0"/></pci>"#;
    put(&fixture.root.path().join(file::DEFAULT_PATH), in_cpu(1, both));
    let topology = Topology::read_afresh(&settings_at(fixture.root.path()));
    let from_first = [0, 7, 6, 1].map(|it| topology.distance(&fixture.gpus[0], &fixture.nics[it]));
    assert_eq!(from_first, [Distance::Pix, Distance::Pxb, Distance::Phb, Distance::Sys]);
    assert_eq!(topology.place(&fixture.gpus[0]).unwrap().numa, Some(1));
}

#[test]
fn a_file_gives_a_nic_a_place_and_a_speed_by_its_name() {
    let mut machine = VirtualMachine::new();
    let named = |name: &str| Properties { name: name.into(), megabits: 10_000, ..<_>::default() };
    machine.nics = vec![named("eth0"), named("eth1")];
    let file = in_cpu(1, r#"<nic><net name="eth1" speed="100000" port="0"/></nic>"#);
    let choices = machine.choices(&machine.with_file(file));
    assert_eq!([choices[0], choices[4]], [(1, Distance::Sys), (1, Distance::Phb)]);
}

#[test]
fn a_bad_file_is_named_with_its_line_and_not_used() {
    let (machine, good) = (VirtualMachine::new(), VirtualMachine::provider_file());
    let deep = r#"<pci busid="0000:00:00.0">"#.repeat(20_000) + &"</pci>".repeat(20_000);
    for (text, said) in [
        (good.replacen("</pci>", "</pic>", 1), "topo.xml:6: expected 'pci' tag, not 'pic'"),
        (good.replace("</system>\n", ""), "topo.xml:37: the file ends before </system>"),
        (good.replace("numaid=\"1\"", "numaid=1"), "topo.xml:20: "),
        (good.replace("numaid=\"1\"", "numaid=\"one\""), ":20: <cpu> has numaid=\"one\""),
        (good.replace("numaid=\"1\"", ""), ":20: <cpu> has no numaid"),
        (good.replace("0002:00:00.0", "00:00.0"), ":8: <pci> has busid=\"00:00.0\"; write"),
        (good.replace("busid=\"0002", "bus=\"0002"), ":8: <pci> has no busid"),
        (good.replace("cpu", "pci"), ":2: <pci> must be inside a <cpu>"),
        (good.replace("cpu", "CPU"), ":1: <system> lists no device"),
        ("\n<graphs version=\"1\"/>".into(), ":2: <graphs> is not <system>"),
        (String::new(), "topo.xml:1: "),
        (format!("<!DOCTYPE system [<!ENTITY a \"b\">]>{good}"), "DTD"),
        (in_cpu(0, &deep), ":3: <pci> is under more than 16 switches"),
        (good.clone() + &" ".repeat(1 << 20), "topo.xml: it is larger than 1 MiB"),
    ] {
        let settings = machine.settings(text);
        let warning = file_warning(&settings).unwrap_or_default();
        assert!(warning.contains(said), "{warning:?} lacks {said:?}");
        assert_eq!(machine.choices(&Topology::read_afresh(&settings))[0], (1, Distance::Phb));
    }
    for path in ["absent.xml", "sys"].map(|name| machine.root.path().join(name)) {
        let said = format!("cannot read {}", path.display());
        let settings = Settings { topo_file: Some(path), ..Settings::default() };
        assert!(file_warning(&settings).unwrap().contains(&said));
    }
}

#[test]
fn a_dump_reads_back_where_sysfs_shows_nothing() {
    let empty = tempfile::tempdir().unwrap();
    let check = |topology: &Topology, gpus: &[GpuId], nics: &[Properties]| {
        let rename = |(index, nic): (usize, &Properties)| Properties {
            name: format!("<\"{index}&"),
            ..nic.clone()
        };
        let nics: Vec<_> = nics.iter().enumerate().map(rename).collect();
        // One GPU is enough to find the others.
        let dump = topology.to_xml(Backend::Hip, &gpus[..1], &nics);
        put(&empty.path().join(file::DEFAULT_PATH), &dump);
        let back = Topology::read_afresh(&settings_at(empty.path()));
        let unseen = |nic: &Properties| Properties { pci_path: None, ..nic.clone() };
        let unseen: Vec<_> = nics.iter().map(unseen).collect();
        assert_eq!(distances(&back, gpus, &unseen), distances(topology, gpus, &nics), "{dump}");
        assert_eq!(back.to_xml(Backend::Hip, gpus, &unseen), dump);
    };
    for machine in [mi300x(), mi250x(), Machine { switch: (2, 2), ..mi300x() }] {
        let fixture = Fixture::new(&machine);
        check(&fixture.topology, &fixture.gpus, &fixture.nics);
    }
    let machine = VirtualMachine::new();
    check(&machine.without_file(), &machine.gpus, &machine.nics);
    check(&machine.with_file(VirtualMachine::provider_file()), &machine.gpus, &machine.nics);
}

#[test]
fn a_damaged_file_is_read_or_refused_at_a_line_that_it_has() {
    let good = VirtualMachine::provider_file();
    let edit = (0..good.len() - 40, 0..9_usize, "[<>/\"=&:.0-9a-f \n-]{0,3}");
    let (cases, rng_seed) = (300, RngSeed::Fixed(5));
    let seeded =
        ProptestConfig { cases, rng_seed, failure_persistence: None, ..Default::default() };
    proptest!(seeded, |(edits in proptest::collection::vec(edit, 1..4))| {
        let mut text = good.clone();
        edits.iter().for_each(|(at, length, new)| text.replace_range(*at..at + length, new));
        if let Err((line, fault)) = TopologyFile::parse(&text) {
            prop_assert!((1..=text.lines().count() + 1).contains(&line), "{line}: {fault}");
        }
    });
}
