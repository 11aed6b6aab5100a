//! Settings in jobs of several processes.

use std::ffi::{CStr, CString, c_int, c_void};
use std::time::Duration;
use std::{env, fs, ptr, thread};

use super::child::{Child, Output};
use super::{ncclCommDestroy, ncclGetLastError, ncclGetUniqueId};

#[repr(C)]
#[derive(Clone, Copy)]
struct Id([u64; 16]);

unsafe extern "C" {
    fn ncclCommInitRankConfig(
        comm: *mut *mut c_void,
        ranks: c_int,
        id: Id,
        rank: c_int,
        config: *const c_void,
    ) -> c_int;
    fn ncclAllReduce(
        input: *const c_int,
        output: *mut c_int,
        count: usize,
        data_type: c_int,
        operator: c_int,
        comm: *mut c_void,
        stream: *mut c_void,
    ) -> c_int;
}

const INT32: c_int = 2;
const NET_NAME_AT: usize = 32;
/// The offsets of some fields of `ncclConfig_t`, by the header of NCCL 2.32.
const FIELDS: [(&str, usize); 5] = [
    ("cgaClusterSize", 20),
    ("splitShare", 40),
    ("trafficClass", 44),
    ("nChannelsPerNetPeer", 72),
    ("nvlsHostMode", 112),
];

fn number(name: &str) -> Option<c_int> {
    Some(env::var(name).ok()?.parse().unwrap())
}

/// Takes each field from the variable of its name.
fn config() -> [u8; 120] {
    let mut config = [0; 120];
    let mut put = |at: usize, bytes: &[u8]| config[at..at + bytes.len()].copy_from_slice(bytes);
    (16..116).step_by(4).for_each(|at| put(at, &c_int::MIN.to_ne_bytes()));
    put(0, &120_usize.to_ne_bytes());
    put(8, &[0xcafe_beef_u32, 23200].map(u32::to_ne_bytes).concat());
    let name = env::var("netName").map(|name| CString::new(name).unwrap().into_raw());
    put(NET_NAME_AT, &name.map_or(0, |name| name as usize).to_ne_bytes());
    put(48, &[0; 8]);
    for (name, at) in FIELDS {
        number(name).into_iter().for_each(|value| put(at, &value.to_ne_bytes()));
    }
    config
}

/// Through a file, which `maker` writes.
fn share_id(rank: c_int, maker: c_int) -> Id {
    let (mut id, name) = ([0; 16], format!("id-{maker}"));
    if rank == maker {
        assert_eq!(ncclGetUniqueId(&mut id), 0);
        fs::write("new-id", id.map(u64::to_ne_bytes).concat()).unwrap();
        fs::rename("new-id", &name).unwrap();
    }
    let read = |_| fs::read(&name).inspect_err(|_| thread::sleep(Duration::from_millis(10))).ok();
    let bytes = (0..6000).find_map(read).expect("no id came");
    Id(std::array::from_fn(|word| u64::from_ne_bytes(bytes.as_chunks().0[word])))
}

/// Sums on two communicators, whose ids come from ranks 0 and 1. Prints the sums, or the error.
pub fn rank() {
    let (rank, ranks) = (number("TEST_RANK").unwrap(), number("TEST_RANKS").unwrap());
    for maker in 0..2 {
        let (mut comm, id, config, mut sum) = (ptr::null_mut(), share_id(rank, maker), config(), 0);
        // SAFETY: the pointers are valid for the calls, and the handle is destroyed once.
        unsafe {
            let code = ncclCommInitRankConfig(&mut comm, ranks, id, rank, config.as_ptr().cast());
            if code != 0 {
                let cause = CStr::from_ptr(ncclGetLastError(ptr::null_mut()));
                return println!("refused with {code}: {cause:?}");
            }
            assert_eq!(ncclAllReduce(&(rank + 1), &mut sum, 1, INT32, 0, comm, ptr::null_mut()), 0);
            assert_eq!(ncclCommDestroy(comm), 0);
        }
        println!("the sum is {sum}");
    }
}

type Variables<'a> = &'a [(&'a str, &'a str)];

/// Three ranks on a host each. All have `common`, and the last has `last` too.
fn run(child: &Child, common: Variables, last: Variables) -> [Output; 3] {
    let test = thread::current().name().unwrap().to_owned();
    (0..2).for_each(|maker| drop(fs::remove_file(child.home.path().join(format!("id-{maker}")))));
    thread::scope(|scope| {
        let start = |rank| {
            let own = [("TEST_RANK", rank), ("TEST_RANKS", "3"), ("NCCL_HOSTID", rank)];
            let variables = [&own[..], common, if rank == "2" { last } else { &[] }].concat();
            let builder = thread::Builder::new().name(test.clone());
            builder.spawn_scoped(scope, move || child.run(&variables)).unwrap()
        };
        ["0", "1", "2"].map(start).map(|rank| rank.join().unwrap())
    })
}

