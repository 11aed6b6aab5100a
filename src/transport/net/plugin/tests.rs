//! Pipes over the C test plugin, which aborts on any call that breaks the interface.

#[allow(dead_code)]
#[path = "../../../../tests/plugins/kit.rs"]
mod kit;

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use kit::{Kit, VERSIONS};
use oxccl_net::Net;

use super::probe::connect_to_self;
use super::{NetBuffer, Pipe, Unusable, loader, threads, try_registration};
use crate::error::{ErrorKind, Result};
use crate::os::{Library, Mapping, SharedFile};
use crate::transport::net::affinity::Affinity;

const SLOTS: usize = 12;
/// More than a Unix socket holds, so that messages move in parts.
const SLOT: usize = 300_000;
/// Buffers begin in the middle of a page of their mapping.
const START: usize = 4096 + 64;

fn load(file: &str) -> Result<Arc<dyn Net>, Unusable> {
    loader::start(loader::find(file).map_err(Unusable::Failed)?.unwrap())
}

fn refusal(file: &str) -> String {
    match load(file) {
        Err(Unusable::Failed(why)) => why,
        _ => panic!("{file} was not refused"),
    }
}

fn counter(file: &str, name: &str) -> i32 {
    // SAFETY: the test plugin's counters are atomic ints.
    unsafe { Library::open(&[file]).unwrap().symbol::<&AtomicI32>(name) }.unwrap().load(Relaxed)
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Host,
    Gpu,
    DmaBuf,
}

fn memory(kind: Kind) -> (Arc<Mapping>, NetBuffer) {
    let bytes = SLOTS * SLOT;
    let file = SharedFile::new("test", (START + bytes) as u64).unwrap();
    let mapping = Arc::new(file.map(0, (START + bytes) as u64).unwrap());
    for (index, word) in mapping.words()[..START / 4].iter().enumerate() {
        word.store(index as u64, Relaxed);
    }
    let address = (mapping.start().addr() + START) as u64;
    let buffer = match kind {
        Kind::Host => NetBuffer::host(mapping.clone(), START, bytes),
        Kind::Gpu => NetBuffer::gpu(mapping.clone(), address, bytes, None),
        Kind::DmaBuf => {
            NetBuffer::gpu(mapping.clone(), address, bytes, Some((file.0, START as u64)))
        }
    };
    (mapping, buffer)
}

fn pipes(net: &dyn Net, kind: Kind) -> Result<[(Pipe, Arc<Mapping>); 2]> {
    let [sender, receiver] = connect_to_self(net, 1)?.map(|end| {
        let (mapping, buffer) = memory(kind);
        Pipe::new(end, buffer).map(|pipe| (pipe, mapping))
    });
    Ok([sender?, receiver?])
}

/// Sends messages of seeded lengths, with as many in flight as the pipes take, and checks each.
fn traffic(net: &dyn Net, kind: Kind) -> Result<()> {
    let [(mut sender, source), (mut receiver, sink)] = pipes(net, kind)?;
    let mut random = fastrand::Rng::with_seed(1);
    let lengths: Vec<_> = (0..30).map(|n| 8 * random.usize(..=[0, 9, SLOT / 8][n % 3])).collect();
    let offset = |message: usize| message % SLOTS * SLOT;
    let words =
        |message: usize| (0..lengths[message] / 8).map(move |n| (START + offset(message)) / 8 + n);
    let pattern = |message: usize, word: usize| (message << 32 | word) as u64;
    let (mut posted, mut sent, mut receiving, mut received, mut deepest) = (0, 0, 0, 0, 0);
    let mut turns = 0..10_000;
    while received < lengths.len() || sent < lengths.len() {
        turns.next().expect("the pipes have stalled");
        while posted < lengths.len() && sender.in_flight() < 8 {
            words(posted).for_each(|w| source.words()[w].store(pattern(posted, w), Relaxed));
            if !sender.post(offset(posted), lengths[posted])? {
                break;
            }
            posted += 1;
        }
        while receiving < lengths.len() && receiver.post(offset(receiving), SLOT)? {
            receiving += 1;
        }
        deepest = deepest.max(receiver.in_flight());
        if let Some(bytes) = sender.poll()? {
            assert_eq!(bytes, lengths[sent]);
            sent += 1;
        }
        if let Some(bytes) = receiver.poll()? {
            assert_eq!(bytes, lengths[received]);
            let right = |w: usize| sink.words()[w].load(Relaxed) == pattern(received, w);
            assert!(words(received).all(right), "message {received} in {kind:?} memory is wrong");
            received += 1;
        }
    }
    assert_eq!((deepest, sender.in_flight(), receiver.in_flight()), (8, 0, 0));
    Ok(())
}

