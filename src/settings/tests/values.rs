//! The grammar of each variable, and what is said about bad and unused ones.

use proptest::prelude::*;

use super::*;
use crate::error::ErrorKind;
use crate::log::{Level, Subsystem, Subsystems};

fn with(name: &str, value: &str) -> Settings {
    read(&[(name, value)]).clean()
}

#[test]
fn nothing_set_gives_the_defaults() {
    assert_eq!(read(&[]).log, log::LogConfig::default());
    assert_eq!(read(&[("PATH", "/bin"), ("NCCL_BUFFSIZE", " ")]).clean(), Settings::default());
    let Settings { stall_warning, host_timeout, timeout, sysfs_root, .. } = Settings::default();
    assert_eq!((stall_warning.as_secs(), host_timeout.as_secs(), timeout), (60, 60, None));
    assert_eq!(sysfs_root, PathBuf::from("/"));
}

#[test]
fn records_go_to_a_folder_of_the_users_own_among_the_temporary_files() {
    let own = format!("oxccl-{}", rustix::process::geteuid().as_raw());
    for (temporary, parent) in [("", "/tmp"), ("relative", "/tmp"), ("/scratch", "/scratch")] {
        assert_eq!(with("TMPDIR", temporary).record_dir, Some(PathBuf::from(parent).join(&own)));
    }
}

#[test]
fn gpudirect_distances_have_nccls_old_numbers() {
    let level = |value| with("NCCL_NET_GDR_LEVEL", value).gdr_level.unwrap();
    assert_eq!(["loc", "PIX", "PXB", "PHB", "SYS"].map(level), [0, 1, 2, 3, 4]);
    assert_eq!(["0", "1", "2", "3", "4", "5", "1000"].map(level), [0, 1, 2, 3, 4, 4, 4]);
}

#[test]
fn transports_get_their_variables_as_text_from_files_too() {
    let machine = Machine::new();
    machine.write("etc/nccl.conf", "NCCL_IB_HCA=^=mlx5_0:1\nNCCL_NET=IB\nNCCL_IB_SL=1\n");
    let environment = [("NCCL_NET", "'Socket'"), ("NCCL_IB_SL", ""), ("NCCL_HOSTID", "a")];
    let network = machine.read(&environment).clean().network;
    let values = ["NCCL_IB_HCA", "NCCL_NET", "NCCL_IB_SL", "NCCL_HOSTID"].map(|n| network.get(n));
    assert_eq!(values, [Some("^=mlx5_0:1".into()), Some("Socket".into()), None, None]);
}

#[test]
fn algorithm_lists_follow_nccl() {
    for (list, expected) in [
        ("ring", [[true, false, false]; 2]),
        ("^NVLS,NVLSTree,PAT", [[true; 3]; 2]),
        ("Tree,CollnetDirect,CollnetChain", [[false, true, false]; 2]),
        ("^Ring;allreduce:Ring,Mesh", [[true, false, true], [false, true, true]]),
    ] {
        let algorithms = with("NCCL_ALGO", list).algorithms;
        let allowed = ["allreduce", "broadcast"].map(|function| {
            [AlgoChoice::Ring, AlgoChoice::Tree, AlgoChoice::Mesh]
                .map(|a| algorithms.allows(function, a))
        });
        assert_eq!(allowed, expected, "{list}");
    }
}

#[test]
fn the_ignored_settings_are_listed_with_their_reasons() {
    let mut sources = Sources::default();
    sources.add_lines("f", b"NCCL_MIN_CTAS=0\nNCCL_IB_HCA=a\nNCCL_PXN_C2C=1\nNCCL_MAX_CTAS=4");
    let lines = ignored_in(&sources);
    let [passed_over, unused] = &lines[..] else { panic!("{lines:?}") };
    assert!(passed_over.starts_with("NCCL_MIN_CTAS (f:1) is ignored: 0 is not valid"), "{lines:?}");
    let reason = "the built-in transports have no such setting";
    assert_eq!(*unused, format!("NCCL_PXN_C2C (f:3) is ignored: {reason}"));
}

#[test]
fn bytes_parse_as_a_file() {
    assert_eq!(Settings::parse_file(b"\xff=\nNCCL_MAX_CTAS=4").unwrap().max_ctas, Some(4));
    assert!(Settings::parse_file(b"NCCL_MAX_CTAS=four").is_err());
}