#[track_caller]
fn assert_sums(outputs: &[Output; 3]) {
    for Output { stdout, stderr, .. } in outputs {
        assert_eq!(stdout.matches("the sum is 6").count(), 2, "{stdout}{stderr}");
    }
}

fn count(outputs: &[Output; 3], text: &str) -> [usize; 3] {
    outputs.each_ref().map(|output| output.stderr.matches(text).count())
}

#[test]
fn a_job_names_each_ignored_setting_once() {
    let child = Child::new(rank);
    child.write("topo.xml", "<system>\n<cpu numaid=\"0\">\n<pci/></cpu></system>");
    let common = [
        ("NCCL_NTHREADS", "64"),
        ("NCCL_MIN_CTAS", "0"),
        ("NCCL_TOPO_FILE", "topo.xml"),
        ("NCCL_IB_TIMEOUT", "99"),
        ("NCCL_SOCKET_FAMILY", "AF_X25"),
        ("NCCL_SOCKET_IFNAME", "lo,misspelt"),
        ("cgaClusterSize", "0"),
        ("splitShare", "1"),
        ("trafficClass", "106"),
        ("nvlsHostMode", "1"),
    ];
    let last = [("NCCL_ODD_ONE", "1"), ("nChannelsPerNetPeer", "2"), ("NCCL_IB_SL", "high")];
    let outputs = run(&child, &common, &last);
    assert_sums(&outputs);
    for (text, counts) in [
        ("NCCL_NTHREADS", [1, 0, 0]),
        ("NCCL_MIN_CTAS=0", [1, 0, 0]),
        ("topo.xml:3: <pci> has no busid", [1, 0, 0]),
        ("config.splitShare", [1, 0, 0]),
        ("config.nvlsHostMode", [1, 0, 0]),
        ("config.trafficClass (the Socket network", [1, 0, 0]),
        ("NCCL_IB_TIMEOUT=99 is ignored", [1, 0, 0]),
        ("NCCL_SOCKET_FAMILY=AF_X25 is ignored", [1, 0, 0]),
        ("\"misspelt\" matches no usable interface", [1, 0, 0]),
        ("NCCL_IB_SL=high is ignored", [0, 0, 1]),
        ("cgaClusterSize", [0, 0, 0]),
        ("NCCL_ODD_ONE", [0, 0, 1]),
        ("config.nChannelsPerNetPeer", [0, 0, 1]),
    ] {
        assert_eq!(count(&outputs, text), counts, "{text}");
    }
}

#[test]
fn net_name_chooses_the_network_unless_the_variable_does() {
    let child = Child::new(rank);
    let no_rdma = ("OXCCL_SYSFS_ROOT", child.home.path().to_str().unwrap());
    for chosen in [&[("netName", "Socket")][..], &[("netName", "IB"), ("NCCL_NET", "Socket")]] {
        let outputs = run(&child, &[chosen, &[no_rdma]].concat(), &[]);
        assert_sums(&outputs);
        assert_eq!(count(&outputs, "WARN"), [0; 3]);
    }
    for Output { stdout, .. } in run(&child, &[("netName", "IB"), no_rdma], &[]) {
        let said = "config.netName acts as NCCL_NET: NCCL_NET=IB cannot be used";
        assert!(stdout.starts_with("refused with") && stdout.contains(said), "{stdout}");
    }
}

#[test]
fn rank_0_dumps_the_topology_that_it_uses() {
    let child = Child::new(rank);
    let file = r#"<system><cpu numaid="5"><nic><net name="lo"/></nic></cpu></system>"#;
    child.write("topo.xml", file);
    let common = [("NCCL_TOPO_FILE", "topo.xml"), ("NCCL_TOPO_DUMP_FILE", "dump.xml")];
    assert_sums(&run(&child, &common, &[("NCCL_TOPO_DUMP_FILE", "other.xml")]));
    let dump = child.read("dump.xml");
    assert!(dump.contains("<cpu numaid=\"5\">\n    <nic>\n      <net name=\"lo\""), "{dump}");
    assert!(!child.home.path().join("other.xml").exists());

    let again = [("NCCL_TOPO_FILE", "dump.xml"), ("NCCL_TOPO_DUMP_FILE", "absent/dump.xml")];
    let outputs = run(&child, &again, &[]);
    assert_sums(&outputs);
    assert_eq!(count(&outputs, "WARN"), [1, 0, 0]);
    assert_eq!(count(&outputs, "cannot write NCCL_TOPO_DUMP_FILE=absent/dump.xml"), [1, 0, 0]);
}