#[test]
fn every_version_describes_its_devices_and_carries_data() {
    let kit = Kit::new();
    for version in VERSIONS {
        for options in ["gpu", "gpu+retry"] {
            let file = kit.plugin(version, options);
            assert_eq!(loader::find(&file).unwrap().unwrap().version, version);
            let net = load(&file).ok().unwrap();
            let [first, second] = net.devices() else { panic!("not two devices") };
            assert_eq!((net.name(), &*first.name, &first.pci_path), ("Test", "test0", &None));
            assert_eq!((second.guid, second.port, second.megabits), (0x1122334455667701, 3, 25000));
            assert!(second.pci_path.as_ref().unwrap().ends_with("0000:00:07.0"));
            assert!(second.gpu_direct.peer_memory && second.gpu_direct.dma_buf);
            for kind in [Kind::Host, Kind::Gpu, Kind::DmaBuf] {
                traffic(&*net, kind).unwrap();
            }
            assert_eq!(counter(&file, "open_objects"), 0);
            // The plugin aborts on a second init.
            assert!(Arc::ptr_eq(&net, &load(&file).ok().unwrap()));
        }
    }
}

#[test]
fn a_failure_in_any_member_is_named_and_leaks_nothing() {
    let kit = Kit::new();
    let members = "init@1 devices@1 getProperties@2 listen@1 connect@1 accept@1 \
        closeListen@1 regMr@1 regMr@2 regMrDmaBuf@2 isend@9 irecv@9 iflush@3 test@40 irecvConsumed@5";
    for (version, fault) in VERSIONS.flat_map(|v| members.split(' ').map(move |fault| (v, fault))) {
        let member = fault.split('@').next().unwrap();
        if (version, member) == (6, "irecvConsumed") {
            continue;
        }
        let file = kit.plugin(version, &format!("gpu+retry+fail={fault}"));
        let kind = if member == "regMrDmaBuf" { Kind::DmaBuf } else { Kind::Gpu };
        let message = match load(&file) {
            Ok(net) => traffic(&*net, kind).expect_err(fault).to_string(),
            Err(_) => refusal(&file),
        };
        let cause = format!("injected into {member} at 99.5% of {version}");
        assert_eq!(
            message,
            format!("net plugin Test: {member} failed with ncclSystemError: {cause}")
        );
        assert_eq!(counter(&file, "open_objects"), 0, "{file}");
    }
    for fault in ["deregMr", "closeSend", "closeRecv"] {
        let file = kit.plugin(12, &format!("fail={fault}@1"));
        traffic(&*load(&file).ok().unwrap(), Kind::Host).unwrap();
        assert_eq!(counter(&file, "open_objects"), 0, "{file}");
    }
}

#[test]
fn absurd_plugins_are_refused_with_the_reason() {
    let kit = Kit::new();
    let cases = [
        (6, "absurd=many", "it reports 2147483647 devices"),
        (6, "absurd=negative", "it reports -1 devices"),
        (6, "absurd=name", "device 0 has no name"),
        (6, "absurd=memory", "cannot reach host memory"),
        (6, "absurd=speed", "a speed of -2147483648 Mbit/s"),
        (6, "absurd=comms", "maxComms 0"),
        (6, "absurd=recvs", "maxRecvs -4"),
        (7, "absurd=offload", "netDeviceType 1"),
        (9, "absurd=limit", "maxP2pBytes 0"),
        (6, "null=isend", "it has no isend"),
        (6, "null=name", "its table has no name"),
    ];
    for (since, options, reason) in cases {
        for version in since..=*VERSIONS.end() {
            let why = refusal(&kit.plugin(version, options));
            assert!(why.contains(reason), "v{version} {options}: {why}");
        }
    }
    assert!(matches!(load(&kit.plugin(8, "empty")), Err(Unusable::Absent(_))));
    let liar = load(&kit.plugin(8, "absurd=length")).ok().unwrap();
    let error = traffic(&*liar, Kind::Host).unwrap_err().to_string();
    assert!(error.ends_with("it reports 300001 bytes in a receive of 300000"), "{error}");
    let small = load(&kit.plugin(9, "small")).ok().unwrap();
    let error = traffic(&*small, Kind::Host).unwrap_err().to_string();
    assert!(error.contains("exceeds its limit of 64"), "{error}");
}