#[test]
fn each_variable_reaches_its_field() {
    let (base, millis) = (Settings::default, Duration::from_millis);
    let longest = millis(10u64.pow(12));
    for (name, value, expected) in [
        ("OXCCL_BACKEND", "Host", Settings { backend: Some(Backend::Host), ..base() }),
        ("NCCL_P2P_DISABLE", "1", Settings { p2p_disable: true, ..base() }),
        ("NCCL_CUMEM_ENABLE", "1", Settings { virtual_memory: true, ..base() }),
        ("NCCL_GRAPH_REGISTER", "0", Settings { graph_register: false, ..base() }),
        ("NCCL_LOCAL_REGISTER", "0", Settings { local_register: false, ..base() }),
        ("NCCL_P2P_DISABLE", "Off", base()),
        ("NCCL_P2P_LEVEL", "loc", Settings { p2p_disable: true, ..base() }),
        ("NCCL_P2P_LEVEL", "0", Settings { p2p_disable: true, ..base() }),
        ("NCCL_P2P_LEVEL", "SYS", base()),
        ("NCCL_P2P_LEVEL", "5", base()),
        ("NCCL_SHM_DISABLE", "true", Settings { shm_disable: true, ..base() }),
        ("NCCL_HOSTID", "Node A", Settings { host_id: Some("Node A".into()), ..base() }),
        ("NCCL_MIN_CTAS", "010", Settings { min_ctas: Some(8), ..base() }),
        ("NCCL_MAX_CTAS", &"9".repeat(60), Settings { max_ctas: Some(u32::MAX), ..base() }),
        ("NCCL_BUFFSIZE", " \"0x100000\"\r", Settings { buffsize: Some(1 << 20), ..base() }),
        ("NCCL_COMM_BLOCKING", "0", Settings { comm_blocking: Some(false), ..base() }),
        ("NCCL_COMM_ID", "[::1]:7", Settings { comm_id: Some("[::1]:7".into()), ..base() }),
        ("OXCCL_REPRODUCIBLE", "1", Settings { reproducible: true, ..base() }),
        ("OXCCL_TIMEOUT", "0.25", Settings { timeout: Some(millis(250)), ..base() }),
        ("OXCCL_TIMEOUT", &"9".repeat(400), Settings { timeout: Some(longest), ..base() }),
        ("OXCCL_STALL_WARNING", "010", Settings { stall_warning: millis(10_000), ..base() }),
        ("OXCCL_HOST_TIMEOUT", ".5", Settings { host_timeout: millis(500), ..base() }),
        ("OXCCL_ON_ERROR", "Exit", Settings { error_grace: Some(Duration::ZERO), ..base() }),
        ("OXCCL_ON_ERROR", "return", Settings { error_grace: None, ..base() }),
        ("OXCCL_ON_ERROR", "grace", base()),
        ("OXCCL_ERROR_GRACE", "600", base()),
        ("OXCCL_ERROR_GRACE", "5", Settings { error_grace: Some(millis(5000)), ..base() }),
        ("OXCCL_RECORD_DIR", "/r", Settings { record_dir: Some("/r".into()), ..base() }),
        ("OXCCL_RECORD_DIR", "None", Settings { record_dir: None, ..base() }),
        ("OXCCL_SYSFS_ROOT", "/s", Settings { sysfs_root: "/s".into(), ..base() }),
        ("OXCCL_HOST_THREADS", "64", Settings { host_threads: Some(64), ..base() }),
        ("OXCCL_HOST_SEED", "7", Settings { host_seed: 7, ..base() }),
        ("OXCCL_FIRST_SEQUENCE", "0xffffffffffffffff", Settings { first_sequence: !0, ..base() }),
    ] {
        assert_eq!(with(name, value), expected, "{name}={value}");
    }
}

#[test]
fn the_tighter_bound_on_blocks_applies_and_the_upper_one_wins() {
    let bounds = |values: [&str; 4]| {
        let names = ["NCCL_MIN_CTAS", "NCCL_MIN_NCHANNELS", "NCCL_MAX_CTAS", "NCCL_MAX_NCHANNELS"];
        let settings = read(&names.into_iter().zip(values).collect::<Vec<_>>()).clean();
        (settings.min_ctas.unwrap(), settings.max_ctas.unwrap())
    };
    assert_eq!(bounds(["2", "4", "16", "8"]), (4, 8));
    assert_eq!(bounds(["4", "2", "8", "16"]), (4, 8));
    assert_eq!(bounds(["", "112", "8", ""]), (8, 8));
}

#[test]
fn bad_values_fail_with_name_value_origin_and_what_is_allowed() {
    for (name, value, allowed) in [
        ("OXCCL_BACKEND", "rocm", "one of hip, cuda, host"),
        ("OXCCL_HOST_THREADS", "0", "from 1 to 64"),
        ("OXCCL_HOST_THREADS", "65", "from 1 to 64"),
        ("OXCCL_HOST_SEED", "-1", "from 0 to 18446744073709551615"),
        ("OXCCL_FIRST_SEQUENCE", "18446744073709551616", "from 0 to"),
        ("NCCL_BUFFSIZE", "4M", "an integer"),
        ("NCCL_BUFFSIZE", "0x", "an integer"),
        ("NCCL_BUFFSIZE", "0x+4", "an integer"),
        ("NCCL_MAX_CTAS", "08", "an integer"),
        ("NCCL_P2P_DISABLE", "maybe", "0 or 1"),
        ("OXCCL_TIMEOUT", "0", "seconds, 0.001 or more"),
        ("OXCCL_TIMEOUT", "inf", "seconds"),
        ("OXCCL_HOST_TIMEOUT", "60s", "seconds"),
        ("OXCCL_STALL_WARNING", "-1", "seconds"),
        ("OXCCL_ON_ERROR", "abort", "one of grace, return, exit"),
        ("NCCL_ALGO", "Rings", "Ring, Tree, Mesh"),
        ("NCCL_PROTO", "LL64", "LL, LL128, Simple"),
        ("NCCL_PROTO", "allreduce:LL;Simple", "FUNCTION:LIST"),
        ("NCCL_PROTO", "all_reduce:LL", "allreduce, broadcast"),
        ("NCCL_PROTO", "allreduce:", "FUNCTION:LIST"),
    ] {
        let error = read(&[(name, value)]).settings.unwrap_err();
        let message = error.to_string();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(message.starts_with(&format!("{name}={value} (set by environment)")), "{message}");
        assert!(message.contains(allowed), "{message}");
    }
}

#[test]
fn one_error_names_every_bad_value_in_one_short_line() {
    let long = "x\n".repeat(5000);
    let error = read(&[("NCCL_BUFFSIZE", &long), ("OXCCL_BACKEND", "gpu")]).settings.unwrap_err();
    let message = error.to_string();
    assert!(message.contains(r"NCCL_BUFFSIZE=x\nx\n") && message.contains("OXCCL_BACKEND=gpu"));
    assert!(message.len() < 1000 && !message.contains('\n'), "{message}");
}

#[test]
fn values_that_nccl_shrugs_off_warn_and_leave_the_default() {
    for (name, value, said) in [
        ("NCCL_DEBUG", "1", "allowed: one of NONE"),
        ("NCCL_DEBUG_SUBSYS", "everything", "allowed: a comma list of INIT"),
        ("NCCL_MIN_CTAS", "0", "1 or more"),
        ("NCCL_BUFFSIZE", "-2", "1 or more"),
        ("NCCL_COMM_BLOCKING", "2", "0 or 1"),
        ("NCCL_P2P_LEVEL", "far", "one of LOC"),
        ("NCCL_P2P_LEVEL", "NVL", "has no effect"),
        ("NCCL_PROTO", "LL128", "(LL, Simple) for any collective"),
        ("NCCL_PROTO", "^LL128;allreduce:LL128", "(LL, Simple) for allreduce;"),
        ("NCCL_PROTO", "^LL,Simple", "allowing them all"),
        ("NCCL_ALGO", "NVLS", "(Ring, Tree, Mesh) for any collective"),
        ("NCCL_NET_GDR_LEVEL", "-1", "one of LOC"),
    ] {
        let Outcome { settings, log, warnings, .. } = read(&[(name, value)]);
        assert_eq!((settings, log), (Ok(Settings::default()), log::LogConfig::default()));
        let [warning] = &warnings[..] else { panic!("{name}={value}: {warnings:?}") };
        assert!(warning.starts_with(&format!("{name}={value} ")), "{warning}");
        assert!(warning.contains(said), "{warning}");
    }
}

#[test]
fn protocol_lists_follow_nccl() {
    const LL: [bool; 2] = [true, false];
    const SIMPLE: [bool; 2] = [false, true];
    const BOTH: [bool; 2] = [true, true];
    for (list, expected) in [
        ("simple", [SIMPLE, SIMPLE, SIMPLE]),
        ("^LL128", [BOTH, BOTH, BOTH]),
        ("LL,LL128,", [LL, LL, LL]),
        ("LL,Simple;allreduce:^LL", [SIMPLE, BOTH, BOTH]),
        (";AllReduce:LL", [LL, BOTH, BOTH]),
        (" ^ LL ; reduce : Simple ; Reduce:LL;", [SIMPLE, LL, SIMPLE]),
    ] {
        let protocols = with("NCCL_PROTO", list).protocols;
        let allowed = ["allreduce", "reduce", "sendrecv"].map(|function| {
            [ProtoChoice::Ll, ProtoChoice::Simple].map(|p| protocols.allows(function, p))
        });
        assert_eq!(allowed, expected, "{list}");
    }
}