#[test]
fn only_a_missing_file_counts_as_absent() {
    let kit = Kit::new();
    assert!(loader::find("libnccl-net-no-such.so").unwrap().is_none());
    assert!(loader::find("/no/such/plugin.so").unwrap().is_none());
    assert!(refusal("libm.so.6").contains("exports none of ncclNetPlugin_v6"));
    let needed = kit.plugin(6, "needed");
    let needy = kit.compile("plugin.c", 7, &["-shared", "-fPIC", "-Wl,--no-as-needed", &needed]);
    std::fs::remove_file(&needed).unwrap();
    assert!(refusal(needy.to_str().unwrap()).starts_with(&needed));
}

#[test]
fn a_plugin_cannot_pass_for_a_built_in_transport() {
    assert_eq!(load(&Kit::new().plugin(6, "impostor")).ok().unwrap().name(), "Socket-plugin");
}

#[test]
fn optional_members_may_be_null() {
    let kit = Kit::new();
    let net = load(&kit.plugin(11, "gpu+null=regMrDmaBuf+null=iflush+null=finalize")).ok().unwrap();
    assert!(!net.devices()[0].gpu_direct.dma_buf);
    let error = try_registration(&*net, 0, memory(Kind::DmaBuf).1).err().unwrap();
    assert!(error.to_string().ends_with("it has no regMrDmaBuf"), "{error}");
    let [(mut sender, _), (mut receiver, _)] = pipes(&*net, Kind::Gpu).unwrap();
    assert!(receiver.post(0, 8).unwrap() && sender.post(0, 8).unwrap());
    assert_eq!((sender.poll(), receiver.poll()), (Ok(Some(8)), Ok(Some(8))));
}

#[test]
fn connect_and_accept_may_wait_for_each_other() {
    let kit = Kit::new();
    let file = kit.plugin(6, "block");
    traffic(&*threads::wrap(load(&file).ok().unwrap(), Affinity::default()), Kind::Host).unwrap();
    assert_eq!(counter(&file, "open_objects"), 0);
}

#[test]
fn each_communicator_listens_on_one_thread_of_its_own() {
    let kit = Kit::new();
    let file = kit.plugin(12, "plain");
    let nets = [(); 2].map(|()| threads::wrap(load(&file).ok().unwrap(), Affinity::default()));
    nets.iter().cycle().take(6).for_each(|net| drop(net.listen(0).unwrap()));
    assert_eq!(counter(&file, "listening_threads"), 2);
}

#[test]
fn anp_is_given_a_channel_for_each_connection() {
    let kit = Kit::new();
    let file = kit.plugin(10, "anp+retry");
    let net = load(&file).ok().unwrap();
    (0..3).for_each(|_| drop(connect_to_self(&*net, 0).unwrap()));
    assert_eq!(counter(&file, "channels_seen"), 0b111);
}

#[test]
fn a_trial_registration_gives_its_reason() {
    let kit = Kit::new();
    let trial = |options| {
        let file = kit.plugin(8, options);
        let outcome =
            try_registration(&*load(&file).ok().unwrap(), 1, memory(Kind::Gpu).1).map(drop);
        assert_eq!(counter(&file, "open_objects"), 0);
        outcome.map_err(|error| error.to_string())
    };
    assert_eq!(trial("gpu"), Ok(()));
    let why = trial("plain").unwrap_err();
    assert!(why.starts_with("test1 refused") && why.ends_with("cannot reach a GPU"), "{why}");
    assert!(trial("gpu+fail=regMr@2").unwrap_err().contains("injected into regMr"));
    assert!(trial("fail=accept@1").unwrap_err().starts_with("test1 cannot connect to itself"));
}

#[test]
fn a_pipe_checks_its_bounds_and_keeps_its_failure() {
    let kit = Kit::new();
    let file = kit.plugin(12, "plain");
    let net = load(&file).ok().unwrap();
    let [(mut sender, mapping), (mut receiver, _)] = pipes(&*net, Kind::Host).unwrap();
    assert!(sender.post(SLOTS * SLOT - 7, 8).is_err() && sender.post(usize::MAX, 2).is_err());
    let [end, _] = connect_to_self(&*net, 0).unwrap();
    assert!(Pipe::new(end, NetBuffer::host(mapping.clone(), 1, mapping.bytes())).is_err());

    assert!(receiver.post(0, 8).unwrap() && receiver.post(8, 8).unwrap());
    assert!(sender.post(SLOTS * SLOT - 8, 8).unwrap());
    assert_eq!(sender.poll(), Ok(Some(8)));
    drop(sender);
    assert_eq!(receiver.poll(), Ok(Some(8)));
    let failure = receiver.poll().unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::Remote);
    assert_eq!(receiver.post(0, 8), Err(failure));
    drop(receiver);
    assert_eq!(counter(&file, "open_objects"), 0);
}