#[test]
fn debug_settings_follow_nccl() {
    let level = |value| read(&[("NCCL_DEBUG", value)]).log.level;
    let levels = ["none", "Version", "WARN", "info", "TRACE"].map(level);
    assert_eq!(levels, [Level::None, Level::Version, Level::Warn, Level::Info, Level::Info]);

    let two = Subsystem::Coll | Subsystem::P2p;
    for (list, expected, warnings) in [
        ("coll, P2P,", two, 0),
        ("^COLL,P2P", !two, 0),
        ("ALL", Subsystems::ALL, 0),
        ("NVLS", Subsystems::EMPTY, 0),
        ("COLL,GRPAH,P2P", two, 1),
    ] {
        let Outcome { log, warnings: said, .. } = read(&[("NCCL_DEBUG_SUBSYS", list)]);
        assert_eq!((log.subsystems, said.len()), (expected, warnings), "{list}");
    }
}

#[test]
fn bytes_that_are_not_utf8_survive() {
    let with = |name: &str, value: &[u8]| {
        Machine::new().read_bytes([(name.as_bytes(), value)].into_iter())
    };
    let path = with("NCCL_DEBUG_FILE", b"/caf\xe9.log").log.file.unwrap();
    assert_eq!(path.as_os_str().as_bytes(), b"/caf\xe9.log");
    assert_ne!(with("NCCL_HOSTID", b"\xfe").clean(), with("NCCL_HOSTID", b"\xff").clean());
}

#[test]
fn variables_without_effect_are_named_with_the_reason() {
    for (name, reason) in [
        ("NCCL_IB_USE_INLINE", "the built-in transports have no such setting"),
        ("NCCL_SOCKET_IFNAM", "did you mean NCCL_SOCKET_IFNAME?"),
        ("RCCL_MSCCL_ENABLE", "no such setting here"),
        ("NCCL_NVB_DISABLE", "no such setting here"),
        ("OXCCL_FROBNICATE", "no such setting here"),
        ("OXCCL_BAKCEND", "did you mean OXCCL_BACKEND?"),
        ("OXCCL_HOSTTHREAD", "did you mean OXCCL_HOST_THREADS?"),
        ("OXCCL_DEBUG", "did you mean NCCL_DEBUG?"),
        ("NCCL_BUFSIZE", "did you mean NCCL_BUFFSIZE?"),
        ("nccl_debug", "did you mean NCCL_DEBUG?"),
    ] {
        let expected = format!("set, but without effect in oxccl: {name} ({reason})");
        assert_eq!(read(&[(name, "1")]).unused, Some(expected));
    }
    let others = [("NCCL_VERSION", "2"), ("TORCH_NCCL_BLOCKING_WAIT", "1"), ("NCCL_NTHREADS", "")];
    assert_eq!(read(&others).unused, None);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn integers_read_the_same_in_every_base(n: u64) {
        for text in [format!("{n}"), format!("+{n}"), format!("{n:#x}"), format!("0X{n:X}"), format!("0{n:o}")] {
            prop_assert_eq!(with("OXCCL_FIRST_SEQUENCE", &text).first_sequence, n);
        }
    }

    #[test]
    fn any_value_gives_usable_settings_or_an_error_that_names_it(
        name in prop::sample::select(table::NAMES),
        value in prop_oneof![
            any::<Vec<u8>>(),
            "([-+^;:,\"' 0-9x]|LL|LL128|Simple|reduce|ALL){0,8}".prop_map(String::into_bytes),
        ],
    ) {
        match Machine::new().read_bytes([(name.as_bytes(), &value[..])].into_iter()).settings {
            Ok(Settings { protocols, min_ctas, max_ctas, .. }) => {
                let allowed = |protocol| protocols.allows("reduce", protocol);
                prop_assert!(allowed(ProtoChoice::Ll) || allowed(ProtoChoice::Simple));
                prop_assert!(min_ctas != Some(0) && max_ctas != Some(0));
            }
            Err(error) => prop_assert!(error.to_string().starts_with(name)),
        }
    }
}

#[test]
fn a_configs_traffic_class_stands_in_for_the_variables_that_are_unset() {
    let classes = |environment, class| {
        let mut settings = read(environment).clean();
        settings.add_config(None, Some(class));
        ["NCCL_IB_TC", "NCCL_IB_SL"].map(|name| settings.network.get(name).unwrap_or_default())
    };
    assert_eq!(classes(&[], 3), ["3", "3"]);
    assert_eq!(classes(&[], 106), ["106", ""]);
    assert_eq!(classes(&[("NCCL_IB_TC", "41"), ("NCCL_IB_SL", "-1")], 3), ["41", "3"]);
}
